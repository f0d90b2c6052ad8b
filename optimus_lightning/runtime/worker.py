"""Computes this rank's tasks of one round."""

from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from typing import Any

import torch
from torch import Tensor

from optimus_lightning.distributed.tensor.group import running
from optimus_lightning.model.flops import FlopCounter
from optimus_lightning.model.trees import Packed, pack
from optimus_lightning.planner.costs import Footprint
from optimus_lightning.runtime.counting import Count
from optimus_lightning.runtime.linears import Postponed
from optimus_lightning.runtime.messages import EMPTY, NO_GRADIENT, StageOutput, is_empty
from optimus_lightning.runtime.overlap import Overlap
from optimus_lightning.runtime.overlapped import OverlappedTask
from optimus_lightning.runtime.profiler import Profiler, Stopwatch
from optimus_lightning.runtime.recompute import Recompute
from optimus_lightning.runtime.segments import Segments
from optimus_lightning.runtime.stage import Stage, run_checks
from optimus_lightning.runtime.timings import Timings
from optimus_lightning.runtime.tools import Tools
from optimus_lightning.schedule.actions import Kind
from optimus_lightning.schedule.graph import Schedule
from optimus_lightning.schedule.placement import STEP


@dataclass
class _Pending:
    """A forward that waits for its backward. Without a ``stage``, it only passed its input on.

    Attributes:
        regular: Whether it ran its layers once each, and no checks.
        typical: Whether nothing slows the two passes on purpose.
        dropped: Whether it kept no activations, and runs again.
    """

    inputs: Packed
    outputs: Sequence[Tensor]
    stage: Stage | None = None
    counter: FlopCounter | None = None
    regular: bool = False
    typical: bool = False
    dropped: bool = False


