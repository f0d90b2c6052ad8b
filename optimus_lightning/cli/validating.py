"""Validates every so many optimizer steps. Lightning's own interval counts batches, and so can split a step."""

import sys
from typing import Any

import lightning.pytorch as pl


class ValidateEvery(pl.Callback):
    """Validates after every ``steps`` optimizer steps, and at the end of each epoch."""

    def __init__(self, steps: int) -> None:
        self._steps = steps

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        ends_epoch = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        ends_step = (batch_idx + 1) % trainer.accumulate_grad_batches == 0
        due = ends_epoch or (ends_step and (trainer.global_step + 1) % self._steps == 0)
        trainer.val_check_batch = 1 if due else sys.maxsize
