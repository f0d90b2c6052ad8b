"""What the callbacks share: sums over ranks and steps, logging, and the closing summary."""

from collections.abc import Sequence
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from optimus_lightning.errors import OptimusError
from optimus_lightning.strategy.packages import EitherCallback
from optimus_lightning.strategy.run import FinishedStep
from optimus_lightning.strategy.strategy import OptimusStrategy

WARMUP_STEPS = 3  # in which task costs are still being measured


class StrategyCallback(EitherCallback):
    """A callback that only works under our strategy."""

    def _strategy(self, trainer: pl.Trainer) -> OptimusStrategy:
        if not isinstance(trainer.strategy, OptimusStrategy):
            raise OptimusError(
                f"{type(self).__name__} reads the timeline of strategy='optimus', but the Trainer has "
                f"{type(trainer.strategy).__name__}. Remove it from Trainer(callbacks=)."
            )
        return trainer.strategy


class StepCallback(StrategyCallback):
    """Logs shares after each optimizer step, on a GPU a step late, and prints those of the whole fit at its end."""

    def _amounts(self, step: FinishedStep, rank: int) -> Sequence[float]:
        """This rank's amounts in the step, followed by the whole that they are shares of."""
        raise NotImplementedError

    def _values(self, shares: list[float], written: bool) -> dict[str, float]:
        """What to log. ``written`` says whether loggers record this step."""
        raise NotImplementedError

    def _summary(self, shares: list[float]) -> str:
        raise NotImplementedError

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._strategy(trainer)
        self._totals: Tensor | None = None  # the amounts, summed over the ranks and the steps that count
        self._steps = 0
        self._unread: FinishedStep | None = None
        self._overall: dict[str, float] = {}  # the values of the whole fit, once it has ended

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        _ = self._strategy(trainer)._engine  # it raises if the fit runs as under DDP, without a timeline

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (step := self._strategy(trainer)._engine_run.finished) is None:
            return
        if step.profiler.lags:  # reading this step's times would leave the device with nothing to do
            step, self._unread = self._unread, step
        if step is not None:
            for name, value in self._values(self._add(trainer, step), self._written).items():
                pl_module.log(name, value, on_step=True, on_epoch=False)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        step, self._unread = self._unread, None
        if step is not None:
            self._add(trainer, step)

    def _add(self, trainer: pl.Trainer, step: FinishedStep) -> list[float]:
        """Count a step, and return its shares."""
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        self._written = every > 0 and trainer.global_step % every == 0
        sums = torch.tensor(self._amounts(step, trainer.global_rank), dtype=torch.float64, device="cpu")
        dist.all_reduce(sums, group=self._strategy(trainer)._engine.groups.host_world)
        self._totals = sums if self._totals is None or self._steps == WARMUP_STEPS else self._totals + sums
        self._steps += 1
        return _shares(sums)

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._totals is not None:
            steps = self._steps - WARMUP_STEPS if self._steps > WARMUP_STEPS else self._steps
            shares = _shares(self._totals)
            rank_zero_info(f"{self._summary(shares)} over the last {steps} steps")
            self._totals, self._overall = None, self._values(shares, written=False)


def _shares(sums: Tensor) -> list[float]:
    return (sums[:-1] / sums[-1]).tolist()
