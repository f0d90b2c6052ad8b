"""The DataModule that turns a user's conversations into batches for a multimodal model."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import LightningDataModule
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus
from lightning.pytorch.utilities import rank_zero_info

from optimus_lightning import internals
from optimus_lightning.data import survey
from optimus_lightning.data.batches import COUNTS, SKIPPING, Batches, Made, Order
from optimus_lightning.data.boxes import with_boxes
from optimus_lightning.data.encoding import PACKABLE, padded, prompt_of
from optimus_lightning.data.faults import naming
from optimus_lightning.data.feed import Feed
from optimus_lightning.data.loader import Loader, Share, Supply, locally, usable_cores
from optimus_lightning.data.manifest import Manifest, Reading, check_files, listed
from optimus_lightning.data.processors import IMAGE_SIZE, describe_processor, load_processor
from optimus_lightning.data.settings import Settings, check_options, checked_weights
from optimus_lightning.data.sizes import Sizer
from optimus_lightning.data.sources import digest, fingerprint, hold_out
from optimus_lightning.data.wire import KEY_FILE
from optimus_lightning.distributed.consensus import Attempt, gather_objects
from optimus_lightning.distributed.groups import host_world
from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.mix import Size
from optimus_lightning.strategy.resuming import KeepPlace
from optimus_lightning.strategy.signals import Signals

_SHOWN = 5  # skipped samples that a rank warns of
_MOST_WORKERS = 4
_SAMPLED = 32  # batches, whose sizes stand for the data's
_MEASURED = 1000  # rows, whose lengths stand for the data's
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
    """Conversations with images, audio or video, as batches for ``model(**batch)`` with labels on the answers.

    Args:
        path: What ``read_manifest`` opens, a ``datasets.Dataset``, a list of rows, or several.
        processor: The model's Hub name or folder, or its processor, which is then used as it is.
        image_size: With a name or folder, images are scaled down to about this many pixels a side. None leaves that to
            the processor.
        batch_size: Samples for each device.
        weights: Each source's share of an epoch. By default, every row is used once.
        val_path: Validation data, given as ``path`` is.
        val_size: Otherwise, the number or share of rows to hold out. By default 5%, and at most 256.
        max_length: The most tokens in a row, those of media included.
        too_long: Whether to ``"truncate"`` a longer sample, between items, or to ``"skip"`` it.
        bad_rows: Whether to ``"raise"`` on every rank at a bad row or file, or to ``"skip"`` it.
        last_turn_only: Whether only a conversation's last answer is trained on.
        boxes: What a ``bbox_2d`` or ``point_2d`` in a text is: ``"pixels"`` of the image's file, or to ``"keep"``.
            ``"auto"`` takes it for pixels if the model's own boxes are.
        video_fps, video_frames: The frames that are taken from each second of a video, and the most from all of it.
        packing: Whether a batch's samples share rows.
        balance: Whether a step's samples are dealt to the ranks by cost.
        seed: Of the order.
        workers: Processes that make batches for each rank. By default, one for each core that it can spare, up to 4.
        producers: The ``host:port`` of each ``optimus preprocess`` that makes the training batches instead.
        producer_key: The file with their key.
        prefetch: The batches that a rank orders ahead from producers, or a whole step's if that is more.
        producer_timeout: The seconds to wait for a producer.
        media_root, allow_urls, encoding, columns: As in ``read_manifest``.

    Attributes:
        counts: Over all ranks, this run's training ``samples``, those skipped as ``bad`` or ``too_long``, those
            ``truncated``, and their ``dropped_items``.
        kinds: The kinds of media that the rows have, once ``setup`` has run.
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
        last_turn_only: bool = False,
        boxes: Literal["auto", "pixels", "keep"] = "auto",
        video_fps: float = 2,
        video_frames: int = 8,
        packing: bool = False,
        balance: bool = True,
        seed: int = 0,
        workers: int | None = None,
        producers: str | Sequence[str] | None = None,
        producer_key: str | os.PathLike[str] = KEY_FILE,
        prefetch: int = 8,
        producer_timeout: float = 120,
        media_root: str | os.PathLike[str] | None = None,
        allow_urls: bool = False,
        encoding: str | None = None,
        columns: Mapping[str, str] | str | None = None,
    ) -> None:
        super().__init__()
        if path is None or processor is None:
            raise OptimusError("The data needs a path and a processor: data.path=FILE and model.name=NAME in a config.")
        paths, val_paths = listed(path), [] if val_path is None else listed(val_path)
        shares = None if weights is None else checked_weights(weights, len(paths))
        turns = last_turn_only, boxes, video_fps, video_frames
        settings = Settings(batch_size, max_length, too_long, bad_rows, packing, balance, shares, seed, *turns)
        check_options(workers, val_size, bool(val_paths))
        self._workers = workers
        named = isinstance(processor, str | os.PathLike)
        if not named and image_size not in (None, IMAGE_SIZE):
            raise OptimusError("A processor object is used as it is. Set its image size, or pass the model's name.")

        self._sources = sources = Manifest([*paths, *val_paths], Reading(media_root, allow_urls, encoding, columns))
        if not all(sources.spans):
            raise OptimusError(f"{sources.names[sources.spans.index(range(0))]} has no rows.")
        pools = [np.arange(span.start, span.stop) for span in sources.spans]
        self._rows = [len(pool) for pool in pools[: len(paths)]]
        if val_paths:
            pools, self._held_out = pools[: len(paths)], np.concatenate(pools[len(paths) :])
        else:
            pools, self._held_out = hold_out(pools, val_size)
        self.processor = load_processor(processor, image_size) if named else processor
        if packing and type(self.processor).__name__.removesuffix("Processor") not in PACKABLE:
            raise OptimusError(f"packing works for the processors of {', '.join(PACKABLE)}. Turn it off.")
        self._sizer = Sizer(self.processor, settings)
        self._train = Batches(self._sources, pools, self._sizer, settings, shuffle=True)
        self._val = Batches(self._sources, [self._held_out], self._sizer, replace(settings, balance=False), False)
        self._preview = survey.preview(*self._train.first_usable(), self.processor)
        self._feed = Feed(producers, producer_key, prefetch, producer_timeout, self._identity) if producers else None
        self.kinds: set[str] | None = None
        self.counts: Counter[str] = Counter()
        self._loaders: list[Loader] = []
        self._unsettled: Counter[str] = Counter()
        self._attempt, self._ranks, self._shown, self._drift = Attempt(), 1, 0, 0

    @cached_property
    def _described(self) -> list[str]:
        return list(map(partial(fingerprint, self._sources), self._sources.names, self._sources.spans))

    @cached_property
    def _identity(self) -> dict[str, Any]:
        """All that decides the training batches."""
        data = {"path": self._described, "val_size": len(self._held_out), "columns": self._sources.reading.columns}
        model = describe_processor(self._sizer.processor) | {"model's config": digest(self._sizer.shares)}
        return data | asdict(self._train.settings) | model

    def setup(self, stage: str) -> None:
        self._unsettled.clear()
        self._attempt, self._drift = Attempt(), 0
        self._survey()
        if stage != "fit":
            return
        self.counts.clear()
        if self.trainer is not None:
            KeepPlace.attach(self.trainer)
        with self._attempt.guard():
            self.state_dict()  # takes the digest before a file can change under the run
            if self._feed is not None:
                self._feed.meet()
        self._settle()

    def _survey(self) -> None:
        """Read every row, a share on each rank, so that a bad one stops the run before step 1. Say what they hold."""
        if self.kinds is not None:
            return
        world, sources, checks_all = self._world(), self._sources, self._train.settings.bad_rows == "raise"
        rank, ranks = (0, 1) if world is None else (world.rank(), world.size())
        counts, lines = [Counter[survey.Trait]() for _ in sources.spans], []
        if checks_all and len(sources) > 100 * _MEASURED:
            rank_zero_info(f"Checking {len(sources):,} rows and their files. data.bad_rows=skip starts without that.")
        with self._attempt.guard():
            for rows, found in zip(sources.spans, counts, strict=True):
                step = 1 if checks_all else len(rows) // (10 * _MEASURED) + 1
                for row in rows[len(rows) * rank // ranks : len(rows) * (rank + 1) // ranks : step]:
                    with self._unless_skipped():
                        found.update(survey.traits(check_files(sources[row])))
            lines = [self._lengths()] if rank == 0 and self._in_trainer else []
        self._settle()
        if world is not None:
            counts = [sum(each, Counter()) for each in zip(*gather_objects(counts, world), strict=True)]
        lines += [line for each in zip(sources.names, counts, strict=True) for line in survey.notes(*each)]
        self.kinds = set(survey.values(sum(counts, Counter()), "has"))
        if "video" in self.kinds:  # An export then picks frames as training did.
            self.processor = self._sizer.processor
        if self._in_trainer:
            rank_zero_info("\n".join([*self._preview, *lines]))

    def _lengths(self) -> str:
        """A line with the share of the training rows that are too long, from an even selection."""
        rows, settings, long = np.concatenate(self._train.pools), self._train.settings, []
        for row in rows[:: -(-len(rows) // _MEASURED)].tolist():
            with self._unless_skipped():
                with naming((sample := self._sources[row]).origin, ValueError):
                    sample = with_boxes(sample, self.processor, settings.boxes)
                long.append(self._sizer.is_too_long(sample))
        share = f"{sum(long):,} of {len(long):,} measured rows ({sum(long) / max(len(long), 1):.1%})"
        fate = "left out" if settings.too_long == "skip" else "cut or left out"
        return f"{share} are too long, and are {fate} (data.max_length={settings.max_length})."

    @contextmanager
    def _unless_skipped(self) -> Iterator[None]:
        try:
            yield
        except OptimusError as error:
            if self._train.settings.bad_rows == "raise":
                raise OptimusError(f"{error} {SKIPPING}") from error

    def val_prompts(self, count: int) -> list[tuple[dict[str, Any], list[int]]]:
        """The first held-out samples, each as the inputs of ``generate`` and the tokens of its last answer."""
        found = []
        for row in self._held_out[:count].tolist():
            with suppress(OptimusError):  # Validation reports it.
                if (encoded := self._val.encode(self._sources[row])).length:
                    prompt, answer = prompt_of(encoded)
                    batch = padded([prompt], self.processor)
                    found.append(({key: value for key, value in batch.items() if key != "labels"}, answer.tolist()))
        return found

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
        self._survey()
        return self._loader(self._train, self._feed.supply if self._feed else None)

    def sample_sizes(self) -> list[list[Size]]:
        """The size of each row of some training batches, for which the strategy plans. Nothing is decoded."""
        return self._train.foresee(Order(0, -1, 0, 1, _SAMPLED))

    def val_dataloader(self) -> Loader | list[Loader]:
        return self._loader(self._val, None) if len(self._held_out) else []

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Save and stop all ranks if one has met a bad row. Every rank calls this hook for every batch."""
        assert self.trainer is not None
        try:
            self._settle()
        except OptimusError as error:
            trainer = self.trainer
            if trainer.state.fn != TrainerFn.FITTING or not trainer.global_step or not trainer.checkpoint_callback:
                raise
            # Lightning has noted that this batch ends the epoch, but it is not trained on.
            trainer.fit_loop.epoch_loop.batch_progress.is_last_batch &= not trainer.training
            raise OptimusError(f"{error} Step {trainer.global_step} is saved as {Signals(trainer).save()}.") from None
        return self.trainer.lightning_module.on_before_batch_transfer(batch, dataloader_idx)

    def teardown(self, stage: str) -> None:
        self._close()
        if stage == "fit" and any(self.counts[name] for name in COUNTS[1:]):
            rank_zero_info(
                "Trained on {samples} samples, of which {truncated} were truncated and lost {dropped_items} media "
                "items. Skipped {bad} bad and {too_long} too long ones.".format_map(self.counts)
            )

    def on_exception(self, exception: BaseException) -> None:
        self._close()

    @property
    def _in_trainer(self) -> bool:
        return self.trainer is not None and self.trainer.state.status == TrainerStatus.RUNNING

    def _loader(self, batches: Batches, supply: Supply | None) -> Loader:
        trainer, training, share = self.trainer, batches is self._train, None
        if trainer is not None and self._in_trainer:  # The strategy's answer depends on the Trainer's stage.
            place = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
            share = Share(place["rank"], place["num_replicas"], trainer.accumulate_grad_batches if training else 1)
            self._ranks = share.ranks if training else self._ranks
        spare = max(0, min(_MOST_WORKERS, usable_cores() // (trainer.num_devices if trainer else 1) - 1))
        supply = supply or partial(locally, spare if self._workers is None else self._workers)
        self._loaders.append(Loader(batches, supply, share, partial(self._note, training)))
        return self._loaders[-1]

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

    def _world(self) -> dist.ProcessGroup | None:
        if self.trainer is None or not self._in_trainer or self.trainer.world_size == 1:
            return None
        return host_world(internals.timeout.get(self.trainer.strategy))

    def _settle(self) -> None:
        (attempt, self._attempt), own = (self._attempt, Attempt()), [self._unsettled.pop(name, 0) for name in COUNTS]
        drift, self._drift = self._drift, 0
        if (world := self._world()) is not None:
            totals = torch.tensor([*own, drift, attempt.error is not None], device="cpu")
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
