"""A rule for the list scheduler: whenever a rank would wait for its next LLM task, it takes encoder work instead.

Before an LLM task that makes tensor-parallel collectives, it also begins encoder tasks that overlap with those.
"""

from bisect import insort
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from math import inf
from typing import NamedTuple

from optimus_lightning.schedule.actions import Op
from optimus_lightning.schedule.graph import Graph, Schedule
from optimus_lightning.schedule.list_scheduler import ListScheduler
from optimus_lightning.schedule.placement import LLM
from optimus_lightning.schedule.policies.memory import fixed_loads
from optimus_lightning.schedule.simulator import run_overlapped

_LEAD = 2  # microbatches by which a batch's features must be early, as they pass through its step
_FIT = 0.7  # the share of a task that must be over before it holds up its stage's other ranks


class Thresholds(NamedTuple):
    """How well encoder work must fit for a rank to take it.

    Attributes:
        forward_fit: The share of a forward that must fit into the bubble. The rest delays the LLM.
        backward_fit: The same for a backward.
        load_fit: The share of an encoder microbatch that must fit into the rank's even share of the work.
    """

    forward_fit: float
    backward_fit: float
    load_fit: float


class BubbleFiller(ListScheduler):
    """Merges all other tasks into the stages' fixed orders of decoder tasks."""

    def __init__(
        self,
        graph: Graph,
        order: Sequence[int],
        llm: Sequence[Sequence[int]],
        budgets: Sequence[float],
        thresholds: Thresholds,
    ) -> None:
        super().__init__(graph)
        self.budgets, self.thresholds = budgets, thresholds
        self.llm = [deque(tasks) for tasks in llm]
        rows = accumulate((len(graph.llm[batch]) for batch in order), initial=0)
        self.slot = dict(zip(order, rows, strict=False))  # the microbatches that enter the LLM before each batch
        self.entered = 0  # those that it has started
        self.lead = _LEAD * graph.placement.balance_replicas
        self.chains = {chain[0]: chain for chains in graph.encoders for chain in chains}
        self.rank: dict[int, int] = {}  # the first of each encoder forward that has one
        # Tasks whose inputs are on their way wait in these queues, oldest first: encoder microbatches for any rank,
        # and at their first rank, their later chunks, backwards, step tasks and the LLM's ends.
        self.movable: list[int] = []
        queues = ([list[int]() for _ in range(graph.size)] for _ in range(4))
        self.forwards, self.backwards, self.steps, self.ends = queues
        self.overlapped: list[list[int]] = [[] for _ in range(graph.size)]
        self.extended: set[int] = set()  # overlapped tasks that have run on through one more LLM task
        self.loads = fixed_loads(graph)
        self.even_load = graph.even_load()
        self.live = [0.0] * graph.size
        self.free_at = [0.0] * graph.size
        self.left = list(graph.cost)
        self.overlapping = "tp" in graph.overlaps and any(graph.tp_comm_time)

    def schedule(self) -> Schedule:
        self.remind(0.0)
        return Schedule(self.play(), tp_ranks={task: rank % self.graph.tp_size for task, rank in self.rank.items()})

    def on_ready(self, task: int) -> None:
        if self.graph.tasks[task].kind.module != LLM:
            insort(self._queue(task), task, key=lambda each: self.slot[self.graph.tasks[each].batch])

    def on_event(self, now: float, kind: int, subject: int) -> None:
        before = self.unstarted
        for stage in reversed(range(self.graph.stages)):
            self._serve(stage, now)
        upcoming = min((time for time in (*self.free_at, *self.graph.all_gather_time) if time > now), default=None)
        if self.unstarted and (upcoming is not None or self.unstarted < before):
            self.remind(now if upcoming is None else upcoming)

    def _ready_at(self, task: int) -> float:
        return inf if self.missing[task] else self.arrival[task]

    def _first_ready(self, queue: list[int], now: float) -> int | None:
        return next((task for task in queue if self.arrival[task] <= now), None)

    def _queue(self, task: int) -> list[int]:
        graph = self.graph
        if graph.is_step(task):
            return self.steps[graph.batches[graph.tasks[task].batch].owner]
        if graph.is_llm(task):
            return self.ends[(graph.homes[task] or 0) * graph.tp_size]
        if task in self.chains:
            return self.movable
        return (self.backwards if graph.is_backward[task] else self.forwards)[self.rank[graph.forward_of[task]]]

    def _serve(self, stage: int, now: float) -> None:
        graph, thresholds = self.graph, self.thresholds
        ranks = range(stage * graph.tp_size, (stage + 1) * graph.tp_size)
        if min(self.free_at[ranks.start : ranks.stop]) > now:
            return
        for rank in ranks:
            if self.free_at[rank] <= now and (step := self._first_ready(self.steps[rank], now)) is not None:
                self._start(step, rank, now)
        for rank in ranks if self.overlapping else ():
            for begun in [begun for begun in self.overlapped[rank] if self._is_due(begun)]:
                if self._is_free(begun, rank, now):
                    self._start(begun, rank, now)
        upcoming = min((*self.ends[ranks.start], *islice(self.llm[stage], 1)), key=self._ready_at, default=None)
        ready = inf if upcoming is None else max(self._ready_at(upcoming), graph.all_gather_time[stage])
        together = max(self.free_at[ranks.start : ranks.stop])
        if upcoming is not None and max(ready, together) <= now:
            self._start_llm(upcoming, ranks, now)
            return
        # Ranks that overran each other in turn would keep the LLM waiting for ever.
        least = 0.0 if ready >= together else _FIT
        fits = max(least, thresholds.forward_fit), max(least, thresholds.backward_fit)
        fits = (1.0, 1.0) if self.overlapping else fits
        bubble = max(ready, together) - now
        for rank in ranks:
            if self.free_at[rank] > now:
                continue
            for task, urgent in self._choices(rank, now, self.overlapped[rank]):
                left = self.left[task] or graph.cost[task] / 4  # what an extended task may really have left
                fitting = left * (least if urgent else fits[graph.is_backward[task]]) <= bubble
                if fitting and self._is_free(task, rank, now):
                    self._start(task, rank, now)
                    break
            else:
                self._begin_overlapped(rank, now, bubble)

    def _start_llm(self, task: int, ranks: range, now: float) -> None:
        graph = self.graph
        self.entered += graph.tasks[task].kind == (LLM, 0, False)
        if self.overlapping:
            for rank in ranks:
                self.extended.update(begun for begun in self.overlapped[rank] if self.left[begun] <= 0)
                self._begin_overlapped(rank, now, graph.tp_comm_time[task])
            tp_ranks = slice(ranks.start, ranks.stop)
            run_overlapped(graph, task, now, self.free_at[tp_ranks], self.overlapped[tp_ranks], self.left)
        self._start(task, ranks.start, now)

    def _begin_overlapped(self, rank: int, now: float, time_left: float) -> None:
        """Begin encoder tasks until they can fill ``time_left`` seconds from now."""
        running = self.overlapped[rank]
        while self.overlapping and sum(self.left[task] for task in running) < now - self.free_at[rank] + time_left:
            choices = (task for task, _ in self._choices(rank, now, ()) if not self._is_due(task))
            begun = next((task for task in choices if self._is_free(task, rank, now)), None)
            if begun is None:
                return
            self._claim(begun, rank)
            self.add(Op.BEGIN, begun, rank // self.graph.tp_size)
            for member in range(rank, rank + self.graph.tp_sizes[begun]):
                self.overlapped[member].append(begun)
                self.free_at[member] = max(self.free_at[member], self._ready_at(begun))

    def _choices(self, rank: int, now: float, overlapped: Sequence[int]) -> Iterator[tuple[int, bool]]:
        """The tasks that could start with this rank as their first, best first, and whether each is urgent."""
        for begun in overlapped:
            if not self.graph.is_backward[begun]:
                yield begun, False
        if (forward := self._first_ready(self.forwards[rank], now)) is not None:
            yield forward, self._is_due(forward)
        full, first = False, self._first_ready(self.movable, now)
        if first is not None and self._can_hold(first, rank) and self._has_time_for(first, rank):
            full = self.live[rank] > 0 and self.live[rank] + self.graph.activations[first] > self.budgets[rank]
            if not full:
                yield first, False
        for begun in overlapped:
            yield begun, full or self.graph.tp_sizes[begun] > 1
        if (backward := self._first_ready(self.backwards[rank], now)) is not None:
            yield backward, full

    def _is_due(self, task: int) -> bool:
        """Whether a task should not wait for collectives: it is done, or the LLM needs its features next."""
        if self.left[task] <= 0:
            return task in self.extended or not self._can_extend(task)
        return not self.graph.is_backward[task] and self.slot[self.graph.tasks[task].batch] < self.entered + self.lead

    def _can_extend(self, task: int) -> bool:
        """An encoder backward that only its step waits for may run on through the next LLM task, in case it is late."""
        kind = self.graph.tasks[task].kind
        return kind.backward and kind.chunk == 0 and self.graph.tp_sizes[task] == 1

    def _is_free(self, task: int, rank: int, now: float) -> bool:
        sizes = self.graph.tp_sizes
        if rank % sizes[task] or max(self.free_at[rank : rank + sizes[task]]) > now:
            return False
        others = (begun for own in self.overlapped[rank : rank + sizes[task]] for begun in own if begun != task)
        return all(sizes[begun] == sizes[task] == 1 for begun in others)

    def _can_hold(self, first: int, rank: int) -> bool:
        return rank // self.graph.tp_size % len(self.chains[first]) == 0 and rank % self.graph.tp_sizes[first] == 0

    def _has_time_for(self, first: int, rank: int) -> bool:
        load, cost = self.loads[rank], self.graph.cost[first] + self.graph.cost[self.graph.twin[first]]
        if load + self.thresholds.load_fit * cost <= self.even_load:
            return True
        return all(load <= other for index, other in enumerate(self.loads) if self._can_hold(first, index))

    def on_stall(self, now: float) -> None:
        """Nothing runs, and nothing fits. What is under way ends, or else the emptiest rank goes over its budget."""
        self.remind(now)
        for rank, overlapped in enumerate(self.overlapped):
            if overlapped:
                return self._start(overlapped[0], rank, now)
        for queues in (self.forwards, self.backwards):
            for rank, queue in enumerate(queues):
                if queue:
                    return self._start(queue[0], rank, now)
        ranks = (rank for rank in range(self.graph.size) if self._can_hold(self.movable[0], rank))
        self._start(self.movable[0], min(ranks, key=self.live.__getitem__), now)

    def _claim(self, task: int, rank: int) -> None:
        """Take a task off its queue. An encoder microbatch's first chunk settles the ranks of all its tasks."""
        graph = self.graph
        if graph.tasks[task].kind.module == LLM:
            self.llm[rank // graph.tp_size].popleft()
            return
        self._queue(task).remove(task)
        for index, forward in enumerate(self.chains.get(task, ())):
            first = self.rank[forward] = rank + index * graph.tp_size
            for member in range(first, first + graph.tp_sizes[forward]):
                self.loads[member] += graph.cost[forward] + graph.cost[graph.twin[forward]]
                self.live[member] += graph.activations[forward]

    def _start(self, task: int, rank: int, now: float) -> None:
        graph = self.graph
        has_begun = task in self.overlapped[rank]
        if not has_begun:
            self._claim(task, rank)
        end = now + self.left[task] + graph.latency
        for member in range(rank, rank + graph.tp_sizes[task]):
            self.free_at[member] = end
            if has_begun:
                self.overlapped[member].remove(task)
            if graph.is_backward[task] and graph.homes[task] is None:
                self.live[member] = max(0.0, self.live[member] - graph.activations[task])
        self.run(task, rank // graph.tp_size, end)
