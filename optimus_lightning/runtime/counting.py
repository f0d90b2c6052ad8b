"""Adds up the model FLOPs of one rank's tasks in one step."""

from collections.abc import Sequence
from math import prod
from typing import Any

from optimus_lightning.model.flops import FlopCounter, FlopLedger
from optimus_lightning.model.packing import Packed
from optimus_lightning.runtime.tools import Tools
from optimus_lightning.runtime.window import Shared
from optimus_lightning.schedule.graph import Task


class Count:
    """Without ``tools.ledgers`` it counts nothing."""

    def __init__(self, tools: Tools, window: Sequence[Shared]) -> None:
        self._tools, self._window = tools, window
        self._entries: list[tuple[FlopLedger, Any, tuple[float, ...]]] = []

    def counter(self, task: Task, inputs: list[Packed]) -> FlopCounter | None:
        """For a forward and its backward, if their shapes have yet to be counted."""
        ledger, shapes = self._ledger(task, inputs)
        lanes = self._tools.stand_ins.lanes.get(task.kind.module)
        return FlopCounter(not lanes or not lanes.lane) if ledger and ledger.wants(shapes) else None

    def add(self, task: Task, inputs: list[Packed], hidden_shape: Sequence[int], counter: FlopCounter | None) -> None:
        ledger, shapes = self._ledger(task, inputs)
        if ledger is None:
            return
        features: tuple[float, ...]
        if task.piece is None:
            *rows, length = hidden_shape[:-1] or (1,)
            given = sum(tensor.numel() for packed in inputs for tensor in packed.tensors)
            features = (1.0, prod(rows) * length, prod(rows) * length**2, given)
        else:
            piece = self._window[task.microbatch].size.piece(task.piece)
            features = (1.0, piece.tokens, piece.tokens**2 / (piece.stop - piece.start), piece.stop - piece.start)
        if counter is not None:
            ledger.record(shapes, features, counter.flops)
        self._entries.append((ledger, shapes, features))

    def total(self) -> float:
        return sum(ledger.flops(shapes, features) for ledger, shapes, features in self._entries)

    def _ledger(self, task: Task, inputs: list[Packed]) -> tuple[FlopLedger | None, Any]:
        """The ledger of the tasks that run the same operations as this one, and this one's shapes."""
        if self._tools.ledgers is None:
            return None, None
        microbatch, tensors = self._window[task.microbatch], [t for packed in inputs for t in packed.tensors]
        key = (task.kind, microbatch.weight > 0, any(tensor.requires_grad for tensor in tensors))
        shapes = (*(tensor.shape for tensor in tensors), *(microbatch.skeleton.shapes() if task.piece is None else ()))
        return self._tools.ledgers.setdefault(key, FlopLedger()), shapes
