"""Computes this rank's tasks."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from math import ceil

import torch
from torch import Tensor

from optimus_lightning.model.flops import FlopCounter
from optimus_lightning.model.generating import Opening
from optimus_lightning.model.packing import Packed, pack
from optimus_lightning.model.replay import Replay
from optimus_lightning.model.thrift import Thrifty
from optimus_lightning.model.weighing import Postponed
from optimus_lightning.parallel.tensor.lanes import running
from optimus_lightning.plan.costs import Footprint, Kind, Measurement
from optimus_lightning.runtime.calls import llm_call, piece_call
from optimus_lightning.runtime.counting import Count
from optimus_lightning.runtime.guests import Guest
from optimus_lightning.runtime.profiler import Mark, Profiler
from optimus_lightning.runtime.stopwatch import Stopwatch
from optimus_lightning.runtime.tools import Step, Tools
from optimus_lightning.runtime.window import Shared
from optimus_lightning.schedule.graph import Graph, Schedule


@dataclass
class _Pending:
    """A forward that waits for its backward. The two are ``typical`` if nothing slows them on purpose."""

    inputs: list[Packed]
    outputs: Sequence[Tensor]
    replay: Replay | None
    counter: FlopCounter | None
    typical: bool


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
        self._tools, self._step, self.graph, self._schedule = tools, step, graph, schedule
        self._await_weights, self._hosts = await_weights, _hosts(graph, schedule)
        self._window, self._total_weight, self._profiler = window, total_weight, profiler
        self.started = profiler.mark()
        self.count = Count(tools, window)
        self.footprints: list[tuple[Kind, Footprint]] = []
        self._split = schedule.slices()
        self._queues: dict[int, deque[Postponed]] = {}
        self._slices: dict[int, list[tuple[Mark, Mark]]] = {}
        self._pending: dict[int, _Pending] = {}
        self._guests: dict[int, Guest] = {}
        self._timed: list[tuple[int, Stopwatch]] = []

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

    def weigh(self, number: int, slices: int) -> None:
        if (queue := self._queues.get(number)) is not None:
            start = self._profiler.mark()
            for _ in range(ceil(len(queue) / slices)):
                queue.popleft().compute()
            self._slices.setdefault(number, []).append(ends := (start, self._profiler.mark()))
            self._profiler.add(self.graph.tasks[number], *ends, weighing=True)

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
        if not task.kind.backward or (weighted and number - 1 not in self._schedule.recomputed):
            self._tools.collectives[task.kind] = watch.collectives
            if pending.typical:
                self._timed.append((number, watch))
        return results

    def measurements(self, seat: int) -> list[Measurement]:
        found = []
        for number, watch in self._timed:
            (seconds, gap), task = watch.seconds(), watch.task
            slices = self._slices.get(number)
            weighing = None if slices is None else sum(self._profiler.between(*ends) for ends in slices)
            movable = self.graph.homes[number] is None and self.graph.lanes == 1
            seen = (None if number in self._hosts else gap, weighing, seat if movable else None)
            found.append(Measurement(task.kind, task.tokens, task.items, seconds + (weighing or 0.0), *seen))
        return found

    def filling(self) -> tuple[float, float]:
        """The seconds of gaps that guests used, and those that they were offered."""
        guests = [watch for _, watch in self._timed if isinstance(watch, Guest)]
        return sum(guest.used for guest in guests), sum(guest.offered for guest in guests)

    def _forward(self, number: int, inputs: list[Packed], watch: Stopwatch) -> tuple[_Pending, list[Packed]]:
        inputs, task = [packed.map(_as_leaf) for packed in inputs], watch.task
        counter = watch.counter = self.count.counter(task, inputs)

        def on_entry() -> None:
            watch.enter()
            if counter is not None:
                counter.counting = True

        known = self.graph.costs.footprints.get(task.kind)
        weighed = self.graph.limit is not None and task.tokens > (known.tokens if known else 0)
        thrifty = self._thrifty(number, weighed)
        with ExitStack() as stack:
            if counter is not None:
                stack.enter_context(counter)
            elif number + 1 in self._split and thrifty is None:
                self._queues[number + 1] = deque()
                stack.enter_context(self._tools.weighing.postponing(self._queues[number + 1]))
            if thrifty is not None and weighed:
                stack.enter_context(thrifty.weighing())
            replay, results = self._replay(number, inputs, on_entry, watch.leave, thrifty)
        if thrifty is not None and weighed and replay is not None:
            spare = sum(thrifty.spared) / max(1, self.graph.layers[number])
            self.footprints.append((task.kind, Footprint(task.tokens, thrifty.kept, spare)))
        if number in self._schedule.recomputed:
            replay, results = None, [result.map(_as_leaf) for result in results]
        typical = counter is None and thrifty is None
        return _Pending(inputs, [t for result in results for t in result.tensors], replay, counter, typical), results

    def _thrifty(self, number: int, weighed: bool) -> Thrifty | None:
        """A task with a position is weighed with all its layers recomputed, which shows what each one spares."""
        graph, (module, index, _) = self.graph, self.graph.tasks[number].kind
        count, offloaded = self._schedule.thrift.get(number, (0, False))
        if weighed:
            count, offloaded = graph.layers[number] * (graph.homes[number] is not None), False
        layers, start = self._tools.stand_ins.anatomy.layers[module], graph.placement.chunks[module][index].start
        return Thrifty(layers, range(start, start + count), offloaded, self._tools.seeder) if count or weighed else None

    def _replay(
        self,
        number: int,
        inputs: list[Packed],
        on_entry: Callable[[], None] = lambda: None,
        on_exit: Callable[[], None] = lambda: None,
        thrifty: Thrifty | None = None,
    ) -> tuple[Replay | None, list[Packed]]:
        task, tools, values = self.graph.tasks[number], self._tools, [packed.unpack() for packed in inputs]
        context = (tools, self._step, self.graph.placement, task, self._window[task.microbatch])
        if task.piece is not None and values[0] is None:  # a generator that the step has not called
            return None, [pack(None)]
        replay, call = llm_call(*context, values) if task.piece is None else piece_call(*context, values[0])
        if thrifty is not None:
            replay.thrifty = thrifty
        with self._step.precision(), tools.stand_ins.without_collectives():
            result = replay.forward(call, on_entry)
            on_exit()
        return replay, [pack(each) for each in result] if isinstance(replay, Opening) else [pack(result)]

    def _backward(self, forward: int, pending: _Pending, inputs: list[Packed], watch: Stopwatch) -> list[Packed]:
        task = self.graph.tasks[forward]
        if inputs:
            gradients = [gradient for packed in inputs for gradient in packed.unpack()]
        else:  # the loss: a microbatch of weight 0 adds nothing, even if its loss is NaN
            weight = self._window[task.microbatch].weight
            share = weight / self._total_weight / self.graph.lanes if weight else 0.0  # each lane has the loss
            gradients = [torch.full_like(pending.outputs[0], share) if weight else None]
        wanted = [index for index, gradient in enumerate(gradients) if gradient is not None]
        wanted = [index for index in wanted if pending.outputs[index].requires_grad]
        replay, outputs = pending.replay, pending.outputs
        if wanted:
            watch.enter()
            watch.counter, queue = pending.counter, self._queues.get(forward + 1)
            if replay is None:
                replay, ((_, outputs),) = self._replay(forward, pending.inputs)
            assert replay is not None
            if pending.counter is not None:
                pending.counter.start_backward()
            with pending.counter or (nullcontext() if queue is None else self._tools.weighing.postponing(queue)):
                replay.backward([outputs[index] for index in wanted], [gradients[index] for index in wanted])
            watch.leave()
        self.count.add(task, pending.inputs, replay.hidden_shape if replay else (), pending.counter)
        return [pack([tensor.grad for tensor in packed.tensors]) for packed in pending.inputs]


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
