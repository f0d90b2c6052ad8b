"""Memory budgets: how many activations a rank may keep, so that filling bubbles needs little more than 1F1B."""

from typing import NamedTuple

from optimus_lightning.schedule.actions import Op
from optimus_lightning.schedule.graph import Graph, Schedule

_SLACK = 2  # microbatches, at most, that cover a result's way to its step and back


class MemoryBudget(NamedTuple):
    """The activations that each stage may keep. One batch always gets what it needs of the ``fixed`` share.

    Attributes:
        fixed: For tasks with a stage, their postponed weight gradients included.
        movable: For the others.
        strict: Whether an encoder microbatch that the LLM waits for is recomputed if it does not fit.
    """

    fixed: float
    movable: float
    strict: bool = False


def usual_budget(graph: Graph) -> MemoryBudget:
    """What 1F1B's first stage keeps, with a batch's rows waiting for their loss, and a window of encoder work."""
    count, homes, pp = _microbatches(graph), graph.homes, graph.pp
    flight = in_flight(graph) + (pp - 1) * (graph.placement.interleave > 1 and not graph.placement.v_shape)
    window = flight + graph.rows - 1 + 2 * (pp > 1)  # encoder activations outlive their batch's rows
    placed = [task for task in graph.forwards if homes[task] is not None]
    fixed = sum(graph.activations[task] * (window if graph.tasks[task].encodes else flight) for task in placed)
    encoding = ([task for chain in chains for task in chain if homes[task] is None] for chains in graph.encoders)
    movables = [[graph.activations[task] for task in tasks] for tasks in encoding]
    sizes, largest = list(map(sum, movables)), max((size for sizes in movables for size in sizes), default=0.0)
    holders = graph.placement.stages(*(c for name in graph.placement.encoders for c in graph.placement.chunks[name]))
    movable = max(sizes) + (window + pp - 1) * sum(sizes) / count
    return MemoryBudget(fixed / count / pp, largest + movable / max(1, len(holders)))


def deep_budget(graph: Graph) -> MemoryBudget:
    """For a pipeline that is longer than the LLM's part of it: as many microbatches in flight as it has stages."""
    budget, sizes = usual_budget(graph), [0.0] * graph.pp
    for task in graph.forwards:
        if (home := graph.homes[task]) is not None:
            sizes[home % graph.pp] += graph.activations[task]
    depth = in_flight(graph) + len(graph.placement.generators) * (graph.rows + 1)
    return budget._replace(fixed=max(budget.fixed, depth * max(sizes) / _microbatches(graph)))


def in_flight(graph: Graph) -> int:
    """The microbatches that keep a pipeline busy: 1F1B's, the other rows of a batch, and some slack."""
    return graph.pp + graph.rows - 1 + min(_SLACK, graph.pp // 2 or graph.stages > 1)


def encoder_budgets(graph: Graph) -> list[float]:
    """For each rank, its share of a window of microbatches. The window's length does not grow with the step's.

    A rank that has less LLM work gets more of the window. In a short step, ranks may also keep what their bubble
    before the LLM holds, as the matching backwards are all that can fill the one after it.
    """
    ranks, count, pp, balance_replicas = graph.size, _microbatches(graph), graph.pp, graph.placement.balance_replicas
    forwards = [[task for chain in chains for task in chain] for chains in graph.encoders]
    sizes = [sum(graph.activations[task] * graph.tp_sizes[task] for task in tasks) for tasks in forwards]
    window = 2 * in_flight(graph) + (2 if graph.placement.interleave > 1 and not graph.placement.v_shape else 0)
    total = balance_replicas * (max(sizes) + (window - 1) * sum(sizes) / count)
    even = graph.even_load()
    idle = [max(0.0, even - load) for load in fixed_loads(graph)]
    shares = [max(1 / ranks, free / sum(idle)) if any(idle) else 1 / ranks for free in idle]
    encoding = sum(graph.cost[task] * graph.tp_sizes[task] for tasks in forwards for task in tasks)
    hop = sum(graph.cost[chain[0]] for chains in graph.llm for chain in chains) / count
    rate = sum(sizes) / encoding * min(1.0, 4 * graph.stages / count) ** 2 if encoding else 0.0
    bubbles = [graph.all_gather_time[stage] + stage * hop for stage in range(pp)]
    if any(graph.tp_comm_time):  # backwards can then overlap all along, so forwards may fill the wait for the first
        bubbles = [bubble + 2 * (pp - 1 - stage) * hop for stage, bubble in enumerate(bubbles)]
    budgets = (total * share + bubbles[rank // graph.tp_size % pp] * rate for rank, share in enumerate(shares))
    return [budget * (1 + 1e-6) for budget in budgets]


def fixed_loads(graph: Graph) -> list[float]:
    """For each rank, the seconds of the work that cannot move: the LLM's, and the steps'."""
    loads = [0.0] * graph.stages
    for cost, home in zip(graph.cost, graph.homes, strict=True):
        loads[home or 0] += cost * (home is not None)
    return [load for load in loads for _ in range(graph.tp_size)]


def _microbatches(graph: Graph) -> int:
    return sum(max(1, len(chains)) for chains in graph.llm)


def encoder_peaks(graph: Graph, schedule: Schedule) -> list[float]:
    """The most encoder activations that each rank keeps at once."""
    live, peaks = [0.0] * graph.size, [0.0] * graph.size
    for stage, order in enumerate(schedule.orders):
        for op, task, *_ in order:
            forward, size = graph.forward_of[task.number], graph.activations[task.number]
            if op is Op.BACKWARD_WEIGHT or not task.encodes or forward in schedule.recomputed:
                continue
            first = stage * graph.tp_size + schedule.tp_ranks.get(forward, 0)
            for rank in range(first, first + graph.tp_sizes[forward]):
                peaks[rank] = max(peaks[rank], live[rank] + size * (not task.kind.backward))
                if op is Op.RUN:
                    live[rank] += -size if task.kind.backward else size
    return peaks
