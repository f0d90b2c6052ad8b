"""The DataModule that turns a user's conversations into batches for a multimodal model."""

import os
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from datetime import timedelta
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import LightningDataModule
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus
from lightning.pytorch.utilities import rank_zero_info

from optimus_lightning import internals
from optimus_lightning.data.batches import COUNTS, Batches, Made, Order, Settings, check_options, checked_weights
from optimus_lightning.data.encoding import PACKABLE
from optimus_lightning.data.feed import Feed
from optimus_lightning.data.loader import Loader, Share, Supply, locally, usable_cores
from optimus_lightning.data.processors import IMAGE_SIZE, describe_processor, load_processor
from optimus_lightning.data.sizes import Sizer
from optimus_lightning.data.sources import Sources, digest, hold_out, listed
from optimus_lightning.distributed.consensus import Attempt
from optimus_lightning.distributed.groups import host_world
from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.mix import Size
from optimus_lightning.strategy.resuming import KeepPlace

_SHOWN = 5  # skipped samples that a rank warns of
_MOST_WORKERS = 4
_SAMPLED = 32  # batches, whose sizes stand for the data's
VERSION = 1  # of the DataModule's state
_REMEDIES = {
    "rows": "Restore the data as it was, and leave bad rows out with data.bad_rows=skip",
    "held_out": "Use that run's data.val_size and data.val_path",
    "weights": "Use that run's data.weights",
    "seed": "Use that run's seed",
}
_MISDEALT = (
    "Balancing dealt a row of this step twice and another not at all, because processes got different sizes for a "
    "sample: a media file could not be read for a moment, or differs between nodes. The step was not taken. Resume "
    "from the last checkpoint, and set data.balance=false if it happens again."
)


