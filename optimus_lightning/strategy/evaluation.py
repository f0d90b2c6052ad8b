"""Validation, testing and prediction, on lent weights or through the pipeline."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch.utilities import rank_zero_info
from typing_extensions import override

from optimus_lightning.model.seeding import mix
from optimus_lightning.runtime.step import Step
from optimus_lightning.strategy.base import EngineStrategy
from optimus_lightning.strategy.logs import Logs


class Evaluating(EngineStrategy):
    _pipelined = False
    _lent: ExitStack | None = None
    _serving = False  # whether a pipelined evaluation is under way on some rank
    _rounds = 0
    _awaited = False  # whether other ranks count on this one for an evaluation that it has not started

    def _start_evaluation(self) -> None:
        self._awaited = False
        self._engine.gradients.await_weights()
        self._engine.residency.share_buffers()
        if self._pipelined:
            self._serving, self._rounds = True, 0
        else:
            self._lent = ExitStack()
            self._lent.enter_context(self._engine.residency.gathered(self.root_device))

    def _end_evaluation(self) -> None:
        self._serve_others()
        self._return_weights()
        self._profiler = None  # an evaluation is no part of a training step

    def _return_weights(self) -> None:
        if self._lent is not None:
            self._lent.close()
        self._lent, self._serving = None, False

    def _join_if_awaited(self) -> None:
        """Lightning skips the whole loop on a rank that has no batches, but the others need its weights."""
        if self._awaited:
            self._module.eval()
            self._start_evaluation()
            self._end_evaluation()

    on_validation_start = on_test_start = on_predict_start = _start_evaluation
    on_validation_end = on_test_end = on_predict_end = _end_evaluation

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(partial(super().validation_step, *args, **kwargs), args)

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(partial(super().test_step, *args, **kwargs), args)

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(partial(super().predict_step, *args, **kwargs), args)

    def _evaluate(self, function: Callable[[], Any], args: tuple[Any, ...]) -> Any:
        if not self._pipelined:
            return function()
        trainer, logs = self._module.trainer, Logs(self._module)
        seed = mix(self._seed, trainer.global_step, self.global_rank, self._rounds)
        with logs.recording():
            _, step = self._round(lambda: Step(self._engine.tools, function, args[0], seed, trains=False))
        assert step is not None
        logs.replay(logs.take(step), step.batch)
        if trainer._active_loop.batch_progress.is_last_batch:  # type: ignore[union-attr]
            self._serve_others()
        return step.output

    def _serve_others(self) -> None:
        """Stay a stage of the pipeline until no rank has batches left."""
        while self._serving:
            self._serving, _ = self._round(None)

    def _round(self, make_step: Callable[[], Step] | None) -> tuple[bool, Step | None]:
        self._rounds += 1
        served, step, notices = self._engine.evaluate(make_step)
        for line in notices:
            rank_zero_info(f"Optimus: {line}")
        return served, step
