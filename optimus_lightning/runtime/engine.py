"""One optimizer step, from the batches of an accumulation window to summed gradients."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from optimus_lightning.model.outline import Outliner
from optimus_lightning.model.packing import Packed
from optimus_lightning.model.patching import patched
from optimus_lightning.model.probe import Probe
from optimus_lightning.model.seeding import Seeder
from optimus_lightning.model.standins import StandIns
from optimus_lightning.model.weighing import Weighing
from optimus_lightning.parallel.consensus import Attempt, Failure, gather_objects
from optimus_lightning.parallel.gradients import Gradients
from optimus_lightning.parallel.residency import Residency
from optimus_lightning.parallel.tensor.parallel import TensorParallel
from optimus_lightning.parallel.transport import Transport
from optimus_lightning.parallel.tree import combine
from optimus_lightning.plan.costs import Costs, Device
from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.plan.workload import ModuleShape
from optimus_lightning.planner.choice import Choice
from optimus_lightning.planner.request import Request
from optimus_lightning.runtime.executor import Executor, Mailbox
from optimus_lightning.runtime.intake import Intake, Prepared
from optimus_lightning.runtime.overlap import Overlap
from optimus_lightning.runtime.profiler import Profiler
from optimus_lightning.runtime.scheduler import Scheduler
from optimus_lightning.runtime.tools import Step, Tools
from optimus_lightning.runtime.window import Loaded
from optimus_lightning.runtime.worker import Worker
from optimus_lightning.schedule.simulator import Simulation
from optimus_lightning.schedule.transfers import INPUTS

_WARY_STEPS = 3


class ReportingStep(Step, Protocol):
    def report(self) -> Any:
        """What the step recorded on this rank."""

    def merge(self, reports: list[Any]) -> Any:
        """Several reports as one."""


class ReturningStep(Step, Protocol):
    def effects(self, seat: int) -> list[Any]:
        """What the step did here that belongs on the seat which loaded the batch."""


class _Report(NamedTuple):
    failure: Failure | None
    reached: int
    recorded: Any


class Progress(NamedTuple):
    """How many batches this rank has loaded in this epoch, and whether they are all that it has."""

    batches: int
    last: bool


class Outcome(NamedTuple):
    recorded: Any
    weight: float
    flops: float
    simulation: Simulation


class Engine:
    def __init__(
        self,
        stand_ins: StandIns,
        residency: Residency,
        choice: Choice,
        shapes: Mapping[str, ModuleShape],
        kind: Device,
        request: Request,
    ) -> None:
        self.residency, self.choice, self.anatomy = residency, choice, stand_ins.anatomy
        self.groups, device = residency.groups, residency.device
        self.gradients = Gradients(residency.weights, self.groups, device)
        probe, seeder = Probe(stand_ins.anatomy.root), Seeder(device)
        stream = torch.cuda.Stream(device) if device.type == "cuda" and self.groups.grid.tp > 1 else None
        self.tools = Tools(stand_ins, seeder, probe, Outliner(stand_ins, probe), Weighing(self.anatomy.root), stream)
        self.overlap = Overlap(self.gradients, enabled="dp" in request.gaps)
        self._tensor = TensorParallel(stand_ins, residency, seeder, choice.schedule == "disttrain")
        self._transport = Transport(self.groups, device)
        forwards = {name: shape.forward_only() for name, shape in shapes.items()}
        self._costs, self._forward_costs = (Costs(work, choice.placement, kind) for work in (shapes, forwards))
        self.scheduler = Scheduler(choice, request, shapes, self.groups, self._transport)
        self._limited, self._unweighed = request.memory_limit is not None, False
        self._intake = Intake(self.tools, self.groups.mate, partial(self.scheduler.pieces, self._costs))
        self._trainable: list[bool] = []
        self._steps = 0

    def agree(self, attempt: Attempt, progress: Progress, weight: float = 0.0) -> float:
        """Check that no rank has failed or run out of data, and return the sum of their ``weight``."""
        world, (batches, last_batch) = self.groups.host_world, progress
        own = [attempt.error is not None, last_batch, weight, self._unweighed]
        dist.all_reduce(totals := torch.tensor(own, dtype=torch.float64, device="cpu"), group=world)
        failed, ended, total, unweighed = totals.tolist()
        if unweighed:
            self._unweighed = True
            self._costs.footprints.clear()
        if failed:
            attempt.settle(world)
        if 0 < ended < world.size():
            ends = gather_objects(last_batch, world)
            raise OptimusError(
                f"Rank {ends.index(True)} has {batches} batches in this epoch, but rank {ends.index(False)} has at "
                f"least {batches + 1}. Give every rank as many batches, or set Trainer(limit_train_batches={batches})."
            )
        return total

    def run(
        self,
        loaded: list[Loaded],
        step: ReportingStep,
        seed: int,
        progress: Progress,
        profiler: Profiler,
        coming: list[Loaded] | None = None,
    ) -> Outcome:
        """Leave the window's gradient on the parameters. An error on any rank is raised on all of them.

        ``coming`` is a guess at the next window, for a scheduler that searches.
        """
        self._notice_freezing()
        splitting = "auto" in self.choice.presets and self.groups.grid.tp == 1
        with (
            self.gradients.accumulating(),
            self._replaying(),
            patched(self.tools.weighing.patches() if splitting else ()),
        ):
            own, weight = self._prepare_all(loaded, step, seed, progress, sum(mb.weight for mb in loaded))
            attempt = Attempt()
            worker, simulation = self._execute(own, step, weight, self._costs, self.tools, profiler, attempt, coming)
            reached, recorded = 0, step.merge([])
            with attempt.guard():
                reached, recorded = self.gradients.reached(), step.report()
            self.gradients.start(llm=False)
            report = self._conclude(attempt, _Report(attempt.failure, reached, recorded), step.merge, worker)
            profiler.add("pipeline", worker.started, profiler.mark())
        with profiler.span("dp_reduce"):
            self.gradients.finish(report.reached)
        if self._unweighed:  # only now is it known what the step needed
            self._unweighed = False
            with attempt.guard():
                self.scheduler.check_memory(simulation)
            attempt.settle(self.groups.host_world)
        return Outcome(report.recorded, weight, worker.count.total(), simulation)

    def evaluate(self, loaded: list[Loaded], step: ReturningStep, seed: int) -> tuple[int, list[Any]]:
        """Run forwards only. Return the number of batches that all ranks brought, and the effects of this rank's."""
        with torch.no_grad(), self._replaying():
            own, count = self._prepare_all(loaded, step, seed, Progress(0, False), len(loaded))
            if not count:
                return 0, []
            attempt, tools = Attempt(), replace(self.tools, ledgers=None)
            worker, _ = self._execute(
                own, step, 0.0, self._forward_costs, tools, Profiler(self.residency.device), attempt
            )
            self._conclude(attempt, _Report(attempt.failure, 0, None), lambda _: None, worker)
        effects = [step.effects(seat) for seat in range(len(self.groups.mates))]
        return int(count), [one for part in self._transport.deliver(effects, "return its results") for one in part]

    @contextmanager
    def _replaying(self) -> Iterator[None]:
        with self.tools.seeder.preserved(), self._tensor.installed(), self.tools.stand_ins.installed():
            yield

    def _prepare_all(
        self, loaded: list[Loaded], step: Step, seed: int, progress: Progress, amount: float
    ) -> tuple[list[Prepared], float]:
        attempt, own = Attempt(), []
        with attempt.guard():
            own = self._intake.prepare(loaded, step, seed)
        return own, self.agree(attempt, progress, amount)

    def _execute(
        self,
        own: list[Prepared],
        step: Step,
        weight: float,
        costs: Costs,
        tools: Tools,
        profiler: Profiler,
        attempt: Attempt,
        coming: list[Loaded] | None = None,
    ) -> tuple[Worker, Simulation]:
        """Share the microbatches, schedule them, and run this rank's part."""
        guesses = []
        with suppress(Exception):  # the transfer hooks have not seen these batches yet
            guesses = [self._intake.guess(microbatch) for microbatch in coming or ()]
        by_seat = self._transport.exchange(([shared for shared, _ in own], guesses), "share its microbatches")
        window = [shared for microbatches, _ in by_seat for shared in microbatches]
        order, simulation, program = self.scheduler.plan([shared.size for shared in window], costs)
        if coming is not None:
            self.scheduler.foresee([size for _, sizes in by_seat for size in sizes], costs, simulation.seconds)
        window, graph = [window[index] for index in order], simulation.graph
        with attempt.guard():
            self.scheduler.check_memory(simulation)
        first = sum(len(microbatches) for microbatches, _ in by_seat[: self.groups.mate])
        arguments = {
            chain[0]: call
            for index, (_, calls) in enumerate(own, first)
            for chain, call in zip(graph.pieces[order.index(index)], calls, strict=True)
        }
        mailbox: Mailbox = {(INPUTS, task): call for task, call in arguments.items()}
        await_weights = partial(self.overlap.await_weights, profiler)
        worker = Worker(tools, step, graph, simulation.schedule, window, weight, profiler, await_weights)

        def start_sums() -> None:
            with attempt.guard():
                self.gradients.reached()
            self.gradients.start(llm=True)

        try:
            Executor(graph, self._transport, mailbox, attempt).execute(program, worker, start_sums)
        finally:
            worker.abandon()
        await_weights(True)
        with attempt.guard():
            _backward_into_step(arguments, mailbox)
        return worker, simulation

    def _notice_freezing(self) -> None:
        """A task's FLOPs and activations depend on what trains."""
        if self.tools.ledgers is not None or self._limited:
            trainable = [weight.parameter.requires_grad for weight in self.residency.weights]
            if trainable != self._trainable:
                self._trainable, self._unweighed = trainable, self._limited
                (self.tools.ledgers or {}).clear()

    def _conclude(
        self, attempt: Attempt, own: _Report, merge_records: Callable[[list[Any]], Any], worker: Worker
    ) -> _Report:
        """Share errors, records and measurements: first within the pod, then across the pods."""

        def merge(reports: list[_Report]) -> _Report:
            failures, bits, records = zip(*reports, strict=True)
            return _Report(next(filter(None, failures), None), reduce(or_, bits), merge_records(list(records)))

        # The first step's times include one-off costs, such as lazy initialisation.
        measuring = self._steps and not torch.are_deterministic_algorithms_enabled()
        measured: tuple[Any, ...] = [], (0, 0), (0, 0)
        if measuring:
            measured = worker.measurements(self.groups.mate), worker.filling(), self.overlap.seconds
        seats = self._transport.exchange((own, worker.footprints, *measured), "finish its tasks")
        reports, footprints, tasks, fillings, collectives = zip(*seats, strict=True)
        report = combine(merge(list(reports)), merge, self.groups.host_pods)
        attempt.raise_any([report.failure])
        costs = worker.graph.costs
        costs.update(measurement for found in tasks for measurement in found)
        costs.update_fill(*map(sum, zip(*fillings, strict=True)))
        costs.update_footprints(footprint for found in footprints for footprint in found)
        grid = self.groups.grid
        costs.head, costs.tail = map(list, zip(*collectives[: grid.seats : grid.tp], strict=True))
        self._steps += 1
        self.tools.stand_ins.wary = self._steps < _WARY_STEPS
        return report


def _backward_into_step(arguments: Mapping[int, Packed], mailbox: Mailbox) -> None:
    """Carry the gradients of encoder arguments into the trainable code that computed them."""
    pairs = []
    for task, call in arguments.items():
        if (gradients := mailbox.get((task + 1, INPUTS))) is not None:
            pairs += [pair for pair in zip(call.tensors, gradients.unpack(), strict=True) if pair[1] is not None]
    if pairs:
        torch.autograd.backward(*zip(*pairs, strict=True))
