"""The order in which microbatches enter the LLM, and the replica that each enters."""

from bisect import bisect_right
from collections.abc import Sequence

from optimus_lightning.plan.costs import Costs, Kind
from optimus_lightning.plan.placement import LLM, Placement
from optimus_lightning.plan.workload import Microbatch
from optimus_lightning.schedule.graph import Graph

_GAIN = 0.99


def heavy_first(graph: Graph, head: int, tail: int) -> list[int]:
    """Between light ends, the heaviest first. Their backwards are then ready for the most gaps."""
    rising = sorted(range(len(graph.microbatches)), key=graph.encoder_seconds)
    return rising[tail : tail + head] + rising[tail + head :][::-1] + rising[:tail][::-1]


def light_ends(graph: Graph, head: int, tail: int) -> list[int]:
    """``head`` microbatches with little encoder work first, ``tail`` last, and the rest at an even pace between.

    Nothing can hide the first microbatch's encoder forward or the last one's backward, so those should be small.
    """
    work = [graph.encoder_seconds(microbatch) for microbatch in range(len(graph.microbatches))]
    rest = sorted(range(len(work)), key=work.__getitem__)
    first: list[int] = []
    last: list[int] = []
    for turn in range(max(head, tail)):
        for end, size in ((last, tail), (first, head)):
            if turn < size and rest:
                end.append(rest.pop(0))
    mean, ahead = sum(work[microbatch] for microbatch in rest) / max(1, len(rest)), 0.0
    middle: list[int] = []
    while rest:
        middle.append(rest.pop(0 if ahead >= 0 else -1))
        ahead += work[middle[-1]] - mean
    return first + middle + last[::-1]


def of_replicas(graph: Graph, order: Sequence[int]) -> list[list[int]]:
    return [[each for each in order if graph.microbatches[each].replica == replica] for replica in graph.replicas]


def best_fit(graph: Graph) -> list[int]:
    """DistTrain's order: the smallest first, the next smallest last, and the rest to match the LLM's beat."""
    work = [graph.encoder_seconds(microbatch) for microbatch in range(len(graph.microbatches))]
    first, *rest = sorted(range(len(work)), key=work.__getitem__)
    last, rest = rest[: graph.pp - 1], rest[graph.pp - 1 :]
    beat, behind, middle = sum(work[microbatch] for microbatch in rest) / max(1, len(rest)), 0.0, []
    while rest:
        fitting = max(0, bisect_right(rest, beat - behind, key=work.__getitem__) - 1)
        middle.append(rest.pop(fitting))
        behind += work[middle[-1]] - beat
    return [first, *middle, *reversed(last)]


def across_replicas(microbatches: Sequence[Microbatch], placement: Placement, costs: Costs) -> list[int]:
    """Each microbatch's replica: the largest first, each to the least loaded. None moves unless that gains."""
    own = [microbatch.owner // placement.grid.seats for microbatch in microbatches]
    if placement.pod == 1:
        return own
    work = [_seconds(microbatch, placement, costs) for microbatch in microbatches]
    before, loads, moved = [0.0] * placement.pod, [0.0] * placement.pod, list(own)
    for index in sorted(range(len(work)), key=lambda index: -work[index]):
        moved[index] = min(range(placement.pod), key=lambda replica: (loads[replica], replica != own[index]))
        loads[moved[index]] += work[index]
        before[own[index]] += work[index]
    return moved if max(loads) < _GAIN * max(before) else own


def _seconds(microbatch: Microbatch, placement: Placement, costs: Costs) -> float:
    pieces = (*microbatch.pieces, *microbatch.generated)
    return sum(
        costs.seconds(Kind(module, chunk, backward), tokens, items) * placement.width(module)
        for module, tokens, items in (
            (LLM, microbatch.tokens, microbatch.items),
            *((p.encoder, p.tokens, 0) for p in pieces),
        )
        for chunk in range(len(placement.chunks[module]))
        for backward in (False, True)
    )
