"""Runs some steps to their ends and through their backwards, in as many rounds as their calls take.

A round is one task graph with one schedule. A steady step needs one. Between rounds all ranks exchange a status, which
carries their errors, and make the collectives that the steps have asked for.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial, reduce
from itertools import chain
from operator import add, or_
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from optimus_lightning.distributed.consensus import Attempt, Failure, combine
from optimus_lightning.planner.costs import Measurement
from optimus_lightning.runtime.counting import Count
from optimus_lightning.runtime.dispatch import Dispatch
from optimus_lightning.runtime.executor import Executor, Summing
from optimus_lightning.runtime.forecast import Forecast
from optimus_lightning.runtime.loss import Tally
from optimus_lightning.runtime.profiler import Profiler
from optimus_lightning.runtime.routing import collective_refusal
from optimus_lightning.runtime.segments import Segments
from optimus_lightning.runtime.step import Step
from optimus_lightning.runtime.worker import Worker
from optimus_lightning.schedule.actions import Kind, Task
from optimus_lightning.schedule.graph import BatchSize
from optimus_lightning.schedule.lowering import Program
from optimus_lightning.schedule.placement import STEP
from optimus_lightning.schedule.simulator import Simulation

if TYPE_CHECKING:
    from optimus_lightning.runtime.engine import Engine


class Status(NamedTuple):
    """Where the steps stand after a round, on one rank or on all.

    Attributes:
        calls: Whether a step waits for a call.
        collectives: The name of the collective that a step waits for, for each rank that has one.
        pending: Whether any backward is left.
        reached, late: As :class:`Gradients` says.
        signal: The number of a signal that asked a rank to stop, or 0.
        held: Whether a step's backward has to wait until all ranks have their losses.
    """

    failure: Failure | None
    calls: bool
    collectives: tuple[str, ...]
    pending: bool
    reached: int
    late: bool
    tally: Tally
    notices: tuple[str, ...]
    signal: int
    held: bool

    def plus(self, other: "Status") -> "Status":
        rules = (lambda a, b: a or b, or_, add, or_, or_, or_, Tally.plus, _joined, max, or_)
        return Status(*(rule(ours, theirs) for rule, ours, theirs in zip(rules, self, other, strict=True)))  # type: ignore[operator]


def _joined(ours: tuple[str, ...], theirs: tuple[str, ...]) -> tuple[str, ...]:
    return ours + theirs if ours != theirs else ours


class Rounds:
    """The rounds of one accumulation window, or of one batch of an evaluation.

    Attributes:
        simulations: Those of the rounds so far.
        signal: Tells the number of a signal that has asked this rank to stop, or 0.
        measuring: Whether the tasks' times count for the costs.
        loss_scale: That of a gradient scaler, which Lightning takes out of the gradients again.
        notices: The lines in which any rank has said that a shortcut is off.
    """

    def __init__(self, engine: "Engine", forecast: Forecast, profiler: Profiler, accumulation: int = 1) -> None:
        self._engine, self._forecast, self._weights = engine, forecast, engine.weights
        self.profiler, self.accumulation = profiler, accumulation
        self.signal: Callable[[], int] = lambda: 0
        self.count, self._attempt = Count(engine.tools), Attempt()
        self.simulations: list[Simulation] = []
        self.notices: list[str] = []
        self.measuring, self.exchanges, self.loss_scale = False, 0, 1.0
        self._steps: Sequence[Step] = ()

    def start(self, step: Step) -> None:
        """Run a step to its first call."""
        if step.trains:
            self.count.watch(step)
        with self._outside_rounds():
            self._resume(step)

    def run(self, steps: Sequence[Step], calls: bool, reducing: bool, coming: list[BatchSize] | None = None) -> Status:
        """An error on any rank is raised on all of them.

        Args:
            calls: Whether a step on some rank is known to wait for a call.
            reducing: Whether to start summing the gradients during the first round, in the hope that it is the last.
            coming: A guess at the next window, on which the scheduler works during this one.
        """
        self._steps, unfinished = steps, []
        status = None if calls else self._exchange()
        while status is None or status.calls or status.collectives:
            if status is None or status.calls:
                worker, program = self._plan(coming)
                status = self._execute(worker, program, reducing)
                unfinished += [(worker, program)] if status.pending else []
                reducing, coming = False, None
            else:
                status = self._make_collective(status)
        if status.held and self._engine.scaling is not None:
            self._engine.scaling.give_up(seeded=bool(status.tally.shares))
        if status.pending:
            if not status.tally.shares:
                self._weights.learn(status.tally)
            with self._attempt.guard(), self._outside_rounds():
                for step in (step for step in steps if not step.seeded):
                    self._seed(step, in_lockstep=True)
            for worker, program in reversed(unfinished):
                worker.segments.unwinding = True
                status = self._execute(worker, program, reducing=False)
            status = status if unfinished else self._exchange()
        for step in steps:
            self._forecast.learn(step.guess, step.calls)
            if step.trains:
                self.count.add_step(step)
        self._steps = ()
        return status

    def _resume(self, step: Step) -> None:
        step.resume()
        if step.done and step.trains:
            self._weights.add(step.weight)

    def _seed(self, step: Step, in_lockstep: bool = False) -> None:
        scale = self.loss_scale if self._engine.scaling is None else self._engine.scaling.value
        step.backward(self._weights.seed(step.weight) * scale / self.accumulation, in_lockstep)

    def _outside_rounds(self) -> Any:
        return self.profiler.span(Task(Kind(STEP, 0, False), 0, 0, 0, 0.0))

    def _plan(self, coming: list[BatchSize] | None) -> tuple[Worker, Program]:
        engine, scheduler, forecast, costs = self._engine, self._engine.scheduler, self._forecast, self._forecast.costs
        waiting, own = [(s, s.waiting) for s in self._steps if isinstance(s.waiting, Dispatch)], []
        with self._attempt.guard():
            for step in (step for step in self._steps if step.done and step.trains and not (step.held or step.seeded)):
                self._seed(step)
            own = [forecast.batch(step.guess, step.calls, dispatch.shape) for step, dispatch in waiting]
        by_rank = engine.transport.exchange((own, coming or [], scheduler.offer(costs)), "share its batches' sizes")
        present, future, offers = zip(*by_rank, strict=True)
        simulation, program = scheduler.plan(list(chain(*present)), costs, offers)
        if coming is not None:
            scheduler.foresee(list(chain(*future)), costs, simulation.seconds)
        self.simulations.append(simulation)
        with self._attempt.guard():
            scheduler.check_memory(simulation)
        first, graph = sum(map(len, present[: engine.groups.balance_rank])), simulation.graph
        segments = Segments(graph, {i: step for i, (step, _) in enumerate(waiting, first)}, self._resume, self._seed)
        return Worker(engine.tools, segments, simulation.schedule, self.count, self.profiler, engine.overlap), program

    def _execute(self, worker: Worker, program: Program, reducing: bool) -> Status:
        gradients, started = self._engine.gradients, self.profiler.mark()

        def start_sums(llm: bool = True) -> None:
            if reducing:
                with self._attempt.guard():
                    gradients.reached()
                gradients.start(llm)

        # Tensor-parallel collectives lie inside the tasks, and must not cross the data-parallel ones.
        summing: Summing = gradients.summing if reducing and worker.graph.tp_size == 1 else nullcontext
        try:
            Executor(worker.graph, self._engine.transport, self._attempt).execute(program, worker, start_sums, summing)
        finally:
            worker.close()
        self._engine.overlap.await_weights(self.profiler, True)
        start_sums(llm=False)
        status = self._exchange(worker)
        self.profiler.add("pipeline", started, self.profiler.mark())
        return status

    def _make_collective(self, status: Status) -> Status:
        """No call is under way, so every rank's oldest open step is at the same collective, as under DDP."""
        if len(status.collectives) < self._engine.groups.host_world.size():
            raise collective_refusal(status.collectives[0], "by the steps of only some ranks")
        with self._attempt.guard(), self._outside_rounds():
            self._resume(next(step for step in self._steps if not step.done))
        return self._exchange()

    def _exchange(self, worker: Worker | None = None) -> Status:
        """Share statuses and measurements: first within the balance group, then across the groups."""
        engine, costs = self._engine, self._forecast.costs
        groups, shortcuts = engine.groups, engine.tools.shortcuts
        waiting, reached, late = [step.waiting for step in self._steps], 0, False
        with self._attempt.guard():
            if torch.is_grad_enabled():
                reached, late = engine.gradients.reached(), engine.gradients.late()
        notices, shortcuts.notices = tuple(shortcuts.notices), []
        calls = any(isinstance(one, Dispatch) for one in waiting)
        names = tuple(one for one in waiting if isinstance(one, str))
        pending, tally = any(step.pending for step in self._steps), self._weights.own
        rest = tally, notices, self.signal(), any(step.held for step in self._steps)
        own = Status(self._attempt.failure, calls, names[:1], pending, reached, late, *rest)
        measured: tuple[Any, ...] = [], (0.0, 0.0), (0.0, 0.0)
        if worker is not None and self.measuring:
            measured = *self._read_times(worker), engine.overlap.seconds
        ranks = engine.transport.exchange((own, worker.footprints if worker else [], *measured), "finish its tasks")
        statuses, footprints, tasks, fillings, collectives = zip(*ranks, strict=True)
        merge = partial(reduce, Status.plus)
        status = combine(merge(statuses), merge, groups.host_across_groups)
        self._attempt.raise_any([status.failure])
        self.notices, self.exchanges = [*self.notices, *status.notices], self.exchanges + 1
        if worker is not None:
            costs.update(measurement for found in tasks for measurement in found)
            costs.update_fill(*map(sum, zip(*fillings, strict=True)))
            costs.update_footprints(footprint for found in footprints for footprint in found)
            grid = groups.grid
            by_stage = collectives[: grid.replica_size : grid.tp]
            costs.all_gather_time, costs.reduce_time = map(list, zip(*by_stage, strict=True))
        return status

    def _read_times(self, worker: Worker) -> tuple[list[Measurement], list[float]]:
        """Those of the rounds that the device has finished."""
        tasks: list[Measurement] = []
        unread, filling = self._forecast.unread, [0.0, 0.0]
        unread.append(worker.timings.close())
        while unread and unread[0].ready:
            found, more = unread.popleft().read(self._engine.groups.balance_rank)
            tasks, filling = tasks + found, list(map(add, filling, more))
        return tasks, filling
