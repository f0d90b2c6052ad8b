"""What a run shows between its plan and its summary: one progress bar, and none of the libraries' banners."""

import logging
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ProgressBar
from rich import get_console
from rich.markup import escape
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TimeElapsedColumn, TimeRemainingColumn

# Lightning has no setting for these. A log level would also hide the plan, and messages about resuming and signals.
_BANNERS = re.compile(
    r"[GT]PU available|💡 Tip|Initializing distributed|-+\ndistributed_backend|LOCAL_RANK: "
    r"|`Trainer.fit` stopped: `max_"
)
_LOGGERS = ["lightning.pytorch.utilities.rank_zero", "lightning.pytorch.accelerators.cuda"]
_LOGGERS += ["lightning.fabric.utilities.distributed"]
# Calls of deprecated torch functions inside Lightning 2.6 and torchdata 0.11, which no argument of ours avoids.
_DEPRECATIONS = (r"`isinstance\(treespec, LeafSpec\)` is deprecated", "'set_vital' is deprecated")


@contextmanager
def without_banners() -> Iterator[None]:
    """Hide the libraries' messages that come in every run and that a user can do nothing about. All others show."""

    def is_news(record: logging.LogRecord) -> bool:
        return not _BANNERS.match(record.getMessage())

    with warnings.catch_warnings(), ExitStack() as stack:
        for message in _DEPRECATIONS:
            warnings.filterwarnings("ignore", message)
        for logger in map(logging.getLogger, _LOGGERS):
            logger.addFilter(is_news)
            stack.callback(logger.removeFilter, is_news)
        yield


class StepBar(ProgressBar):
    """One bar over all optimizer steps of a fit. A terminal also shows each validation while it runs.

    Lightning's own bar counts an epoch's batches, leaves one behind for each validation, and ends after the summary.
    """

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: Progress | None = None

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def _add_task(self, name: str, total: float, done: int = 0) -> TaskID:
        if self._bar is None:
            times, metrics = (TimeElapsedColumn(), TimeRemainingColumn()), "{task.fields[metrics]}"
            self._bar = Progress("{task.description}", BarColumn(20), MofNCompleteColumn(), *times, metrics)
            self._bar.start()
        return self._bar.add_task(name, total=total if 0 < total < math.inf else None, completed=done, metrics="")

    def _stop(self, *args: Any, **kwargs: Any) -> None:
        if self._bar is not None:
            self._bar.stop()
        self._bar = None

    on_train_end = on_exception = _stop

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._enabled:
            self._training = self._add_task("Training", trainer.estimated_stepping_batches, trainer.global_step)

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        if self._bar is not None:
            metrics = " ".join(f"{name} {value:.3f}" for name, value in trainer.progress_bar_metrics.items())
            self._bar.update(self._training, completed=trainer.global_step, metrics=escape(metrics))

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._bar is not None or (self._enabled and get_console().is_terminal):
            batches = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
            self._validating = self._add_task("Validating", sum(batches))

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if self._bar is not None:
            self._bar.advance(self._validating)

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._bar is not None:
            self._bar.remove_task(self._validating)
            if not self._bar.tasks:
                self._stop()
