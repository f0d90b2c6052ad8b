"""The simulator picks among the presets' candidates. The ranks of a balance group divide that work among them."""

from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import NamedTuple

from optimus_lightning.schedule.actions import Action, Op
from optimus_lightning.schedule.graph import Graph, Schedule
from optimus_lightning.schedule.policies.recompute import ROUNDING, peak
from optimus_lightning.schedule.preset import Preset
from optimus_lightning.schedule.presets.dip import Segment, interleave
from optimus_lightning.schedule.simulator import Simulation

_PLANNING_SHARE = 0.01  # of the step, for each preset
_SECONDS_PER_TASK = 2e-5  # to build and simulate one candidate
_MOST_TASKS = 8000  # over all candidates of a preset


class Candidate(NamedTuple):
    """A schedule as it travels between ranks, and the bytes by which it is in ``excess`` of the memory limit."""

    excess: float
    seconds: float
    preset: str
    orders: list[list[tuple[Op, int]]]
    rest: tuple = ()

    @classmethod
    def of(cls, graph: Graph, preset: Preset, schedule: Schedule) -> "Candidate":
        excess = 0.0 if graph.limit is None else max(0.0, peak(graph, schedule) - graph.limit * ROUNDING)
        orders = [[(action.op, action.task.number) for action in order] for order in schedule.orders]
        rest = schedule.recomputed, schedule.tp_ranks, schedule.recomputed_layers
        return cls(excess, Simulation(graph, schedule).seconds, preset.name, orders, rest)


def propose(graph: Graph, presets: Sequence[Preset], rank: int, ranking: Sequence[Segment] = ()) -> list[Candidate]:
    """The best of this rank's share of the candidates, if it has any. ``ranking`` is what its own search has found."""
    if not graph.tasks:
        return [Candidate(0.0, 0.0, "", [[] for _ in range(graph.stages)])]
    # The number of candidates follows from the graph and never from a clock, so that a rerun picks the same one.
    affordable = min(_PLANNING_SHARE * graph.even_load() / _SECONDS_PER_TASK, _MOST_TASKS) / len(graph.tasks)
    count = max(1, int(affordable)) if graph.limit is None else 1
    found = [(preset, one) for preset in presets[rank :: graph.size] for one in islice(preset.candidates(graph), count)]
    found += [(presets[0], interleave(graph, ranking))] if ranking else []
    return best([[Candidate.of(graph, preset, schedule) for preset, schedule in found]])


def best(proposals: Iterable[Iterable[Candidate]]) -> list[Candidate]:
    """The best candidate, if there is any. Of equals, the first wins."""
    return sorted(chain.from_iterable(proposals), key=lambda candidate: candidate[:2])[:1]


def select_schedule(graph: Graph, proposals: Iterable[Iterable[Candidate]]) -> Simulation:
    (winner,) = best(proposals)
    orders = [[Action(op, graph.tasks[task]) for op, task in order] for order in winner.orders]
    return Simulation(graph, Schedule(orders, *winner.rest))


def fastest(graph: Graph, presets: Sequence[Preset]) -> Simulation:
    """The whole selection in one process."""
    return select_schedule(graph, (propose(graph, presets, rank) for rank in range(graph.size)))
