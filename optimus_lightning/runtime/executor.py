"""Walks one rank's program."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from itertools import pairwise, zip_longest

import torch
import torch.distributed as dist

from optimus_lightning import internals
from optimus_lightning.distributed.consensus import Attempt
from optimus_lightning.distributed.transport import Transport
from optimus_lightning.model.trees import Packed, pack
from optimus_lightning.runtime.messages import is_empty
from optimus_lightning.runtime.worker import Worker
from optimus_lightning.schedule.actions import Action, Op
from optimus_lightning.schedule.graph import Graph
from optimus_lightning.schedule.lowering import Program

Key = tuple[int, int]  # a value's producer and consumer
Summing = Callable[[], AbstractContextManager[None]]

_log = logging.getLogger("optimus_lightning.actions")


class Executor:
    """Runs the actions of one round. After an error on any stage it still goes to the end, without computing.

    So every message is matched, and all ranks get to the exchange in which they learn the cause. Tensor-parallel ranks
    wait for each other in the middle of tasks, so there an error is raised at once, and the watchdog passes it on.
    So is an error that ruins the device's context.
    """

    def __init__(self, graph: Graph, transport: Transport, attempt: Attempt) -> None:
        self._graph, self._transport, self._attempt = graph, transport, attempt
        self._mailbox: dict[Key, Packed | None] = {}
        self._remote: dict[Key, list[int]] = {}  # the ranks from which a value, or a term of it, is on its way
        self._uses: Counter[Key] = Counter()
        self._begun: set[int] = set()
        self._around: dict[int, Summing] = {}
        self._failed = attempt.error is not None

    def execute(self, program: Program, worker: Worker, start_sums: Callable[[], None], summing: Summing) -> None:
        """``summing`` surrounds the LLM's last task if the sum comes right after it, and so may as well start in it."""
        before_sum = (action for action, following in pairwise(program) if following.op is Op.REDUCE_GRAD)
        last = (action.task for action in before_sum if action.op is Op.RUN and self._graph.is_llm(action.task.number))
        self._around = {task.number: summing for task in last}
        for op, task, _, message in program:
            if op is Op.RUN:
                self._uses.update((producer, task.number) for producer in self._graph.needs[task.number])
            elif op is Op.SEND and message is not None:
                self._uses[message[:2]] += 1
        observed = _log.isEnabledFor(logging.DEBUG) or internals.is_profiling()
        for action in program:
            if observed:
                _log.debug("rank %d: %r", dist.get_rank(), action)
                with torch.profiler.record_function(repr(action)):
                    self._take_action(action, worker, start_sums)
            else:
                self._take_action(action, worker, start_sums)

    def _take_action(self, action: Action, worker: Worker, start_sums: Callable[[], None]) -> None:
        op, task = action.op, action.task.number
        if op is Op.RUN:
            self._compute(task, worker, [] if task in self._begun else self._inputs(task))
        elif action.message is not None:
            self._transfer(op, action.message[:2], *action.message[2:])
        elif op is Op.REDUCE_GRAD:
            start_sums()
        elif self._failed:
            return
        elif op is Op.BEGIN:
            self._begun.add(task)
            worker.begin(task, self._inputs(task))  # type: ignore[arg-type]
        elif op is Op.ADVANCE:
            worker.advance(task, action.amount)
        else:
            with self._attempt.guard():
                worker.backward_weight(task, action.amount)
            self._failed = self._attempt.error is not None

    def _inputs(self, task: int) -> list[Packed | None]:
        return [self._take((producer, task)) for producer in self._graph.needs[task]]

    def _compute(self, task: int, worker: Worker, inputs: list[Packed | None]) -> None:
        self._failed = self._failed or any(packed is None for packed in inputs)
        if self._failed:
            return
        with self._attempt.guard(), self._around.get(task, nullcontext)():
            results = worker.run(task, inputs)  # type: ignore[arg-type]
            for taker, result in zip(self._graph.takers(task), results, strict=False):
                self._mailbox[task, taker] = result
        if self._attempt.error is not None:
            self._failed = True
            worker.drop()
            if self._graph.tp_size > 1 or isinstance(self._attempt.error, torch.AcceleratorError):
                raise self._attempt.error

    def _transfer(self, op: Op, key: Key, source: int, target: int) -> None:
        if op is Op.RECV:
            with self._awaiting(source, "finish", key):
                self._transport.receive((key, source), source)
            self._remote.setdefault(key, []).append(source)
        elif op is Op.SEND:
            value = self._use(key)
            with self._awaiting(target, "receive", key):
                self._transport.send((key, target), target, value)
        else:
            with self._awaiting(target, "receive", key):
                self._transport.release((key, target))

    def _take(self, key: Key) -> Packed | None:
        self._collect(key)
        return self._use(key)

    def _use(self, key: Key) -> Packed | None:
        self._uses[key] -= 1
        return self._mailbox.get(key) if self._uses[key] > 0 else self._mailbox.pop(key, None)

    def _collect(self, key: Key) -> None:
        """Wait for a value. From several tensor-parallel ranks, it is the one result or the sum of their gradients."""
        terms = []
        for source in sorted(self._remote.pop(key, ())):
            with self._awaiting(source, "finish", key):
                terms.append(self._transport.take((key, source)))
        if terms:
            own = [self._mailbox[key]] if key in self._mailbox else []
            self._mailbox[key] = None if None in terms else reduce(_add, [*own, *terms])  # type: ignore[arg-type]

    def _awaiting(self, rank: int, verb: str, key: Key) -> AbstractContextManager[None]:
        return self._transport.awaiting(rank, lambda: f"{verb} {self._graph.tasks[key[0]]}")


def _add(ours: Packed, theirs: Packed) -> Packed:
    if is_empty(ours) or is_empty(theirs):
        return theirs if is_empty(ours) else ours
    pairs = zip_longest(ours.unpack(), theirs.unpack())
    return pack([b if a is None else a if b is None else a + b for a, b in pairs])
