"""Tensor parallelism, with what users put around a model, and with what they get wrong."""

from dataclasses import replace
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from support import families, toy
from support.cases import ENDS
from support.toy import ENDS_IN_STEP, LAYOUT, WIDTH, Toy, collate
from support.training import assert_close, compare, compare_unobserved, loader, make_trainer, staying_cut
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassAccuracy

from optimus_lightning import Plan
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.parts import part_of
from optimus_lightning.planner.costs import CostModel
from optimus_lightning.runtime.overlapped import OverlappedTask

BOTH = {"layout": LAYOUT, "llm": Plan(pp=2, tp=2), "encoders": {"vision": Plan(tp=2)}}
FLAT = BOTH | {"llm": Plan(pp=1, tp=2)}


class Copies(pl.Callback):
    """Checks after each step that all holders of the same part of a weight have the same bits."""

    compared = 0

    def on_train_batch_end(self, trainer, module, *_):
        held = {(name, part_of(p)): p.detach().clone() for name, p in module.named_parameters() if not p.is_meta}
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, held)
        for theirs in everyone[: dist.get_rank()] + everyone[dist.get_rank() + 1 :]:
            for key in held.keys() & theirs.keys():
                assert torch.equal(held[key], theirs[key]), key
                self.compared += "norm" in key[0] or "projector" in key[0]


def seeded_apart(strategy):
    copies, module = Copies(), Toy(depth=4, dropout=0.2, seed=dist.get_rank())
    make_trainer(strategy, callbacks=[copies]).fit(module, loader(toy.mixed_samples(16), collate, 2))
    assert copies.compared


@pytest.mark.parametrize("strategy", [BOTH, FLAT, BOTH | {"layout": ENDS_IN_STEP}])
def test_replicated_parameters_stay_bit_identical(ranks, strategy):
    ranks(4).run(seeded_apart, strategy=strategy)


class Varied(Toy):
    """Tied weights, a fused or foreach optimizer, code between the layers, and checkpointing."""

    def __init__(self, variant):
        super().__init__(depth=4, tied=variant == "tied")
        self.variant = variant
        if variant == "frozen":
            self.requires_grad_(False)
            self.vision.projector.requires_grad_(True)
            self.layers[3].out.bias.requires_grad_(True)

    def decode(self, hidden):
        for layer in self.layers:
            if "reentrant" in self.variant:
                hidden = checkpoint(layer, hidden, use_reentrant=self.variant == "reentrant")
            else:
                hidden = layer(hidden)
            if self.variant == "between":
                hidden = hidden.clone()
                hidden[:, 0] *= 0.5
        return hidden

    def loss(self, logits, batch):
        if self.variant == "between":
            return F.nll_loss(logits.log_softmax(-1).flatten(0, 1), batch["labels"].flatten())
        if self.variant == "tied":
            kept = batch["labels"] >= 0
            return F.cross_entropy((logits / 3).tanh()[kept], batch["labels"][kept], reduction="none").mean()
        return super().loss(logits, batch)

    def configure_optimizers(self):
        if self.variant in ("fused", "foreach"):
            return torch.optim.AdamW(self.parameters(), 1e-2, eps=1e-2, **{self.variant: True})
        return super().configure_optimizers()


def varied(variant, layout):
    for check, strategy in ((compare, BOTH), (compare_unobserved, FLAT)):
        arguments = strategy | {"layout": layout}
        check(lambda: Varied(variant), toy.mixed_samples(16), collate, arguments, gradient_clip_val=0.5)


@pytest.mark.parametrize(
    ("variant", "layout"),
    [("tied", LAYOUT), ("tied", ENDS_IN_STEP), ("frozen", LAYOUT)],
    ids=["tied", "step", "frozen"],
)
def test_tied_and_frozen_weights_match_one_process(ranks, variant, layout):
    ranks(4).run(varied, variant=variant, layout=layout)


@pytest.mark.parametrize("variant", ["fused", "foreach", "between", "reentrant", "not reentrant"])
def test_variants_match_one_process(ranks, variant):
    ranks(4).run(varied, variant=variant, layout=LAYOUT if variant in ("fused", "reentrant") else ENDS_IN_STEP)


def fewer_tokens_than_tp_ranks():
    samples = [toy.sample(index, text=1 + index % 3) for index in range(8)]
    compare(lambda: toy.with_four_heads(Toy(depth=2)), samples, collate, {"layout": LAYOUT, "llm": Plan(tp=4)}, 1)