class Worker:
    """Runs forwards, backwards and overlapped tasks, and keeps what lies between a forward and its backward."""

    def __init__(
        self, tools: Tools, segments: Segments, schedule: Schedule, count: Count, profiler: Profiler, overlap: Overlap
    ) -> None:
        self._tools, self.segments, self.graph, self._schedule = tools, segments, segments.graph, schedule
        self._count, self._profiler, self._await_weights = count, profiler, partial(overlap.await_weights, profiler)
        self.timings, self._split = Timings(self.graph, schedule, profiler), schedule.slices()
        self.footprints: list[tuple[Kind, Footprint]] = []
        self._queues: dict[int, deque[Postponed]] = {}
        self._pending: dict[int, _Pending] = {}
        self._overlapped: dict[int, OverlappedTask] = {}
        self._generators: tuple[Any, ...] | None = None  # the steps' random state, while tasks use the generators

    def begin(self, number: int, inputs: list[Packed]) -> None:
        graph, tools, task = self.graph, self._tools, self.graph.tasks[number]
        self._await_weights(False)
        self._lend_generators()
        computing = graph.cost[number] - graph.tp_comm_time[number]
        rate = computing / max(1.0, graph.costs.flops(task.kind, task.tokens))
        stretch = computing / (tools.collectives.get(task.kind, 0) + 1) if graph.tp_sizes[number] > 1 else None
        running_task = self._overlapped[number] = OverlappedTask(self._profiler, task, tools, rate, stretch)
        forward = self._pending.get(graph.twin[number]) if task.kind.backward else None
        running_task.begin(lambda: self._compute(number, inputs, running_task), (inputs, forward and forward.inputs))
        if tools.states[task.kind.module].reaches_steps():  # a step must not run while that state is another's
            running_task.complete()

    def advance(self, number: int, seconds: float) -> None:
        running_task = self._overlapped[number]
        if self.graph.tp_sizes[number] == 1:
            running_task.advance(seconds)
        else:
            stretches = self._tools.collectives.get(running_task.task.kind, 0) + 1
            running_task.advance_by(round(stretches * seconds / self.graph.cost[number]))

    def run(self, number: int, inputs: list[Packed]) -> list[Packed]:
        """A forward returns its results. A backward returns a gradient for each input of its forward."""
        if number in self._overlapped:
            return self._overlapped.pop(number).finish()
        task, stream = self.graph.tasks[number], self._tools.stream
        self._await_weights(self.graph.is_llm(number))
        if task.kind.module == STEP:
            return self._run_segment(number, inputs)
        self._lend_generators()
        if task.encodes:
            if self._overlapped and stream is not None:  # they add to the same gradients
                torch.cuda.current_stream(stream.device).wait_stream(stream)
            return self._compute(number, inputs, Stopwatch(self._profiler, task))
        tp_comm_time = self.graph.tp_comm_time[number] / max(1, self._tools.collectives.get(task.kind, 0))
        watch = Stopwatch(self._profiler, task, list(self._overlapped.values()), tp_comm_time)
        return self._compute(number, inputs, watch)

    def backward_weight(self, number: int, slices: float) -> None:
        if queue := self._queues.get(number):
            start = self._profiler.mark()
            for _ in range(ceil(len(queue) / slices)):
                queue.popleft().compute()
            self.timings.slices.setdefault(number, []).append(ends := (start, self._profiler.mark()))
            self._profiler.add(self.graph.tasks[number], *ends, backward_weight=True)

    def close(self) -> None:
        """After each run of the round's program."""
        while self._overlapped:
            self._overlapped.popitem()[1].abandon()
        self._return_generators()

    def drop(self) -> None:
        """After an error, free the activations. The messages that are still to come need memory."""
        self._pending.clear()
        self._queues.clear()

    def _lend_generators(self) -> None:
        self._generators = self._generators or self._tools.seeder.state()

    def _return_generators(self) -> None:
        if self._generators is not None:
            self._tools.seeder.restore(self._generators)
        self._generators = None

    def _run_segment(self, number: int, inputs: list[Packed]) -> list[Packed]:
        watch = Stopwatch(self._profiler, task := self.graph.tasks[number])
        self._return_generators()
        with watch.timing():
            watch.enter()
            results, ran = (self.segments.backward if task.kind.backward else self.segments.forward)(task, inputs)
            watch.leave()
        if ran:
            self.timings.tasks.append((number, task.tokens, watch))
        return results

    def _compute(self, number: int, inputs: list[Packed], watch: Stopwatch) -> list[Packed]:
        (message,), backward = inputs, watch.task.kind.backward
        if is_empty(message):
            return [EMPTY]
        with watch.timing(), running(watch) if self.graph.tp_size > 1 else nullcontext():
            pending, result = (self._backward if backward else self._forward)(number, message, watch)
        if pending and pending.stage and pending.regular and not (backward and pending.dropped):
            self._tools.collectives[watch.task.kind] = watch.collectives
            if pending.typical:
                self.timings.tasks.append((number, pending.stage.job.tokens, watch))
        return [result]

    def _forward(self, number: int, message: Packed, watch: Stopwatch) -> tuple[_Pending, Packed]:
        tools, kind, message = self._tools, watch.task.kind, message.map(_as_leaf)
        received: StageOutput = message.unpack()
        pending, output = _Pending(message, ()), received
        if received.job is not None:
            pending.stage = Stage(tools, kind.chunk, received)
            output = self._run_stage(number, pending, watch)
            pending.regular = pending.stage.is_complete and not received.checks
        result = pack(replace(output, checks=run_checks(tools, kind.chunk, received.checks)))
        if pending.dropped:
            result = result.map(_as_leaf)
        pending.outputs = result.tensors
        if any(tensor.requires_grad for tensor in result.tensors):
            self._pending[number] = pending
        # Every tensor-parallel rank has the whole result, so the first alone sends it to the step.
        tp_group = tools.tp_groups.get(kind.module)
        return pending, EMPTY if tp_group is not None and tp_group.tp_rank and self._is_last(kind) else result

    def _run_stage(self, number: int, pending: _Pending, watch: Stopwatch) -> StageOutput:
        stage, graph, kind = pending.stage, self.graph, watch.task.kind
        assert stage is not None
        counter = pending.counter = watch.counter = self._count.counter(stage)

        def on_entry() -> None:
            watch.enter()
            if counter is not None:
                counter.counting = True

        known, job = graph.costs.footprints.get(kind), stage.job
        measured = graph.limit is not None and job.numerics.grad and job.tokens > (known.tokens if known else 0)
        recompute = self._recompute(number, stage, measured)
        pending.typical = counter is None and recompute is None
        pending.dropped = number in self._schedule.recomputed and not job.plain
        with ExitStack() as stack:
            if counter is not None:
                stack.enter_context(counter)
            elif graph.twin[number] in self._split and recompute is None:
                self._queues[graph.twin[number]] = deque()
                stack.enter_context(self._tools.linears.postponing(self._queues[graph.twin[number]]))
            if recompute is not None and measured:
                stack.enter_context(recompute.measuring())
            output = stage.forward(on_entry)
            watch.leave()
        if recompute is not None and measured and output.retry is None:
            spare = sum(recompute.spared) / max(1, graph.layers[number])
            self.footprints.append((kind, Footprint(job.tokens, recompute.kept, spare)))
        self._count.add(stage, False, counter)
        return output

    def _recompute(self, number: int, stage: Stage, measured: bool) -> Recompute | None:
        """A task with a stage is measured with all its layers recomputed, which shows what each one spares."""
        count, offloaded = self._schedule.recomputed_layers.get(number, (0, False))
        if measured:
            count, offloaded = self.graph.layers[number] * (self.graph.homes[number] is not None), False
        if not (count or measured):
            return None
        layers, start = self._tools.spec.parts[stage.job.part].layers, stage.chunk.start
        chosen = range(start, start + count)
        stage.recompute = recompute = Recompute(layers, chosen, offloaded, self._tools.seeder)
        return recompute

    def _backward(self, number: int, message: Packed, watch: Stopwatch) -> tuple[_Pending | None, Packed]:
        pending, kind = self._pending.pop(self.graph.twin[number], None), watch.task.kind
        wanted = {index: gradient for index, gradient in enumerate(message.unpack()) if gradient is not None}
        if pending is None or not wanted:
            return None, NO_GRADIENT
        gradients, stage, outputs = list(wanted.values()), pending.stage, pending.outputs
        if self._is_last(kind) and (tp_size := self.graph.tp_sizes[number]) > 1:  # the ranks' gradients add up
            gradients = [gradient / tp_size for gradient in gradients]
        watch.enter()
        if stage is None:
            torch.autograd.backward([outputs[index] for index in wanted], gradients)
        else:
            watch.counter, queue = pending.counter, self._queues.get(number)
            if pending.dropped:
                stage = Stage(self._tools, kind.chunk, pending.inputs.unpack())
                outputs = pack(stage.forward()).tensors
            if pending.counter is not None:
                pending.counter.start_backward()
            with pending.counter or (nullcontext() if queue is None else self._tools.linears.postponing(queue)):
                stage.backward([outputs[index] for index in wanted], gradients)
            self._count.add(stage, True, pending.counter)
        watch.leave()
        return pending, pack([tensor.grad for tensor in pending.inputs.tensors])

    def _is_last(self, kind: Kind) -> bool:
        return kind.chunk == len(self._tools.spec.chunks(self.graph.placement, kind.module)) - 1


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)
