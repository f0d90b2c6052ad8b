"""One optimizer step, from the steps of an accumulation window to summed gradients."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
import torch.distributed as dist

from optimus_lightning.distributed.consensus import Attempt, gather_objects, together
from optimus_lightning.distributed.gradients import Gradients
from optimus_lightning.distributed.transport import Transport
from optimus_lightning.distributed.weights import ModelWeights, SharedBuffers
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.patching import Route, StandIns, patched
from optimus_lightning.model.sizes import Guess
from optimus_lightning.planner.choice import Choice, Request
from optimus_lightning.planner.costs import CostModel, Device
from optimus_lightning.planner.cuts import Shapes
from optimus_lightning.runtime.dispatch import Dispatch
from optimus_lightning.runtime.forecast import Forecast
from optimus_lightning.runtime.loss import LossWeights, Tally
from optimus_lightning.runtime.overlap import Overlap
from optimus_lightning.runtime.profiler import Profiler
from optimus_lightning.runtime.rounds import Rounds
from optimus_lightning.runtime.scaling import LossScale
from optimus_lightning.runtime.scheduler import Scheduler
from optimus_lightning.runtime.step import Step
from optimus_lightning.runtime.tools import Tools
from optimus_lightning.schedule.simulator import Simulation


class Progress(NamedTuple):
    """How many batches this rank has loaded in this epoch, and whether they are all that it has."""

    batches: int
    last: bool


class Agreement(NamedTuple):
    """Whether any rank has a step, one that waits for a call, and a reason to go batch by batch."""

    steps: bool
    calls: bool
    in_order: bool


class Outcome(NamedTuple):
    """A window's result. ``simulation`` is that of its longest round."""

    has_weight: bool
    signal: int
    flops: float
    simulation: Simulation


