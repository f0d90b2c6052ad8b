"""The order in which batches enter the LLM. A balance group has one, so that its replicas cannot deadlock."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from math import ceil

from optimus_lightning.schedule.graph import Graph


def as_given(graph: Graph) -> list[int]:
    return by_turns(graph, range(len(graph.batches)))


def heavy_first(graph: Graph, first_count: int, last_count: int) -> list[int]:
    """Between light ends, the heaviest first. Their backwards are then ready for the most collectives."""
    _, rising = _by_encoder_work(graph)
    low, high = _batches(graph, last_count), _batches(graph, last_count) + _batches(graph, first_count)
    return by_turns(graph, rising[low:high] + rising[high:][::-1] + rising[:low][::-1])


def light_ends(graph: Graph, first_count: int, last_count: int) -> list[int]:
    """An order that starts and ends with that many microbatches of little encoder work, and is even between.

    Nothing can hide the first batch's encoder forward or the last one's backward, so those should be small.
    """
    work, rest = _by_encoder_work(graph)
    first_count, last_count = _batches(graph, first_count), _batches(graph, last_count)
    first: list[int] = []
    last: list[int] = []
    for turn in range(max(first_count, last_count)):
        for end, size in ((last, last_count), (first, first_count)):
            if turn < size and rest:
                end.append(rest.pop(0))
    mean, ahead = sum(work[batch] for batch in rest) / max(1, len(rest)), 0.0
    middle: list[int] = []
    while rest:
        middle.append(rest.pop(0 if ahead >= 0 else -1))
        ahead += work[middle[-1]] - mean
    return by_turns(graph, first + middle + last[::-1])


def shared_first(graph: Graph) -> list[int]:
    """The batches with rows on several replicas go first, so that no replica waits for another at the step's end."""
    _, rising = _by_encoder_work(graph)
    replicas = [set(map(graph.replica, (steps, *rows))) for steps, rows in zip(graph.steps, graph.llm, strict=True)]
    return sorted(by_turns(graph, rising), key=lambda batch: len(replicas[batch]) == 1)


def best_fit(graph: Graph) -> list[int]:
    """DistTrain's order: the smallest first, the next smallest last, and the rest to match the LLM's pace."""
    (work, rising), first_count = _by_encoder_work(graph), _batches(graph, 1)
    ends = first_count + _batches(graph, graph.pp - 1)
    first, last, rest = rising[:first_count], rising[first_count:ends], rising[ends:]
    mean, behind, middle = sum(work[batch] for batch in rest) / max(1, len(rest)), 0.0, []
    while rest:
        fitting = max(0, bisect_right(rest, mean - behind, key=work.__getitem__) - 1)
        middle.append(rest.pop(fitting))
        behind += work[middle[-1]] - mean
    return by_turns(graph, [*first, *middle, *reversed(last)])


def by_turns(graph: Graph, order: Iterable[int]) -> list[int]:
    """The same order within each replica, with the replicas taking turns so that none waits for its first batch."""
    entered: Counter[int] = Counter()
    turns = {}
    for batch in order:
        replicas = [graph.replica(chain) for chain in graph.llm[batch]] or [0]
        turns[batch] = min(entered[replica] for replica in replicas)
        entered.update(replicas)
    return sorted(turns, key=turns.__getitem__)


def _by_encoder_work(graph: Graph) -> tuple[list[float], list[int]]:
    """Each batch's seconds of encoder work, and the batches from the lightest to the heaviest."""
    work = [sum(map(graph.load, chains)) for chains in graph.encoders]
    return work, sorted(range(len(work)), key=work.__getitem__)


def _batches(graph: Graph, microbatches: int) -> int:
    """How many batches give each replica so many microbatches."""
    return ceil(microbatches / graph.rows) * graph.placement.balance_replicas
