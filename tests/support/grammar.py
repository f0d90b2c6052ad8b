"""A small grammar of training steps and plans, and the module that does what a draw from it says."""

import random
from collections import namedtuple
from dataclasses import dataclass, make_dataclass

import torch
from torch.nn import functional as F
from torchmetrics import MeanMetric
from transformers import BatchFeature, LlavaForConditionalGeneration

from optimus_lightning import Plan
from support import families, steps, toy

PLANS = {
    "bare": "optimus",
    "pp=1": {"llm": Plan(pp=1)},
    "pp=2": {"llm": Plan(pp=2)},
    "pp=2, encoders whole": {"llm": Plan(pp=2), "encoders": Plan(pp=1)},
    "pp=2, first_stage": {"llm": Plan(pp=2), "schedule": "first_stage"},
    "pp=2, phases": {"llm": Plan(pp=2), "schedule": "phases"},
    "pp=2, optimus": {"llm": Plan(pp=2), "schedule": "optimus"},
    "tp=2": {"llm": Plan(pp=1, tp=2)},
}
WINDOWS = {1: 3, 2: 3, 3: 2}  # by accumulation
BATCHES = ("dict", "tuple", "namedtuple", "dataclass", "BatchFeature")
MEANS = ("model's mean", "token mean")
REDUCTIONS = (*MEANS, "sum", "sample mean", "several terms", "pairwise")
CALLS = ("one", "two", "teacher", "by step", "by rank", "idle passes")
EFFECTS = ("counter", "list", "buffer", "hook attribute", "late attribute", "outputs", "all_gather")
LOGS = ("plain", "on_epoch", "sync_dist", "rank zero", "metric")
FAULTS = ("no target", "NaN input", "NaN term")
BREACHES = ("reads a weight", "gathers between calls")  # what docs/limits.md lets a cut or split model refuse


@dataclass(frozen=True)
class Draw:
    """``at`` is the index of the batch, and the rank, that has the fault. A breach starts at that batch."""

    model: str
    batch: str
    reduction: str
    calls: str
    effects: tuple
    logs: tuple
    accumulate: int
    fault: str | None
    breach: str | None
    at: tuple
    plan: str
    microbatch_size: int | None
    observed: bool

    @property
    def windows(self):
        """The second window is the first that may overlap."""
        return WINDOWS[self.accumulate]

    @property
    def by_targets(self):
        return self.reduction in MEANS and self.calls in ("one", "idle passes") and not self.scaled

    @property
    def scaled(self):
        return self.fault == "NaN term" or self.breach is not None or "hook attribute" in self.effects

    @property
    def may_be_refused(self):
        return self.breach is not None and self.plan not in ("bare", "pp=1")

    def strategy(self):
        if isinstance(plan := PLANS[self.plan], str):
            return plan
        layout = {"toy": toy.ENDS_IN_STEP, "toy, ends on stages": toy.LAYOUT}.get(self.model)
        return plan | {"layout": layout, "microbatch_size": self.microbatch_size}


def draw(seed):
    """Half of the steps have no side effect, as most of them keep a window's batches from overlapping."""
    choose, accumulate = random.Random(seed), 1 + seed % 3
    return Draw(
        model=choose.choice(["llava", "llava", "toy", "toy, ends on stages"]),
        batch=choose.choice(BATCHES),
        reduction=choose.choice(MEANS + REDUCTIONS),
        calls=choose.choice(("one", "one", *CALLS)),
        effects=tuple(choose.sample(EFFECTS, choose.choice([0, 0, 0, 1, 1, 3]))),
        logs=tuple(choose.sample(LOGS, choose.randrange(4))),
        accumulate=accumulate,
        fault=choose.choice(FAULTS + ("no target",) + (None,) * 5),
        breach=choose.choice(BREACHES + (None,) * 14),
        at=(choose.randrange(WINDOWS[accumulate] * accumulate), choose.randrange(2)),
        plan=list(PLANS)[seed % len(PLANS)],
        microbatch_size=choose.choice([None, 1, 2, 3]),
        observed=choose.random() < 0.5,
    )


LLAVA_KEYS = ("input_ids", "attention_mask", "labels", "pixel_values")
TOY_KEYS = ("input_ids", "labels", "images", "clips", "image_counts", "clip_counts")
LlavaTuple, ToyTuple = namedtuple("LlavaTuple", LLAVA_KEYS), namedtuple("ToyTuple", TOY_KEYS)
LlavaRecord, ToyRecord = make_dataclass("LlavaRecord", LLAVA_KEYS), make_dataclass("ToyRecord", TOY_KEYS)


