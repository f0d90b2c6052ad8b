"""Times a step and its tasks on this rank: by the host's clock on a CPU, and by events on a GPU."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optimus_lightning.distributed.collectives import Wait
from optimus_lightning.model.flops import FlopCounter
from optimus_lightning.schedule.actions import Task
from optimus_lightning.schedule.timeline import Span, Timeline

Mark = Any
_LARGEST = 8192  # rows of a matrix that is timed


class Profiler:
    """Records what this rank does in one optimizer step, as the spans of a timeline."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._origin = self.mark()
        self._pauses: list[tuple[Mark, Mark]] = []
        self._spans: list[tuple[Any, Mark, Mark, bool]] = []

    def mark(self) -> Mark:
        """The moment at which the device gets to whatever is issued next. It does not wait for the device."""
        if not self.lags:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    @property
    def lags(self) -> bool:
        """Whether the device runs behind the host, so that reading a recent mark would wait for it."""
        return self._device.type == "cuda"

    def reached(self, mark: Mark) -> bool:
        return not self.lags or mark.query()

    def between(self, start: Mark, end: Mark) -> float:
        if not self.lags:
            return end - start
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    def add(self, what: Any, start: Mark, end: Mark, backward_weight: bool = False) -> None:
        self._spans.append((what, start, end, backward_weight))

    @contextmanager
    def span(self, what: Any) -> Iterator[None]:
        start = self.mark()
        yield
        self.add(what, start, self.mark())

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out something that happens before the step's spans and is no part of it, such as a benchmark's turn."""
        start = self.mark()
        yield
        self._pauses.append((start, self.mark()))

    def now(self) -> float:
        """The present on the clock of ``timeline``. It waits for the device."""
        return self.between(self._origin, self.mark()) - self._paused_seconds()

    def timeline(self, rank: int) -> Timeline:
        """From the profiler's creation to the end of its last span."""
        origin, paused = self._origin, self._paused_seconds()
        since = partial(self.between, origin)
        spans = [Span(what, since(a) - paused, since(b) - paused, *rest) for what, a, b, *rest in self._spans]
        return Timeline({rank: spans}, max(span.end for span in spans))

    def _paused_seconds(self) -> float:
        return sum(self.between(start, end) for start, end in self._pauses)


def product_rate(device: torch.device, dtype: torch.dtype, seconds: float) -> float:
    """The best FLOP/s seen in about ``seconds``, on products that grow until one takes a tenth of that."""
    best, size, deadline = 0.0, 32, time.perf_counter() + seconds
    while not best or time.perf_counter() < deadline:
        matrix = torch.full((size, size), 0.5, dtype=dtype, device=device)
        for _ in range(2):  # the first may allocate or load a kernel
            start = time.perf_counter()
            float((matrix @ matrix)[0, 0])  # reading the result waits for the device
            elapsed = time.perf_counter() - start
        best = max(best, 2 * size**3 / elapsed)
        if elapsed < seconds / 10 and size < _LARGEST:
            size *= 2
            deadline = time.perf_counter() + seconds
    return best


class Stopwatch:
    """It is also the :class:`Runner` that the task's split modules hand their collectives to.

    Args:
        overlapped: What runs during each collective. They share ``tp_comm_time`` seconds.
    """

    def __init__(
        self, profiler: Profiler, task: Task, overlapped: Sequence[Any] = (), tp_comm_time: float = 0.0
    ) -> None:
        self.profiler, self.task, self._overlapped, self._tp_comm_time = profiler, task, overlapped, tp_comm_time
        self.counter: FlopCounter | None = None
        self.collectives = 0
        self._whole: tuple[Mark, Mark] = (None, None)
        self._breaks: list[tuple[Mark, Mark]] = []
        self._since: Mark = None  # the start of the model's current stretch of computing

    @contextmanager
    def timing(self) -> Iterator[None]:
        start = self.profiler.mark()
        yield
        self._whole = (start, self.profiler.mark())

    def enter(self) -> None:
        """Bookkeeping, and a part's code up to a chunk's first layer, cost time but do not count as computing."""
        self._since = self.profiler.mark()

    def leave(self) -> None:
        if self._since is not None:
            self.profiler.add(self.task, self._since, self.profiler.mark())
        self._since = None

    @contextmanager
    def interrupted(self) -> Iterator[None]:
        computing = self._since is not None
        self.leave()
        start = self.profiler.mark()
        yield
        self._breaks.append((start, self.profiler.mark()))
        self._since = self._breaks[-1][1] if computing else None

    def collective(self, start: Callable[[], Wait], gathers: bool = False) -> Tensor:
        self.collectives += 1
        with self.interrupted():
            wait, time_left = start(), self._tp_comm_time
            for overlapped_task in self._overlapped:
                time_left = overlapped_task.fill(time_left) if time_left > self._tp_comm_time / 2 else time_left
            result = wait()
        self.profiler.add("tp", *self._breaks[-1])
        return result

    def divided(self, divides: bool = True) -> AbstractContextManager[Any]:
        return nullcontext() if self.counter is None else self.counter.divided(divides)

    def seconds(self) -> tuple[float, float]:
        """Those in which the task ran, and those in its breaks."""
        broken = sum(self.profiler.between(*ends) for ends in self._breaks)
        return max(0.0, self.profiler.between(*self._whole) - broken), broken
