"""Keeps the stages free for a step's first batches.

Until such a batch has its loss, no backward can run and no memory is freed, so whatever delays it stalls every stage.
"""

from collections.abc import Iterable, Sequence
from math import inf

from optimus_lightning.schedule.graph import Graph

_FIT = 0.7  # the share of a task that must be over when an escorted one comes by


class Escort:
    """Predicts when the first row of each of ``batches`` reaches each stage, on its way from its step to its loss.

    Attributes:
        offsets: For each task on that way, its seconds after the batch's departure if nothing holds it up.
    """

    def __init__(self, graph: Graph, batches: Iterable[int], cost: Sequence[float]) -> None:
        self._graph = graph
        self.offsets: dict[int, float] = {}
        self._ahead: list[list[int]] = [[] for _ in range(graph.stages)]
        self._departures: dict[int, float] = {}
        for batch in batches:
            (chain, *others), clock = graph.llm[batch], 0.0
            before, after = graph.steps[batch][graph.tasks[chain[0]].call :][:2]
            for task in (before, *chain, after):
                clock += sum(cost[other[-1]] for other in others) if task == after else 0.0
                self._ahead[graph.homes[task] or 0].append(task)
                self.offsets[task], clock = clock, clock + cost[task] + graph.latency

    def expect(self, task: int, start: float) -> None:
        self._departures[self._graph.tasks[task].batch] = start - self.offsets[task]

    def start(self, task: int, now: float) -> None:
        self._ahead[self._graph.homes[task] or 0].remove(task)
        self.expect(task, now)

    def longest(self, stage: int, now: float) -> float:
        """The seconds that a task of another batch may take there."""
        if not self._ahead[stage]:
            return inf
        tasks = self._graph.tasks
        times = (self._departures.get(tasks[task].batch, inf) + self.offsets[task] for task in self._ahead[stage])
        return min((time - now for time in times if time >= now), default=inf) / _FIT