class Drawn:
    """It is mixed into a ``steps.Case`` that has ``run``, ``KEYS``, ``PIXELS``, ``Tuple`` and ``Record``."""

    def __init__(self, drawn):
        super().__init__()
        self.drawn, self.by_targets = drawn, drawn.by_targets
        self.steps, self.accumulate = drawn.windows, drawn.accumulate
        self.count, self.scale, self.shift, self.mean = 0, 1.0, 0.0, MeanMetric(nan_strategy="disable")
        self.register_buffer("average", torch.zeros(()))

    def batches(self):
        batches, (index, rank) = super().batches(), self.drawn.at
        if rank == torch.distributed.get_rank() and self.drawn.fault == "no target":
            batches[index]["labels"].fill_(-100)
        if rank == torch.distributed.get_rank() and self.drawn.fault == "NaN input":
            batches[index][self.PIXELS][0] = torch.nan
        return [self.pack(batch) for batch in batches]

    def pack(self, batch):
        values = [batch[key] for key in self.KEYS]
        forms = {"dict": batch, "BatchFeature": BatchFeature(batch), "tuple": tuple(values)}
        return (forms | {"namedtuple": self.Tuple(*values), "dataclass": self.Record(*values)})[self.drawn.batch]

    def unpack(self, batch):
        if self.drawn.batch in ("namedtuple", "dataclass"):
            return {key: getattr(batch, key) for key in self.KEYS}
        return dict(zip(self.KEYS, batch, strict=True)) if self.drawn.batch == "tuple" else dict(batch)

    def weight(self, batch):
        return super().weight(self.unpack(batch))

    def view(self, batch, number):
        return batch | {self.PIXELS: batch[self.PIXELS].roll(number, -1)}

    def reduced(self, batch):
        """Return the loss and the logits."""
        reduction = self.drawn.reduction
        if reduction in ("model's mean", "several terms"):
            loss, logits = self.run(batch)
            return loss if reduction == "model's mean" else loss + 0.01 * logits.logsumexp(-1).square().mean(), logits
        logits, labels = self.aligned(batch)
        costs, used = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none"), labels != -100
        if reduction == "token mean":
            return costs.sum() / used.sum(), logits
        if reduction == "sum":
            return costs.sum() / 32, logits
        if reduction == "sample mean":
            return (costs.sum(1) / used.sum(1)).mean(), logits
        return -F.logsigmoid(0.1 * (costs[1::2].sum(1) - costs[::2].sum(1))).mean(), logits

    def called(self, batch, index):
        calls, (loss, logits) = self.drawn.calls, self.reduced(batch)
        if calls == "teacher":
            with torch.no_grad():
                taught = self.reduced(self.view(batch, 1))[1].softmax(-1)
            return loss + F.kl_div(logits.log_softmax(-1), taught, reduction="batchmean")
        if calls == "idle passes" and (index + self.global_rank) % 3 == 1:
            with torch.no_grad():
                self.reduced(self.view(batch, 1))
        if calls in ("one", "idle passes"):
            return loss
        more = {"two": 1, "by step": index % 3, "by rank": self.global_rank}[calls]
        return 0.5 * sum((self.reduced(self.view(batch, 1 + number))[0] for number in range(more)), loss)

    def breached(self, batch, index):
        if index < self.drawn.at[0]:
            return 0.0
        if self.drawn.breach == "reads a weight":
            return sum(next(layer.parameters()).square().mean() for layer in self.layers)
        everyone = self.all_gather(self.aligned(batch)[0][:, 0], sync_grads=True)
        return 0.01 * (everyone.mean(0) * self.aligned(self.view(batch, 1))[0][:, 1]).mean()

    def training_step(self, batch, batch_idx):
        drawn, batch = self.drawn, self.unpack(batch)
        if "counter" in drawn.effects:
            self.count += 1
        loss = self.called(batch, batch_idx)
        if drawn.scaled:
            nan = drawn.fault == "NaN term" and drawn.at == (batch_idx, self.global_rank)
            loss = loss * self.scale + (torch.nan if nan else 0.0)
        if drawn.breach:
            loss = loss + self.breached(batch, batch_idx)
        value = loss.detach() + self.shift + self.count
        self.leave(value)
        self.report(value)
        return {"loss": loss, "value": value} if "outputs" in drawn.effects else loss

    def leave(self, value):
        effects = self.drawn.effects
        if "list" in effects:
            self.seen.append(value)
        if "buffer" in effects:
            self.average.lerp_(value, 0.5)
        if "all_gather" in effects:
            self.log("gathered", self.all_gather(value)[1 - self.global_rank], batch_size=1)

    def report(self, value):
        logs = self.drawn.logs
        if "plain" in logs:
            self.log("plain", value)
        if "on_epoch" in logs:
            self.log("epoch", value, on_epoch=True, batch_size=steps.ROWS)
        if "sync_dist" in logs:
            self.log("synced", value.item(), on_epoch=True, sync_dist=True, batch_size=1 + 2 * self.global_rank)
        if "rank zero" in logs and self.trainer.is_global_zero:
            self.log("first", value, rank_zero_only=True)
        if "metric" in logs:
            self.mean(value)
            self.log("metric", self.mean, on_epoch=True)

    def on_train_batch_start(self, batch, batch_idx):
        if "hook attribute" in self.drawn.effects:
            self.scale = 1 / (1 + batch_idx)
        if "late attribute" in self.drawn.effects and batch_idx > self.accumulate:
            self.shift = float(batch_idx)


class DrawnLlava(Drawn, steps.Llava):
    KEYS, PIXELS, Tuple, Record = LLAVA_KEYS, "pixel_values", LlavaTuple, LlavaRecord

    def build(self):
        """Two layers in each part, as a draw's time goes by their number, and heads that two ranks can share."""
        config = families.config("llava", num_hidden_layers=2, num_key_value_heads=2)
        config.vision_config.num_hidden_layers = 2
        self.model = LlavaForConditionalGeneration(config)

    def run(self, batch):
        output = self.model(**batch)
        return output.loss, output.logits

    def aligned(self, batch):
        return self.logits(batch)[:, :-1], batch["labels"][:, 1:]


class DrawnToy(Drawn, steps.Toy):
    KEYS, PIXELS, Tuple, Record = TOY_KEYS, "images", ToyTuple, ToyRecord

    def build(self):
        del self.layers[2:], self.vision.blocks[2:]

    def run(self, batch):
        logits = self(batch)
        return self.loss(logits, batch), logits

    def aligned(self, batch):
        return self(batch), batch["labels"]


def module_of(drawn):
    return (DrawnLlava if drawn.model == "llava" else DrawnToy)(drawn)
