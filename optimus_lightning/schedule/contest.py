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
_POD_WIDE = ("auto",)  # the others schedule each replica by itself


class Entry(NamedTuple):
    """A schedule for one ``replica``, whose tasks start at ``first``, or with None for the whole pod.

    ``excess`` is by how many bytes it misses the memory limit.
    """

    excess: float
    seconds: float
    replica: int | None
    first: int
    schedule: Schedule


def enter(graph: Graph, presets: Sequence[str], seat: int, ranking: Sequence[Group] | None = None) -> list[Entry]:
    """This seat's share of the candidates. ``ranking`` is what its own search has found."""
    seats = graph.seats // len(graph.replicas)
    replica, entries = graph.replicas[seat // seats], []
    own = presets[seat % seats :: seats]
    if wide := [name for name in own if name in _POD_WIDE and seat < seats]:
        entries.append(_best(graph, _candidates(graph, wide), None, 0))
    if (names := [name for name in own if name not in _POD_WIDE]) or ranking:
        part, first = graph.part(replica)
        searched = [interleave(part, ranking)] if ranking and part.tasks else []
        entries.append(_best(part, [*_candidates(part, names), *searched], replica, first))
    return entries


def winners(offers: Iterable[Iterable[Entry]]) -> list[Entry]:
    """The best entry for each replica and for the pod. Of equals, the first wins."""
    best: dict[int | None, Entry] = {}
    for entry in sorted(chain.from_iterable(offers), key=lambda entry: entry[:2]):
        best.setdefault(entry.replica, entry)
    return list(best.values())


def decide(graph: Graph, offers: Iterable[Iterable[Entry]]) -> Simulation:
    best = {entry.replica: entry for entry in winners(offers)}
    whole, parts = best.pop(None, None), [best[replica] for replica in graph.replicas if replica in best]
    if whole is not None and (not parts or whole[:2] <= max(part[:2] for part in parts)):
        return simulate(graph, whole.schedule)
    return simulate(graph, Schedule.joined([(part.schedule, part.first) for part in parts]))


def fastest(graph: Graph, presets: Sequence[str]) -> Simulation:
    """The whole contest in one process."""
    return decide(graph, (enter(graph, presets, seat) for seat in range(graph.seats)))


def _candidates(graph: Graph, presets: Sequence[str]) -> Iterable[Schedule]:
    """Their number follows from the graph and never from a clock, so that a rerun picks the same one."""
    if not graph.tasks:
        return []
    affordable = min(_PLANNING_SHARE * graph.even_load() / _SECONDS_PER_TASK, _MOST_TASKS) / len(graph.tasks)
    count = max(1, int(affordable)) if graph.limit is None else 1
    return (schedule for name in presets for schedule in islice(POLICIES[name](graph), count))


def _best(graph: Graph, candidates: Iterable[Schedule], replica: int | None, first: int) -> Entry:
    def entry(schedule: Schedule) -> Entry:
        excess = 0.0 if graph.limit is None else max(0.0, peak(graph, schedule) - graph.limit * ROUNDING)
        return Entry(excess, simulate(graph, schedule).seconds, replica, first, schedule)

    nothing = Entry(0.0, 0.0, replica, first, Schedule([[] for _ in range(graph.stages)]))
    return min(map(entry, candidates), key=lambda entry: entry[:2], default=nothing)
