"""Policies order a graph's tasks. Each yields candidate schedules, and the simulator picks among them."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from optimus_lightning.schedule.graph import Graph, Schedule
from optimus_lightning.schedule.policies.one_f_one_b import chained
from optimus_lightning.schedule.policies.optimus import optimus
from optimus_lightning.schedule.policies.phases import phases
from optimus_lightning.schedule.simulator import Simulation, simulate

POLICIES: dict[str, Callable[[Graph], Iterator[Schedule]]] = {
    "first_stage": chained,
    "balanced": chained,
    "phases": phases,
    "optimus": optimus,
}

_PLANNING_SHARE = 0.005  # of the step, for each policy
_SECONDS_PER_TASK = 5e-6  # to build and simulate one candidate


def fastest(graph: Graph, presets: Sequence[str]) -> Simulation:
    """The candidate of these presets that simulates fastest.

    The number of candidates follows from the graph and never from a clock, so that all ranks pick the same one.
    """
    if not graph.tasks:
        return simulate(graph, Schedule([[] for _ in range(graph.stages)]))
    affordable = _PLANNING_SHARE * graph.even_load() / (_SECONDS_PER_TASK * len(graph.tasks))
    candidates = (schedule for name in presets for schedule in islice(POLICIES[name](graph), max(1, int(affordable))))
    return min((simulate(graph, schedule) for schedule in candidates), key=lambda simulation: simulation.seconds)
