"""The simulator picks among the policies' candidates. The seats of a pod divide that work among them."""

from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import NamedTuple

from optimus_lightning.schedule.graph import Graph, Schedule
from optimus_lightning.schedule.policies import POLICIES
from optimus_lightning.schedule.policies.dip import Group, interleave
from optimus_lightning.schedule.policies.thrift import ROUNDING, peak
from optimus_lightning.schedule.simulator import Simulation, simulate

_PLANNING_SHARE = 0.01  # of the step, for each policy
_SECONDS_PER_TASK = 2e-5  # to build and simulate one candidate
_MOST_TASKS = 8000  # over all candidates of a policy


class Entry(NamedTuple):
    """A candidate schedule. ``excess`` is by how many bytes it misses the memory limit."""

    excess: float
    seconds: float
    schedule: Schedule
    preset: str = ""


def enter(graph: Graph, presets: Sequence[str], seat: int, ranking: Sequence[Group] | None = None) -> list[Entry]:
    """The best of this seat's share of the candidates, if it has any. ``ranking`` is what its own search has found."""
    if not graph.tasks:
        return [Entry(0.0, 0.0, Schedule([[] for _ in range(graph.stages)]))]
    # The number of candidates follows from the graph and never from a clock, so that a rerun picks the same one.
    affordable = min(_PLANNING_SHARE * graph.even_load() / _SECONDS_PER_TASK, _MOST_TASKS) / len(graph.tasks)
    count = max(1, int(affordable)) if graph.limit is None else 1
    own = presets[seat :: graph.seats]
    entries = [_entry(graph, name, schedule) for name in own for schedule in islice(POLICIES[name](graph), count)]
    return winners([entries, [_entry(graph, presets[0], interleave(graph, ranking))] if ranking else []])


def winners(offers: Iterable[Iterable[Entry]]) -> list[Entry]:
    """The best entry, if there is any. Of equals, the first wins."""
    return sorted(chain.from_iterable(offers), key=lambda entry: entry[:2])[:1]


def decide(graph: Graph, offers: Iterable[Iterable[Entry]]) -> Simulation:
    return simulate(graph, winners(offers)[0].schedule)


def fastest(graph: Graph, presets: Sequence[str]) -> Simulation:
    """The whole contest in one process."""
    return decide(graph, (enter(graph, presets, seat) for seat in range(graph.seats)))


def _entry(graph: Graph, preset: str, schedule: Schedule) -> Entry:
    excess = 0.0 if graph.limit is None else max(0.0, peak(graph, schedule) - graph.limit * ROUNDING)
    return Entry(excess, simulate(graph, schedule).seconds, schedule, preset)
