"""Times one optimizer step on this rank: by the host's clock on a CPU, and by events on a GPU."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from optimus_lightning.schedule.timeline import Span, Timeline

Mark = Any


class Profiler:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._origin = self.mark()
        self._pauses: list[tuple[Mark, Mark]] = []
        self._spans: list[tuple[Any, Mark, Mark]] = []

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

    def add(self, what: Any, start: Mark, end: Mark) -> None:
        self._spans.append((what, start, end))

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

    def timeline(self, rank: int) -> Timeline:
        """From the profiler's creation to the end of its last span."""
        paused = sum(self.between(start, end) for start, end in self._pauses)
        spans = [
            Span(what, self.between(self._origin, start) - paused, self.between(self._origin, end) - paused)
            for what, start, end in self._spans
        ]
        return Timeline({rank: spans}, max(span.end for span in spans))