class ChatDataModule(LightningDataModule):
    """Conversations with images or audio, as batches for ``model(**batch)`` with labels on the assistant's turns.

    Args:
        path: A file or folder that ``read_manifest`` opens, a ``datasets.Dataset``, a list of rows, or several.
        processor: The model's Hub name or folder, or its processor, which is then used as it is.
        image_size: With a name or folder, images are scaled down to about this many pixels a side. None leaves that to
            the processor.
        batch_size: Samples for each device.
        weights: Each source's share of an epoch. By default, every row is used once.
        val_path: Validation data, given as ``path`` is.
        val_size: Otherwise, the number or share of rows to hold out. By default 5%, and at most 256.
        max_length: The most tokens in a row, those of images and audio included.
        too_long: Whether to ``"truncate"`` a longer sample, between items, or to ``"skip"`` it.
        bad_rows: Whether to ``"raise"`` on every rank at a bad row or file, or to ``"skip"`` it.
        packing: Whether a batch's samples share rows.
        balance: Whether a step's samples are dealt to the ranks by cost.
        seed: Of the order.
        workers: Processes that make batches for each rank. By default, one for each core that it can spare, up to 4.
        producers: The ``host:port`` of each ``optimus preprocess`` that makes the training batches instead.
        prefetch: The batches that a rank orders ahead from producers, or a whole step's if that is more.
        producer_timeout: The seconds to wait for a producer.
        media_root, allow_urls, encoding: As in ``read_manifest``.

    Attributes:
        counts: Over all ranks, this run's training ``samples``, those skipped as ``bad`` or ``too_long``, those
            ``truncated``, and their ``dropped_items``.
    """

    def __init__(
        self,
        path: Any,
        *,
        processor: Any,
        image_size: int | None = IMAGE_SIZE,
        batch_size: int = 4,
        weights: Sequence[float] | None = None,
        val_path: Any = None,
        val_size: float | None = None,
        max_length: int | None = 2048,
        too_long: Literal["truncate", "skip"] = "truncate",
        bad_rows: Literal["raise", "skip"] = "raise",
        packing: bool = False,
        balance: bool = True,
        seed: int = 0,
        workers: int | None = None,
        producers: str | Sequence[str] | None = None,
        prefetch: int = 8,
        producer_timeout: float = 120,
        media_root: str | os.PathLike[str] | None = None,
        allow_urls: bool = False,
        encoding: str | None = None,
    ) -> None:
        super().__init__()
        if path is None or processor is None:
            raise OptimusError("The data needs a path and a processor: data.path=FILE and model.name=NAME in a config.")
        paths, val_paths = listed(path), [] if val_path is None else listed(val_path)
        shares = None if weights is None else checked_weights(weights, len(paths))
        settings = Settings(batch_size, max_length, too_long, bad_rows, packing, balance, shares, seed)
        check_options(settings, workers, val_size, bool(val_paths), allow_urls)
        self._workers, self._feed = workers, Feed(producers, prefetch, producer_timeout) if producers else None
        named = isinstance(processor, str | os.PathLike)
        if not named and image_size not in (None, IMAGE_SIZE):
            raise OptimusError("A processor object is used as it is. Set its image size, or pass the model's name.")

        self._sources = Sources([*paths, *val_paths], media_root, allow_urls, encoding)
        pools = [self._sources.rows(number) for number in range(len(paths) + len(val_paths))]
        self._rows = [len(pool) for pool in pools[: len(paths)]]
        if val_paths:
            pools, self._held_out = pools[: len(paths)], np.concatenate(pools[len(paths) :])
        else:
            pools, self._held_out = hold_out(pools, val_size)
        self.processor = load_processor(processor, image_size) if named else processor
        if packing and type(self.processor).__name__.removesuffix("Processor") not in PACKABLE:
            raise OptimusError(f"packing works for the processors of {', '.join(PACKABLE)}. Turn it off.")
        self._sizer = Sizer(self.processor)
        self._train = Batches(self._sources, pools, self._sizer, settings, shuffle=True)
        self._val = Batches(self._sources, [self._held_out], self._sizer, replace(settings, balance=False), False)
        self._train.check()
        self.counts: Counter[str] = Counter()
        self._loaders: list[Loader] = []
        self._unsettled: Counter[str] = Counter()
        self._attempt, self._ranks, self._shown, self._drift = Attempt(), 1, 0, 0

    @cached_property
    def _described(self) -> list[str]:
        return self._sources.describe()

    @cached_property
    def _identity(self) -> dict[str, Any]:
        """All that decides the training batches."""
        data = {"path": self._described, "val_size": len(self._held_out)}
        model = describe_processor(self.processor) | {"model's config": digest(self._sizer.shares)}
        return data | asdict(self._train.settings) | model

    def setup(self, stage: str) -> None:
        self._unsettled.clear()
        self._attempt, self._drift = Attempt(), 0
        if stage != "fit":
            return
        self.counts.clear()
        if self.trainer is not None:
            KeepPlace.attach(self.trainer)
        with self._attempt.guard():
            self.state_dict()  # takes the digest before a file can change under the run
            if self._feed is not None:
                self._feed.meet(self._identity)
        self._settle()

    def state_dict(self) -> dict[str, Any]:
        """What decides the order of the training rows. A fit refuses to resume with anything else."""
        return {
            "version": VERSION,
            "rows": self._rows,
            "held_out": sum(self._rows) - sum(map(len, self._train.pools)),
            "weights": self._train.settings.weights,
            "seed": self._train.settings.seed,
            "digest": digest(self._described[: len(self._rows)]),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer is None or self.trainer.state.fn == TrainerFn.FITTING:
            with self._attempt.guard():
                _check_same_data(state_dict, self.state_dict())
            self._settle()

    def train_dataloader(self) -> Loader:
        window = self.trainer.accumulate_grad_batches if self.trainer is not None else 1
        supply: Supply = partial(locally, self._train, self._worker_count(), ready=window)
        if self._feed is not None:
            supply = partial(self._feed.supply, self._identity, self._train)
        loader = self._loader(self._train, supply, training=True)
        self._ranks = loader.share.ranks if self._in_trainer else 1
        return loader

    def sample_sizes(self) -> list[list[Size]]:
        """The size of each row of some training batches, for which the strategy plans. Nothing is decoded."""
        return self._train.foresee(Order(0, -1, 0, 1, _SAMPLED))

    def val_dataloader(self) -> Loader | list[Loader]:
        supply = partial(locally, self._val, self._worker_count())
        return self._loader(self._val, supply, training=False) if len(self._held_out) else []

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Stop all ranks if one has met a bad row. This hook serves because every rank calls it for every batch."""
        assert self.trainer is not None
        self._settle()
        return self.trainer.lightning_module.on_before_batch_transfer(batch, dataloader_idx)

    def teardown(self, stage: str) -> None:
        self._close()
        if stage == "fit" and any(self.counts[name] for name in COUNTS[1:]):
            rank_zero_info(
                "Trained on {samples} samples, of which {truncated} were truncated and lost {dropped_items} images or "
                "clips. Skipped {bad} bad and {too_long} too long ones.".format_map(self.counts)
            )

    def on_exception(self, exception: BaseException) -> None:
        self._close()

    @property
    def _in_trainer(self) -> bool:
        return self.trainer is not None and self.trainer.state.status == TrainerStatus.RUNNING

    def _loader(self, batches: Batches, supply: Supply, training: bool) -> Loader:
        share = partial(self._share, training)
        if self._in_trainer:  # The strategy's answer depends on the Trainer's stage, so it is taken now.
            share = partial(Share, *share())
        note, done = partial(self._note, training), partial(self._done, training)
        self._loaders.append(Loader(batches, supply, share, note, done))
        return self._loaders[-1]

    def _share(self, training: bool) -> Share:
        if self.trainer is None or not self._in_trainer:
            return Share(dist.get_rank(), dist.get_world_size(), 1) if dist.is_initialized() else Share(0, 1, 1)
        shares = self.trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        return Share(shares["rank"], shares["num_replicas"], self.trainer.accumulate_grad_batches if training else 1)

    def _done(self, training: bool) -> int | None:
        if self.trainer is None or not (training and self._in_trainer):
            return None
        return self.trainer.fit_loop.epoch_loop.batch_progress.current.ready

    def _worker_count(self) -> int:
        if self._workers is not None:
            return self._workers
        return max(0, min(_MOST_WORKERS, usable_cores() // (self.trainer.num_devices if self.trainer else 1) - 1))

    def _note(self, training: bool, made: Made) -> None:
        for problem in made.problems[: max(0, _SHOWN - self._shown)]:
            warnings.warn(f"Skipped {problem}", stacklevel=1)
        self._shown += len(made.problems)
        if training:
            self._unsettled.update(made.counts)
        self._drift = made.drift if self._in_trainer else 0  # Only a Trainer adds up those of all ranks.
        if made.error is not None:
            self._attempt.error = OptimusError(made.error)
        if not self._in_trainer:
            self._settle()

    def _settle(self) -> None:
        (attempt, self._attempt), own = (self._attempt, Attempt()), [self._unsettled.pop(name, 0) for name in COUNTS]
        drift, self._drift = self._drift, 0
        if self.trainer is not None and self._in_trainer and self.trainer.world_size > 1:
            timeout: timedelta | None = internals.timeout.get(self.trainer.strategy)
            totals, world = torch.tensor([*own, drift, attempt.error is not None], device="cpu"), host_world(timeout)
            dist.all_reduce(totals, group=world)
            if totals[-1]:
                attempt.settle(world)
            drift = int(totals[-2])
            own = (totals[:-2] * self._ranks // world.size()).tolist()  # a replica's ranks may load the same batches
        attempt.raise_any([])
        if drift:
            raise OptimusError(_MISDEALT)
        self.counts.update(dict(zip(COUNTS, own, strict=True)))

    def _close(self) -> None:
        for loader in self._loaders:
            loader.close()


def _check_same_data(saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Refuse to resume on data with another order. Other text in as many rows keeps the order, so it only warns."""
    if saved.get("version") != VERSION:
        cause = f"The checkpoint's data state has version {saved.get('version')}, not {VERSION}."
        raise OptimusError(f"{cause} Upgrade optimus-lightning.")
    for key, remedy in _REMEDIES.items():
        if saved[key] != now[key]:
            raise OptimusError(
                f"The checkpoint's data had {key}={saved[key]}, but this run's has {key}={now[key]}, so resuming "
                f"would repeat some rows and miss others. {remedy}. Or export the checkpoint, and start a new run "
                "with that folder as the model."
            )
    if saved["digest"] != now["digest"]:
        warnings.warn(
            "The training data has changed since the checkpoint, but has as many rows. The run goes on by row number, "
            "so if rows have moved, some are repeated and others missed.",
            stacklevel=1,
        )
