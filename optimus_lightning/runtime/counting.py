"""Adds up the model FLOPs of one rank's steps and tasks in one optimizer step."""

from collections.abc import Hashable
from math import prod
from typing import Any

from optimus_lightning.model.flops import FlopCounter, FlopLedger
from optimus_lightning.runtime.stage import Stage
from optimus_lightning.runtime.step import Step
from optimus_lightning.runtime.tools import Tools
from optimus_lightning.schedule.placement import LLM, STEP


class Count:
    """Without ``tools.ledgers`` it counts nothing."""

    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self._entries: dict[Hashable, tuple[FlopLedger, Hashable, tuple[float, ...]]] = {}

    def counter(self, stage: Stage) -> FlopCounter | None:
        """For a forward and its backward, if their shapes have yet to be counted."""
        if self._tools.ledgers is None:
            return None
        passes = (False, True)[: 1 + stage.job.numerics.grad]
        if not any(self._ledger(stage, backward).wants(_shapes(stage)) for backward in passes):
            return None
        tp_group = self._tools.tp_groups.get(stage.job.part)
        return FlopCounter(tp_group is None or not tp_group.tp_rank, causal=stage.job.part == LLM)

    def add(self, stage: Stage, backward: bool, counter: FlopCounter | None) -> None:
        if self._tools.ledgers is None:
            return
        job, features = stage.job, (1.0, stage.job.tokens, stage.job.tokens**2 / stage.job.units, stage.job.units)
        if job.part == LLM:
            *rows, length = stage.hidden_shape[:-1] or (1,)
            features = (1.0, prod(rows) * length, prod(rows) * length**2, sum(map(prod, _shapes(stage)[1:])))
        work = job.seed, stage.chunk, backward  # a call that is made again has the same seeds, and counts once
        self._add(work, self._ledger(stage, backward), _shapes(stage), features, counter)

    def watch(self, step: Step) -> None:
        """Before the step starts. A batch without tensors shows no shapes, so it is counted while any is."""
        if self._tools.ledgers is not None and self._step_ledger().wants(step.guess.shapes or step):
            step.counter = FlopCounter()
            step.counter.counting = True

    def add_step(self, step: Step) -> None:
        """After its backward."""
        if self._tools.ledgers is not None:
            decoder = [size for call in step.calls if call.part == LLM for size in call.sizes]
            rows, shapes = decoder or [step.guess.columns] * len(step.guess.lengths), step.guess.shapes
            features = (1.0, sum(rows), sum(size**2 for size in rows), sum(map(prod, shapes)))
            self._add(len(self._entries), self._step_ledger(), shapes or tuple(rows), features, step.counter)

    def total(self) -> float:
        return sum(ledger.flops(shapes, features) for ledger, shapes, features in self._entries.values())

    def _add(self, work: Hashable, ledger: FlopLedger, shapes: Hashable, features: tuple, counter: Any) -> None:
        if counter is not None:
            ledger.record(shapes, features, counter.flops)
            counter.flops = 0
        self._entries[work] = ledger, shapes, features

    def _ledger(self, stage: Stage, backward: bool) -> FlopLedger:
        """That of the tasks which run the same operations as this one."""
        assert self._tools.ledgers is not None
        job = stage.job
        key = (job.entry, stage.chunk, backward, job.mode, any(t.requires_grad for t in job.arguments.tensors))
        return self._tools.ledgers.setdefault(key, FlopLedger())

    def _step_ledger(self) -> FlopLedger:
        assert self._tools.ledgers is not None
        return self._tools.ledgers.setdefault(STEP, FlopLedger())


def _shapes(stage: Stage) -> tuple[Any, ...]:
    return (stage.job.tokens, stage.job.units), *(tensor.shape for tensor in stage.job.arguments.tensors)
