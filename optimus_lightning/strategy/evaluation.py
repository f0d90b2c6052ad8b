"""Validation, testing and prediction, on lent weights or through the pipeline."""

from contextlib import ExitStack
from typing import Any

from lightning.pytorch.trainer.states import RunningStage
from typing_extensions import override

from optimus_lightning.model.seeding import mix
from optimus_lightning.runtime.window import Loaded
from optimus_lightning.strategy.base import EngineStrategy
from optimus_lightning.strategy.evaluation_step import EvaluationStep


class Evaluating(EngineStrategy):
    _pipelined = False
    _lent: ExitStack | None = None
    _step: EvaluationStep | None = None
    _rounds = 0
    _awaited = False  # whether other ranks count on this one for an evaluation that it has not started

    def _start_evaluation(self) -> None:
        self._awaited = False
        self._engine.gradients.await_weights()
        self._engine.residency.share_buffers()
        if self._pipelined:
            self._step = EvaluationStep(self._module, self.precision_plugin, self._engine.tools.stand_ins)
            self._rounds = 0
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
        self._lent = self._step = None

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
        return self._pipeline(args) if self._pipelined else super().validation_step(*args, **kwargs)

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._pipeline(args) if self._pipelined else super().test_step(*args, **kwargs)

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._pipeline(args) if self._pipelined else super().predict_step(*args, **kwargs)

    def _pipeline(self, args: tuple[Any, ...]) -> Any:
        """Each rank's batch goes through the pipeline whole, and what the step did with it comes back to that rank."""
        assert self._step is not None
        _, effects = self._round([Loaded(args[0], args[1:], samples=1, weight=0.0, batch=None)])
        output = self._step.apply(effects)
        trainer = self._module.trainer
        if trainer._active_loop.batch_progress.is_last_batch:  # type: ignore[union-attr]
            self._serve_others()
        return output

    def _serve_others(self) -> None:
        """Stay a stage of the pipeline until no rank has batches left."""
        while self._step is not None:
            if not self._round([])[0]:
                self._step = None

    def _round(self, loaded: list[Loaded]) -> tuple[int, list[Any]]:
        assert self._step is not None
        trainer = self._module.trainer
        names = {RunningStage.TESTING: "test", RunningStage.PREDICTING: "predict"}
        self._step.hook = f"{names.get(trainer.state.stage, 'validation')}_step"  # type: ignore[arg-type]
        self._rounds += 1
        with self._step.recording():
            return self._engine.evaluate(loaded, self._step, mix(self._seed, trainer.global_step, self._rounds))
