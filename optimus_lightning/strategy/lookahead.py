"""Learns of the next window one step early, for its schedule: from the loader, or by reading ahead unnoticed."""

from collections import deque
from collections.abc import Iterator
from copy import deepcopy
from math import ceil
from typing import Any

import lightning.pytorch as pl
from torch.distributed.checkpoint.stateful import Stateful
from torch.utils.data import DataLoader

from optimus_lightning import internals
from optimus_lightning.model.seeding import Seeder
from optimus_lightning.model.sizes import Guess
from optimus_lightning.model.spec import ModelSpec


def keep_window_ready(loader: Any, batches: int) -> None:
    """A window's batches are taken all at once, so a loader's workers must make that many during the step before."""
    if isinstance(loader, DataLoader) and loader.num_workers:
        loader.prefetch_factor = max(loader.prefetch_factor or 0, ceil(batches / loader.num_workers))


def works_ahead(trainer: pl.Trainer) -> bool:
    """Whether the loader makes its batches early in any case."""
    loader = trainer.train_dataloader
    return hasattr(loader, "coming_sizes") or (isinstance(loader, DataLoader) and loader.num_workers > 0)


def announced(trainer: pl.Trainer, spec: ModelSpec) -> list[Guess] | None:
    """The sizes of the next window's batches, if the loader has a ``coming_sizes()`` that tells those of their rows."""
    loader: Any = trainer.train_dataloader
    return [Guess.of_sizes(rows, spec) for rows in loader.coming_sizes()] if hasattr(loader, "coming_sizes") else None


class Lookahead:
    """Stands in for the iterator of Lightning's data fetcher, until the epoch ends.

    Random numbers that loading draws are put back, and drawn for good when the batch is handed out. If something else
    has drawn some in between, the two cannot both be right, so it stops looking ahead.

    Attributes:
        states: Those of the stateful loaders, from before the batches that wait here.
    """

    def __init__(self, seeder: Seeder) -> None:
        self._seeder, self._enabled = seeder, True
        self._iterator: Iterator[Any] = iter(())
        self._waiting: deque[tuple[Any, Any, Any]] = deque()  # a result or an error, and the random states around it
        self.states: list[Any] | None = None

    def peek(self, trainer: pl.Trainer) -> list[Any]:
        """The batches of the next window, as the loader made them."""
        fetcher: Any = internals.data_fetcher(trainer.fit_loop)
        count = trainer.accumulate_grad_batches
        if fetcher.length is None:  # Lightning has read one ahead itself
            return [batch for batch, *_ in fetcher.batches] if count == 1 else []
        if fetcher.iterator is not self:
            self._iterator, fetcher.iterator, self.states = fetcher.iterator, self, None
            self._waiting.clear()
        count = int(min(count, trainer.num_training_batches - fetcher.fetched))
        if not self._enabled or self._waiting or count < 1 or trainer.global_step + 1 == trainer.max_steps:
            return []
        if internals.should_validate(trainer.fit_loop.epoch_loop)(fetcher):  # its loader would draw a seed in between
            return []
        loaders = fetcher.combined_loader.flattened
        self.states = [deepcopy(loader.state_dict()) for loader in loaders if isinstance(loader, Stateful)]
        with self._seeder.preserved():
            for _ in range(count):
                before = self._seeder.state()
                try:
                    result = next(self._iterator)
                except Exception as error:  # it belongs to the step that asks for this batch
                    self._waiting.append((error, before, before))
                    return []
                self._waiting.append((result, before, self._seeder.state()))
        return [result[0] for result, *_ in self._waiting]

    def __iter__(self) -> "Lookahead":
        return self

    def __next__(self) -> Any:
        if not self._waiting:
            return next(self._iterator)
        (result, before, after), self.states = self._waiting.popleft(), None
        if isinstance(result, Exception):
            raise result
        self._enabled &= self._seeder.advance(before, after)
        return result