def test_fewer_tokens_than_tp_ranks(ranks):
    ranks(4).run(fewer_tokens_than_tp_ranks)


def hugging_face(name, reentrant, lora, **options):
    def build():
        import peft

        model = families.model(name, num_key_value_heads=2)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        if lora:
            config = peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
            model = peft.get_peft_model(model, config)
        return families.Wrapper(model.train())

    strategy = {"llm": Plan(pp=2, tp=2), "encoders": Plan(tp=2)}
    compare(build, families.mixed_samples(name, 16), families.collate, strategy, **options)


@pytest.mark.parametrize(
    ("name", "reentrant", "lora"), [("llava", False, True), ("qwen3_vl", True, False), ("gemma3", False, False)]
)
def test_lora_and_checkpointing_of_a_family(ranks, name, reentrant, lora):
    ranks(4).run(hugging_face, name=name, reentrant=reentrant, lora=lora, tolerance=5e-4)


def mixed_precision():
    compare(lambda: Toy(depth=4), toy.mixed_samples(16), collate, BOTH, tolerance=0.08, precision="bf16-mixed")


def test_bf16_is_close(ranks):
    ranks(4).run(mixed_precision)


def vocabulary(layout):
    module = compare(lambda: Toy(depth=2), toy.mixed_samples(8), collate, FLAT | {"layout": layout}).module
    return len(module.embed.weight), len(module.head.weight), len(module.layers[0].qkv.weight)


