"""Evens out the replicas of a balance group, with as few microbatches moved as it takes."""

from collections.abc import Sequence
from math import inf

_GAIN = 0.99  # of the busiest replica's load, which more moves must beat


def balance(
    sizes: Sequence[float], owners: Sequence[int], fixed: Sequence[float], even: float, toll: float
) -> list[int]:
    """The replica for each microbatch. All amounts are seconds.

    Args:
        fixed: Each replica's load beside these microbatches.
        even: The load below which nothing is gained, as encoder work fills up the rest.
        toll: What a move adds.
    """
    order, best, places = sorted(range(len(sizes)), key=lambda index: -sizes[index]), inf, list(owners)
    for kept in (inf, even, 0.0):  # the load up to which a replica keeps its own, the largest first
        loads, dealt, rest = list(fixed), list(owners), []
        for index in order:
            if loads[owners[index]] + sizes[index] <= kept:
                loads[owners[index]] += sizes[index]
            else:
                rest.append(index)
        for index in rest:
            ends = [load + sizes[index] + toll * (replica != owners[index]) for replica, load in enumerate(loads)]
            dealt[index] = owners[index] if ends[owners[index]] == min(ends) else ends.index(min(ends))
            loads[dealt[index]] = min(ends)
        if (longest := max(even, *loads)) < _GAIN * best:
            best, places = longest, dealt
    return places
