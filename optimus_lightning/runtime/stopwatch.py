"""Times one task, which collectives and pauses may break into stretches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import Tensor

from optimus_lightning.model.flops import FlopCounter
from optimus_lightning.parallel.collectives import Wait
from optimus_lightning.runtime.profiler import Mark, Profiler
from optimus_lightning.schedule.graph import Task


class Stopwatch:
    """It is also the :class:`Runner` that the task's split modules hand their collectives to.

    Args:
        guests: What runs during each collective. Their ``fill`` uses ``gap`` seconds, and returns what is left.
    """

    def __init__(self, profiler: Profiler, task: Task, guests: Sequence[Any] = (), gap: float = 0.0) -> None:
        self.profiler, self.task, self._guests, self._gap = profiler, task, guests, gap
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
            wait, room = start(), self._gap
            for guest in self._guests:
                room = guest.fill(room) if room > self._gap / 2 else room
            result = wait()
        self.profiler.add("tp", *self._breaks[-1])
        return result

    def divided(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.counter is None else self.counter.divided()

    def seconds(self) -> tuple[float, float]:
        """Those in which the task ran, and those in its breaks."""
        broken = sum(self.profiler.between(*ends) for ends in self._breaks)
        return max(0.0, self.profiler.between(*self._whole) - broken), broken
