"""Runs an encoder task kernel by kernel, while the LLM waits for its tensor-parallel collectives.

The task is the model's own code, so it cannot return half-way. It gets a thread, which pauses between kernels. Only
one thread runs at a time. Gradient mode, autocast and dispatch modes belong to a thread, and the rest of a task's
state is exchanged at each switch.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from optimus_lightning.distributed.collectives import Wait
from optimus_lightning.distributed.coroutine import Coroutine
from optimus_lightning.model.flops import KernelMode, kernel_flops
from optimus_lightning.model.seeding import Borrowed
from optimus_lightning.runtime.profiler import Profiler, Stopwatch
from optimus_lightning.runtime.tools import Tools
from optimus_lightning.schedule.actions import Task

_FIT = 0.8  # the share of a kernel that must fit into what is left of a wait


class _Kernels(KernelMode):
    def __init__(self, after: Callable[[int], None]) -> None:
        super().__init__()
        self._after = after

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if flops := kernel_flops(func, args, kwargs or {}, result):
            self._after(flops)
        return result


class OverlappedTask(Stopwatch):
    """A slice is a matrix product, convolution or attention kernel, with the small operations that lead up to it.

    Its length is predicted from its FLOPs, as the host's clock says nothing about a GPU.

    Args:
        rate: The task's profiled seconds for a FLOP.
        stretch: For a task with collectives of its own, the mean seconds between two of them. It then gets a fixed
            number of turns for each stretch, so that its TP ranks start each collective in the same wait of the
            LLM's. The collective runs beside the LLM's next kernels.
    """

    def __init__(self, profiler: Profiler, task: Task, tools: Tools, rate: float, stretch: float | None) -> None:
        super().__init__(profiler, task)
        self._tools, self._stream = tools, tools.stream
        self._rate, self._stretch = rate, stretch
        self._borrowed, self._mode = Borrowed(tools.seeder), tools.modes.current
        self._time_left: float | None = 0.0  # what is left of the wait; None once it is to run to its end
        self._gathered = False  # whether its latest collective was an all-gather
        self._turns = 0  # that are left in this stretch
        self.used = self.offered = 0.0  # seconds of the waits in which it did not end
        self._outcome: Any = None

    def begin(self, work: Callable[[], Any], inputs: Any) -> None:
        self._inputs = inputs  # their memory must not be reused on the host's stream before this task's has read it
        self._thread = Coroutine(lambda: self._run(work), self._stream)

    @property
    def done(self) -> bool:
        return self._thread.done

    def advance(self, seconds: float) -> float:
        """Run for about ``seconds``, and return what is left of them."""
        if self.done:
            return seconds
        if self._stretch is not None:
            # The products lie between an all-gather and the next reduce-scatter, so in every other stretch.
            self._turns = (self._turns or max(1, self._gathered * round(2 * self._stretch / max(seconds, 1e-9)))) - 1
        self._time_left = seconds
        self._switch()
        return self._time_left if self.done and self._stretch is None else 0.0

    def fill(self, seconds: float) -> float:
        """``advance`` during the wait for a collective."""
        left = self.advance(seconds)
        if not self.done:
            self.used, self.offered = self.used + seconds - (self._time_left or 0.0), self.offered + seconds
        return left

    def advance_by(self, stretches: int) -> None:
        """Run up to the start of as many collectives of its own."""
        for _ in range(stretches):
            self._turns = 1
            self.advance(0.0)

    def complete(self) -> None:
        self._time_left = None
        if not self.done:
            self._switch()

    def finish(self) -> Any:
        self.complete()
        if self._stream is not None:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)
        outcome, self._outcome, self._inputs = self._outcome, None, None
        return outcome

    def abandon(self) -> None:
        with self._own_state():
            self._thread.abandon()

    def collective(self, start: Callable[[], Wait], gathers: bool = False) -> Tensor:
        while self._time_left is not None and self._turns:
            self._pause()
        if self._time_left is None:
            return super().collective(start)
        self.collectives += 1
        wait, self._gathered = start(), gathers
        self._pause()
        return wait()

    def _after_kernel(self, flops: int) -> None:
        if self._time_left is not None:
            seconds = flops * self._rate  # they stand for the next kernel's too
            self._time_left -= seconds
            if self._time_left < _FIT * seconds and (self._stretch is None or self._turns):
                self._pause()

    def _run(self, work: Callable[[], Any]) -> None:
        with torch.enable_grad(), _Kernels(self._after_kernel):
            self._outcome = work()

    def _pause(self) -> None:
        with self.interrupted():
            self._thread.pause()

    def _switch(self) -> None:
        if self._stream is not None:  # its kernels start when the host's have reached the wait
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with self._own_state():
            self._thread.resume()

    @contextmanager
    def _own_state(self) -> Iterator[None]:
        with self._borrowed, self._tools.modes.applied(self._mode):
            yield
            self._mode = self._tools.modes.current
