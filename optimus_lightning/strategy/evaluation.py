"""Validation, testing and prediction, on lent weights or through the pipeline."""

from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_info

from optimus_lightning import internals
from optimus_lightning.distributed.lending import Lender
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.seeding import mix
from optimus_lightning.runtime.engine import Engine
from optimus_lightning.runtime.step import Step
from optimus_lightning.strategy.logs import Logs


class Evaluation:
    """Runs evaluation steps on the lent model or the pipeline. It is ``awaited`` while other ranks count on it."""

    def __init__(self, engine: Engine, lender: Lender, trainer: pl.Trainer, logs: Logs, manner: str) -> None:
        self._engine, self._lender, self._trainer, self._manner = engine, lender, trainer, manner
        self._pipelined = manner == "pipelined" or (manner == "auto" and not engine.choice.gathers)
        self._serving = False  # whether a pipelined evaluation is under way on some rank
        self._logs, self._rounds = logs, 0
        self.awaited = trainer.state.fn != "fit"

    def start(self) -> None:
        self.awaited = False
        with self._lender.unobserved():
            self._engine.gradients.await_weights()
            self._engine.model_weights.share_buffers()
        if not (self._pipelined or self._lender.fits(self._engine.tools.device)):
            if self._manner == "gathered":
                cause = "evaluation='gathered' needs the whole model on every device, but one lacks the memory."
                raise OptimusError(f"{cause} Use evaluation='pipelined'.")
            self._pipelined = True
        if self._pipelined:
            self._serving, self._rounds = True, 0
        else:
            self._lender.lend(self._engine.tools.device)

    def end(self) -> None:
        self._serve_others()
        with self._lender.closed():
            pass  # which takes the weights back

    def join_if_awaited(self) -> None:
        """Lightning skips the whole loop on a rank that has no batches, but the others need its weights."""
        if self.awaited:
            modes = {module: module.training for module in self._trainer.lightning_module.modules()}
            self._trainer.lightning_module.eval()
            self.start()
            self.end()
            for module, training in modes.items():  # as Lightning's loop would have put them back
                module.training = training

    def step(self, function: Callable[[], Any], batch: Any, seed: int) -> Any:
        if not self._pipelined:
            return function()
        trainer, logs = self._trainer, self._logs
        seed = mix(seed, trainer.global_step, trainer.global_rank, self._rounds)
        with self._lender.closed():
            _, step = self._round(lambda: Step(self._engine.tools, function, batch, seed, trains=False))
            assert step is not None
            logs.replay(logs.take(step), step.batch)
        if internals.active_loop(trainer).batch_progress.is_last_batch:
            self._serve_others()
        return step.output

    def _serve_others(self) -> None:
        """Stay a stage of the pipeline until no rank has batches left."""
        while self._serving:
            with self._lender.closed():
                self._serving, _ = self._round(None)

    def _round(self, make_step: Callable[[], Step] | None) -> tuple[bool, Step | None]:
        self._rounds += 1
        served, step, notices = self._engine.evaluate(make_step)
        for line in notices:
            rank_zero_info(f"Optimus: {line}")
        return served, step
