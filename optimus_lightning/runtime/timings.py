"""The times of one round's tasks on this rank. They are read once the device has run them, a step late on a GPU."""

from optimus_lightning.planner.costs import Measurement
from optimus_lightning.runtime.overlapped import OverlappedTask
from optimus_lightning.runtime.profiler import Mark, Profiler, Stopwatch
from optimus_lightning.schedule.actions import Op
from optimus_lightning.schedule.graph import Graph, Schedule


class Timings:
    """``tasks`` has each timed task's number, tokens and watch, and ``slices`` the marks of its weight gradients."""

    def __init__(self, graph: Graph, schedule: Schedule, profiler: Profiler) -> None:
        self._graph, self._schedule, self._profiler = graph, schedule, profiler
        self.tasks: list[tuple[int, float, Stopwatch]] = []
        self.slices: dict[int, list[tuple[Mark, Mark]]] = {}
        self._end: Mark = None

    def close(self) -> "Timings":
        self._end = self._profiler.mark()
        return self

    @property
    def ready(self) -> bool:
        return self._profiler.reached(self._end)

    def read(self, rank: int) -> tuple[list[Measurement], tuple[float, float]]:
        """The measurements, and the seconds of collectives that overlapped tasks used and were offered."""
        graph, found, timed, self.tasks = self._graph, [], self.tasks, []
        disturbed = _disturbed(self._schedule) if graph.tp_size > 1 else ()
        for number, tokens, watch in timed:
            (seconds, tp_comm_time), slices = watch.seconds(), self.slices.get(number)
            weight_time = None if slices is None else sum(self._profiler.between(*ends) for ends in slices)
            movable = graph.homes[number] is None and graph.tp_size == 1
            seen = (None if number in disturbed else tp_comm_time, weight_time, rank if movable else None)
            found.append(Measurement(watch.task.kind, tokens, seconds + (weight_time or 0.0), *seen))
        overlapped = [watch for *_, watch in timed if isinstance(watch, OverlappedTask)]
        return found, (sum(one.used for one in overlapped), sum(one.offered for one in overlapped))


def _disturbed(schedule: Schedule) -> set[int]:
    """The overlapped tasks, and those during which their stage has one. Neither shows its own waits for collectives."""
    found: set[int] = set()
    for order in schedule.orders:
        begun: set[int] = set()
        for op, task, *_ in order:
            if op is Op.BEGIN:
                begun.add(task.number)
            elif op is Op.RUN and begun:
                found.add(task.number)
                begun.discard(task.number)
    return found
