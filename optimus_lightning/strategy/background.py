"""Writes checkpoints in a thread, in order, while training goes on."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from functools import lru_cache

import torch.distributed as dist
from torch.distributed import ProcessGroup

from optimus_lightning.parallel.checkpoint.saving import Save

_MOST_SAVES = 2  # a top-k checkpoint and last.ckpt; each holds a copy of the rank's share


@lru_cache(maxsize=4)
def _own_group(world: ProcessGroup, timeout: timedelta | None) -> ProcessGroup:
    """The thread's collectives come in no fixed order with those of training, so they share no group."""
    return dist.new_group(backend="gloo", timeout=timeout)


class Background:
    """All ranks make the same calls, and a save fails on all of them, so all raise in the same call."""

    def __init__(self, timeout: timedelta | None) -> None:
        self._group = _own_group(dist.group.WORLD, timeout)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="optimus-save")
        self._saves: deque[tuple[int, Future[None]]] = deque()
        self._others: list[Future[None]] = []
        self._failed = False

    def make_room(self, step: int) -> None:
        """Wait for the saves of earlier steps."""
        while self._saves and (self._saves[0][0] != step or len(self._saves) >= _MOST_SAVES):
            self._saves.popleft()[1].result()

    def write(self, save: Save, step: int) -> None:
        self._saves.append((step, self._thread.submit(self._write, save)))

    def then(self, function: Callable[[], None]) -> None:
        """Call it after the saves so far, unless one of them fails. Its error is raised by ``close``."""
        self._others = [other for other in self._others if not other.done() or other.exception()]
        self._others.append(self._thread.submit(lambda: None if self._failed else function()))

    def close(self) -> None:
        self._thread.shutdown()
        for future in (*(save for _, save in self._saves), *self._others):
            future.result()

    def _write(self, save: Save) -> None:
        try:
            save.write(self._group)
        except BaseException:
            self._failed = True
            raise
