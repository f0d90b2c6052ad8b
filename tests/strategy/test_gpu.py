"""The CUDA path: ranks that share one GPU over gloo, and NCCL where each rank has its own."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import families, toy
from support.training import compare, loader, make_trainer

from optimus_lightning import MFU, BubbleRatio, Plan
from optimus_lightning.planner.costs import CostModel

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["gloo", "nccl"])
def on_gpus(request, ranks):
    def pool(world):
        if request.param == "nccl" and torch.cuda.device_count() < world:
            pytest.skip(f"NCCL needs {world} GPUs")
        return ranks(world, request.param)

    return pool


def train(family, strategy):
    torch.backends.cudnn.allow_tf32 = False
    count = 8 * dist.get_world_size()
    if family is None:
        case = toy.Toy, toy.mixed_samples(count), toy.collate, strategy | {"layout": toy.LAYOUT}
    else:
        samples = families.mixed_samples(family, count)
        case = lambda: families.Wrapper(families.model(family)), samples, families.collate, strategy
    run = compare(*case, 4, tolerance=2e-3, device="cuda", gradient_clip_val=0.5, callbacks=[BubbleRatio(), MFU()])
    assert all(0 < step["optimus/bubble_ratio"] < 1 and step["optimus/mfu"] > 0 for step in run.observer.metrics)


@pytest.mark.parametrize("schedule", ["first_stage", "balanced", "phases", "optimus", "dip", "auto"])
@pytest.mark.parametrize(("world", "plan"), [(1, Plan()), (2, Plan(interleave=2)), (4, Plan(pp=2))])
def test_presets_match_one_process(on_gpus, world, plan, schedule):
    on_gpus(world).run(train, family=None, strategy={"llm": plan, "schedule": schedule})


@pytest.mark.parametrize("family", families.FAMILIES)
def test_families_match_one_process(on_gpus, family):
    on_gpus(2).run(train, family=family, strategy={})


@pytest.mark.parametrize(
    ("world", "strategy"),
    [
        (2, {"llm": Plan(v_shape=True), "encoders": Plan(pp=1)}),
        (2, {"memory_limit": 1e6}),
        (4, {"schedule": "disttrain"}),
    ],
    ids=str,
)
def test_split_backward_recomputation_and_units(on_gpus, world, strategy):
    on_gpus(world).run(train, family=None, strategy=strategy)


def sliced(encoders):
    """Gaps are made long, so that encoder kernels run on the second stream."""
    with mock.patch.object(CostModel, "tp_comm_time", lambda costs, *task: costs.seconds(*task) / 2):
        train(None, {"llm": Plan(tp=2), "encoders": encoders, "schedule": "optimus"})


@pytest.mark.parametrize(("world", "encoders"), [(2, Plan()), (2, Plan(tp=2)), (4, Plan(pp=2))], ids=str)
def test_tensor_parallelism_and_kernel_slices(on_gpus, world, encoders):
    on_gpus(world).run(sliced, encoders=encoders)


class Validated(toy.Toy):
    def validation_step(self, batch, batch_idx):
        self.log("held_out", self.loss(self(batch), batch), sync_dist=True, batch_size=1)


def mixed_precision(precision):
    trainer = make_trainer({"layout": toy.LAYOUT}, "cuda", precision=precision, max_epochs=4)
    module, data = Validated(dropout=0.1), loader(toy.mixed_samples(16), toy.collate, 4)
    before = trainer.validate(module, data, verbose=False)[0]["held_out"]
    trainer.fit(module, data, data)
    return before, float(trainer.callback_metrics["held_out"])


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_bf16_learns_and_validates(on_gpus, precision):
    for before, after in on_gpus(2).run(mixed_precision, precision=precision):
        assert after < before
