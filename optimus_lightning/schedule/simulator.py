"""Plays a schedule on predicted costs."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from operator import add
from typing import NamedTuple

from optimus_lightning.schedule.graph import Graph, Schedule
from optimus_lightning.schedule.timeline import Span, Timeline

_SHORTEST = 0.02  # of the LLM task's cost: a shorter wait is not worth waking a guest for


class InvalidSchedule(RuntimeError):
    """A policy produced something that cannot run. This is a bug, not bad input."""


class Turn(NamedTuple):
    """A guest's run in the wait before an LLM task, or its runs in that task's gaps, as if they were one."""

    guest: int
    start: float
    seconds: float
    in_gaps: bool


@dataclass(frozen=True)
class Simulation:
    """Each task's first seat and times.

    Attributes:
        start: For a guest, when its remainder starts.
        sequence: The entries of the orders, with each one after all that it waits for.
        begun: When each guest began.
        turns: For each LLM task, what guests did in the wait before it and in its gaps.
        weighed: For each task, the slices of weight gradients that follow it, each with its start and end.
        closing: For each stage that has LLM work, the task that ends it, and when, with the slices that follow it.
        seconds: Until the last task has ended and the LLM's gradients are summed.
    """

    graph: Graph
    schedule: Schedule
    seat: list[int]
    start: list[float]
    end: list[float]
    sequence: list[int]
    begun: dict[int, float]
    turns: dict[int, list[Turn]]
    weighed: dict[int, list[tuple[int, float, float]]]
    closing: dict[int, tuple[int, float]]
    seconds: float

    def team(self, task: int) -> range:
        return range(self.seat[task], self.seat[task] + self.graph.width[task])

    def timeline(self) -> Timeline:
        """A task's gaps are shown together, at its end."""
        graph, whole = self.graph, Span("pipeline", 0.0, self.seconds)
        gathers = [Span("dp_gather", 0.0, min(head, self.seconds)) for head in graph.head]
        spans = {seat: [whole, gathers[seat // graph.lanes]] for seat in range(graph.seats)}

        def show(task: int, start: float, end: float, with_gaps: bool, weighing: bool = False) -> None:
            middle = end - (end - start) * graph.gap[task] / (graph.cost[task] or 1.0) * with_gaps
            waiting = [Span("tp", middle, end)] if middle < end else []
            for seat in self.team(task):
                spans[seat] += [Span(graph.tasks[task], start, middle, weighing), *waiting]

        for task in (task for task in self.sequence if task >= 0):
            show(task, self.start[task], self.end[task], True)
            for guest, start, seconds, in_gaps in self.turns.get(task, ()):
                show(guest, start, start + seconds, not in_gaps)
            for backward, start, end in self.weighed.get(task, ()):
                show(backward, start, end, False, weighing=True)
        for stage, (task, end) in self.closing.items():
            for seat in self.team(task):
                spans[seat].append(Span("dp_reduce", end, end + graph.tail[stage]))
        return Timeline(spans, self.seconds, graph.placement.grid)


def host(
    graph: Graph, task: int, start: float, free_at: Sequence[float], guests: Sequence[list[int]], left: list[float]
) -> list[Turn]:
    """Serve the ``guests`` of each lane, oldest first, from when it is free until an LLM task that starts later ends.

    They run while it waits for its input, and during its tensor-parallel collectives. What they get done is taken off
    ``left``.
    """
    turns, lane = [], 0
    while lane < len(guests):
        width = graph.width[guests[lane][0]] if guests[lane] else 1
        now, end = max(free_at[lane : lane + width]), start + graph.cost[task]
        for guest in guests[lane] if start - now > _SHORTEST * graph.cost[task] else ():
            if (used := min(start - now, left[guest])) > 0:
                turns.append(Turn(guest, now, used, False))
                left[guest], now = left[guest] - used, now + used
        now = end - graph.gap[task]
        for guest in guests[lane]:
            pace = graph.pace(guest)
            if (used := min(end - now, left[guest] / pace)) > 0:
                turns.append(Turn(guest, now, used * graph.costs.fill, True))
                left[guest] = max(0.0, left[guest] - used * pace) if used == end - now else 0.0
                now += used
        lane += width
    return turns


def simulate(graph: Graph, schedule: Schedule) -> Simulation:
    """Start each task as soon as its ranks are free and its inputs have arrived."""
    size, orders, latency, lanes, width = len(graph.tasks), schedule.orders, graph.latency, graph.lanes, graph.width
    left, first_lanes = list(graph.cost), {**schedule.lanes, **graph.step_lanes}
    for task in schedule.recomputed:
        left[task + 1] += left[task]
    for task, thrift in schedule.thrift.items():
        left[task : task + 2] = map(add, left[task : task + 2], graph.delays(task, thrift))
    slices, weights, homes, slowness = schedule.slices(), schedule.weights, graph.homes, graph.slowness
    for task in slices:
        left[task] -= graph.weighing[task]
    weighed: dict[int, list[tuple[int, float, float]]] = {}
    seat_of, start, end = [-1] * size, [0.0] * size, [0.0] * size
    sequence: list[int] = []
    begun: dict[int, float] = {}
    turns: dict[int, list[Turn]] = {}
    guests: list[list[list[int]]] = [[[] for _ in range(lanes)] for _ in orders]
    closing: dict[int, tuple[int, float]] = {}
    cursor, clocks = [0] * len(orders), [[0.0] * lanes for _ in orders]

    def play(stage: int, entry: int) -> bool:
        task, clock = max(entry, ~entry), clocks[stage]
        low = first_lanes.get(task & ~1, 0)
        high, seat = low + width[task], stage * lanes + low
        ready = max(clock[low:high])
        for need in graph.needs[task]:
            if seat_of[need] < 0:
                return False
            arrival = end[need] if seat_of[need] == seat and width[need] == width[task] else end[need] + latency
            if arrival > ready:
                ready = arrival
        if entry < 0:
            begun[task] = ready
            for lane in range(low, high):
                guests[stage][lane].append(task)
        else:
            if graph.is_llm(task):
                ready = max(ready, graph.head[stage])
                closing[stage] = task, ready + left[task]
                if begun:
                    turns[task] = host(graph, task, ready, clock, guests[stage], left)
            elif task in begun:
                for lane in range(low, high):
                    guests[stage][lane].remove(task)
            seat_of[task], start[task] = seat, ready
            end[task] = ready = ready + (left[task] * slowness[seat] if homes[task] is None else left[task])
            if task in weights:
                ready = weigh(task, stage, seat, ready)
        clock[low:high] = [ready] * (high - low)
        sequence.append(entry)
        return True

    def weigh(task: int, stage: int, seat: int, now: float) -> float:
        weighed[task] = []
        for backward in weights[task]:
            seconds = graph.weighing[backward] / slices[backward] * (slowness[seat] if homes[backward] is None else 1)
            weighed[task].append((backward, now, now := now + seconds))
            if graph.is_llm(backward):
                closing[stage] = task, now
        return now

    total = sum(map(len, orders))
    while len(sequence) < total:
        before = len(sequence)
        for stage, order in enumerate(orders):
            while cursor[stage] < len(order) and play(stage, order[cursor[stage]]):
                cursor[stage] += 1
        if len(sequence) == before:
            heads = {stage: order[cursor[stage]] for stage, order in enumerate(orders) if cursor[stage] < len(order)}
            stuck = [f"stage {stage} at {graph.tasks[max(entry, ~entry)]}" for stage, entry in heads.items()]
            raise InvalidSchedule(f"the stages wait for each other: {'; '.join(stuck)}")
    seconds = max([*map(max, clocks), *(time + graph.tail[stage] for stage, (_, time) in closing.items())])
    return Simulation(graph, schedule, seat_of, start, end, sequence, begun, turns, weighed, closing, seconds)


def encoder_seconds(simulation: Simulation) -> tuple[float, float]:
    """A rank's seconds of encoder work that are hidden, and all of them.

    What is not hidden is how much longer the step is than with the same orders and no encoder work.
    """
    graph, schedule = simulation.graph, simulation.schedule
    encodes = [task.encodes for task in graph.tasks]
    work = zip(encodes, graph.cost, graph.gap, graph.width, strict=True)
    if not (total := sum((cost - gap) * width for encoding, cost, gap, width in work if encoding) / graph.seats):
        return 0.0, 0.0
    alone = copy(graph)
    alone.needs = [[need for need in needs if not encodes[need]] for needs in graph.needs]
    orders = [[task for task in order if task >= 0 and not encodes[task]] for order in schedule.orders]
    weights: dict[int, list[int]] = {}
    for order in schedule.orders if simulation.weighed else ():
        slices: list[int] = []
        for task in order:
            slices = slices if encodes[task] else weights.setdefault(task, [])
            slices += [each for each in schedule.weights.get(task, ()) if not encodes[each]]
    exposed = simulation.seconds - simulate(alone, Schedule(orders, weights=weights)).seconds
    return min(total, max(0.0, total - exposed)), total
