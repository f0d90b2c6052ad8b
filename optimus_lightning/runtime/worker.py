"""Computes this rank's tasks."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from math import prod
from typing import Any, Protocol

import torch
from torch import Tensor

from optimus_lightning.model.flops import FlopCounter, FlopLedger
from optimus_lightning.model.items import Call
from optimus_lightning.model.outline import Outline, Outliner
from optimus_lightning.model.packing import Packed, pack
from optimus_lightning.model.probe import Probe
from optimus_lightning.model.replay import Handover, LLMReplay, Notes, Replay
from optimus_lightning.model.seeding import Seeder, mix
from optimus_lightning.model.standins import StandIns
from optimus_lightning.parallel.tensor.lanes import running
from optimus_lightning.plan.costs import Kind, Measurement
from optimus_lightning.plan.placement import LLM
from optimus_lightning.runtime.guests import Guest, guest_threads
from optimus_lightning.runtime.profiler import Profiler
from optimus_lightning.runtime.stopwatch import Stopwatch
from optimus_lightning.runtime.window import Shared
from optimus_lightning.schedule.graph import Graph, Schedule


class Step(Protocol):
    """The user's side of a step."""

    def precision(self) -> AbstractContextManager[Any]:
        """What each forward runs in, such as autocast."""

    def loss(self, batch: Any, arguments: tuple[Any, ...], microbatch: Shared | None) -> Tensor:
        """Run the step. ``microbatch`` is None where the call only serves to catch the encoders' arguments."""


@dataclass
class Tools:
    """What a rank keeps from step to step. FLOPs are counted only if there are ``ledgers``.

    Attributes:
        collectives: How many the latest task of each kind made.
        stream: The second CUDA stream, on which guests run.
    """

    stand_ins: StandIns
    seeder: Seeder
    probe: Probe
    outliner: Outliner
    stream: Any = None
    ledgers: dict[Any, FlopLedger] | None = None
    collectives: dict[Kind, int] = field(default_factory=dict)
    threads: ThreadPoolExecutor = field(default_factory=guest_threads)


@dataclass
class _Pending:
    """A forward that waits for its backward."""

    inputs: list[Packed]
    outputs: Sequence[Tensor]
    replay: Replay | None
    counter: FlopCounter | None


