"""Walks one rank's program."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import reduce
from itertools import zip_longest

from optimus_lightning.model.packing import Packed, pack
from optimus_lightning.parallel.consensus import Attempt
from optimus_lightning.parallel.transport import Transport
from optimus_lightning.runtime.messages import is_empty
from optimus_lightning.runtime.worker import Worker
from optimus_lightning.schedule.graph import Graph
from optimus_lightning.schedule.transfers import Advance, Begin, Program, Reduce, Transfer

Key = tuple[int, int]  # a value's producer and consumer


class Executor:
    """After an error, here or on another stage, the program still runs to its end, without computing. So every message
    is matched, and all ranks get to the exchange in which they learn the cause. Lanes, however, wait for each other
    in the middle of tasks, so under tensor parallelism an error is raised at once, and the watchdog passes it on.
    """

    def __init__(self, graph: Graph, transport: Transport, attempt: Attempt) -> None:
        self._graph = graph
        self._transport, self._attempt = transport, attempt
        self._mailbox: dict[Key, Packed | None] = {}
        self._remote: dict[Key, list[int]] = {}  # the seats from which a value, or a term of it, is on its way
        self._uses: Counter[Key] = Counter()
        self._failed = attempt.error is not None

    def execute(self, program: Program, worker: Worker, start_sums: Callable[[], None]) -> None:
        for action in program:
            if isinstance(action, int):
                self._uses.update((producer, action) for producer in self._graph.needs[action])
            elif isinstance(action, Transfer) and action.verb == "send":
                self._uses[action.message[:2]] += 1
        guests = set()
        for action in program:
            if isinstance(action, int):
                self._compute(action, worker, [] if action in guests else self._inputs(action))
            elif isinstance(action, Transfer):
                self._transfer(action.verb, action.message[:2], *action.message[2:])
            elif isinstance(action, Reduce):
                start_sums()
            elif self._failed:
                continue
            elif isinstance(action, Begin):
                guests.add(action.task)
                worker.begin(action.task, self._inputs(action.task))  # type: ignore[arg-type]
            elif isinstance(action, Advance):
                worker.advance(*action)
            else:
                with self._attempt.guard():
                    worker.weigh(*action)
                self._failed = self._attempt.error is not None

    def _inputs(self, task: int) -> list[Packed | None]:
        return [self._take((producer, task)) for producer in self._graph.needs[task]]

    def _compute(self, task: int, worker: Worker, inputs: list[Packed | None]) -> None:
        self._failed = self._failed or any(packed is None for packed in inputs)
        if self._failed:
            return
        with self._attempt.guard():
            results = worker.run(task, inputs)  # type: ignore[arg-type]
            # Results go back along the edges on which the other pass's inputs arrive.
            for twin, result in zip(self._graph.needs[task ^ 1], results, strict=False):
                self._mailbox[task, twin ^ 1] = result
        if self._attempt.error is not None:
            self._failed = True
            if self._graph.lanes > 1:
                raise self._attempt.error

    def _transfer(self, verb: str, key: Key, source: int, target: int) -> None:
        if verb == "receive":
            with self._awaiting(source, "finish", key):
                self._transport.receive((key, source), source)
            self._remote.setdefault(key, []).append(source)
        elif verb == "send":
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

    def _awaiting(self, seat: int, verb: str, key: Key) -> AbstractContextManager[None]:
        return self._transport.awaiting(seat, lambda: f"{verb} {self._graph.tasks[key[0]]}")


def _add(ours: Packed, theirs: Packed) -> Packed:
    if is_empty(ours) or is_empty(theirs):
        return theirs if is_empty(ours) else ours
    pairs = zip_longest(ours.unpack(), theirs.unpack())
    return pack([b if a is None else a if b is None else a + b for a, b in pairs])