@ENDS
def test_the_vocabulary_is_split_only_where_the_layout_lists_its_modules(ranks, layout):
    words = toy.VOCABULARY // 2 if layout.first else toy.VOCABULARY
    assert ranks(2).run(vocabulary, layout=layout) == [(words, words, 3 * WIDTH // 2)] * 2


def long_gaps(costs, kind, tokens):
    return costs.seconds(kind, tokens) / 2


def with_guests(encoders):
    """Gaps are made long, so that the schedule has guests on any machine."""
    pauses, pause, samples = [], OverlappedTask._pause, toy.mixed_samples(32)

    def spy(guest):
        pauses.append(guest.task.kind.backward)
        pause(guest)

    def weights_with_dropout():
        module, trainer = Toy(depth=4, dropout=0.3), make_trainer(strategy)
        trainer.fit(module, loader(samples, collate, 4))
        return trainer.strategy.full_state_dict()

    strategy = BOTH | {"encoders": encoders, "schedule": "optimus"}
    with mock.patch.object(CostModel, "tp_comm_time", long_gaps), mock.patch.object(OverlappedTask, "_pause", spy):
        compare(lambda: Toy(depth=4), samples, collate, strategy, batch_size=4)
        sliced = weights_with_dropout()
    with mock.patch.object(CostModel, "tp_comm_time", lambda *_: 0.0):
        for name, value in weights_with_dropout().items():
            assert_close(sliced[name], value, 1e-5, name)
    assert dist.all_reduce.__module__.startswith("torch")
    return set(pauses)


@pytest.mark.parametrize("encoders", [Plan(tp=2), {"vision": Plan(pp=2), "audio": Plan()}], ids=str)
def test_kernel_slices_change_neither_gradients_nor_dropout(ranks, encoders):
    assert set().union(*ranks(4).run(with_guests, encoders=encoders)) == {False, True}


class Scored(Toy):
    def __init__(self):
        super().__init__(depth=4)
        self.accuracy = MulticlassAccuracy(toy.VOCABULARY, average="micro", ignore_index=-100)
        self.mean = MeanMetric()

    def training_step(self, batch, batch_idx):
        logits = self(batch)
        self.accuracy.update(logits.flatten(0, 1), batch["labels"].flatten())
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        self.log("samples", float(len(logits)), reduce_fx="sum", on_step=False, on_epoch=True, sync_dist=True)
        return self.mean(self.loss(logits, batch))  # a metric's value may be the loss

    def validation_step(self, batch, batch_idx):
        self.log("held_out", self.loss(self(batch), batch), sync_dist=True, batch_size=1)

    def predict_step(self, batch, batch_idx):
        return self(batch)


def scores(strategy):
    module, trainer, samples = Scored(), make_trainer(strategy), toy.mixed_samples(16)
    trainer.fit(module, loader(samples, collate, 2), loader(samples, collate, 2))
    logged = {name: float(value) for name, value in trainer.callback_metrics.items()}
    return logged, torch.cat([logits.flatten() for logits in trainer.predict(module, loader(samples, collate, 2))])


def test_metrics_and_evaluation_are_not_multiplied_by_tp_ranks(ranks):
    plain = ranks(4).run(scores, strategy={"layout": LAYOUT, "llm": Plan(pp=1)})
    for evaluation in ("gathered", "pipelined"):
        split = ranks(4).run(scores, strategy=BOTH | {"evaluation": evaluation})
        for (logged, logits), (expected, expected_logits) in zip(split, plain, strict=True):
            assert logged == pytest.approx(expected, rel=1e-4) and logged["samples"] == 16
            assert_close(logits, expected_logits, 1e-4, "logits")


class Reading(Toy):
    def forward(self, batch):
        return F.linear(self.norm(self.decode(self.inputs(batch))), self.head.weight)


class Factored(Toy):
    def configure_optimizers(self):
        return torch.optim.Adafactor(self.parameters())


class Mixing(Toy):
    def __init__(self):
        super().__init__()
        for layer in self.layers:
            layer.norm = Centred()


class Centred(nn.Module):
    def forward(self, hidden):
        return hidden - hidden.mean(dim=1, keepdim=True)


def llava():
    return families.Wrapper(families.model("llava"))


def refused(build, strategy, pattern):
    with pytest.raises(OptimusError, match=pattern):
        make_trainer(strategy).fit(build(), loader(toy.mixed_samples(8), collate, 2))


@pytest.mark.parametrize(
    ("build", "strategy", "pattern"),
    [
        (llava, {"llm": Plan(tp=2)}, r"1 heads of .*layers\.0\.self_attn\.k_proj\. Valid sizes: tp in \[1\]"),
        (Toy, FLAT | {"llm": Plan(tp=4)}, r"the 2 heads in layers\.0\.heads\. Valid sizes: tp in \[1, 2\]"),
        (Toy, FLAT | {"llm": Plan(tp=3)}, r"Use a tp from \[1, 2, 4\]"),
        (Toy, FLAT | {"layout": replace(LAYOUT, column=(), row=(), heads=())}, "names no column= and row= modules"),
        (Toy, BOTH | {"encoders": Plan(pp=4)}, r"Legal plans: Plan\(pp=1, dp=4\), .* Plan\(pp=2, tp=2, dp=1\)\.$"),
        (Toy, BOTH | {"encoders": Plan(tp=2, dp=4)}, "must equal 4. Legal plans"),
        (Toy, BOTH | {"llm": Plan(pp=4), "encoders": Plan(pp=4)}, "'audio'.*at most 2 parts"),
        (Toy, BOTH | {"schedule": "balanced"}, "contradicts"),
        (Toy, FLAT | {"layout": replace(LAYOUT, row=("up",))}, "row='up' is not a path from layers.0"),
        (Toy, FLAT | {"layout": replace(LAYOUT, row=("norm",))}, "is a LayerNorm"),
        (Toy, FLAT | {"layout": replace(LAYOUT, column=("qkv",))}, "another result at tp=2.*fused"),
        (Toy, FLAT | {"layout": replace(LAYOUT, heads=())}, "does not run at tp=2.*heads="),
        (Mixing, FLAT, "each token by itself"),
        (Factored, FLAT, "Adafactor needs whole matrices"),
    ],
)
def test_refusals(ranks, build, strategy, pattern):
    ranks(4).run(refused, build=build, strategy=strategy, pattern=pattern)


def after_the_fit():
    module, samples = Toy(depth=2), toy.mixed_samples(8)
    staying_cut(make_trainer(FLAT)).fit(module, loader(samples, collate, 2))
    for use in (lambda: module(collate(samples)), module.state_dict):
        with pytest.raises(OptimusError, match="is not whole on this rank"):
            use()


def test_a_split_model_does_not_pass_for_a_whole_one(ranks):
    ranks(2).run(after_the_fit)


class Failing(Toy):
    def decode(self, hidden):
        if self.global_rank == 1 and self.global_step == 1:
            raise KeyError("only on one rank")
        return super().decode(hidden)


def fail_in_a_step(build):
    make_trainer(FLAT).fit(build(depth=2), loader(toy.mixed_samples(16), collate, 2))


@pytest.mark.parametrize(
    ("build", "message"), [(Failing, "only on one rank"), (Reading, "OptimusError: The step reads head.weight")]
)
def test_an_error_in_one_ranks_step_ends_the_others(ranks, build, message):
    try:
        assert all(message in error for error in ranks(2).errors(fail_in_a_step, seconds=40, build=build))
    finally:
        ranks(2).close()