class Worker:
    def __init__(
        self,
        tools: Tools,
        step: Step,
        graph: Graph,
        schedule: Schedule,
        window: Sequence[Shared],
        total_weight: float,
        profiler: Profiler,
        await_weights: Callable[[bool], None],
    ) -> None:
        self._tools, self._step, self.graph, self._recomputed = tools, step, graph, schedule.recomputed
        self._await_weights, self._hosts = await_weights, _hosts(graph, schedule)
        self._window, self._total_weight, self._profiler = window, total_weight, profiler
        self.started = profiler.mark()
        self._anatomy = tools.stand_ins.anatomy
        self._pending: dict[int, _Pending] = {}
        self._guests: dict[int, Guest] = {}
        self._timed: list[tuple[int, Stopwatch]] = []
        self._to_count: list[tuple[FlopLedger, Any, tuple[float, ...]]] = []

    def begin(self, number: int, inputs: list[Packed]) -> None:
        graph, tools, task = self.graph, self._tools, self.graph.tasks[number]
        self._await_weights(False)
        computing = graph.cost[number] - graph.gap[number]
        rate = computing / max(1.0, graph.costs.flops(task.kind, task.tokens))
        stretch = computing / (tools.collectives.get(task.kind, 0) + 1) if graph.width[number] > 1 else None
        guest = self._guests[number] = Guest(
            self._profiler, task, tools.stand_ins, tools.seeder, tools.stream, rate, stretch
        )
        forward = self._pending.get(number - 1)
        guest.begin(tools.threads, lambda: self._compute(number, inputs, guest), (inputs, forward and forward.inputs))

    def advance(self, number: int, seconds: float) -> None:
        guest = self._guests[number]
        if self.graph.width[number] == 1:
            guest.advance(seconds)
        else:
            stretches = self._tools.collectives.get(guest.task.kind, 0) + 1
            guest.advance_by(round(stretches * seconds / self.graph.cost[number]))

    def run(self, number: int, inputs: list[Packed]) -> list[Packed]:
        """A forward returns its result. A backward returns a gradient for each input of its forward."""
        if number in self._guests:
            return self._guests.pop(number).finish()
        task, stream = self.graph.tasks[number], self._tools.stream
        self._await_weights(task.piece is None)
        if task.piece is not None:
            if self._guests and stream is not None:  # they add to the same gradients
                torch.cuda.current_stream(stream.device).wait_stream(stream)
            return self._compute(number, inputs, Stopwatch(self._profiler, task))
        gap = self.graph.gap[number] / max(1, self._tools.collectives.get(task.kind, 0))
        return self._compute(number, inputs, Stopwatch(self._profiler, task, list(self._guests.values()), gap))

    def abandon(self) -> None:
        while self._guests:
            self._guests.popitem()[1].abandon()

    def _compute(self, number: int, inputs: list[Packed], watch: Stopwatch) -> list[Packed]:
        task = watch.task
        with watch.timing(), running(watch) if self.graph.lanes > 1 else nullcontext():
            if task.kind.backward:
                pending = self._pending.pop(number - 1)
                results = self._backward(number - 1, pending, inputs, watch)
            else:
                pending, results = self._forward(number, inputs, watch)
                self._pending[number] = pending
        weighted = self._window[task.microbatch].weight > 0
        if not task.kind.backward or (weighted and number - 1 not in self._recomputed):
            self._tools.collectives[task.kind] = watch.collectives
            if pending.counter is None:
                self._timed.append((number, watch))
        return results

    def measurements(self) -> list[Measurement]:
        found = []
        for number, watch in self._timed:
            (seconds, gap), task = watch.seconds(), watch.task
            found.append(
                Measurement(task.kind, task.tokens, task.items, seconds, None if number in self._hosts else gap)
            )
        return found

    def filling(self) -> tuple[float, float]:
        """The seconds of gaps that guests used, and those that they were offered."""
        guests = [watch for _, watch in self._timed if isinstance(watch, Guest)]
        return sum(guest.used for guest in guests), sum(guest.offered for guest in guests)

    def flops(self) -> float:
        return sum(ledger.flops(shapes, features) for ledger, shapes, features in self._to_count)

    def _forward(self, number: int, inputs: list[Packed], watch: Stopwatch) -> tuple[_Pending, list[Packed]]:
        inputs = [packed.map(_as_leaf) for packed in inputs]
        ledger, shapes = self._ledger(number, inputs)
        lanes = self._tools.stand_ins.lanes.get(watch.task.kind.module)
        counter = watch.counter = FlopCounter(not lanes or not lanes.lane) if ledger and ledger.wants(shapes) else None

        def on_entry() -> None:
            watch.enter()
            if counter is not None:
                counter.counting = True

        recomputed = number in self._recomputed
        with counter or nullcontext():
            replay, result = self._replay(number, inputs, on_entry, watch.leave)
        if recomputed:
            result = result.map(_as_leaf)
        return _Pending(inputs, result.tensors, None if recomputed else replay, counter), [result]

    def _replay(
        self, number: int, inputs: list[Packed], on_entry: Callable[[], None], on_exit: Callable[[], None]
    ) -> tuple[Replay, Packed]:
        task, tools = self.graph.tasks[number], self._tools
        module, index, _ = task.kind
        chunk, microbatch = self.graph.placement.chunks[module][index], self._window[task.microbatch]
        values = [packed.unpack() for packed in inputs]
        replay: Replay
        if task.piece is None:
            received = values[0] if index else Handover(None, _by_encoder(microbatch, values), Notes())
            replay = LLMReplay(tools.stand_ins, tools.seeder, chunk, microbatch.seed, received, tools.probe)
            batch = microbatch.skeleton.build(tools.stand_ins.device)

            def call() -> Any:
                return self._step.loss(batch, microbatch.arguments, microbatch)
        else:
            received, given = values[0], values[0].carried if index else values[0]
            if not index:
                cut = len(self.graph.placement.chunks[module]) > 1
                with self._step.precision():
                    received = Handover(None, tools.outliner.outline(module, given) if cut else None, Notes())
            encoder, start = self._anatomy.encoders[module], microbatch.size.pieces[task.piece].start
            seed = mix(microbatch.seed, list(self._anatomy.encoders).index(module), start, 3)
            replay = Replay(tools.stand_ins, tools.seeder, module, chunk, seed, received)
            # An encoder may edit its arguments in place, and they may be passed on or share a storage.
            device = tools.stand_ins.device
            arguments: Call = (
                given.call(device) if isinstance(given, Outline) else pack(given).map(Tensor.clone).unpack()
            )

            def call() -> Any:
                dtype = microbatch.autocasts.get(module)
                with torch.autocast(device.type, dtype, dtype is not None, cache_enabled=False):
                    return encoder.items.trim(encoder.function()(*arguments.args, **arguments.kwargs))

        with self._step.precision(), tools.stand_ins.without_collectives():
            result = replay.forward(call, on_entry)
            on_exit()
        return replay, pack(result)

    def _backward(self, forward: int, pending: _Pending, inputs: list[Packed], watch: Stopwatch) -> list[Packed]:
        task = self.graph.tasks[forward]
        if inputs:
            gradients = inputs[0].unpack()
        else:  # the loss: a microbatch of weight 0 adds nothing, even if its loss is NaN
            weight = self._window[task.microbatch].weight
            share = weight / self._total_weight / self.graph.lanes if weight else 0.0  # each lane has the loss
            gradients = [torch.full_like(pending.outputs[0], share) if weight else None]
        wanted = [index for index, gradient in enumerate(gradients) if gradient is not None]
        wanted = [index for index in wanted if pending.outputs[index].requires_grad]
        replay, outputs = pending.replay, pending.outputs
        if wanted:
            watch.enter()
            watch.counter = pending.counter
            if replay is None:
                replay, (_, outputs) = self._replay(forward, pending.inputs, lambda: None, lambda: None)
            if pending.counter is not None:
                pending.counter.start_backward()
            with pending.counter or nullcontext():
                replay.backward([outputs[index] for index in wanted], [gradients[index] for index in wanted])
            watch.leave()
        self._count(forward, pending)
        return [pack([tensor.grad for tensor in packed.tensors]) for packed in pending.inputs]

    def _ledger(self, forward: int, inputs: list[Packed]) -> tuple[FlopLedger | None, Any]:
        """The ledger of the tasks that run the same operations as this one, and this one's shapes."""
        if self._tools.ledgers is None:
            return None, None
        task = self.graph.tasks[forward]
        microbatch, tensors = self._window[task.microbatch], [t for packed in inputs for t in packed.tensors]
        key = (task.kind, microbatch.weight > 0, any(tensor.requires_grad for tensor in tensors))
        shapes = (*(tensor.shape for tensor in tensors), *(microbatch.skeleton.shapes() if task.piece is None else ()))
        return self._tools.ledgers.setdefault(key, FlopLedger()), shapes

    def _count(self, forward: int, pending: _Pending) -> None:
        ledger, shapes = self._ledger(forward, pending.inputs)
        if ledger is None:
            return
        task = self.graph.tasks[forward]
        features: tuple[float, ...]
        if task.kind.module == LLM and pending.replay is not None:
            *rows, length = pending.replay.hidden_shape[:-1] or (1,)
            given = sum(tensor.numel() for packed in pending.inputs for tensor in packed.tensors)
            features = (1.0, prod(rows) * length, prod(rows) * length**2, given)
        else:
            piece = self._window[task.microbatch].size.pieces[task.piece or 0]
            features = (1.0, piece.tokens, piece.tokens**2 / (piece.stop - piece.start), piece.stop - piece.start)
        if pending.counter is not None:
            ledger.record(shapes, features, pending.counter.flops)
        self._to_count.append((ledger, shapes, features))


def _hosts(graph: Graph, schedule: Schedule) -> set[int]:
    """The guests, and the tasks during which any lane of their stage has one. Neither shows its gaps undisturbed."""
    found: set[int] = set()
    for order in schedule.orders:
        guests: set[int] = set()
        for entry in order:
            found.update([entry] if guests else [])
            guests = guests | {~entry} if entry < 0 else guests - {entry}
    return found


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _by_encoder(microbatch: Shared, results: list[Any]) -> dict[str, list[Any]]:
    grouped: dict[str, list[Any]] = {}
    for piece, result in zip(microbatch.size.pieces, results, strict=True):
        grouped.setdefault(piece.encoder, []).append(result)
    return grouped
