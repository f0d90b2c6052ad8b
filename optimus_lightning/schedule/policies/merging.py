"""A rule for the list scheduler: follow fixed orders, and fit in the tasks that they leave out.

When a step task is ready depends on other ranks, so it has no fixed place among its own rank's tasks.
"""

from collections import deque
from collections.abc import Mapping, Sequence

from optimus_lightning.schedule.graph import Graph, Schedule
from optimus_lightning.schedule.list_scheduler import ListScheduler


def with_steps(graph: Graph, orders: Sequence[Sequence[int]], tp_ranks: Mapping[int, int]) -> Schedule:
    """Each task that is not in ``orders`` runs as soon as it is ready and its rank is free.

    Where the orders wait for each other, as those of two replicas that share a batch can, one task goes out of turn.
    """
    return Schedule(_InOrder(graph, orders, tp_ranks).play(), tp_ranks=tp_ranks)


class _InOrder(ListScheduler):
    """Each stage takes the next task of its order, or a ready one that is in no order."""

    def __init__(self, graph: Graph, orders: Sequence[Sequence[int]], tp_ranks: Mapping[int, int]) -> None:
        super().__init__(graph)
        self._queues, self._tp_ranks = [deque(order) for order in orders], {**tp_ranks, **graph.step_tp_ranks}
        self._fixed = {task: stage for stage, order in enumerate(orders) for task in order}
        self._stages = [self._fixed.get(task, home or 0) for task, home in enumerate(graph.homes)]
        self._clocks = [0.0] * graph.size

    def travels(self, consumer: int, stage: int) -> bool:
        return self._stages[consumer] != stage

    def on_ready(self, task: int) -> None:
        if task not in self._fixed or self._queues[self._fixed[task]][0] == task:
            self.remind(self.arrival[task], task in self._fixed, task)

    def on_event(self, now: float, in_order: int, task: int) -> None:
        graph, stage = self.graph, self._stages[task]
        first = stage * graph.tp_size + self._tp_ranks.get(graph.forward_of[task], 0)
        ranks = slice(first, first + graph.tp_sizes[task])
        start = max(self.arrival[task], graph.all_gather_time[stage] * graph.is_llm(task), *self._clocks[ranks])
        if start > now:
            return self.remind(start, in_order, task)
        self._clocks[ranks] = [now + graph.cost[task]] * graph.tp_sizes[task]
        if in_order:
            (queue := self._queues[stage]).popleft()
            if queue and not self.missing[queue[0]]:
                self.remind(0.0, True, queue[0])
        self.run(task, stage, now + graph.cost[task])

    def on_stall(self, now: float) -> None:
        ready = ((at, task, queue) for queue in self._queues for at, task in enumerate(queue) if not self.missing[task])
        _, task, queue = min(ready)
        queue.remove(task)
        queue.appendleft(task)
        self.remind(0.0, True, task)
