"""The simulator: it plays a schedule on predicted costs, so that schedules can be compared without running them."""

from collections.abc import Sequence
from copy import copy
from typing import NamedTuple

from optimus_lightning.schedule.actions import Action, Op
from optimus_lightning.schedule.graph import Graph, Schedule
from optimus_lightning.schedule.timeline import Span, Timeline

_SHORTEST = 0.02  # of the LLM task's cost: a shorter wait is not worth waking an overlapped task for


class InvalidSchedule(RuntimeError):
    """A preset produced something that cannot run. This is a bug, not bad input."""


class Turn(NamedTuple):
    """An overlapped task's run in the wait before an LLM task, or all its runs during that task's collectives."""

    task: int
    start: float
    seconds: float
    in_collectives: bool


def run_overlapped(
    graph: Graph, task: int, start: float, free_at: Sequence[float], overlapped: Sequence[list[int]], left: list[float]
) -> list[Turn]:
    """Serve each rank's ``overlapped`` tasks, oldest first, from when it is free until an LLM task ends.

    They run while that waits for its input, and during its collectives. What they get done is taken off ``left``.
    """
    turns, rank = [], 0
    while rank < len(overlapped):
        tp_size = graph.tp_sizes[overlapped[rank][0]] if overlapped[rank] else 1
        now, end = max(free_at[rank : rank + tp_size]), start + graph.cost[task]
        for other in overlapped[rank] if start - now > _SHORTEST * graph.cost[task] else ():
            if (used := min(start - now, left[other])) > 0:
                turns.append(Turn(other, now, used, False))
                left[other], now = left[other] - used, now + used
        now = end - graph.tp_comm_time[task]
        for other in overlapped[rank]:
            pace = graph.pace(other)
            if (used := min(end - now, left[other] / pace)) > 0:
                turns.append(Turn(other, now, used * graph.costs.fill, True))
                left[other] = max(0.0, left[other] - used * pace) if used == end - now else 0.0
                now += used
        rank += tp_size
    return turns


