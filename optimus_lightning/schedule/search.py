"""DIP's search: a Monte Carlo tree over the rankings of a step's segments."""

import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf, log, sqrt

from optimus_lightning.schedule.graph import Graph
from optimus_lightning.schedule.presets.dip import Segment, interleave, quick_rankings
from optimus_lightning.schedule.simulator import Simulation

_COMPLETIONS = 10  # that score a new node
_EXPLORATION = 0.02  # in shares of the work bound
_SWAPS = 2


@dataclass
class _Node:
    """The rankings that start with some segments. It keeps its best one, as only the best will ever run."""

    best: list[Segment]
    score: float
    visits: int = 1
    children: dict[Segment, "_Node"] = field(default_factory=dict)


def search(graph: Graph, seed: int) -> Iterator[tuple[float, list[Segment]]]:
    """Yield the best ranking so far and its simulated seconds, after each one that is tried. The caller stops it."""
    draw, bound = random.Random(seed), graph.even_load()

    def scored(ranking: list[Segment]) -> _Node:
        return _Node(ranking, bound / Simulation(graph, interleave(graph, ranking)).seconds)

    root = max(map(scored, quick_rankings(graph)), key=lambda node: node.score)
    yield bound / root.score, root.best
    while len(root.best) > 1:
        path = _descend(root)
        depth, parent = len(path) - 1, path[-1]
        segment = next((segment for segment in parent.best[depth:] if segment not in parent.children), None)
        if segment is not None:
            start = [*parent.best[:depth], segment, *(other for other in parent.best[depth:] if other != segment)]
            path.append(parent.children.setdefault(segment, _Node(start, 0.0, 0)))
        for node in path:
            node.visits += 1
        for _ in range(_COMPLETIONS):
            tried = scored(_varied(path[-1].best, len(path) - 1, draw))
            for node in (node for node in path if tried.score >= node.score):
                node.best, node.score = tried.best, tried.score
            yield bound / root.score, root.best


def _descend(root: _Node) -> list[_Node]:
    """Down to a node that may have another child. One with more visits may have more."""
    path = [root]
    while (left := len(root.best) - len(path) + 1) and len(path[-1].children) >= min(left, sqrt(path[-1].visits)):
        spread = log(path[-1].visits)
        path.append(max(path[-1].children.values(), key=lambda c: c.score + _EXPLORATION * sqrt(spread / c.visits)))
    return path


def _varied(ranking: list[Segment], fixed: int, draw: random.Random) -> list[Segment]:
    """A random completion of the first ``fixed`` segments. One near a good ranking is far more often good itself."""
    rest = ranking[fixed:]
    for _ in range(_SWAPS if len(rest) > 1 else 0):
        one, other = draw.sample(rest, 2)
        if draw.random() < 0.5:
            rest.remove(one)
            rest.insert(draw.randrange(len(rest) + 1), one)
        else:  # two batches trade places, in every segment that both have
            trade, present = {one.batch: other.batch, other.batch: one.batch}, set(rest)
            swapped = (each._replace(batch=trade.get(each.batch, each.batch)) for each in rest)
            rest = [new if new in present else old for old, new in zip(rest, swapped, strict=True)]
    return ranking[:fixed] + rest


def better_rankings(graph: Graph, seed: int, seconds: float) -> Iterator[list[Segment] | None]:
    """For about so many seconds, yield each ranking that beats the earlier ones, and None for every other try."""
    deadline, best = time.monotonic() + seconds, inf
    for simulated, ranking in search(graph, seed):
        yield ranking if simulated < best else None
        best = min(best, simulated)
        if time.monotonic() > deadline:
            return
