"""Makes a resumed run go on with the samples that it has not trained on, or refuses it."""

import warnings
from collections.abc import Mapping
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.trainer.states import TrainerFn
from typing_extensions import override

from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.strategy.position import Position, describe_loading
from optimus_lightning.strategy.resuming import OURS, Resuming

VERSION = 1  # of the DataModule's state
_PLACE = "optimus_place_1"  # its key in a checkpoint, with its version
_REMEDIES = {
    "rows": "Restore the data as it was, and leave bad rows out with data.bad_rows=skip",
    "held_out": "Use that run's data.val_size and data.val_path",
    "weights": "Use that run's data.weights",
    "seed": "Use that run's seed",
}


def check_same_data(saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Both are states of the DataModule. Other text in as many rows leaves the order as it was, so it only warns."""
    if saved.get("version") != VERSION:
        raise OptimusError(
            f"The checkpoint's data state has version {saved.get('version')}, not {VERSION}. Upgrade optimus-lightning."
        )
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


class KeepPlace(pl.Callback):
    """Gives other strategies the resuming of ``OptimusStrategy``.

    Lightning alone ends an epoch that ``max_steps`` cut short, and counts batches whatever their size has become.
    """

    def __init__(self) -> None:
        self._position = Position()

    @classmethod
    def attach(cls, trainer: Any) -> None:
        if not isinstance(trainer.strategy, Resuming) and not any(isinstance(each, cls) for each in trainer.callbacks):
            trainer.callbacks = [*trainer.callbacks, cls()]

    @override
    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[_PLACE] = self._position.shared(trainer) or {"loading": describe_loading(trainer)}

    @override
    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == TrainerFn.FITTING and (loops := checkpoint.get("loops")):
            place = checkpoint.get(_PLACE) or checkpoint.get(OURS, {}).get("position")
            loops["fit_loop"] = self._position.rewind(loops["fit_loop"], checkpoint["global_step"], place, {})

    @override
    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        position, self._position = self._position, Position()
        position.start(trainer)
