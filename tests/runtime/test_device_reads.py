"""In a steady step, the host never waits for a GPU: it reads no value and no time from one.

The CPU stands in for the device. Whatever is computed from a batch, a weight or a message counts as lying on it.
"""

import sys
import time
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
from support import families
from support.strict import nccl_rules
from support.training import assert_same_weights, loader, make_trainer, one_process, windows
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from optimus_lightning import MFU, BubbleRatio, Plan
from optimus_lightning.distributed import wire
from optimus_lightning.model import host_values
from optimus_lightning.runtime import setup
from optimus_lightning.runtime.profiler import Profiler

WAITING = ("_local_scalar_dense", "nonzero", "equal", "masked_select")
STEPS = 7


class Device(TorchDispatchMode, pl.Callback):
    """``reads`` counts the last step's by the package that made them. The device is always a step behind its host."""

    def __init__(self):
        super().__init__()
        self.storages, self.reads, self.step = weakref.WeakSet(), Counter(), 0

    def put(self, values):
        self.storages.update(
            t.untyped_storage() for t in tree_leaves(values) if type(t) in (torch.Tensor, torch.nn.Parameter)
        )
        return values

    def has(self, values):
        tensors = (t for t in tree_leaves(values) if type(t) in (torch.Tensor, torch.nn.Parameter))
        return any(tensor.untyped_storage() in self.storages for tensor in tensors)

    def note(self, what):
        frame = sys._getframe(1)
        while frame.f_code.co_name in ("__torch_function__", "__torch_dispatch__", "read") or (
            frame.f_globals["__name__"].startswith("torch.")
        ):
            frame = frame.f_back
        if self.step == STEPS - 1:
            self.reads[frame.f_globals["__name__"], frame.f_code.co_name, what] += 1

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.put(dict(batch))
        self.step = trainer.global_step

    def on_train_end(self, trainer, module):
        self.step += 1

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        with torch._C.DisableTorchFunction():
            if self.has(args):
                self.put(result)
                if func.overloadpacket.__name__ in WAITING:
                    self.note(func.overloadpacket.__name__)
        return result

    @contextmanager
    def installed(self):
        device, tolist, unflatten = self, torch.Tensor.tolist, wire.unflatten

        class Event:
            def __init__(self):
                self.step, self.time = device.step, time.perf_counter()

            def query(self):
                return self.step < device.step

            def synchronize(self):
                if not self.query():
                    device.note("synchronize")

            def elapsed_time(self, end):
                return 1e3 * (end.time - self.time)

        class Lists(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                if func in (tolist, torch.Tensor.cpu) and device.has(args):
                    device.note(func.__name__)
                return func(*args, **kwargs or {})

        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(host_values, "DEVICES", ("cpu",)))
            stack.enter_context(mock.patch.object(wire, "unflatten", lambda *args: self.put(unflatten(*args))))
            stack.enter_context(mock.patch.multiple(Profiler, lags=True, mark=lambda _: Event()))
            stack.enter_context(mock.patch.object(setup, "_microbatch_overhead", lambda *_: 2))
            stack.callback(host_values._twins.clear)
            yield [stack.enter_context(context) for context in (nccl_rules(), Lists(), self)]


def reads(family, plan):
    def build():
        return families.Wrapper(families.model(family))

    samples = [families.sample(family, n, n % 3, [9, 2, 14, 5][n // 2]) for n in range(8)] * STEPS
    device, metrics = Device(), [BubbleRatio(), MFU(peak_flops=1e9)]
    trainer = make_trainer({"llm": plan}, callbacks=[device, *metrics], accumulate_grad_batches=2, gradient_clip_val=1)
    with device.installed():
        trainer.fit(build(), loader(samples, families.collate, 2))
    reference = one_process(build(), map(families.collate, windows(samples, 2, 2)), clip=1)
    assert_same_weights(trainer, reference.module)
    assert trainer.strategy._engine._training.costs.latest, "times are still read"
    assert 0 < trainer.callback_metrics["optimus/bubble_ratio"] < 1
    return dict(device.reads)


@pytest.mark.parametrize(("family", "plan"), [("llava", Plan(pp=1)), ("qwen2_5_vl", Plan(pp=2))], ids=str)
def test_a_steady_step_reads_nothing_from_the_device(ranks, family, plan):
    for found in ranks(2).run(reads, family=family, plan=plan):
        assert not {key for key in found if key[0].startswith("optimus_lightning")}, found
        # What is left is the model's own, in code that runs once.
        assert not {key for key in found if "masking_utils" in key[0] or "window" in key[1]}, found


def test_a_twin_is_not_trusted_after_an_edit():
    with mock.patch.object(host_values, "DEVICES", ("cpu",)):
        for edit in (lambda t: t[:2].fill_(7), lambda t: t.data[:2].fill_(7)):
            host_values.remember(labels := torch.arange(4))
            with host_values.reading():
                assert host_values.twins_of([(labels > 1).sum()])[0][1] == 2
                edit(labels)
                assert not host_values.twins_of([labels + 1]) and labels.tolist() == [7, 7, 2, 3]
