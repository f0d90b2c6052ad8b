"""How many activations a rank may keep."""

from typing import NamedTuple

from optimus_lightning.schedule.graph import Graph, Schedule


class Room(NamedTuple):
    """The activations that each stage may keep. One microbatch always gets what it needs of the ``fixed`` room.

    Attributes:
        fixed: For tasks with a position, their postponed weight gradients included.
        movable: For the others.
        strict: Whether a piece that the LLM waits for is recomputed if it does not fit, rather than kept anyway.
    """

    fixed: float
    movable: float
    strict: bool = False


def usual_room(graph: Graph) -> Room:
    """What 1F1B keeps of the LLM, which is one microbatch's worth, and a stage's share of a window of pieces."""
    count, homes = len(graph.microbatches), graph.homes
    fixed = sum(size for size, home in zip(graph.size[::2], homes[::2], strict=True) if home is not None) / count
    if graph.placement.interleave > 1 and not graph.placement.v_shape:
        fixed *= 1 + (graph.pp - 1) / graph.pp
    pieces = [[task for chain in chains for task in chain if homes[task] is None] for chains in graph.pieces]
    sizes = [sum(graph.size[task] for task in tasks) for tasks in pieces]
    hosts = graph.placement.stages(*(c for name in graph.placement.encoders for c in graph.placement.chunks[name]))
    largest = max((graph.size[task] for tasks in pieces for task in tasks), default=0.0)
    return Room(fixed, largest + (max(sizes) + (2 * graph.pp - 1) * sum(sizes) / count) / max(1, len(hosts)))


def deep_room(graph: Graph) -> Room:
    """For a pipeline that is longer than the LLM's part of it: as many microbatches in flight as it has stages."""
    room, sizes = usual_room(graph), [0.0] * graph.stages
    for size, home in zip(graph.size[::2], graph.homes[::2], strict=True):
        sizes[home or 0] += size * (home is not None)
    depth = graph.pp + len(graph.placement.generators)
    return room._replace(fixed=max(room.fixed, depth * max(sizes) / len(graph.microbatches)))


def encoder_budgets(graph: Graph) -> list[float]:
    """For each seat, its share of a window of microbatches. The window's length depends on the pipeline alone.

    A rank that has less LLM work gets more of the window. In a short step, ranks may also keep what their bubble
    before the LLM holds, as the matching backwards are all that can fill the one after it.
    """
    seats, count = graph.seats, len(graph.microbatches)
    forwards = [[task for chain in chains for task in chain] for chains in graph.pieces]
    sizes = [sum(graph.size[task] * graph.width[task] for task in tasks) for tasks in forwards]
    window = 2 * graph.stages + (2 if graph.placement.interleave > 1 and not graph.placement.v_shape else 0)
    total = max(sizes) + (window - 1) * sum(sizes) / count
    even = graph.even_load()
    room = [max(0.0, even - load) for load in llm_loads(graph)]
    shares = [max(1 / seats, free / sum(room)) if any(room) else 1 / seats for free in room]
    encoding = sum(graph.cost[task] * graph.width[task] for tasks in forwards for task in tasks)
    hop = sum(graph.cost[chain[0]] for chain in graph.llm) / count
    rate = sum(sizes) / encoding * min(1.0, 4 * graph.stages / count) ** 2 if encoding else 0.0
    bubbles = [graph.head[stage] + stage * hop for stage in range(graph.stages)]
    if any(graph.gap):  # then backwards have gaps all along the step, so forwards may also fill the wait for the first
        bubbles = [bubble + 2 * (graph.stages - 1 - stage) * hop for stage, bubble in enumerate(bubbles)]
    return [(total * share + bubbles[seat // graph.lanes] * rate) * (1 + 1e-6) for seat, share in enumerate(shares)]


def llm_loads(graph: Graph) -> list[float]:
    """Seconds of LLM work on each seat."""
    loads = [0.0] * graph.stages
    for chain in graph.llm:
        for task in chain:
            loads[graph.homes[task] or 0] += graph.cost[task] + graph.cost[task + 1]
    return [load for load in loads for _ in range(graph.lanes)]


def encoder_peaks(graph: Graph, schedule: Schedule) -> list[float]:
    """The most encoder activations that each seat keeps at once."""
    live, peaks = [0.0] * graph.seats, [0.0] * graph.seats
    for stage, order in enumerate(schedule.orders):
        for entry in order:
            task = max(entry, ~entry)
            forward = task & ~1
            if graph.tasks[task].piece is None or forward in schedule.recomputed:
                continue
            first = stage * graph.lanes + schedule.lanes.get(forward, 0)
            for seat in range(first, first + graph.width[task]):
                peaks[seat] = max(peaks[seat], live[seat] + graph.size[task] * (task == forward))
                if entry >= 0:
                    live[seat] += graph.size[task] if task == forward else -graph.size[task]
    return peaks
