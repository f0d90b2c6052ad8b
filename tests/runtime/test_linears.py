"""Work that tasks spare: a pass over each gradient, a cast for each microbatch, and a frozen tower's backward."""

from collections import Counter
from unittest import mock

import peft
import pytest
import torch
from support import families
from support.steps import Llava, check
from support.training import compare, loader, make_trainer
from torch.utils._python_dispatch import TorchDispatchMode

from optimus_lightning import Plan
from optimus_lightning.runtime import linears


class Accumulating(Llava):
    by_targets, accumulate, strategy = True, 2, {"llm": Plan(pp=1), "microbatch_size": 2}


def fused():
    with (
        mock.patch.object(linears, "_WORTH_FUSING", 1),
        mock.patch.object(linears.Postponed, "compute", autospec=True, side_effect=linears.Postponed.compute) as spy,
    ):
        check(Accumulating)
    return spy.call_count


def test_gradients_are_added_within_their_products(ranks):
    assert all(ranks(2).run(fused))


class CastCounter(TorchDispatchMode):
    def __init__(self, module):
        super().__init__()
        self.layers, self.counts = module.model.model.language_model.layers, Counter()
        self.names = {id(p): name for name, p in self.layers.named_parameters() if p.ndim > 1}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._to_copy.default and id(args[0]) in self.names:
            self.counts[self.names[id(args[0])]] += 1
        return func(*args, **kwargs or {})


def cast(plan):
    samples, weights = families.mixed_samples("llava", 8), []
    for strategy in ({"llm": plan, "microbatch_size": 1}, "ddp_find_unused_parameters_true"):
        module = families.Wrapper(families.model("llava"))
        trainer, before = make_trainer(strategy, precision="bf16-mixed"), module.model.lm_head.weight.clone()
        with CastCounter(module) as counter:
            trainer.fit(module, loader([samples[3]] * 8, families.collate, 4))
        weights.append((module.model.lm_head.weight - before, counter.counts))
    (ours, counts), (theirs, _) = weights
    assert (ours - theirs).norm() < 0.05 * theirs.norm()
    return counts


@pytest.mark.parametrize("plan", [Plan(pp=2), Plan(pp=1)], ids=str)
def test_weights_are_cast_once_a_step(ranks, plan):
    for counts in ranks(2).run(cast, plan=plan):
        assert set(counts.values()) == {1}, counts


def adapted(targets):
    model = families.model("llava")
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.enable_input_require_grads()
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    return families.Wrapper(peft.get_peft_model(model, config).train())


def tower_passes(targets):
    """How many of the tower's layers have a backward."""
    layers, tracked = [], set()

    def build():
        layers.append((module := adapted(targets)).model.model.model.vision_tower.encoder.layers)
        return module

    def forward(layer, *args, **kwargs):
        result = real(layer, *args, **kwargs)
        tracked.update([layer] if result.requires_grad and layer in layers[0] else [])
        return result

    real = (kind := type(adapted(targets).model.model.model.vision_tower.encoder.layers[0])).forward
    with mock.patch.object(kind, "forward", forward):
        compare(build, [families.sample("llava", n, 2) for n in range(8)], families.collate, {"llm": Plan(pp=2)})
    return len(tracked)


@pytest.mark.parametrize(("targets", "count"), [(r".*language_model.*q_proj", 0), (r".*layers\.2.*q_proj", 2)])
def test_frozen_layers_of_a_tower_have_no_backward(ranks, targets, count):
    assert max(ranks(2).run(tower_passes, targets=targets)) == count
