"""The sizes of a few training batches, for which set-up plans a model that memory may be short for."""

from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from optimus_lightning import internals
from optimus_lightning.model.seeding import Seeder
from optimus_lightning.model.sizes import sizes_in
from optimus_lightning.model.spec import ModelSpec
from optimus_lightning.planner.mix import Size

_BATCHES = 4  # of each rank


def sample_sizes(trainer: Any, spec: ModelSpec) -> list[list[Size]]:
    """Each row's size, in batches that this rank draws without touching the loader's own order or random numbers.

    There are none if the data can only be read in order, or not yet. Training itself then meets any error in it.
    """
    with suppress(Exception), Seeder(trainer.strategy.root_device).preserved():
        if hasattr(trainer.datamodule, "sample_sizes"):
            return trainer.datamodule.sample_sizes() if trainer.is_global_zero else []
        loader = internals.data_source(trainer.fit_loop).dataloader()
        if isinstance(loader, DataLoader) and loader.batch_size and not isinstance(loader.dataset, IterableDataset):
            return [list(sizes_in(batch, spec)) for batch in _at_random(loader, trainer.global_rank)]
    return []


def _at_random(loader: Any, seed: int) -> DataLoader:
    """It has a worker if the loader has, as a data set may open files that its workers must not inherit."""
    generator = torch.Generator().manual_seed(seed)
    batches = torch.randint(len(loader.dataset), (_BATCHES, loader.batch_size), generator=generator, device="cpu")
    alike = {name: getattr(loader, name) for name in ("collate_fn", "worker_init_fn", "multiprocessing_context")}
    workers = min(1, loader.num_workers)
    return DataLoader(loader.dataset, batch_sampler=batches.tolist(), num_workers=workers, generator=generator, **alike)
