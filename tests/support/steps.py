"""A module with a step of its own, trained on two stages and with a whole model on each rank, as DDP trains it."""

import logging
import re
from contextlib import contextmanager
from logging.handlers import BufferingHandler

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch.nn import functional as F
from torch.utils.data import DataLoader

from optimus_lightning import Plan
from support import families, toy
from support.training import Observer, assert_close, assert_same_weights, make_trainer

ROWS = 4
UNTRIMMED = "Padding is not trimmed, as the step uses more"
DECODER_HOOKS = "Calls of the decoder run whole, as it has hooks"


class Case:
    """What a test varies. It is mixed into a LightningModule.

    Attributes:
        by_targets: Whether a batch should count by its targets. If not, batches count alike.
        says: A pattern for each line that the fit should print about its shortcuts.
        seen: What the step and the hooks have noted. It must equal that of the same rank under DDP.
    """

    by_targets, says, steps, accumulate = False, (), 2, 1
    strategy = {"llm": Plan(pp=2), "microbatch_size": 2}  # noqa: RUF012

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.seen = []
        self.build()

    def build(self):
        pass

    def batches(self):
        world, rank = dist.get_world_size(), dist.get_rank()
        starts = [(index * world + rank) * ROWS for index in range(self.steps * self.accumulate)]
        return [self.collate(range(start, start + ROWS)) for start in starts]

    def train_dataloader(self):
        return DataLoader(self.batches(), batch_size=None, collate_fn=lambda batch: batch)

    def weight(self, batch):
        return self.targets(batch) if self.by_targets else 1


class Llava(Case, families.Wrapper):
    def __init__(self):
        super().__init__(families.model("llava"))

    @property
    def layers(self):
        return self.model.model.language_model.layers

    @property
    def projector(self):
        return self.model.model.multi_modal_projector

    def collate(self, numbers):
        return families.collate([families.sample("llava", n, [1, 0, 2, 1, 0][n % 5], 2 + n * 5 % 11) for n in numbers])

    def targets(self, batch):
        return int((batch["labels"][:, 1:] != -100).sum())

    def logits(self, batch):
        return self.model(**{key: value for key, value in batch.items() if key != "labels"}).logits

    def token_losses(self, batch):
        labels = batch["labels"][:, 1:]
        return F.cross_entropy(self.logits(batch)[:, :-1].transpose(1, 2), labels, reduction="none"), labels != -100


class Toy(Case, toy.Toy):
    """Its step calls the layers itself."""

    strategy = Case.strategy | {"layout": toy.LAYOUT}

    def __init__(self):
        super().__init__(depth=4)

    def collate(self, numbers):
        return toy.collate([toy.sample(n, images=[1, 0, 2][n % 3], text=2 + n * 5 % 11) for n in numbers])

    def targets(self, batch):
        return int((batch["labels"] != -100).sum())

    def plain(self, batch):
        return self.loss(self(batch), batch)


class Weighted(DDPStrategy):
    """The gradient of sum(w * loss) / sum(w). It does without torch's wrapper, which limits what a step may do."""

    def __init__(self, weights):
        super().__init__()
        self.weights, self.window, self.gradients = iter(weights), 0, []

    def configure_ddp(self):
        pass

    def on_train_batch_start(self, batch, batch_idx):
        for buffer in self.lightning_module.buffers() if batch_idx % self.lightning_module.accumulate == 0 else ():
            dist.broadcast(buffer.data, 0)

    def backward(self, loss, *args, **kwargs):
        module, weight = self.lightning_module, next(self.weights)
        self.window += weight
        super().backward(loss * weight * module.accumulate, *args, **kwargs)
        if module.trainer.fit_loop._should_accumulate():
            return
        own = {name: p.grad for name, p in module.named_parameters() if p.grad is not None}
        dist.all_gather_object(ranks := [None] * self.world_size, (self.window, own))
        for name, parameter in module.named_parameters():
            found = [gradients[name] for _, gradients in ranks if name in gradients]
            parameter.grad = sum(found) / sum(weight for weight, _ in ranks) if found else None
        self.gradients.append(
            {name: p.grad if p.grad is None else p.grad.clone() for name, p in module.named_parameters()}
        )
        self.window = 0


@contextmanager
def notices():
    """Gives a list that holds, afterwards and on every rank, the lines about shortcuts that rank 0 has printed."""
    logger, handler, lines = logging.getLogger("lightning.pytorch.utilities.rank_zero"), BufferingHandler(999), []
    level, logger.propagate = logger.level, False
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = True
    dist.broadcast_object_list(box := [[record.getMessage() for record in handler.buffer]])
    lines += [line for line in box[0] if line.startswith("Optimus: ")]


def assert_says(lines, patterns):
    assert len(lines) == len(patterns) and all(any(re.search(p, line) for line in lines) for p in patterns), lines


def equals_ddp(case, **strategy):
    """Check every step's gradients, the final state, the logs and the notes. Return the lines that were printed."""
    module, reference, observer = case(), case(), Observer()
    options = {"accumulate_grad_batches": module.accumulate}
    trainer = make_trainer(module.strategy | strategy, callbacks=[observer], **options)
    with notices() as lines:
        trainer.fit(module)
    ddp = make_trainer(Weighted([reference.weight(batch) for batch in reference.batches()]), **options)
    ddp.fit(reference)

    assert observer.gradients
    for step, (held, expected) in enumerate(zip(observer.gradients, ddp.strategy.gradients, strict=True)):
        for name, gradient in held.items():
            assert (gradient is None) == (expected[name] is None), f"step {step}: {name} has grad {gradient}"
            if gradient is not None:
                wanted = observer.parts[name].take(expected[name])
                assert_close(gradient, wanted, 2e-4, f"step {step}, gradient of {name}")
    assert_same_weights(trainer, reference)
    torch.testing.assert_close(module.seen, reference.seen, rtol=2e-4, atol=1e-5)
    torch.testing.assert_close(dict(trainer.callback_metrics), dict(ddp.callback_metrics), rtol=2e-4, atol=1e-5)
    return lines


def check(case, **strategy):
    assert_says(equals_ddp(case, **strategy), case.says)


def cases(*classes):
    return pytest.mark.parametrize("case", classes, ids=lambda case: case.__name__)
