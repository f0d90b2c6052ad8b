"""``FineTune``'s learning-rate schedule."""

import math
from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

SCHEDULES = ("cosine", "linear", "constant")


def make_scheduler(optimizer: Optimizer, schedule: str, warmup: float, trainer: Any) -> LambdaLR:
    """A scheduler that ends with the fit. ``warmup`` is a number of steps, or their share if it is below 1."""
    steps = int(trainer.estimated_stepping_batches)
    if warmup >= steps > 0:
        rank_zero_warn(f"The run has {steps} steps, so with warmup={warmup} it never reaches its learning rate.")
    scheduler = LambdaLR(optimizer, partial(_factor, schedule, warmup, steps))
    if trainer.ckpt_path:
        trainer.callbacks = [*trainer.callbacks, _Resumed(scheduler, schedule, warmup)]
    return scheduler


def _factor(schedule: str, warmup: float, steps: int, step: int) -> float:
    if step < (rising := int(warmup if warmup >= 1 else warmup * steps)):
        return step / rising
    done = min((step - rising) / max(1, steps - rising), 1)
    return {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}[schedule]


class _Resumed(pl.Callback):
    """Fits the schedule to the steps that are left. Lightning's estimate takes past epochs for as long as today's."""

    def __init__(self, scheduler: LambdaLR, schedule: str, warmup: float) -> None:
        self._scheduler: LambdaLR | None = scheduler
        self._factor = partial(_factor, schedule, warmup)

    def on_train_batch_start(self, trainer: Any, pl_module: pl.LightningModule, batch: Any, batch_idx: int) -> None:
        scheduler, self._scheduler = self._scheduler, None
        batches, window = trainer.num_training_batches, trainer.accumulate_grad_batches
        if scheduler is None:
            return
        steps = trainer.max_steps
        if trainer.max_epochs != -1 and math.isfinite(batches):
            later = (trainer.max_epochs - trainer.current_epoch - 1) * math.ceil(batches / window)
            by_epochs = trainer.global_step + math.ceil((batches - batch_idx) / window) + later
            steps = by_epochs if steps == -1 else min(steps, by_epochs)
        scheduler.lr_lambdas = [partial(self._factor, steps)] * len(scheduler.lr_lambdas)
        for group in scheduler.optimizer.param_groups:
            group["lr"] = group["initial_lr"] * self._factor(steps, scheduler.last_epoch)
