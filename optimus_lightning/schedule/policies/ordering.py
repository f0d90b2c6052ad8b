"""The order in which microbatches enter the LLM."""

from optimus_lightning.schedule.graph import Graph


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
