"""The callback that draws training steps."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import BytesIO
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch.distributed as dist
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from optimus_lightning.callbacks.base import StrategyCallback
from optimus_lightning.callbacks.gathering import gather_step
from optimus_lightning.distributed.consensus import together
from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.plan import check_count
from optimus_lightning.report.timelines import PICTURES, check_path, render, write_timelines
from optimus_lightning.schedule import timeline
from optimus_lightning.schedule.placement import Placement
from optimus_lightning.strategy.run import FinishedStep

_DEFAULT_STEP = 10  # by then the costs are measured, and FLOP counting has mostly ended
_MOST_RANKS = 64


class Timeline(StrategyCallback):
    """Draws what each rank did in an optimizer step, as a picture, a Perfetto trace and an image in TensorBoard.

    Without ``steps`` and ``every_n_steps`` it draws a fit's tenth step, or the last one of a shorter fit.

    Args:
        dirpath: The folder for the files. By default ``timelines`` in ``trainer.log_dir``.
        steps: The steps to draw. The first one is 1, as ``trainer.global_step`` is after it.
        every_n_steps: Also draw the steps that are multiples of this.
        ranks: The ranks to draw. By default the first balance group, or a part of it if it has more than 64.
        format: The picture's: ``"png"`` or ``"svg"``.
        predicted: Whether to draw the step as the scheduler predicted it, beneath the measured one.
    """

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        *,
        steps: int | Iterable[int] | None = None,
        every_n_steps: int | None = None,
        ranks: int | Iterable[int] | None = None,
        format: str = "png",
        predicted: bool = False,
    ) -> None:
        if not isinstance(dirpath, str | os.PathLike | None):
            raise OptimusError(f"Timeline(dirpath=) takes the path of a folder, not {dirpath!r}.")
        if every_n_steps is not None:
            check_count("Timeline(every_n_steps=)", every_n_steps)
        if format not in PICTURES:
            raise OptimusError(f"Timeline(format=) takes 'png' or 'svg', not {format!r}. The trace is always written.")
        if not isinstance(predicted, bool):
            raise OptimusError(f"Timeline(predicted=) takes True or False, not {predicted!r}.")
        self._dirpath, self._every, self._format, self._predicted = dirpath, every_n_steps, format, predicted
        self._steps, self._ranks = _numbers("steps", steps, least=1), _numbers("ranks", ranks, least=0)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._strategy(trainer)
        if self._ranks and self._ranks[-1] >= trainer.world_size:
            raise OptimusError(
                f"Timeline(ranks=) names rank {self._ranks[-1]}, but the ranks are 0 to {trainer.world_size - 1}."
            )

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._taken, self._drawn = 0, False
        self._latest: FinishedStep | None = None  # in case the fit ends before the default step
        log_dir = trainer.log_dir or trainer.default_root_dir
        self._folder = os.path.join(log_dir, "timelines") if self._dirpath is None else self._dirpath
        with together(self._strategy(trainer)._engine.groups.host_world):
            try:
                if trainer.is_global_zero:
                    check_path(self._path(1, self._format))
            except OptimusError as error:
                raise OptimusError(f"Timeline(dirpath=): {error}") from error

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (step := self._strategy(trainer)._engine_run.finished) is None:
            return
        self._taken += 1
        if self._steps or self._every:
            due = trainer.global_step in self._steps or (self._every and trainer.global_step % self._every == 0)
        else:
            due, self._latest = self._taken == _DEFAULT_STEP, step if self._taken < _DEFAULT_STEP else None
        if due:
            self._draw(trainer, step)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        step, self._latest = self._latest, None
        if step is not None:
            self._draw(trainer, step)
        elif self._taken and not self._drawn:
            rank_zero_warn(
                f"Timeline drew nothing, as this fit took steps {trainer.global_step - self._taken + 1} to "
                f"{trainer.global_step}. Change its steps= or every_n_steps=."
            )

    def _draw(self, trainer: pl.Trainer, step: FinishedStep) -> None:
        strategy, self._drawn = self._strategy(trainer), True
        groups, choice = strategy._engine.groups, strategy._engine.choice
        dist.barrier(groups.host_world)  # a rank that is in an earlier hook may still need the weights of this one
        if found := gather_step(step, self._ranks or default_ranks(choice.placement), groups, self._predicted):
            titles = (f"Step {trainer.global_step}, {choice.schedule}, {kind}" for kind in ("measured", "predicted"))
            self._write(trainer, dict(zip(titles, found, strict=False)))
        # The next step starts afresh on all ranks, or its bubbles would include the drawing.
        dist.barrier(groups.host_world)
        strategy._engine_run.profiler = None

    def _write(self, trainer: pl.Trainer, timelines: Mapping[str, timeline.Timeline]) -> None:
        number, contents = trainer.global_step, {}
        for format in (self._format, "json"):
            with _survived(f"{format} file", number):
                contents[format] = write_timelines(timelines, self._path(number, format))
        if contents:
            rank_zero_info(f"Timeline of step {number}: {', '.join(self._path(number, each) for each in contents)}")
        for logger in trainer.loggers:
            if isinstance(logger, TensorBoardLogger):
                with _survived("TensorBoard image", number):
                    from PIL import Image

                    pixels = np.asarray(Image.open(BytesIO(contents.get("png") or render(timelines, "png"))))
                    logger.experiment.add_image("optimus/timeline", pixels[..., :3], number, dataformats="HWC")

    def _path(self, number: int, format: str) -> str:
        return os.path.join(self._folder, f"step-{number}.{format}")


def default_ranks(placement: Placement) -> Sequence[int]:
    """The first balance group, or if that is too large its first replica, or else one TP rank of each stage."""
    grid = placement.grid
    counts = grid.replica_size * placement.balance_replicas, grid.replica_size
    whole = (range(count) for count in counts if count <= _MOST_RANKS)
    return next(whole, range(0, grid.replica_size, grid.tp))


@contextmanager
def _survived(what: str, number: int) -> Iterator[None]:
    """Log a failure to draw, so that it cannot end the training. A warning might be set to raise."""
    try:
        yield
    except Exception as error:
        logging.getLogger(__name__).warning(f"Timeline skips the {what} of step {number}. {error!r}")


def _numbers(name: str, value: Any, least: int) -> list[int]:
    if value is None:
        return []
    numbers = list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]
    if not numbers:
        raise OptimusError(f"Timeline({name}=) is empty. Name at least one, or leave it out.")
    for number in numbers:
        check_count(f"Each of Timeline({name}=)", number, least)
    return sorted(set(numbers))
