"""List scheduling: the step is played forward in time, and a rank that is free takes a task that is ready."""

from abc import ABC, abstractmethod
from heapq import heappop, heappush

from optimus_lightning.schedule.actions import Action, Op
from optimus_lightning.schedule.graph import Graph


class ListScheduler(ABC):
    """The event loop that all presets share. A subclass is the rule by which a stage picks its next task.

    Attributes:
        missing: For each task, how many of those that it waits for have yet to start.
        arrival: For each task, when the last of its inputs so far arrives.
        unstarted: How many tasks are left.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self.unstarted = graph, len(graph.tasks)
        self.missing = [len(needs) + backward for needs, backward in zip(graph.needs, graph.is_backward, strict=True)]
        self.arrival = [0.0] * len(graph.tasks)
        self._orders: list[list[Action]] = [[] for _ in range(graph.stages)]
        self._events: list[tuple[float, int, int]] = []

    @abstractmethod
    def on_ready(self, task: int) -> None:
        """All of a task's inputs are on their way."""

    @abstractmethod
    def on_event(self, now: float, kind: int, subject: int) -> None:
        """The clock has reached something that ``remind`` was given."""

    def on_stall(self, now: float) -> None:
        """Tasks are left, but nothing is to come. A rule that can get here must start one."""
        raise NotImplementedError

    def travels(self, consumer: int, stage: int) -> bool:
        """Whether a result of that stage takes the latency to reach its consumer."""
        return False

    def play(self) -> list[list[Action]]:
        now, events = 0.0, self._events
        for steps in self.graph.steps:
            self.on_ready(steps[0])
        while events or self.unstarted:
            if events:
                now, kind, subject = heappop(events)
                self.on_event(now, kind, subject)
            else:
                self.on_stall(now)
        return self._orders

    def remind(self, time: float, kind: int = 0, subject: int = 0) -> None:
        """Events at the same time come by ``kind``, and then by ``subject``."""
        heappush(self._events, (time, kind, subject))

    def add(self, op: Op, task: int, stage: int) -> None:
        self._orders[stage].append(Action(op, self.graph.tasks[task]))

    def run(self, task: int, stage: int, end: float) -> None:
        """Put a task next on a stage, and tell those that wait for it."""
        graph = self.graph
        self._orders[stage].append(Action(Op.RUN, graph.tasks[task]))
        self.unstarted -= 1
        for consumer in graph.successors[task]:
            if (arrival := end + graph.latency if self.travels(consumer, stage) else end) > self.arrival[consumer]:
                self.arrival[consumer] = arrival
            self.missing[consumer] -= 1
            if not self.missing[consumer]:
                self.on_ready(consumer)
