"""Fine placement: whenever a stage would wait for its next LLM task, it takes encoder work instead."""

from collections import deque
from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from optimus_lightning.schedule.graph import Graph
from optimus_lightning.schedule.policies.memory import llm_loads


class Habits(NamedTuple):
    """When a stage takes encoder work.

    Attributes:
        forward_fit: The share of a forward that must fit into the bubble. The rest delays the LLM.
        backward_fit: The same for a backward.
        modesty: The share of a piece that must fit into the stage's even share of the step's work.
    """

    forward_fit: float
    backward_fit: float
    modesty: float


def fill(
    graph: Graph, order: Sequence[int], llm: Sequence[Sequence[int]], budgets: Sequence[float], habits: Habits
) -> list[list[int]]:
    """Merge the encoder's tasks into the stages' LLM orders, by playing the step forward in time."""
    return _Filler(graph, order, llm, budgets, habits).run()


class _Filler:
    def __init__(
        self, graph: Graph, order: Sequence[int], llm: Sequence[Sequence[int]], budgets: Sequence[float], habits: Habits
    ) -> None:
        self.graph, self.budgets, self.habits = graph, budgets, habits
        self.llm = [deque(tasks) for tasks in llm]
        self.forwards = deque(chain[0] for microbatch in order for chain in graph.pieces[microbatch])
        self.backwards: list[deque[int]] = [deque() for _ in llm]
        self.loads = llm_loads(graph)
        self.even_load = sum(graph.cost) / graph.stages
        self.live = [0.0] * graph.stages
        self.free_at = [0.0] * graph.stages
        self.end = [inf] * len(graph.tasks)
        self.orders: list[list[int]] = [[] for _ in llm]

    def run(self) -> list[list[int]]:
        now, left = 0.0, len(self.graph.tasks)
        deepest_first = range(self.graph.stages - 1, -1, -1)
        while left:
            for stage in deepest_first:
                if self.free_at[stage] <= now and self._take(stage, now):
                    left -= 1
            upcoming = min((time for time in self.free_at if time > now), default=None)
            if upcoming is None:
                # The LLM waits for features that no stage has room for: the emptiest goes over its budget.
                self._take_forward(self.live.index(min(self.live)), now)
                left -= 1
            else:
                now = upcoming
        return self.orders

    def _ready_at(self, task: int) -> float:
        ready = 0.0
        for need in self.graph.needs[task]:
            if self.end[need] > ready:
                ready = self.end[need]
        return ready

    def _take(self, stage: int, now: float) -> bool:
        cost, habits = self.graph.cost, self.habits
        bubble = self._ready_at(self.llm[stage][0]) - now if self.llm[stage] else inf
        if bubble <= 0:
            self._start(stage, self.llm[stage].popleft(), now)
            return True
        full = False
        if self.forwards and self._has_time_for(stage, self.forwards[0]):
            task = self.forwards[0]
            full = bool(self.backwards[stage]) and self.live[stage] + self.graph.size[task] > self.budgets[stage]
            if not full and cost[task] * habits.forward_fit <= bubble:
                self._take_forward(stage, now)
                return True
        if self.backwards[stage]:
            task = self.backwards[stage][0]
            if self._ready_at(task) <= now and (full or cost[task] * habits.backward_fit <= bubble):
                self.live[stage] -= self.graph.size[task]
                self._start(stage, self.backwards[stage].popleft(), now)
                return True
        return False

    def _has_time_for(self, stage: int, task: int) -> bool:
        load, cost = self.loads[stage], self.graph.cost
        return load + self.habits.modesty * (cost[task] + cost[task + 1]) <= self.even_load or load == min(self.loads)

    def _take_forward(self, stage: int, now: float) -> None:
        task, cost = self.forwards.popleft(), self.graph.cost
        self.loads[stage] += cost[task] + cost[task + 1]
        self.live[stage] += self.graph.size[task]
        self.backwards[stage].append(task + 1)
        self._start(stage, task, now)

    def _start(self, stage: int, task: int, now: float) -> None:
        self.end[task] = self.free_at[stage] = now + self.graph.cost[task] + self.graph.latency
        self.orders[stage].append(task)
