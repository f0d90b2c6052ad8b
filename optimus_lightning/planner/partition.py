"""Cuts a chain of layers into stages of even cost."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from math import inf


def partition(costs: Sequence[float], parts: int) -> list[int]:
    """Lengths of ``parts`` non-empty runs whose largest cost is least, and which are even within that."""
    if not 1 <= parts <= len(costs):
        raise ValueError(f"cannot cut {len(costs)} layers into {parts} parts")
    prefix = [0.0, *accumulate(costs)]
    largest, _ = _best_cut(prefix, parts, max, limit=prefix[-1] / parts + max(costs))
    _, lengths = _best_cut(prefix, parts, lambda total, run: total + run * run, limit=largest)
    return lengths


def _best_cut(
    prefix: list[float], parts: int, combine: Callable[[float, float], float], limit: float
) -> tuple[float, list[int]]:
    """Dynamic programming over the cuts whose runs cost at most ``limit``."""
    size = len(prefix) - 1
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}
    for done in range(1, parts + 1):
        following: dict[int, tuple[float, list[int]]] = {}
        for start, (score, lengths) in best.items():
            for stop in range(start + 1, size - (parts - done) + 1):
                run = prefix[stop] - prefix[start]
                if run > limit * (1 + 1e-9):
                    break
                if combine(score, run) <= following.get(stop, (inf,))[0]:
                    following[stop] = (combine(score, run), [*lengths, stop - start])
        best = following
    return best[size]
