"""How many activations a rank may keep."""

from typing import NamedTuple

from optimus_lightning.schedule.graph import Graph, Schedule

_SLACK = 2  # microbatches, at most, that cover a result's way to its step and back


class Room(NamedTuple):
    """The activations that each stage may keep. One batch always gets what it needs of the ``fixed`` room.

    Attributes:
        fixed: For tasks with a position, their postponed weight gradients included.
        movable: For the others.
        strict: Whether a piece that the LLM waits for is recomputed if it does not fit, rather than kept anyway.
    """

    fixed: float
    movable: float
    strict: bool = False


def usual_room(graph: Graph) -> Room:
    """What 1F1B's first stage keeps, with a batch's rows waiting for their loss, and a share of a window of pieces."""
    count, homes, pp = _microbatches(graph), graph.homes, graph.pp
    flight = in_flight(graph) + (pp - 1) * (graph.placement.interleave > 1 and not graph.placement.v_shape)
    window = flight + graph.rows - 1 + 2 * (pp > 1)  # a batch's pieces live from before its first row to after its last
    fixed = sum(
        size * (window if task.encodes else flight)
        for task, size, home in zip(graph.tasks[::2], graph.size[::2], homes[::2], strict=True)
        if home is not None
    )
    pieces = [
        [graph.size[task] for chain in chains for task in chain if homes[task] is None] for chains in graph.pieces
    ]
    sizes, largest = list(map(sum, pieces)), max((size for sizes in pieces for size in sizes), default=0.0)
    hosts = graph.placement.stages(*(c for name in graph.placement.encoders for c in graph.placement.chunks[name]))
    movable = max(sizes) + (window + pp - 1) * sum(sizes) / count
    return Room(fixed / count / pp, largest + movable / max(1, len(hosts)))


def deep_room(graph: Graph) -> Room:
    """For a pipeline that is longer than the LLM's part of it: as many microbatches in flight as it has stages."""
    room, sizes = usual_room(graph), [0.0] * graph.pp
    for size, home in zip(graph.size[::2], graph.homes[::2], strict=True):
        sizes[(home or 0) % graph.pp] += size * (home is not None)
    depth = in_flight(graph) + len(graph.placement.generators) * (graph.rows + 1)
    return room._replace(fixed=max(room.fixed, depth * max(sizes) / _microbatches(graph)))


def in_flight(graph: Graph) -> int:
    """The microbatches that keep a pipeline busy: 1F1B's, the other rows of a batch, and some slack."""
    return graph.pp + graph.rows - 1 + min(_SLACK, graph.pp // 2)


def encoder_budgets(graph: Graph) -> list[float]:
    """For each seat, its share of a window of microbatches. The window's length does not grow with the step's.

    A rank that has less LLM work gets more of the window. In a short step, ranks may also keep what their bubble
    before the LLM holds, as the matching backwards are all that can fill the one after it.
    """
    seats, count, pp, pod = graph.seats, _microbatches(graph), graph.pp, graph.placement.pod
    forwards = [[task for chain in chains for task in chain] for chains in graph.pieces]
    sizes = [sum(graph.size[task] * graph.width[task] for task in tasks) for tasks in forwards]
    window = 2 * in_flight(graph) + (2 if graph.placement.interleave > 1 and not graph.placement.v_shape else 0)
    total = pod * (max(sizes) + (window - 1) * sum(sizes) / count)
    even = graph.even_load()
    room = [max(0.0, even - load) for load in fixed_loads(graph)]
    shares = [max(1 / seats, free / sum(room)) if any(room) else 1 / seats for free in room]
    encoding = sum(graph.cost[task] * graph.width[task] for tasks in forwards for task in tasks)
    hop = sum(graph.cost[chain[0]] for chains in graph.llm for chain in chains) / count
    rate = sum(sizes) / encoding * min(1.0, 4 * graph.stages / count) ** 2 if encoding else 0.0
    bubbles = [graph.head[stage] + stage * hop for stage in range(pp)]
    if any(graph.gap):  # then backwards have gaps all along the step, so forwards may also fill the wait for the first
        bubbles = [bubble + 2 * (pp - 1 - stage) * hop for stage, bubble in enumerate(bubbles)]
    return [
        (total * share + bubbles[seat // graph.lanes % pp] * rate) * (1 + 1e-6) for seat, share in enumerate(shares)
    ]


def fixed_loads(graph: Graph) -> list[float]:
    """For each seat, the seconds of the work that cannot move: the LLM's, and the steps'."""
    loads = [0.0] * graph.stages
    for cost, home in zip(graph.cost, graph.homes, strict=True):
        loads[home or 0] += cost * (home is not None)
    return [load for load in loads for _ in range(graph.lanes)]


def _microbatches(graph: Graph) -> int:
    return sum(max(1, len(chains)) for chains in graph.llm)


def encoder_peaks(graph: Graph, schedule: Schedule) -> list[float]:
    """The most encoder activations that each seat keeps at once."""
    live, peaks = [0.0] * graph.seats, [0.0] * graph.seats
    for stage, order in enumerate(schedule.orders):
        for entry in order:
            task = max(entry, ~entry)
            forward = task & ~1
            if not graph.tasks[task].encodes or forward in schedule.recomputed:
                continue
            first = stage * graph.lanes + schedule.lanes.get(forward, 0)
            for seat in range(first, first + graph.width[task]):
                peaks[seat] = max(peaks[seat], live[seat] + graph.size[task] * (task == forward))
                if entry >= 0:
                    live[seat] += graph.size[task] if task == forward else -graph.size[task]
    return peaks
