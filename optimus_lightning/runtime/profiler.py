"""Times one optimizer step on this rank: by the host's clock on a CPU, and by events on a GPU."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from optimus_lightning.schedule.timeline import Span, Timeline

Mark = Any
_LARGEST = 8192  # rows of a matrix that is timed


class Profiler:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._origin = self.mark()
        self._pauses: list[tuple[Mark, Mark]] = []
        self._spans: list[tuple[Any, Mark, Mark, bool]] = []

    def mark(self) -> Mark:
        """The moment at which the device gets to whatever is issued next. It does not wait for the device."""
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def between(self, start: Mark, end: Mark) -> float:
        if self._device.type != "cuda":
            return end - start
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    def add(self, what: Any, start: Mark, end: Mark, weighing: bool = False) -> None:
        self._spans.append((what, start, end, weighing))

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
        spans = [
            Span(what, self.between(origin, start) - paused, self.between(origin, end) - paused, weighing)
            for what, start, end, weighing in self._spans
        ]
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
