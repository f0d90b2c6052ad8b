"""Meets a memory limit: by keeping fewer batches in flight, and by recomputing or offloading layers."""

from collections import defaultdict
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from math import ceil, inf

from optimus_lightning.schedule.actions import Op
from optimus_lightning.schedule.graph import Graph, Recomputation, Schedule
from optimus_lightning.schedule.policies.greedy import Rules, play
from optimus_lightning.schedule.policies.memory import MemoryBudget
from optimus_lightning.schedule.simulator import Simulation

_LEVELS = (0.0, 0.25, 0.5, 0.75, 1.0)  # the share of each LLM chunk's layers that keep no activations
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
    fitting = (_relaxed(graph, one, graph.limit) for one in candidates if peak(graph, one) <= graph.limit)
    return min(fitting, key=lambda schedule: Simulation(graph, schedule).seconds)


def least(graph: Graph) -> float:
    """The lowest limit that is sure to be met: one batch at a time, with every layer and encoder recomputed."""
    most = temporary = 0.0
    for calls, generators in zip(graph.calls, graph.generators, strict=True):
        kept: dict[int | None, float] = defaultdict(float)
        for task in (task for chains in calls for chain in chains for task in chain):
            if graph.homes[task] is None:
                temporary = max(temporary, graph.activations[task])
            else:
                temporary = max(temporary, graph.spare(task))
                kept[graph.homes[task]] += graph.activations[task] - graph.layers[task] * graph.spare(task)
        late = sum(graph.activations[task] for chain in generators for task in chain if graph.homes[task] is None)
        most = max(most, late + max(kept.values(), default=0.0))
    return most + temporary


def peak(graph: Graph, schedule: Schedule) -> float:
    """The most activations that any rank keeps."""
    return max(peaks(graph, schedule), default=0.0)


def peaks(graph: Graph, schedule: Schedule) -> list[float]:
    return [max(usage, default=0.0) for usage in _usages(graph, schedule)]


def _play(graph: Graph, rules: Rules, level: float, limit: float) -> Schedule:
    lean, chosen = copy(graph), {}
    lean.cost, lean.activations, lean.weight_time = list(graph.cost), list(graph.activations), list(graph.weight_time)
    for task in graph.forwards:
        if graph.homes[task] is not None and graph.activations[task] and (layers := ceil(level * graph.layers[task])):
            offloads = graph.costs.device.offload_bytes and graph.spare(task)  # it looks free until it is measured
            options = [Recomputation(layers, offloaded) for offloaded in (False, True)[: 1 + bool(offloads)]]
            chosen[task] = min(options, key=lambda option: sum(graph.delays(task, option).values()))
            for each, delay in graph.delays(task, chosen[task]).items():
                lean.cost[each] += delay
                lean.activations[each] -= layers * graph.spare(task)
            lean.weight_time[graph.twin[task]] = 0.0
    # One layer or one encoder microbatch at a time comes back for its backward.
    encoders = (size for size, home in zip(graph.activations, graph.homes, strict=True) if home is None)
    free = max(0.0, limit - max((0.0, *map(graph.spare, chosen), *encoders)))
    movable = min(rules.memory_budget.movable, _MOVABLE_SHARE * free)
    budget = MemoryBudget(free - movable, movable, strict=True)
    return replace(play(lean, rules._replace(memory_budget=budget)), recomputed_layers=chosen)


def _spared(graph: Graph, schedule: Schedule, forward: int) -> tuple[float, float]:
    """The activations that a forward does not keep, and how many of them are back at once while it runs again."""
    if forward in schedule.recomputed:
        return graph.activations[forward], graph.activations[forward]
    if forward in schedule.recomputed_layers:
        return schedule.recomputed_layers[forward].layers * graph.spare(forward), graph.spare(forward)
    return 0.0, 0.0


def _usages(graph: Graph, schedule: Schedule) -> Iterator[list[float]]:
    """For each stage, the activations during each action of its order. All its ranks' count as if they were one's."""
    slices = schedule.slices()
    for order in schedule.orders:
        usage, live, begun = [], 0.0, set()
        for op, task in ((action.op, action.task.number) for action in order):
            if op is Op.BACKWARD_WEIGHT:
                live -= graph.activations[task] / slices[task]
                continue
            spared, temporary = _spared(graph, schedule, graph.forward_of[task])
            if not graph.is_backward[task] and task not in begun:
                live += graph.activations[task] - spared
                begun.add(task)
            usage.append(live + temporary)
            if op is Op.RUN and graph.is_backward[task] and task not in slices:
                live -= graph.activations[task] - spared
        yield usage


def _relaxed(graph: Graph, schedule: Schedule, limit: float) -> Schedule:
    """Keep again whatever still fits, starting with the activations that live the shortest."""
    chosen, recomputed = dict(schedule.recomputed_layers), set(schedule.recomputed)
    for order, usage in zip(schedule.orders, _usages(graph, schedule), strict=True):
        passes = (action.task.number for action in order if action.op is not Op.BACKWARD_WEIGHT)
        place = {task: index for index, task in enumerate(passes)}
        lean = (task for task in place if task in chosen or task in recomputed)
        lives = {task: range(place[task], place[graph.twin[task]] + 1) for task in lean}
        for task, life in sorted(lives.items(), key=lambda item: len(item[1])):
            spared, temporary = _spared(graph, schedule, task)
            between = max((usage[index] for index in life[1:-1]), default=-inf)
            ends = max(usage[life[0]], usage[life[-1]])
            if max(between, ends - temporary) + spared <= limit:
                chosen.pop(task, None)
                recomputed.discard(task)
                usage[life[0]] -= temporary
                usage[life[-1]] -= temporary
            elif task in chosen and (layers := int(max(0.0, limit - max(between, ends)) // temporary)):
                layers = min(layers, chosen[task].layers - 1)
                chosen[task], spared = chosen[task]._replace(layers=chosen[task].layers - layers), layers * temporary
            else:
                continue
            for index in life:
                usage[index] += spared
    return replace(schedule, recomputed_layers=chosen, recomputed=frozenset(recomputed))