class Engine:
    """Runs the steps of each accumulation window on all ranks together, and sums their gradients."""

    def __init__(
        self, tools: Tools, model_weights: ModelWeights, choice: Choice, shapes: Shapes, kind: Device, request: Request
    ) -> None:
        self.tools, self.model_weights, self.choice, self.spec = tools, model_weights, choice, tools.spec
        groups, device = model_weights.groups, model_weights.device
        self.groups, self.gradients = groups, Gradients(model_weights.weights, groups, device)
        self.overlap = Overlap(self.gradients, enabled="dp" in request.overlaps)
        self._buffers = SharedBuffers(model_weights)
        self.transport = Transport(groups, device)
        self.scheduler = Scheduler(choice, request, shapes, groups, self.transport)
        forwards = {name: shape.forward_only() for name, shape in shapes.items()}
        costs, rank = partial(CostModel, placement=choice.placement, device=kind), groups.balance_rank
        self._training = Forecast(tools, rank, self.scheduler, costs(shapes), trains=True)
        self._evaluating = Forecast(tools, rank, self.scheduler, costs(forwards), trains=False)
        self.weights = LossWeights(tools.shortcuts.say)
        self.scaling: LossScale | None = None
        self._limited, self._unmeasured, self._cleared = request.memory_limit is not None, False, False
        self._trainable, self._said = b"", set[str]()
        self._one_round = False  # whether the last batches of the last window took no more
        self._windows = self._evaluations = 0

    def install(self, more: Sequence[Route]) -> StandIns:
        """Change the model, once for the run. Each kind of stand-in goes on top of the one before."""
        kinds = self.tools.linears, self.tools.tensor_parallel, self.tools.router
        self._stand_ins = StandIns(lambda: chain((route for kind in kinds for route in kind.routes()), more))
        return self._stand_ins

    @contextmanager
    def active(self, training: bool) -> Iterator[None]:
        """Route the model's calls, for the time of one batch."""
        self._stand_ins.refresh()
        gradients, tools = self.gradients.accumulating() if training else nullcontext(), self.tools
        routing = patched([(self._stand_ins, "active", True)])
        with gradients, routing, tools.linears.in_batch(), tools.tensor_parallel.in_batch(), tools.router.in_batch():
            self.read_state()
            yield

    def read_state(self) -> None:
        """Take the model's state as that from which steps start."""
        self.tools.modes.read()
        for state in self.tools.states.values():
            state.begin()

    def open_window(self, profiler: Profiler, accumulation: int) -> Rounds:
        """A deterministic run uses nothing from earlier windows, or a resumed one would round otherwise."""
        if torch.are_deterministic_algorithms_enabled():
            self._training.forget()
            self.weights.typical, self._one_round = None, False
        self.weights.own = Tally()
        self.gradients.reset()
        self._buffers.broadcast()
        rounds = Rounds(self, self._training, profiler, accumulation)
        # The first step's times include one-off costs, such as lazy initialisation.
        rounds.measuring = self._windows > 0 and not torch.are_deterministic_algorithms_enabled()
        if (trainable := self.tools.modes.read().trainable) != self._trainable:  # FLOPs and activations depend on it
            self._trainable, self._unmeasured = trainable, self._limited
            (self.tools.ledgers or {}).clear()
        return rounds

    def agree(self, attempt: Attempt, progress: Progress, steps: Sequence[Step], in_order: bool = False) -> Agreement:
        """Check that no rank has failed or run out of data."""
        world, (batches, last_batch) = self.groups.host_world, progress
        calls = any(isinstance(step.waiting, Dispatch) for step in steps)
        weight = sum(step.typical_weight for step in steps)
        own = [attempt.error is not None, last_batch, self._unmeasured, calls, in_order, len(steps), weight]
        dist.all_reduce(totals := torch.tensor(own, dtype=torch.float64, device="cpu"), group=world)
        failed, ended, unmeasured, calls, in_order, count, weight = totals.tolist()
        if unmeasured and not self._cleared:
            self._training.costs.footprints.clear()
        self._unmeasured = self._cleared = bool(unmeasured)
        if failed:
            attempt.settle(world)
        if 0 < ended < world.size():
            ends = gather_objects(last_batch, world)
            raise OptimusError(
                f"Rank {ends.index(True)} has {batches} batches in this epoch, but rank {ends.index(False)} has at "
                f"least {batches + 1}. Give every rank as many batches, or set Trainer(limit_train_batches={batches})."
            )
        if self.weights.typical is None and weight:
            self.weights.typical = weight / count
        return Agreement(bool(count), bool(calls), bool(in_order))

    def finish(self, rounds: Rounds, steps: Sequence[Step], calls: bool, coming: list[Guess] | None) -> Outcome:
        """Run a window's last steps, and leave its gradient with ``gradients``."""
        exchanges, forecast = rounds.exchanges, self._training
        batches = None if coming is None else [batch for guess in coming if (batch := forecast.batch(guess)).calls]
        status = rounds.run(steps, calls, self._one_round, batches)
        self._one_round = rounds.exchanges == exchanges + 1
        self.weights.learn(status.tally)
        with rounds.profiler.span("dp_reduce"):
            scale = (status.tally.shares or 1.0) * (1.0 if self.scaling is None else self.scaling.value)
            self.gradients.finish(status.reached, status.late, rounds.accumulation / scale)
            if self.scaling is not None and not self.scaling.accepts(self.gradients.are_finite()):
                self.gradients.drop()
        self._windows += 1
        self.tools.shortcuts.next_step()
        sizes = {batch.tokens for simulation in rounds.simulations for batch in simulation.graph.batches}
        self.tools.shortcuts.note_balance(len(sizes) < 2 or torch.are_deterministic_algorithms_enabled())
        if self._unmeasured:  # only now is it known what the step needed
            self._unmeasured, self._cleared = False, False
            with together(self.groups.host_world):
                for simulation in rounds.simulations:
                    self.scheduler.check_memory(simulation)
        simulation = max(rounds.simulations or [self.scheduler.idle(self._training.costs)], key=lambda s: s.seconds)
        return Outcome(status.tally.shares > 0, status.signal, rounds.count.total(), simulation)

    def evaluate(self, make_step: Callable[[], Step] | None) -> tuple[bool, Step | None, list[str]]:
        """Run a step without a backward, or only serve the others'. Return whether any rank had one, and the step."""
        attempt, steps = Attempt(), []
        rounds = Rounds(self, self._evaluating, Profiler(self.model_weights.device))
        rounds.measuring = self._evaluations > 0 and not torch.are_deterministic_algorithms_enabled()
        try:
            with torch.no_grad(), self.active(training=False), patched([(self.tools, "ledgers", None)]):
                with attempt.guard():
                    steps += [make_step()] if make_step else []
                    for step in steps:
                        rounds.start(step)
                if (agreed := self.agree(attempt, Progress(0, False), steps)).steps:
                    rounds.run(steps, agreed.calls, reducing=False)
        finally:
            for step in steps:
                step.abandon()
        self._evaluations += 1
        return agreed.steps, next(iter(steps), None), self.new_notices(rounds)

    def new_notices(self, rounds: Rounds) -> list[str]:
        """The lines about shortcuts that no rank has said before."""
        new, rounds.notices = [line for line in dict.fromkeys(rounds.notices) if line not in self._said], []
        self._said.update(new)
        return new
