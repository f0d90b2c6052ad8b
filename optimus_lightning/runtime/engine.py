"""One optimizer step, from the batches of an accumulation window to summed gradients."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from optimus_lightning.model.batches import count_tokens, fields_of
from optimus_lightning.model.catching import Catcher
from optimus_lightning.model.items import Call
from optimus_lightning.model.outline import Outliner
from optimus_lightning.model.packing import Packed, pack
from optimus_lightning.model.probe import Probe
from optimus_lightning.model.seeding import Seeder, mix
from optimus_lightning.model.standins import StandIns
from optimus_lightning.parallel.consensus import Attempt, Failure, gather_objects
from optimus_lightning.parallel.gradients import Gradients
from optimus_lightning.parallel.residency import Residency
from optimus_lightning.parallel.tensor.parallel import TensorParallel
from optimus_lightning.parallel.transport import Transport
from optimus_lightning.parallel.tree import combine
from optimus_lightning.plan.costs import Costs, Device
from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.plan.workload import Microbatch, ModuleShape, Piece, piece_count
from optimus_lightning.planner.choose import Choice
from optimus_lightning.runtime.executor import Executor, Mailbox
from optimus_lightning.runtime.first_batch import FirstBatch
from optimus_lightning.runtime.overlap import Overlap
from optimus_lightning.runtime.profiler import Profiler
from optimus_lightning.runtime.window import Loaded, Shared, Skeleton
from optimus_lightning.runtime.worker import Step, Tools, Worker
from optimus_lightning.schedule.graph import Graph
from optimus_lightning.schedule.policies import fastest
from optimus_lightning.schedule.simulator import Simulation
from optimus_lightning.schedule.transfers import INPUTS, add_transfers
from optimus_lightning.schedule.validator import validate

_WARY_STEPS = 3


class ReportingStep(Step, Protocol):
    def report(self) -> Any:
        """What the step recorded on this rank."""

    def merge(self, reports: list[Any]) -> Any:
        """Several reports as one."""


class ReturningStep(Step, Protocol):
    def effects(self, seat: int) -> list[Any]:
        """What the step did here that belongs on the seat which loaded the batch."""


_Prepared = tuple[Shared, list[Packed]]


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
        gaps: Sequence[str],
    ) -> None:
        self.residency, self.choice, self.anatomy = residency, choice, stand_ins.anatomy
        self.groups, device = residency.groups, residency.device
        self.gradients = Gradients(residency.weights, self.groups, device)
        probe, seeder = Probe(stand_ins.anatomy.root), Seeder(device)
        stream = torch.cuda.Stream(device) if device.type == "cuda" and self.groups.grid.tp > 1 else None
        self.tools = Tools(stand_ins, seeder, probe, Outliner(stand_ins, probe), stream)
        self.overlap = Overlap(self.gradients, enabled="dp" in gaps)
        self._tensor = TensorParallel(stand_ins, residency, seeder)
        self._catcher = Catcher(stand_ins, self.tools.probe)
        self._first_batch = FirstBatch(self.tools)
        self._transport = Transport(self.groups, device)
        forwards = {name: shape.forward_only() for name, shape in shapes.items()}
        self._costs, self._forward_costs = (Costs(work, choice.placement, kind) for work in (shapes, forwards))
        self._shapes, self._gaps = shapes, gaps
        self._trainable: list[bool] = []
        self._steps = 0

    def agree(self, attempt: Attempt, progress: Progress, weight: float = 0.0) -> float:
        """Check that no rank has failed or run out of data, and return the sum of their ``weight``."""
        world, (batches, last_batch) = self.groups.host_world, progress
        totals = torch.tensor([attempt.error is not None, last_batch, weight], dtype=torch.float64, device="cpu")
        dist.all_reduce(totals, group=world)
        failed, ended, total = totals.tolist()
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
        self, loaded: list[Loaded], step: ReportingStep, seed: int, progress: Progress, profiler: Profiler
    ) -> Outcome:
        """Leave the window's gradient on the parameters. An error on any rank is raised on all of them."""
        self._notice_freezing()
        with self.gradients.accumulating(), self._replaying():
            own, weight = self._prepare_all(loaded, step, seed, progress, sum(mb.weight for mb in loaded))
            attempt = Attempt()
            worker, simulation = self._execute(own, step, weight, self._costs, self.tools, profiler, attempt)
            reached, recorded = 0, step.merge([])
            with attempt.guard():
                reached, recorded = self.gradients.reached(), step.report()
            self.gradients.start(llm=False)
            report = self._conclude(attempt, _Report(attempt.failure, reached, recorded), step.merge, worker)
            profiler.add("pipeline", worker.started, profiler.mark())
        with profiler.span("dp_reduce"):
            self.gradients.finish(report.reached)
        return Outcome(report.recorded, weight, worker.flops(), simulation)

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
        effects = [step.effects(seat) for seat in range(self.groups.grid.seats)]
        return int(count), [one for part in self._transport.deliver(effects, "return its results") for one in part]

    @contextmanager
    def _replaying(self) -> Iterator[None]:
        with self.tools.seeder.preserved(), self._tensor.installed(), self.tools.stand_ins.installed():
            yield

    def _prepare_all(
        self, loaded: list[Loaded], step: Step, seed: int, progress: Progress, amount: float
    ) -> tuple[list[_Prepared], float]:
        attempt, own = Attempt(), []
        with attempt.guard():
            self._catcher.refresh()
            self._first_batch.check(loaded, step)
            own = [self._prepare(mb, step, mix(seed, dist.get_rank(), index)) for index, mb in enumerate(loaded)]
        return own, self.agree(attempt, progress, amount)

    def _execute(
        self,
        own: list[_Prepared],
        step: Step,
        weight: float,
        costs: Costs,
        tools: Tools,
        profiler: Profiler,
        attempt: Attempt,
    ) -> tuple[Worker, Simulation]:
        """Share the microbatches, schedule them, and run this rank's part."""
        by_seat = self._transport.exchange([shared for shared, _ in own], "share its microbatches")
        window = [shared for microbatches in by_seat for shared in microbatches]
        gaps = self._gaps if torch.is_grad_enabled() else ("pp",)
        graph = Graph(self.choice.placement, [shared.size for shared in window], costs, gaps)
        simulation = fastest(graph, self.choice.presets)
        programs = add_transfers(simulation)
        validate(graph, programs)

        first = sum(map(len, by_seat[: self.groups.seat]))
        arguments = {
            chain[0]: call
            for index, (_, calls) in enumerate(own, first)
            for chain, call in zip(graph.pieces[index], calls, strict=True)
        }
        mailbox: Mailbox = {(INPUTS, task): call for task, call in arguments.items()}
        await_weights = partial(self.overlap.await_weights, profiler)
        worker = Worker(tools, step, graph, simulation.schedule, window, weight, profiler, await_weights)

        def start_sums() -> None:
            with attempt.guard():
                self.gradients.reached()
            self.gradients.start(llm=True)

        try:
            Executor(graph, self._transport, mailbox, attempt).execute(programs[self.groups.seat], worker, start_sums)
        finally:
            worker.abandon()
        await_weights(True)
        with attempt.guard():
            _backward_into_step(arguments, mailbox)
        return worker, simulation

    def _notice_freezing(self) -> None:
        if self.tools.ledgers is not None:
            trainable = [weight.parameter.requires_grad for weight in self.residency.weights]
            if trainable != self._trainable:
                self._trainable = trainable
                self.tools.ledgers.clear()

    def _prepare(self, loaded: Loaded, step: Step, seed: int) -> _Prepared:
        """What the other stages need of a microbatch, and the encoder call for each of its pieces."""
        fields, seeder = dict(fields_of(loaded.data)), self.tools.seeder
        withheld = [key for encoder in self.anatomy.encoders.values() for key in encoder.items.withheld(fields)]
        skeleton, tokens = Skeleton.of(loaded.data, withheld), count_tokens(loaded.data, loaded.samples)

        def replay() -> None:
            seeder.seed_all(seed)
            with step.precision(), self.tools.stand_ins.without_collectives():
                step.loss(pack(loaded.data).unpack(), loaded.arguments, None)

        pieces: list[tuple[Piece, Call]] = []
        for name, call in self._catcher.catch(replay, fields, lambda n: seeder.seed_torch(mix(seed, n, 2))).items():
            wanted = partial(piece_count, self.choice.placement, self._shapes, name, tokens)
            pieces += self._catcher.divide(name, call, fields, wanted)
        size = Microbatch(self.groups.seat, tokens, tuple(piece for piece, _ in pieces))
        shared = Shared(size, skeleton, loaded.arguments, loaded.samples, loaded.weight, seed, self._catcher.autocasts)
        return shared, [pack(call) for _, call in pieces]

    def _conclude(
        self, attempt: Attempt, own: _Report, merge_records: Callable[[list[Any]], Any], worker: Worker
    ) -> _Report:
        """Share errors, records and measurements: first along the pipeline, then across its replicas."""

        def merge(reports: list[_Report]) -> _Report:
            failures, bits, records = zip(*reports, strict=True)
            return _Report(next(filter(None, failures), None), reduce(or_, bits), merge_records(list(records)))

        # The first step's times include one-off costs, such as lazy initialisation.
        measuring = self._steps and not torch.are_deterministic_algorithms_enabled()
        measured = (
            (worker.measurements(), worker.filling(), self.overlap.seconds) if measuring else ([], (0, 0), (0, 0))
        )
        seats = self._transport.exchange((own, *measured), "finish its tasks")
        reports, tasks, fillings, collectives = zip(*seats, strict=True)
        report = combine(merge(list(reports)), merge, self.groups.host_replicas)
        attempt.raise_any([report.failure])
        costs = worker.graph.costs
        costs.update(measurement for found in tasks for measurement in found)
        costs.update_fill(*map(sum, zip(*fillings, strict=True)))
        costs.head, costs.tail = map(list, zip(*collectives[:: self.groups.grid.tp], strict=True))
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
