"""Plays a schedule on predicted costs."""

from dataclasses import dataclass

from optimus_lightning.schedule.graph import Graph, Schedule
from optimus_lightning.schedule.timeline import Span, Timeline


class InvalidSchedule(RuntimeError):
    """A policy produced something that cannot run. This is a bug, not bad input."""


@dataclass(frozen=True)
class Simulation:
    """Each task's stage and times. ``sequence`` lists the tasks with each one after all that it waits for."""

    graph: Graph
    schedule: Schedule
    stage: list[int]
    start: list[float]
    end: list[float]
    sequence: list[int]

    @property
    def seconds(self) -> float:
        return max(self.end, default=0.0)

    def timeline(self) -> Timeline:
        whole = Span("pipeline", 0.0, self.seconds)
        spans = {
            stage: [whole, *(Span(self.graph.tasks[task], self.start[task], self.end[task]) for task in order)]
            for stage, order in enumerate(self.schedule.orders)
        }
        return Timeline(spans, self.seconds)


def simulate(graph: Graph, schedule: Schedule) -> Simulation:
    """Start each task as soon as its stage is free and its inputs have arrived."""
    size, orders, latency = len(graph.tasks), schedule.orders, graph.latency
    cost = list(graph.cost)
    for task in schedule.recomputed:
        cost[task + 1] += cost[task]
    stage_of, start, end = [-1] * size, [0.0] * size, [0.0] * size
    sequence: list[int] = []
    cursor, clock = [0] * len(orders), [0.0] * len(orders)
    total = sum(map(len, orders))
    while len(sequence) < total:
        before = len(sequence)
        for stage, order in enumerate(orders):
            now, index = clock[stage], cursor[stage]
            while index < len(order):
                task, ready = order[index], now
                for need in graph.needs[task]:
                    if stage_of[need] < 0:
                        break
                    arrival = end[need] if stage_of[need] == stage else end[need] + latency
                    if arrival > ready:
                        ready = arrival
                else:
                    stage_of[task], start[task] = stage, ready
                    end[task] = now = ready + cost[task]
                    sequence.append(task)
                    index += 1
                    continue
                break
            clock[stage], cursor[stage] = now, index
        if len(sequence) == before:
            stuck = [f"stage {s} at {graph.tasks[o[cursor[s]]]}" for s, o in enumerate(orders) if cursor[s] < len(o)]
            raise InvalidSchedule(f"the stages wait for each other: {'; '.join(stuck)}")
    return Simulation(graph, schedule, stage_of, start, end, sequence)
