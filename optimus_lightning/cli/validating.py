"""The callbacks behind ``val_every`` and ``keep_best``."""

import os
import sys
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint


class ValidateEvery(pl.Callback):
    """Validates after every ``steps`` optimizer steps, and at the end of each epoch.

    Lightning's own interval counts batches, and so can split a step.
    """

    def __init__(self, steps: int) -> None:
        self._steps = steps

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        ends_epoch = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        ends_step = (batch_idx + 1) % trainer.accumulate_grad_batches == 0
        due = ends_epoch or (ends_step and (trainer.global_step + 1) % self._steps == 0)
        trainer.val_check_batch = 1 if due else sys.maxsize


class KeepBest(ModelCheckpoint):
    """Remembers its best checkpoint when the run's folder has moved. Lightning would forget it, and write over it."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        path = os.path.join(str(self.dirpath), os.path.basename(state_dict["best_model_path"]))
        if os.path.exists(path) and (score := state_dict["best_model_score"]) is not None:
            paths = {"best_model_path": path, "kth_best_model_path": path, "best_k_models": {path: score}}
            state_dict = state_dict | paths | {"dirpath": self.dirpath}
        super().load_state_dict(state_dict)
