"""The CUDA path: ranks that share one GPU over gloo, and NCCL where it can run. `make gpu` runs these."""

import os
import warnings
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from support import families, toy
from support.ranks import Ranks
from support.training import compare, loader, make_trainer

from optimus_lightning import MFU, BubbleRatio, Plan
from optimus_lightning.planner.costs import CostModel

pytestmark = pytest.mark.gpu
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GPU_ONLY = pytest.mark.skipif(DEVICE == "cpu", reason="only a GPU can show it")


@pytest.fixture(params=["gloo", "nccl"])
def on_gpus(request, ranks):
    def pool(world):
        if request.param == "nccl" and torch.cuda.device_count() < world and not os.environ.get("GPU_TESTS_NCCL"):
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
    run = compare(*case, 4, tolerance=2e-3, device=DEVICE, gradient_clip_val=0.5, callbacks=[BubbleRatio(), MFU()])
    last = run.observer.metrics[-1]  # on a GPU, the first step logs nothing
    assert 0 < last["optimus/bubble_ratio"] < 1 and last["optimus/mfu"] > 0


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
    trainer = make_trainer({"layout": toy.LAYOUT}, DEVICE, precision=precision, max_epochs=4)
    module, data = Validated(dropout=0.1), loader(toy.mixed_samples(16), toy.collate, 4)
    before = trainer.validate(module, data, verbose=False)[0]["held_out"]
    trainer.fit(module, data, data)
    return before, float(trainer.callback_metrics["held_out"])


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_bf16_learns_and_validates(on_gpus, precision):
    for before, after in on_gpus(2).run(mixed_precision, precision=precision):
        assert after < before


class Synchronisations(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        torch.cuda.set_sync_debug_mode("warn" if batch_idx > 5 else "default")

    def on_train_end(self, trainer, module):
        torch.cuda.set_sync_debug_mode("default")


def waits():
    samples = [families.sample("llava", n, n % 3, 3 + n) for n in range(4)] * 8
    trainer = make_trainer({}, DEVICE, callbacks=[Synchronisations(), BubbleRatio()], gradient_clip_val=1.0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(families.Wrapper(families.model("llava")), loader(samples, families.collate, 2))
    ours = (one for one in caught if "synchroniz" in str(one.message) and "optimus_lightning" in one.filename)
    # A torch function's mode is on the stack of the model's own operations too.
    return {f"{one.filename}:{one.lineno}" for one in ours if not one.filename.endswith(("host_values.py", "loss.py"))}


@GPU_ONLY
def test_gpu_only_a_steady_step_never_waits(on_gpus):
    if (pool := on_gpus(2)).backend == "gloo":
        pytest.skip("gloo sends through the host")
    assert pool.run(waits) == [set(), set()]


def with_kernels(attention, compiled=False, liger=False):
    def build():
        model = families.model("llava", hidden_size=64, num_key_value_heads=2, use_cache=False)
        model.model.language_model.set_attn_implementation(attention)
        if liger:
            from liger_kernel.transformers import apply_liger_kernel_to_llama

            apply_liger_kernel_to_llama(fused_linear_cross_entropy=False, model=model.model.language_model)
        for layer in model.model.language_model.layers if compiled else ():
            layer.compile()
        return families.Wrapper(model)

    samples, changes = [families.sample("llava", n, 1) for n in range(8)], []
    for strategy in ({}, {"llm": Plan(pp=1)}):
        module = build()
        before = torch.nn.utils.parameters_to_vector(module.parameters()).clone()
        trainer = make_trainer(strategy, DEVICE, precision="bf16-mixed", callbacks=[MFU()])
        trainer.fit(module, loader(samples, families.flatten, 2))
        changes.append(torch.nn.utils.parameters_to_vector(module.parameters()) - before)
    assert (changes[0] - changes[1]).norm() < 0.05 * changes[1].norm() and trainer.callback_metrics["optimus/mfu"] > 0


@GPU_ONLY
@pytest.mark.parametrize(
    ("package", "options"),
    [
        ("flash_attn", {"attention": "flash_attention_2"}),
        ("triton", {"attention": "flex_attention"}),
        ("triton", {"attention": "sdpa", "compiled": True}),
        ("liger_kernel", {"attention": "sdpa", "liger": True}),
    ],
    ids=["flash", "flex", "compiled", "liger"],
)
def test_gpu_only_real_kernels_on_packed_rows(package, options):
    pytest.importorskip(package)
    pool = Ranks(2)  # Liger patches whole modules, so these ranks are not used again
    try:
        pool.run(with_kernels, seconds=200, **options)
    finally:
        pool.close()


def faulty(kind):
    def forward(hidden):
        if kind == "memory":
            return hidden + torch.empty(1 << 42, device=hidden.device).sum()
        return hidden + hidden.flatten()[torch.full((1,), 1 << 30, device=hidden.device)]

    module = toy.Toy(depth=2)
    module.layers[1].dropout.forward = forward
    make_trainer({"layout": toy.LAYOUT}, DEVICE).fit(module, loader(toy.mixed_samples(4), toy.collate, 2))


@GPU_ONLY
@pytest.mark.parametrize(("kind", "text"), [("memory", "memory_limit="), ("assert", "device-side assert")])
def test_gpu_only_a_devices_error_ends_all_ranks(on_gpus, kind, text):
    pool = on_gpus(2)
    try:
        assert any(text in (error or "") for error in pool.errors(faulty, 90, kind=kind))
    finally:
        pool.close()
