"""Fine placement: whenever a rank would wait for its next LLM task, it takes encoder work instead.

A rank that is about to run an LLM task with tensor-parallel gaps takes encoder tasks in as guests.
"""

from bisect import insort
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from math import inf
from typing import NamedTuple

from optimus_lightning.plan.placement import LLM
from optimus_lightning.schedule.graph import Graph, Schedule
from optimus_lightning.schedule.policies.memory import fixed_loads
from optimus_lightning.schedule.simulator import host

_LEAD = 2  # microbatches by which a batch's features must be early, as they pass through its step
_FIT = 0.7  # the share of a task that must be over before it holds up the other lanes


class Habits(NamedTuple):
    """When a rank takes encoder work.

    Attributes:
        forward_fit: The share of a forward that must fit into the bubble. The rest delays the LLM.
        backward_fit: The same for a backward.
        modesty: The share of a piece that must fit into the rank's even share of the step's work.
    """

    forward_fit: float
    backward_fit: float
    modesty: float


class Filler:
    """Merges all other tasks into the stages' decoder orders, by playing the step forward in time."""

    def __init__(
        self, graph: Graph, order: Sequence[int], llm: Sequence[Sequence[int]], budgets: Sequence[float], habits: Habits
    ) -> None:
        self.graph, self.budgets, self.habits = graph, budgets, habits
        self.llm = [deque(tasks) for tasks in llm]
        rows = accumulate((len(graph.llm[batch]) for batch in order), initial=0)
        self.slot = dict(zip(order, rows, strict=False))  # the microbatches that enter the LLM before each batch
        self.entered = 0  # those that it has started
        self.lead = _LEAD * graph.placement.pod
        self.chains = {chain[0]: chain for chains in graph.pieces for chain in chains}
        self.seat: dict[int, int] = {}  # the first of each encoder forward that has one
        # Tasks whose inputs are on their way wait in these queues, oldest first: pieces for any seat, and at their
        # first lane, later chunks of a piece, backwards, step tasks and the LLM's ends.
        self.pieces: list[int] = []
        self.forwards, self.backwards, self.steps, self.ends = (
            [list[int]() for _ in range(graph.seats)] for _ in range(4)
        )
        self.guests: list[list[int]] = [[] for _ in range(graph.seats)]
        self.spared: set[int] = set()  # guests that have lingered
        self.loads = fixed_loads(graph)
        self.even_load = graph.even_load()
        self.live = [0.0] * graph.seats
        self.free_at = [0.0] * graph.seats
        self.left = list(graph.cost)
        self.missing = [len(needs) + task % 2 for task, needs in enumerate(graph.needs)]
        self.arrival = [0.0] * len(graph.tasks)
        self.unfinished = len(graph.tasks)
        self.orders: list[list[int]] = [[] for _ in llm]
        self.hosting = "tp" in graph.gaps and any(graph.gap)

    def run(self) -> Schedule:
        now = 0.0
        for steps in self.graph.steps:
            self._enqueue(steps[0])
        while self.unfinished:
            before = self.unfinished
            for stage in range(self.graph.stages - 1, -1, -1):
                self._serve(stage, now)
            upcoming = min((time for time in (*self.free_at, *self.graph.head) if time > now), default=None)
            if upcoming is not None:
                now = upcoming
            elif self.unfinished == before:
                self._force(now)
        return Schedule(self.orders, lanes={task: seat % self.graph.lanes for task, seat in self.seat.items()})

    def _ready_at(self, task: int) -> float:
        return inf if self.missing[task] else self.arrival[task]

    def _first_ready(self, queue: list[int], now: float) -> int | None:
        return next((task for task in queue if self.arrival[task] <= now), None)

    def _enqueue(self, task: int) -> None:
        if self.graph.tasks[task].kind.module != LLM:
            insort(self._queue(task), task, key=lambda each: self.slot[self.graph.tasks[each].batch])

    def _queue(self, task: int) -> list[int]:
        graph = self.graph
        if graph.is_step(task):
            return self.steps[graph.batches[graph.tasks[task].batch].owner]
        if graph.is_llm(task):
            return self.ends[(graph.homes[task] or 0) * graph.lanes]
        if task in self.chains:
            return self.pieces
        return (self.backwards if task % 2 else self.forwards)[self.seat[task & ~1]]

    def _serve(self, stage: int, now: float) -> None:
        graph, habits = self.graph, self.habits
        seats = range(stage * graph.lanes, (stage + 1) * graph.lanes)
        if min(self.free_at[seats.start : seats.stop]) > now:
            return
        for seat in seats:
            if self.free_at[seat] <= now and (step := self._first_ready(self.steps[seat], now)) is not None:
                self._start(step, seat, now)
        for seat in seats if self.hosting else ():
            for guest in [guest for guest in self.guests[seat] if self._is_due(guest)]:
                if self._is_free(guest, seat, now):
                    self._start(guest, seat, now)
        upcoming = min((*self.ends[seats.start], *islice(self.llm[stage], 1)), key=self._ready_at, default=None)
        ready = inf if upcoming is None else max(self._ready_at(upcoming), graph.head[stage])
        together = max(self.free_at[seats.start : seats.stop])
        if upcoming is not None and max(ready, together) <= now:
            self._start_llm(upcoming, seats, now)
            return
        # Lanes that overran each other in turn would keep the LLM waiting for ever.
        least = 0.0 if ready >= together else _FIT
        fits = (1.0, 1.0) if self.hosting else (max(least, habits.forward_fit), max(least, habits.backward_fit))
        bubble = max(ready, together) - now
        for seat in seats:
            if self.free_at[seat] > now:
                continue
            for task, pressing in self._offers(seat, now, self.guests[seat]):
                left = self.left[task] or graph.cost[task] / 4  # what a lingering guest may really have left
                fitting = left * (least if pressing else fits[task % 2]) <= bubble
                if fitting and self._is_free(task, seat, now):
                    self._start(task, seat, now)
                    break
            else:
                self._invite(seat, now, bubble)

    def _start_llm(self, task: int, seats: range, now: float) -> None:
        graph = self.graph
        self.entered += graph.tasks[task].kind == (LLM, 0, False)
        if self.hosting:
            for seat in seats:
                self.spared.update(guest for guest in self.guests[seat] if self.left[guest] <= 0)
                self._invite(seat, now, graph.gap[task])
            lanes = slice(seats.start, seats.stop)
            host(graph, task, now, self.free_at[lanes], self.guests[lanes], self.left)
        self._start(task, seats.start, now)

    def _invite(self, seat: int, now: float, room: float) -> None:
        """Take in guests until they can fill ``room`` seconds from now."""
        while self.hosting and sum(self.left[guest] for guest in self.guests[seat]) < now - self.free_at[seat] + room:
            offers = (offer for offer, _ in self._offers(seat, now, ()) if not self._is_due(offer))
            guest = next((offer for offer in offers if self._is_free(offer, seat, now)), None)
            if guest is None:
                return
            self._claim(guest, seat)
            self.orders[seat // self.graph.lanes].append(~guest)
            for member in range(seat, seat + self.graph.width[guest]):
                self.guests[member].append(guest)
                self.free_at[member] = max(self.free_at[member], self._ready_at(guest))

    def _offers(self, seat: int, now: float, guests: Sequence[int]) -> Iterator[tuple[int, bool]]:
        """The tasks that could start with this seat as their first lane, best first, and whether each is pressing."""
        for guest in guests:
            if guest % 2 == 0:
                yield guest, False
        if (forward := self._first_ready(self.forwards[seat], now)) is not None:
            yield forward, self._is_due(forward)
        full, piece = False, self._first_ready(self.pieces, now)
        if piece is not None and self._can_hold(piece, seat) and self._has_time_for(piece, seat):
            full = self.live[seat] > 0 and self.live[seat] + self.graph.size[piece] > self.budgets[seat]
            if not full:
                yield piece, False
        for guest in guests:
            yield guest, full or self.graph.width[guest] > 1
        if (backward := self._first_ready(self.backwards[seat], now)) is not None:
            yield backward, full

    def _is_due(self, task: int) -> bool:
        """Whether a task should not wait for gaps: it is done, or the LLM needs its features next."""
        if self.left[task] <= 0:
            return task in self.spared or not self._can_linger(task)
        return task % 2 == 0 and self.slot[self.graph.tasks[task].batch] < self.entered + self.lead

    def _can_linger(self, task: int) -> bool:
        """An encoder backward that only its step waits for may run on through the next LLM task, in case it is late."""
        kind = self.graph.tasks[task].kind
        return kind.backward and kind.chunk == 0 and self.graph.width[task] == 1

    def _is_free(self, task: int, seat: int, now: float) -> bool:
        width = self.graph.width
        if seat % width[task] or max(self.free_at[seat : seat + width[task]]) > now:
            return False
        others = (guest for guests in self.guests[seat : seat + width[task]] for guest in guests if guest != task)
        return all(width[guest] == width[task] == 1 for guest in others)

    def _can_hold(self, piece: int, seat: int) -> bool:
        return seat // self.graph.lanes % len(self.chains[piece]) == 0 and seat % self.graph.width[piece] == 0

    def _has_time_for(self, piece: int, seat: int) -> bool:
        load, cost = self.loads[seat], self.graph.cost[piece] + self.graph.cost[piece + 1]
        if load + self.habits.modesty * cost <= self.even_load:
            return True
        return all(load <= other for index, other in enumerate(self.loads) if self._can_hold(piece, index))

    def _force(self, now: float) -> None:
        """Nothing runs, and nothing fits. What is under way ends, or else the emptiest rank goes over its budget."""
        for seat, guests in enumerate(self.guests):
            if guests:
                return self._start(guests[0], seat, now)
        for queues in (self.forwards, self.backwards):
            for seat, queue in enumerate(queues):
                if queue:
                    return self._start(queue[0], seat, now)
        seats = (seat for seat in range(self.graph.seats) if self._can_hold(self.pieces[0], seat))
        self._start(self.pieces[0], min(seats, key=self.live.__getitem__), now)

    def _claim(self, task: int, seat: int) -> None:
        """Take a task off its queue. A piece's first chunk settles the seats of all its tasks."""
        graph = self.graph
        if graph.tasks[task].kind.module == LLM:
            self.llm[seat // graph.lanes].popleft()
            return
        self._queue(task).remove(task)
        for index, forward in enumerate(self.chains.get(task, ())):
            first = self.seat[forward] = seat + index * graph.lanes
            for member in range(first, first + graph.width[forward]):
                self.loads[member] += graph.cost[forward] + graph.cost[forward + 1]
                self.live[member] += graph.size[forward]

    def _start(self, task: int, seat: int, now: float) -> None:
        graph = self.graph
        hosted = task in self.guests[seat]
        if not hosted:
            self._claim(task, seat)
        end = now + self.left[task] + graph.latency
        for member in range(seat, seat + graph.width[task]):
            self.free_at[member] = end
            if hosted:
                self.guests[member].remove(task)
            if task % 2 and graph.homes[task] is None:
                self.live[member] = max(0.0, self.live[member] - graph.size[task])
        self.orders[seat // graph.lanes].append(task)
        self.unfinished -= 1
        for consumer in graph.consumers(task):
            self.arrival[consumer] = max(self.arrival[consumer], end)
            self.missing[consumer] -= 1
            if not self.missing[consumer]:
                self._enqueue(consumer)
