"""One rank's batches, in order. Its whole state is two numbers, whatever makes the batches and however far ahead."""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from math import ceil
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from optimus_lightning.data.batches import Batches, Made, Order
from optimus_lightning.planner.mix import Size

Supply = Callable[[Batches, Iterable[Order], int], Generator[Made, None, None]]  # The number is how many to keep ready.


class Share(NamedTuple):
    """A loader's rank, the number of ranks that load, and the batches that make a step."""

    rank: int
    ranks: int
    accumulate: int


class Loader:
    """Iterates over one rank's batches for ``ChatDataModule``, and can resume at any of them.

    Args:
        share: By default, that of this process in torch's default group, once there is one.
        note: Is told of each batch before it is handed out. The last of a step has the whole step's ``drift``.
    """

    batch_sampler = None  # Lightning expects it of whatever has a sampler.

    def __init__(self, batches: Batches, supply: Supply, share: Share | None, note: Callable[[Made], None]) -> None:
        self.batch_size, self._batches = batches.settings.batch_size, batches
        self._supply, self._share, self._note = supply, share, note
        self._epoch = self._done = self._start = 0
        self._foresees = False
        self._coming: list[list[Size]] | None = None
        self._running: Generator[Made, None, None] | None = None

    @property
    def share(self) -> Share:
        if self._share is not None:
            return self._share
        return Share(dist.get_rank(), dist.get_world_size(), 1) if dist.is_initialized() else Share(0, 1, 1)

    @property
    def sampler(self) -> "Loader":
        """The loader itself, as Lightning looks here for ``set_epoch``."""
        return self

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch, self._done, self._start = epoch, 0, 0

    def seek_batch(self, batches: int) -> None:
        """Make the next iteration begin after this many batches of the epoch."""
        self._done = self._start = batches

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self._epoch, "batches": self._done}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.set_epoch(state["epoch"])
        self.seek_batch(state["batches"])

    def coming_sizes(self) -> list[list[Size]]:
        """The size of each row of each batch of the next step. Once asked, it has them worked out with the batches."""
        self._foresees = True
        if self._coming is None:
            return self._batches.foresee(Order(self._epoch, self._done - 1, *self.share))
        return self._coming

    def __len__(self) -> int:
        return self._batches.count(self.share.ranks)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """The epoch's remaining batches. It starts lazily, as Lightning sets the epoch after this call."""
        self.close()
        self._done, self._start = self._start, 0
        count, window = len(self), self.share.accumulate
        self._running = running = self._supply(self._batches, self._orders(self._epoch, self._done), window)
        drifts: list[int] = []
        atexit.register(running.close)  # before multiprocessing waits for the workers
        try:
            for made in running:
                drifts = [*drifts, made.drift] if self._done % window else [made.drift]
                whole = len(drifts) == min(window, count - self._done // window * window)
                self._done, self._coming = self._done + 1, made.coming
                self._note(made._replace(drift=sum(drifts) if whole else 0))
                yield made.batch
        finally:
            running.close()
            atexit.unregister(running.close)

    def close(self) -> None:
        if self._running is not None:
            self._running.close()

    def _orders(self, epoch: int, start: int) -> Iterator[Order]:
        for index in range(start, len(self)):
            ends_step = (index + 1) % self.share.accumulate == 0
            yield Order(epoch, index, *self.share, foresees=self._foresees and ends_step)


def locally(workers: int, batches: Any, orders: Iterable[Order], ready: int) -> Generator[Made, None, None]:
    """Make the batches on this node. The DataLoader has its own generator, to leave the run's random numbers alone."""
    yield from DataLoader(
        batches,
        batch_size=None,
        sampler=orders,
        num_workers=workers,
        prefetch_factor=max(2, ceil(ready / workers)) if workers else None,
        multiprocessing_context="fork" if workers and sys.platform == "linux" else None,  # They start every epoch.
        collate_fn=_unchanged,
        pin_memory=torch.cuda.is_initialized(),
        worker_init_fn=_outlast_signals,
        generator=torch.Generator(),
    )


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _unchanged(made: Any) -> Any:
    return made


def _outlast_signals(_: int) -> None:
    """Make a worker ignore signals but its parent's. All processes get them, and a dead worker would prevent saving."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_obey_only, args=(os.getppid(),), daemon=True).start()


def _obey_only(parent: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        pass
    os._exit(0)
