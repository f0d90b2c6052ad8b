"""The tasks of one step of one balance group, what each needs, and the schedule that orders them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import inf
from typing import Any, NamedTuple

from optimus_lightning.schedule.actions import AFTER, BEFORE, BETWEEN, Action, Kind, Op, Task
from optimus_lightning.schedule.balancing import balance
from optimus_lightning.schedule.placement import FIRST, LAST, LLM, STEP, Placement

OVERLAPS = ("pp", "dp", "tp")

Chain = list[int]  # the forwards of one microbatch of a call, in chunk order
_Row = tuple[Any, ...]  # a task's kind, its virtual stage, and its values in the graph's lists


class CallSize(NamedTuple):
    """The size of one call that a step makes of a part.

    Attributes:
        module: ``LLM``, an encoder's or a generator's name, ``FIRST`` or ``LAST``.
        tokens: Those of each microbatch that the call is divided into. There is at least one.
        backward: False for a call under ``no_grad``, whose backward tasks cost and keep nothing.
    """

    module: str
    tokens: tuple[float, ...]
    backward: bool = True


class BatchSize(NamedTuple):
    """The size of one batch's step.

    Attributes:
        owner: The rank of the balance group on which the step runs.
        calls: At least one, in the order that the step makes them. Any sequence is legal.
        tokens: Those that the step's own code, such as the head and the loss, works on.
    """

    owner: int
    calls: tuple[CallSize, ...]
    tokens: float


class Graph:
    """A step's tasks, with their costs and dependencies. A task's number indexes the lists below.

    The stages of the balance group's replicas are numbered in a row, and so are its ``size`` ranks.

    Args:
        costs: The planner's ``CostModel``.
        overlaps: Where encoder work may run, other than before and after the LLM's: inside the pipeline, during the
            LLM's data-parallel collectives, and during its tensor-parallel ones.
        limit: The bytes of activations that a rank may keep.

    Attributes:
        is_backward, twin, forward_of: Each task's pass, the task of its other pass, and the forward of the two.
        cost: Each task's seconds.
        tp_comm_time: The part of its cost in which it waits for tensor-parallel collectives.
        weight_time: The part of its cost that computes weight gradients and can be put off.
        activations: What each of its ranks keeps between forward and backward.
        layers: Those of its chunk.
        tp_sizes: The number of neighbouring ranks that run it together.
        homes: Its stage, or None if several stages can run it.
        needs: The tasks whose results it takes. A backward's own forward is implied.
        successors: The tasks that wait for it, which include a forward's own backward.
        steps: For each batch, its step's forwards: one before each call, and one after the last.
        step_tp_ranks: For each of those, its owner's tensor-parallel rank.
        calls: For each batch and each of its calls, the chains.
        llm: For each batch, the chains of its decoder calls.
        encoders: For each batch, the chains of the encoders and generators that it calls before the decoder.
        generators: The same for those that it calls later.
        all_gather_time: For each stage, when the LLM's updated weights have arrived.
        reduce_time: For each stage, how long summing the LLM's gradients takes, from its last LLM task.
        slowness: For each rank, by how much it stretches a task that several stages can run.
    """

    def __init__(
        self,
        placement: Placement,
        batches: Sequence[BatchSize],
        costs: Any,
        overlaps: Sequence[str] = OVERLAPS,
        limit: float | None = None,
    ) -> None:
        self.placement, self.batches, self.costs, self.overlaps, self.limit = placement, batches, costs, overlaps, limit
        grid, replicas = placement.grid, placement.balance_replicas
        self.pp, self.tp_size = grid.pp, grid.tp
        self.stages, self.size = grid.pp * replicas, placement.balance_size
        self.latency: float = costs.device.transfer_seconds
        self.all_gather_time: list[float] = costs.all_gather_time * replicas
        self.reduce_time: list[float] = costs.reduce_time * replicas
        if "dp" not in overlaps:
            self.all_gather_time = self.reduce_time = [0.0] * self.stages
        self.slowness: list[float] = costs.slowness[: self.size] if grid.tp == 1 else [1.0] * self.size
        self.tasks: list[Task] = []
        self.needs: list[list[int]] = []
        self.steps: list[list[int]] = [[] for _ in batches]
        self.step_tp_ranks: dict[int, int] = {}
        self.calls: list[list[list[Chain]]] = [[] for _ in batches]
        self.llm: list[list[Chain]] = [[] for _ in batches]
        self.encoders: list[list[Chain]] = [[] for _ in batches]
        self.generators: list[list[Chain]] = [[] for _ in batches]
        self._rows: list[_Row] = []
        self._described: dict[tuple[str, float, bool, int], list[_Row]] = {}
        self._microbatches: Counter[str] = Counter()
        for index, batch in enumerate(batches):
            self._add_step(index, BEFORE)
            for number, call in enumerate(batch.calls, 1):
                self._add_call(index, call, BETWEEN if number < len(batch.calls) else AFTER)
        self.cost, self.tp_comm_time, self.weight_time, self.activations = map(self._column, range(2, 6))
        self.layers, self.tp_sizes, self.homes = map(self._column, range(6, 9))
        self.is_backward = [task.kind.backward for task in self.tasks]
        self.forwards = range(0, len(self.tasks), 2)  # each is followed by its backward
        self.twin = [task for forward in self.forwards for task in (forward + 1, forward)]
        self.forward_of = [task for forward in self.forwards for task in (forward, forward)]
        self.successors = [[] if self.is_backward[task] else [twin] for task, twin in enumerate(self.twin)]
        for forward in self.forwards:
            for need in self.needs[forward]:
                self.needs[self.twin[need]].append(self.twin[forward])
                self.successors[need].append(forward)
                self.successors[self.twin[forward]].append(self.twin[need])
        if replicas > 1:
            self._rebalance()

    def _add_step(self, batch: int, chunk: int) -> int:
        owner, _, tokens = self.batches[batch]
        kinds = (Kind(STEP, chunk, backward) for backward in (False, True))
        rows = [(kind, None, *self._amounts(kind, tokens, True, 0), owner // self.tp_size) for kind in kinds]
        (forward,) = self._append(rows, batch, len(self.steps[batch]), batch, tokens)
        self.steps[batch].append(forward)
        self.step_tp_ranks[forward] = owner % self.tp_size
        return forward

    def _add_call(self, batch: int, call: CallSize, next_chunk: int) -> None:
        """Add the call's chains, in the owner's replica, and the step task that takes their results."""
        first_stage, chains = self.batches[batch].owner // self.placement.grid.replica_size * self.pp, []
        for microbatch, tokens in enumerate(call.tokens, self._microbatches[call.module]):
            key = (call.module, tokens, call.backward, first_stage)
            if key not in self._described:
                self._described[key] = list(self._describe(*key))
            chains.append(self._append(self._described[key], batch, len(self.calls[batch]), microbatch, tokens))
        self._microbatches[call.module] += len(chains)
        before, after = self.steps[batch][-1], self._add_step(batch, next_chunk)
        for chain in chains:
            for earlier, later in pairwise((before, *chain, after)):
                self.needs[later].append(earlier)
        self.calls[batch].append(chains)
        if call.module not in (FIRST, LAST):
            others = self.generators if self.llm[batch] else self.encoders
            (self.llm if call.module == LLM else others)[batch] += chains

    def _append(self, rows: list[_Row], batch: int, call: int, microbatch: int, tokens: float) -> Chain:
        """Add the tasks of one microbatch: a forward and then its backward, for each chunk."""
        first = len(self.tasks)
        for number, row in enumerate(rows, first):
            self.tasks.append(Task(row[0], batch, call, microbatch, tokens, number, row[1]))
            self.needs.append([])
        self._rows += rows
        return list(range(first, len(self.tasks), 2))

    def _column(self, index: int) -> list[Any]:
        return [row[index] for row in self._rows]

    def _describe(self, module: str, tokens: float, trains: bool, first_stage: int) -> Iterator[_Row]:
        placement = self.placement
        if module in (FIRST, LAST):
            chunks = [(0, placement.chunks[LLM][0 if module == FIRST else -1].virtual_stage)]
        else:
            chunks = [(chunk.stop - chunk.start, chunk.virtual_stage) for chunk in placement.chunks[module]]
        for index, (layers, virtual_stage) in enumerate(chunks):
            home = None if virtual_stage is None else first_stage + placement.stage_of(virtual_stage)
            for kind in (Kind(module, index, False), Kind(module, index, True)):
                yield kind, virtual_stage, *self._amounts(kind, tokens, trains, layers), home

    def _amounts(self, kind: Kind, tokens: float, trains: bool, layers: int) -> tuple[Any, ...]:
        """A task's figures. The activations of the step's own code and of an embedding are not counted."""
        costs, tp_size = self.costs, self.placement.tp_size(kind.module)
        if kind.backward and not trains:
            return 0.0, 0.0, 0.0, 0.0, layers, tp_size
        seconds, waiting = costs.seconds(kind, tokens), costs.tp_comm_time(kind, tokens) if tp_size > 1 else 0.0
        weight_time = seconds * costs.weight_share(kind) if self.tp_size == 1 < self.pp and layers else 0.0
        keeps = trains and kind.module not in (STEP, FIRST)
        activations = costs.activations(Kind(kind.module, kind.chunk, False), tokens) if keeps else 0.0
        return seconds + waiting, waiting, weight_time, activations, layers, tp_size

    def _rebalance(self) -> None:
        """Move microbatches that have a stage to other replicas. A move adds four messages."""
        chains = [chain for chain in self.chains() if self.homes[chain[0]] is not None]
        owners, fixed = list(map(self.replica, chains)), [0.0] * self.placement.balance_replicas
        for steps in self.steps:
            fixed[self.replica(steps)] += self.load(steps)
        even = self.load(self.forwards) / len(fixed)
        places = balance(list(map(self.load, chains)), owners, fixed, even, 4 * self.latency)
        for chain, owner, place in zip(chains, owners, places, strict=True):
            for task in chain:
                self.homes[task] = self.homes[self.twin[task]] = (self.homes[task] or 0) + (place - owner) * self.pp

    def chains(self) -> Iterator[Chain]:
        """Those of the encoders, the decoder and the generators."""
        return (chain for each in (*self.encoders, *self.llm, *self.generators) for chain in each)

    def replica(self, chain: Chain) -> int:
        """That of a chain that has a stage."""
        return (self.homes[chain[0]] or 0) // self.pp

    def takers(self, task: int) -> list[int]:
        """The tasks that take this one's results. They lie along the edges on which its twin's inputs arrive."""
        return [self.twin[other] for other in self.needs[self.twin[task]]]

    def holds(self, stage: int, task: int) -> bool:
        if self.homes[task] is not None:
            return self.homes[task] == stage
        module, chunk, _ = self.tasks[task].kind
        return self.placement.holds(stage % self.pp, self.placement.chunks[module][chunk])

    def is_llm(self, task: int) -> bool:
        """Whether it uses the LLM's weights."""
        return self.tasks[task].kind.module in (LLM, FIRST, LAST)

    def is_step(self, task: int) -> bool:
        return self.tasks[task].kind.module == STEP

    @property
    def regular(self) -> bool:
        """Whether every batch calls encoders and then the decoder once, which is what 1F1B's fixed order suits."""
        decodes = (sum(call.module == LLM for call in batch.calls) for batch in self.batches)
        return all(count == 1 for count in decodes) and not any(self.generators) and not self.placement.generators

    @property
    def rows(self) -> int:
        """The most decoder microbatches of a batch, which its loss waits for."""
        return max((1, *map(len, self.llm)))

    def load(self, chain: Sequence[int]) -> float:
        """The seconds that these forwards and their backwards take, summed over ranks."""
        return sum((self.cost[task] + self.cost[self.twin[task]]) * self.tp_sizes[task] for task in chain)

    def even_load(self) -> float:
        """Each rank's seconds, if all had the same."""
        return self.load(self.forwards) / self.size

    def spare(self, forward: int) -> float:
        """The activations that each recomputed or offloaded layer spares."""
        task = self.tasks[forward]
        return self.costs.spare(task.kind, task.tokens) if self.activations[forward] and self.layers[forward] else 0.0

    def delays(self, forward: int, how: "Recomputation") -> dict[int, float]:
        """The seconds that recomputing or offloading adds to a forward and to its backward."""
        if how.offloaded:
            seconds = how.layers * self.spare(forward) / (self.costs.device.offload_bytes or inf)
            return {forward: seconds, self.twin[forward]: seconds}
        return {forward: 0.0, self.twin[forward]: self.cost[forward] * how.layers / self.layers[forward]}

    def pace(self, task: int) -> float:
        """How much of an overlapped task's cost one second pays for. Its own collectives run beside the LLM."""
        computing = self.cost[task] - self.tp_comm_time[task]
        return self.costs.fill * (self.cost[task] / computing if computing > 0 else 1.0)