class Simulation:
    """A schedule with its times. Each action starts as soon as its ranks are free and its inputs have arrived.

    Attributes:
        ranks: Each task's ranks.
        start, end: Each task's times. For an overlapped one, those of its remainder.
        played: Each action with its start and end, after all that it waits for.
        begun: When each overlapped task began.
        turns: For each LLM task, what overlapped tasks did in the wait before it and during its collectives.
        closing: For each stage that has LLM work, the index in ``played`` of the last of it.
        seconds: Until the last task has ended and the LLM's gradients are summed.
    """

    def __init__(self, graph: Graph, schedule: Schedule) -> None:
        self.graph, self.schedule, count, orders = graph, schedule, len(graph.tasks), schedule.orders
        self.ranks, self.start, self.end = [range(0)] * count, [0.0] * count, [0.0] * count
        self.played: list[tuple[Action, float, float]] = []
        self.begun: dict[int, float] = {}
        self.turns: dict[int, list[Turn]] = {}
        self.closing: dict[int, int] = {}
        self._slices, self._tp_ranks = schedule.slices(), {**schedule.tp_ranks, **graph.step_tp_ranks}
        self._left = self._durations()
        self._overlapped: list[list[list[int]]] = [[[] for _ in range(graph.tp_size)] for _ in orders]
        self._clocks, cursors, total = [[0.0] * graph.tp_size for _ in orders], [0] * len(orders), sum(map(len, orders))
        while (before := len(self.played)) < total:
            for stage, order in enumerate(orders):
                while cursors[stage] < len(order) and self._play(stage, order[cursors[stage]]):
                    cursors[stage] += 1
            if len(self.played) == before:
                stuck = (f"stage {s} at {own[cursors[s]].task}" for s, own in enumerate(orders) if own[cursors[s] :])
                raise InvalidSchedule(f"the stages wait for each other: {'; '.join(stuck)}")
        summed = (self.played[index][2] + graph.reduce_time[stage] for stage, index in self.closing.items())
        self.seconds = max([*map(max, self._clocks), *summed])

    def timeline(self) -> Timeline:
        """A task's waits for its collectives are shown together, at its end."""
        graph, whole = self.graph, Span("pipeline", 0.0, self.seconds)
        gathers = [Span("dp_gather", 0.0, min(seconds, self.seconds)) for seconds in graph.all_gather_time]
        spans = {rank: [whole, gathers[rank // graph.tp_size]] for rank in range(graph.size)}

        def show(task: int, start: float, end: float, waits: bool, backward_weight: bool = False) -> None:
            middle = end - (end - start) * graph.tp_comm_time[task] / (graph.cost[task] or 1.0) * waits
            waiting = [Span("tp", middle, end)] if middle < end else []
            for rank in self.ranks[task]:
                spans[rank] += [Span(graph.tasks[task], start, middle, backward_weight), *waiting]

        for (op, task, *_), start, end in self.played:
            if op is not Op.BEGIN:
                show(task.number, start, end, op is Op.RUN, op is Op.BACKWARD_WEIGHT)
            for turn in self.turns.get(task.number, ()) if op is Op.RUN else ():
                show(turn.task, turn.start, turn.start + turn.seconds, not turn.in_collectives)
        for stage, index in self.closing.items():
            action, _, end = self.played[index]
            for rank in self.ranks[action.task.number]:
                spans[rank].append(Span("dp_reduce", end, end + graph.reduce_time[stage]))
        return Timeline(spans, self.seconds, graph.placement.grid)

    def _durations(self) -> list[float]:
        graph, left = self.graph, list(self.graph.cost)
        for task in self.schedule.recomputed:
            left[graph.twin[task]] += left[task]
        for forward, how in self.schedule.recomputed_layers.items():
            for task, delay in graph.delays(forward, how).items():
                left[task] += delay
        for task in self._slices:
            left[task] -= graph.weight_time[task]
        return left

    def _play(self, stage: int, action: Action) -> bool:
        """False if an input has not been made yet."""
        graph, op, task, clock = self.graph, action.op, action.task.number, self._clocks[stage]
        low, is_slice = self._tp_ranks.get(graph.forward_of[task], 0), op is Op.BACKWARD_WEIGHT
        high, first = low + graph.tp_sizes[task], stage * graph.tp_size
        start, ranks = max(clock[low:high]), range(first + low, first + high)
        for need in () if is_slice else graph.needs[task]:
            if not (source := self.ranks[need]):
                return False
            if (arrival := self.end[need] if source == ranks else self.end[need] + graph.latency) > start:
                start = arrival
        slowness = graph.slowness[first + low] if graph.homes[task] is None else 1
        if is_llm := graph.is_llm(task):
            self.closing[stage], start = len(self.played), max(start, graph.all_gather_time[stage])
        if is_slice:
            end = start + graph.weight_time[task] / self._slices[task] * slowness
        elif op is Op.BEGIN:
            self.begun[task] = end = start
            for overlapped in self._overlapped[stage][low:high]:
                overlapped.append(task)
        else:
            if self.begun and is_llm:
                self.turns[task] = run_overlapped(graph, task, start, clock, self._overlapped[stage], self._left)
            for overlapped in self._overlapped[stage][low:high] if task in self.begun else ():
                overlapped.remove(task)
            end = start + self._left[task] * slowness
            self.ranks[task], self.start[task], self.end[task] = ranks, start, end
        clock[low:high] = [end] * (high - low)
        self.played.append((action, start, end))
        return True


def encoder_seconds(simulation: Simulation) -> tuple[float, float]:
    """A rank's seconds of encoder work that are hidden, and all of them.

    What is not hidden is how much longer the step is than with the same orders and no encoder work.
    """
    graph, encodes = simulation.graph, [task.encodes for task in simulation.graph.tasks]
    work = zip(encodes, graph.cost, graph.tp_comm_time, graph.tp_sizes, strict=True)
    if not (total := sum((cost - waits) * ranks for encoding, cost, waits, ranks in work if encoding) / graph.size):
        return 0.0, 0.0
    alone = copy(graph)
    alone.needs = [[need for need in needs if not encodes[need]] for needs in graph.needs]
    orders = [[action for action in order if not action.task.encodes] for order in simulation.schedule.orders]
    exposed = simulation.seconds - Simulation(alone, Schedule(orders)).seconds
    return min(total, max(0.0, total - exposed)), total
