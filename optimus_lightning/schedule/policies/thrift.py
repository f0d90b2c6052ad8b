"""Meets a memory limit: by keeping fewer batches in flight, and by recomputing or offloading layers."""

from collections import defaultdict
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from math import ceil, inf

from optimus_lightning.schedule.graph import Graph, Schedule, Thrift
from optimus_lightning.schedule.policies.greedy import Rules, play
from optimus_lightning.schedule.policies.memory import Room
from optimus_lightning.schedule.simulator import simulate

_LEVELS = (0.0, 0.25, 0.5, 0.75, 1.0)  # the share of each LLM chunk's layers that is thrifty
ROUNDING = 1 + 1e-5  # by which a peak may pass its limit
_MOVABLE_SHARE = 0.25  # of the limit, at most


def within_limit(graph: Graph, rules: Rules) -> Schedule:
    """The fastest schedule found that fits ``graph.limit``, or else the leanest."""
    if graph.limit is None:
        return play(graph, rules)
    leanest = _play(graph, rules._replace(split=False), 1.0, 0.0)
    if peak(graph, leanest) > graph.limit:
        return leanest
    candidates = [*(_play(graph, rules, level, graph.limit) for level in _LEVELS), leanest]
    fitting = (
        _relaxed(graph, schedule, graph.limit) for schedule in candidates if peak(graph, schedule) <= graph.limit
    )
    return min(fitting, key=lambda schedule: simulate(graph, schedule).seconds)


def least(graph: Graph) -> float:
    """The lowest limit that is sure to be met: one batch at a time, with every layer and piece recomputed."""
    most = passing = 0.0
    for calls, generators in zip(graph.calls, graph.generators, strict=True):
        kept: dict[int | None, float] = defaultdict(float)
        for task in (task for chains in calls for chain in chains for task in chain):
            if graph.homes[task] is None:
                passing = max(passing, graph.size[task])
            else:
                passing = max(passing, graph.spare(task))
                kept[graph.homes[task]] += graph.size[task] - graph.layers[task] * graph.spare(task)
        late = sum(graph.size[task] for chain in generators for task in chain if graph.homes[task] is None)
        most = max(most, late + max(kept.values(), default=0.0))
    return most + passing


def peak(graph: Graph, schedule: Schedule) -> float:
    """The most activations that any rank keeps."""
    return max(peaks(graph, schedule), default=0.0)


def peaks(graph: Graph, schedule: Schedule) -> list[float]:
    return [max(usage, default=0.0) for usage in _usages(graph, schedule)]


def _play(graph: Graph, rules: Rules, level: float, limit: float) -> Schedule:
    lean, thrift = copy(graph), {}
    lean.cost, lean.size, lean.weighing = list(graph.cost), list(graph.size), list(graph.weighing)
    for task in range(0, len(graph.tasks), 2):
        if graph.homes[task] is not None and graph.size[task] and (layers := ceil(level * graph.layers[task])):
            options = [Thrift(layers, False), Thrift(layers, True)][: 2 if graph.costs.device.offload_bytes else 1]
            # Until a chunk is weighed, offloading it looks free.
            thrift[task] = min(options[: 2 if graph.spare(task) else 1], key=lambda o: sum(graph.delays(task, o)))
            for twin, delay in enumerate(graph.delays(task, thrift[task]), task):
                lean.cost[twin] += delay
                lean.size[twin] -= layers * graph.spare(task)
            lean.weighing[task + 1] = 0.0
    # One layer or one piece at a time comes back for its backward.
    pieces = (size for size, home in zip(graph.size, graph.homes, strict=True) if home is None)
    free = max(0.0, limit - max((0.0, *map(graph.spare, thrift), *pieces)))
    movable = min(rules.room.movable, _MOVABLE_SHARE * free)
    return replace(play(lean, rules._replace(room=Room(free - movable, movable, strict=True))), thrift=thrift)


def _spared(graph: Graph, schedule: Schedule, forward: int) -> tuple[float, float]:
    """The activations that a forward does not keep, and how many of them are back at once while it runs again."""
    if forward in schedule.recomputed:
        return graph.size[forward], graph.size[forward]
    if forward in schedule.thrift:
        return schedule.thrift[forward].layers * graph.spare(forward), graph.spare(forward)
    return 0.0, 0.0


def _usages(graph: Graph, schedule: Schedule) -> Iterator[list[float]]:
    """For each stage, the activations during each entry of its order. All lanes' count as if they were one's."""
    slices = schedule.slices()
    for order in schedule.orders:
        usage, live, begun = [], 0.0, set()
        for entry in order:
            task = max(entry, ~entry)
            spared, passing = _spared(graph, schedule, task & ~1)
            if task % 2 == 0 and task not in begun:
                live += graph.size[task] - spared
                begun.add(task)
            usage.append(live + passing)
            if entry > 0 and task % 2 and task not in slices:
                live -= graph.size[task] - spared
            live -= sum(graph.size[backward] / slices[backward] for backward in schedule.weights.get(entry, ()))
        yield usage


def _relaxed(graph: Graph, schedule: Schedule, limit: float) -> Schedule:
    """Keep again whatever still fits, starting with the activations that live the shortest."""
    thrift, recomputed = dict(schedule.thrift), set(schedule.recomputed)
    for order, usage in zip(schedule.orders, _usages(graph, schedule), strict=True):
        place = {task: index for index, task in enumerate(order)}
        lives = {
            task: range(place[task], place[task + 1] + 1) for task in order if task in thrift or task in recomputed
        }
        for task, life in sorted(lives.items(), key=lambda item: len(item[1])):
            spared, passing = _spared(graph, schedule, task)
            between = max((usage[index] for index in life[1:-1]), default=-inf)
            ends = max(usage[life[0]], usage[life[-1]])
            if max(between, ends - passing) + spared <= limit:
                thrift.pop(task, None)
                recomputed.discard(task)
                usage[life[0]] -= passing
                usage[life[-1]] -= passing
            elif task in thrift and (layers := int(max(0.0, limit - max(between, ends)) // passing)):
                layers = min(layers, thrift[task].layers - 1)
                thrift[task], spared = thrift[task]._replace(layers=thrift[task].layers - layers), layers * passing
            else:
                continue
            for index in life:
                usage[index] += spared
    return replace(schedule, thrift=thrift, recomputed=frozenset(recomputed))