class Recomputation(NamedTuple):
    """How many of a chunk's layers keep no activations on the device, and whether those wait on the host instead."""

    layers: int
    offloaded: bool


@dataclass(frozen=True)
class Schedule:
    """The order of actions on each stage, and what is recomputed. A preset returns it, and lowering completes it.

    Attributes:
        orders: For each stage, its actions in order. Each of its ranks takes those that it has a part in. A backward
            that has ``BACKWARD_WEIGHT`` actions leaves its weight gradients to them, in equal slices.
        recomputed: Encoder forwards that keep no activations, and run again inside their backward.
        tp_ranks: The first tensor-parallel rank of each forward and its backward, where that is not 0. The graph has
            those of step tasks.
        recomputed_layers: The LLM forwards with layers that are recomputed or offloaded.
    """

    orders: list[list[Action]]
    recomputed: frozenset[int] = frozenset()
    tp_ranks: Mapping[int, int] = field(default_factory=dict)
    recomputed_layers: Mapping[int, Recomputation] = field(default_factory=dict)

    def slices(self) -> Counter[int]:
        """For each backward that is split, the number of its weight gradients' slices."""
        weight = Op.BACKWARD_WEIGHT  # an enum's member is slow to look up
        return Counter(action.task.number for order in self.orders for action in order if action.op is weight)
