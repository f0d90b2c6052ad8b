"""Where a run is in its data, and how a resumed run gets back there.

Lightning alone restores rank 0's loader state on every rank, counts batches that were loaded but not trained on, and
starts the iterator before the sampler knows its epoch. So a checkpoint records the latest optimizer step's place in the
data, and a resumed run is put there just before it trains.
"""

import random
from collections import deque
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.fabric.utilities import data as fabric_data
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch.distributed.checkpoint.stateful import Stateful
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from optimus_lightning import internals
from optimus_lightning.strategy.lookahead import Lookahead
from optimus_lightning.strategy.packages import SamplerWrappers

_EPOCHS, _BATCHES, _STAGES = "epoch_progress", "epoch_loop.batch_progress", ("ready", "started", "processed")
_TORCHDATA_SHUFFLE = "torchdata.stateful_dataloader.sampler.RandomSampler"


class Mark(NamedTuple):
    """The place after an optimizer step: its epoch, the batches trained on in it and in all, and whether it ended."""

    epoch: int
    batches: int
    total: int
    last: bool


class Position:
    """Follows one fit on one rank."""

    def __init__(self) -> None:
        self._mark: Mark | None = None
        self._random: dict[str, Any] | None = None
        # A loader without a length is read one batch ahead, so its latest state may be too late, but not two of them.
        self._states: deque[tuple[int, list[Any]]] = deque(maxlen=2)
        self._unread: list[tuple[Any, Any]] = []
        self._resumed: tuple[Mark, bool, Mapping[str, Any] | None, Mapping[str, Any]] | None = None

    # Saving

    def note_step(self, trainer: pl.Trainer) -> None:
        loop = trainer.fit_loop
        progress = loop.epoch_loop.batch_progress
        last = progress.is_last_batch or progress.current.ready == trainer.num_training_batches
        epoch = loop.epoch_progress.current.processed  # type: ignore[attr-defined]
        mark = Mark(epoch, progress.current.ready, progress.total.ready, last)
        if self._mark is None or self._mark.epoch != mark.epoch:
            # A loader without a length has seen its end, so from its last state it starts the next epoch.
            ended = list(self._states)[-1:] if internals.data_fetcher(loop).length is None else []
            self._states = deque([(0, states) for _, states in ended], maxlen=2)
        self._mark = mark
        iterator: object = internals.data_fetcher(loop).iterator
        early = iterator.states if isinstance(iterator, Lookahead) else None
        states = early or [deepcopy(each.state_dict()) for each in _stateful(trainer)]
        self._states.append((internals.data_fetcher(loop).fetched, states))
        self._random = _random_state(trainer.strategy.root_device)

    def shared(self, trainer: pl.Trainer) -> dict[str, Any] | None:
        """What is the same on all ranks."""
        if self._resumed is not None:
            return {"mark": tuple(self._resumed[0]), "loading": self._resumed[2]}
        return None if self._mark is None else {"mark": tuple(self._mark), "loading": describe_loading(trainer)}

    def own(self, trainer: pl.Trainer) -> dict[str, Any]:
        """This rank's loader and random state, from before any batch that it has not trained on."""
        if self._resumed is not None:
            return dict(self._resumed[3])
        mark, state = self._mark, {"random": _random_state(trainer.strategy.root_device)}
        if mark is None:
            return state
        if self._random is not None and trainer.fit_loop.epoch_loop.batch_progress.total.ready > mark.total:
            state["random"] = self._random
        usable = [entry for entry in self._states if entry[0] <= mark.batches]
        return state | ({"loaders": usable[-1]} if usable else {})

    # Resuming

    def rewind(
        self, loop: Mapping[str, Any], step: int, shared: Mapping[str, Any] | None, own: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The fit loop's saved state, set back to its latest optimizer step. ``start`` does the rest."""
        rewound = deepcopy(dict(loop))
        epochs, batches = rewound[_EPOCHS], rewound[_BATCHES]
        epoch, ended = epochs["current"]["started"] - 1, epochs["current"]["processed"] == epochs["current"]["started"]
        loader_states = rewound["state_dict"].pop("combined_loader", None)
        if shared is None or "mark" not in shared:  # from another strategy, or from before the first step
            done = batches["current"]["processed"]
            mark = Mark(epoch, done, batches["total"]["processed"], batches["is_last_batch"])
            own = {"loaders": (done, loader_states), **own} if loader_states else own
        else:
            mark = Mark(*shared["mark"])
        # Lightning also ends an epoch that max_steps or should_stop cuts short. A resumed run goes on with that one.
        within = mark.epoch == epoch and mark.batches > 0 and not (mark.last or (ended and batches["is_last_batch"]))
        if not within and (ended or (mark.epoch == epoch and mark.last)):
            epoch += 1
        # These counters are those of a save in on_train_batch_end, or else of a run that has not begun this epoch.
        for scope in ("current", "total"):
            epochs[scope] = {"ready": epoch + within, "started": epoch + within, "processed": epoch, "completed": epoch}
        batches["total"] = _counters(mark.total, within)
        batches["current"], batches["is_last_batch"] = _counters(mark.batches * within, within), False
        rewound["epoch_loop.state_dict"][internals.batches_stepped.name] = step - within
        self._resumed = (mark, within, shared and shared["loading"], own)
        return rewound

    def note_loader(self, loader: object) -> None:
        """Lightning is about to read ahead in it, which moves a stream that keeps its own place."""
        if self._resumed is not None and isinstance(loader, Stateful) and sized_len(loader) is None:
            self._unread.append((loader, deepcopy(loader.state_dict())))

    def start(self, trainer: pl.Trainer) -> None:
        """Put the loaders and the random state where ``rewind`` found them."""
        if self._resumed is None:
            return
        (mark, within, loading, own), self._resumed = self._resumed, None
        loop, now = trainer.fit_loop, describe_loading(trainer)
        while self._unread:
            loader, state = self._unread.pop()
            loader.load_state_dict(state)
        count, states = own.get("loaders", (0, [])) if loading in (None, now) else (0, [])
        if len(states) != len(_stateful(trainer)):
            count, states = 0, []
        for loader in _loaders(trainer):
            internals.set_sampler_epoch(fabric_data)(loader, max(mark.epoch, 0))
        if within:
            batches = _batches_done(trainer, mark.batches, loading or now, now)
            mark = mark._replace(batches=batches)
            count, states = (count, states) if states and count <= batches else (0, [])
            _seek(trainer, count, states, batches)
            loop.epoch_loop.batch_progress.current.load_state_dict(_counters(batches, True))
            internals.restarting.set(loop, False)  # or Lightning would not step ReduceLROnPlateau after this epoch
        else:
            _finish_epoch(trainer, states)
            if trainer.current_epoch == 0:  # Lightning starts the iterator of any later epoch
                _seek(trainer, 0, [], 0)
            for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
                each.on_iteration_done()  # the next epoch starts as any other does
        self._mark = mark if mark.epoch >= 0 else None
        self._states.clear()
        self._states.append((count, deepcopy(states)))
        if "random" in own:
            self._random = own["random"]
            _set_random_state(own["random"], trainer.strategy.root_device)


def shuffle_once(loader: object) -> None:
    """Give ``StatefulDataLoader(shuffle=True)`` the order that ``DataLoader(shuffle=True)`` gets.

    Lightning replaces torch's RandomSampler with a DistributedSampler. It does not know torchdata's, so it shuffles
    that one's output again, and its generator is then in no state_dict.
    """
    batch_sampler = getattr(loader, "batch_sampler", None)
    wrapper = getattr(loader if batch_sampler is None else batch_sampler, "sampler", None)
    if isinstance(wrapper, SamplerWrappers) and wrapper.shuffle:
        indices: Any = wrapper.dataset
        inner = internals.wrapped_sampler(indices)
        is_torchdata = f"{type(inner).__module__}.{type(inner).__name__}" == _TORCHDATA_SHUFFLE
        if is_torchdata and not inner.replacement and len(inner) == len(inner.data_source):
            internals.wrapped_sampler.set(indices, SequentialSampler(inner.data_source))
            internals.sampler_list.set(indices, None)


def _counters(count: int, in_batch_end: bool) -> dict[str, int]:
    return dict.fromkeys(_STAGES, count) | {"completed": count - in_batch_end}


def _loaders(trainer: pl.Trainer) -> list[Any]:
    combined = internals.combined_loader(trainer.fit_loop)
    return [] if combined is None else combined.flattened


def _stateful(trainer: pl.Trainer) -> list[Any]:
    return [loader for loader in _loaders(trainer) if isinstance(loader, Stateful)]


def describe_loading(trainer: pl.Trainer) -> dict[str, Any]:
    """What a loader's state depends on. A batch size that is not known counts as 1."""
    loaders = _loaders(trainer)
    strategy: Any = trainer.strategy
    by_replica = getattr(getattr(strategy, "_started", None), "by_replica", False)
    owners = ((each, getattr(each, "batch_sampler", None)) for each in loaders)
    sizes = [getattr(each, "batch_size", None) or getattr(sampler, "batch_size", None) for each, sampler in owners]
    return {
        "ranks": strategy._engine.groups.grid.dp if by_replica else trainer.world_size,
        "batch_sizes": [int(size or 1) for size in sizes],
        "workers": [getattr(loader, "num_workers", 0) for loader in loaders],
    }


def _batches_done(trainer: pl.Trainer, saved: int, then: Mapping[str, Any], now: Mapping[str, Any]) -> int:
    """How many of today's batches hold the samples that were trained on, in whole accumulation windows."""
    samples, size = saved * then["ranks"] * then["batch_sizes"][0], now["ranks"] * now["batch_sizes"][0]
    batches = int(min(samples // size, trainer.num_training_batches - 1))
    batches -= batches % trainer.accumulate_grad_batches
    if batches * size != samples:
        rank_zero_warn(
            f"The checkpoint is {samples} samples into its epoch, where no optimizer step of this run begins. It "
            f"resumes at sample {batches * size}."
        )
    return batches


def _seek(trainer: pl.Trainer, count: int, states: list[Any], batches: int) -> None:
    """Start from the loaders' states after ``count`` batches, and read on to ``batches``, or have them seek it."""
    fetcher = internals.data_fetcher(trainer.fit_loop)
    assert fetcher is not None
    for loader, state in zip(_stateful(trainer), deepcopy(states), strict=False):
        loader.load_state_dict(state)
    if len(states) not in (0, len(_loaders(trainer))):
        rank_zero_warn("Some training loaders have no state_dict, so they start their epoch again.")
    if all(hasattr(loader, "seek_batch") for loader in _loaders(trainer)):
        for loader in _loaders(trainer):
            loader.seek_batch(batches)
        count = batches
    elif not states and batches:
        rank_zero_info(f"No saved loader state fits this run, so it reads and drops the first {batches} batches.")
    iter(fetcher)
    for _ in range(batches - count):
        next(fetcher, None)
    fetcher.fetched -= batches - count  # Lightning adds the number of finished batches


def _finish_epoch(trainer: pl.Trainer, states: list[Any]) -> None:
    """A stateful sampler or dataset may carry something over, such as the generator of its next shuffle."""
    for loader, state in zip(_stateful(trainer), deepcopy(states), strict=False):
        loader.load_state_dict(state)
        iterator = iter(loader)
        if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
            next(iterator, None)  # a lazy sampler would otherwise apply its state to the next epoch


def _random_state(device: torch.device) -> dict[str, Any]:
    """What data loading in this process draws from. Draws inside a step are seeded by its number."""
    kind, keys, *rest = np.random.get_state()
    state: dict[str, Any] = {"python": random.getstate(), "numpy": (kind, np.asarray(keys).tolist(), *rest)}
    state["cpu"] = torch.get_rng_state()
    return state | ({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})


def _set_random_state(state: Mapping[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)
