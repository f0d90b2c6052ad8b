"""The tasks of one step of one pod, and what each needs."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import inf
from typing import Any, NamedTuple

from optimus_lightning.plan.costs import AFTER, BEFORE, BETWEEN, Costs, Kind
from optimus_lightning.plan.placement import FIRST, LAST, LLM, STEP, Placement
from optimus_lightning.plan.workload import BatchSize, CallSize

GAPS = ("pp", "dp", "tp")
_GAIN = 0.99  # of the busiest replica's load, which dealing the microbatches out again must beat

Chain = list[int]  # the forwards of one microbatch of a call, in chunk order


class Task(NamedTuple):
    """One pass of one chunk over one microbatch of a call, or of the step's own code between two calls.

    Attributes:
        call: The index of the call in its batch. For a step task, the number of calls before it.
        piece: The index of the microbatch in its call.
    """

    kind: Kind
    batch: int
    call: int
    piece: int
    tokens: float

    @property
    def encodes(self) -> bool:
        """Whether it belongs to an encoder or a generator."""
        return self.kind.module not in (LLM, STEP, FIRST, LAST)

    def __str__(self) -> str:
        module, chunk, backward = self.kind
        where = f"chunk {chunk}, batch {self.batch}, call {self.call}, microbatch {self.piece}"
        where = f"batch {self.batch}, segment {self.call}" if module == STEP else where
        return f"{module} {'backward' if backward else 'forward'} ({where})"


class Graph:
    """Tasks are numbered. A forward has an even number, and its backward, on the same ranks, the next one.

    The stages of the pod's replicas are numbered in a row, and so are their seats.

    Args:
        gaps: Where encoder work may run, other than before and after the LLM's: inside the pipeline, during the
            LLM's data-parallel collectives, and during its tensor-parallel ones.
        limit: The bytes of activations that a rank may keep.

    Attributes:
        cost: For each task, its seconds.
        gap: For each task, the part of its cost in which it waits for tensor-parallel collectives.
        weighing: For each task, the part of its cost that computes weight gradients and can be put off.
        needs: For each task, the tasks whose results it takes. A backward's own forward is implied.
        size: For each task, the activations that each of its ranks keeps between forward and backward.
        layers: For each task, those of its chunk.
        width: For each task, the number of neighbouring lanes that run it together.
        position: For each task, its pipeline position, if it has one.
        homes: For each task, its stage, or None if several stages can run it.
        steps: For each batch, its step's forwards: one before each call, and one after the last.
        step_lanes: For each of those, its owner's lane.
        calls: For each batch and each of its calls, the chains.
        llm: For each batch, the chains of its decoder calls.
        pieces: For each batch, the chains of the encoders and generators that it calls before the decoder.
        generators: The same for those that it calls later.
        head: For each stage, when the LLM's updated weights have arrived.
        tail: For each stage, how long summing the LLM's gradients takes, from its last LLM task.
        slowness: For each seat, by how much it stretches a task that several stages can run.
    """

    def __init__(
        self,
        placement: Placement,
        batches: Sequence[BatchSize],
        costs: Costs,
        gaps: Sequence[str] = GAPS,
        limit: float | None = None,
    ) -> None:
        self.placement, self.batches, self.costs, self.gaps, self.limit = placement, batches, costs, gaps, limit
        grid, pod = placement.grid, placement.pod
        self.pp, self.stages, self.lanes, self.seats = grid.pp, grid.pp * pod, grid.tp, grid.seats * pod
        self.latency = costs.device.transfer_seconds
        self.head, self.tail = (costs.head * pod, costs.tail * pod) if "dp" in gaps else ([0.0] * self.stages,) * 2
        self.slowness = costs.slowness[: self.seats] if self.lanes == 1 else [1.0] * self.seats
        self.tasks: list[Task] = []
        self.cost: list[float] = []
        self.gap: list[float] = []
        self.weighing: list[float] = []
        self.size: list[float] = []
        self.layers: list[int] = []
        self.width: list[int] = []
        self.needs: list[list[int]] = []
        self.position: list[int | None] = []
        self.homes: list[int | None] = []
        self.steps: list[list[int]] = [[] for _ in batches]
        self.step_lanes: dict[int, int] = {}
        self.calls: list[list[list[Chain]]] = [[] for _ in batches]
        self.llm: list[list[Chain]] = [[] for _ in batches]
        self.pieces: list[list[Chain]] = [[] for _ in batches]
        self.generators: list[list[Chain]] = [[] for _ in batches]
        self._columns: dict[tuple[str, float, bool, int], list[tuple[Any, ...]]] = {}
        for index, batch in enumerate(batches):
            self._add_step(index, BEFORE)
            for number, call in enumerate(batch.calls, 1):
                self._add_call(index, call, BETWEEN if number < len(batch.calls) else AFTER)
        if pod > 1:
            self._deal()

    def _add_step(self, batch: int, chunk: int) -> int:
        (owner, _, tokens), forward = self.batches[batch], len(self.tasks)
        rows = [self._row(Kind(STEP, chunk, backward), tokens, True, 0) for backward in (False, True)]
        columns = [*zip(*rows, strict=True), (None, None), (owner // self.lanes,) * 2]
        self._append(columns, batch, len(self.steps[batch]), 0, tokens)
        self.steps[batch].append(forward)
        self.step_lanes[forward] = owner % self.lanes
        return forward

    def _add_call(self, batch: int, call: CallSize, next_chunk: int) -> None:
        """Add the call's chains, in the owner's replica, and the step task that takes their results."""
        first_stage, chains = self.batches[batch].owner // self.placement.grid.seats * self.pp, []
        for piece, tokens in enumerate(call.tokens):
            key = (call.module, tokens, call.backward, first_stage)
            if key not in self._columns:
                self._columns[key] = list(zip(*self._describe(*key), strict=True))
            chains.append(self._append(self._columns[key], batch, len(self.calls[batch]), piece, tokens))
        before, after = self.steps[batch][-1], self._add_step(batch, next_chunk)
        for chain in chains:
            for earlier, later in pairwise((before, *chain, after)):
                self.needs[later].append(earlier)
                self.needs[earlier + 1].append(later + 1)
        self.calls[batch].append(chains)
        if call.module not in (FIRST, LAST):
            (self.llm if call.module == LLM else self.generators if self.llm[batch] else self.pieces)[batch] += chains

    def _append(self, columns: list[tuple[Any, ...]], batch: int, call: int, piece: int, tokens: float) -> Chain:
        first = len(self.tasks)
        self.tasks += [Task(kind, batch, call, piece, tokens) for kind in columns[0]]
        self.needs += [[] for _ in columns[0]]
        amounts: list[list[Any]] = [self.cost, self.gap, self.weighing, self.size, self.layers, self.width]
        places: list[list[Any]] = [self.position, self.homes]
        for values, column in zip(amounts + places, columns[1:], strict=True):
            values.extend(column)
        return list(range(first, len(self.tasks), 2))

    def _describe(self, module: str, tokens: float, trains: bool, first_stage: int) -> Iterator[tuple[Any, ...]]:
        placement = self.placement
        if module in (FIRST, LAST):
            chunks = [(0, placement.chunks[LLM][0 if module == FIRST else -1].position)]
        else:
            chunks = [(chunk.stop - chunk.start, chunk.position) for chunk in placement.chunks[module]]
        for index, (layers, position) in enumerate(chunks):
            home = None if position is None else first_stage + placement.stage_of(position)
            for backward in (False, True):
                yield *self._row(Kind(module, index, backward), tokens, trains, layers), position, home

    def _row(self, kind: Kind, tokens: float, trains: bool, layers: int) -> tuple[Any, ...]:
        """What the step's own code keeps is not counted, and an embedding keeps only its token ids."""
        costs, width = self.costs, self.placement.width(kind.module)
        if kind.backward and not trains:
            return kind, 0.0, 0.0, 0.0, 0.0, layers, width
        seconds, gap = costs.seconds(kind, tokens), costs.gap(kind, tokens) if width > 1 else 0.0
        weighing = seconds * costs.weight_share(kind) if self.lanes == 1 and layers else 0.0
        keeps = trains and kind.module not in (STEP, FIRST)
        size = costs.activations(Kind(kind.module, kind.chunk, False), tokens) if keeps else 0.0
        return kind, seconds + gap, gap, weighing, size, layers, width

    def _deal(self) -> None:
        """Give each microbatch with a position to the least loaded replica, the largest first, if that gains."""
        chains = [chain for chain in self.chains() if self.homes[chain[0]] is not None]
        before, loads, moves = [0.0] * self.placement.pod, [0.0] * self.placement.pod, []
        for load, chain in sorted(((self.load(chain), chain) for chain in chains), key=lambda pair: -pair[0]):
            own = self.replica(chain)
            replica = min(range(len(loads)), key=lambda replica: (loads[replica], replica != own))
            before[own] += load
            loads[replica] += load
            moves += [(task, (replica - own) * self.pp) for task in chain]
        for task, shift in moves if max(loads) < _GAIN * max(before) else ():
            self.homes[task] = self.homes[task + 1] = (self.homes[task] or 0) + shift

    def chains(self) -> Iterator[Chain]:
        """Those of the encoders, the decoder and the generators."""
        return (chain for each in (*self.pieces, *self.llm, *self.generators) for chain in each)

    def replica(self, chain: Chain) -> int:
        """That of a chain with a position."""
        return (self.homes[chain[0]] or 0) // self.pp

    def consumers(self, task: int) -> list[int]:
        """The tasks that wait for this one, its own backward included."""
        found = [twin ^ 1 for twin in self.needs[task ^ 1]]
        return found if task % 2 else [*found, task + 1]

    def holds(self, stage: int, task: int) -> bool:
        if self.homes[task] is not None:
            return self.homes[task] == stage
        module, chunk, _ = self.tasks[task].kind
        return self.placement.holds(stage % self.pp, self.placement.chunks[module][chunk])

    def is_llm(self, task: int) -> bool:
        """Whether it uses the LLM's weights."""
        return self.tasks[task].kind.module in (LLM, FIRST, LAST)

    def is_step(self, task: int) -> bool:
        return task & ~1 in self.step_lanes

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
        return sum((self.cost[task] + self.cost[task + 1]) * self.width[task] for task in chain)

    def even_load(self) -> float:
        """Each rank's seconds, if all had the same."""
        return self.load(range(0, len(self.tasks), 2)) / self.seats

    def encoder_seconds(self, batch: int) -> float:
        return sum(map(self.load, self.pieces[batch]))

    def spare(self, forward: int) -> float:
        """The activations that each recomputed or offloaded layer spares."""
        task = self.tasks[forward]
        return self.costs.spare(task.kind, task.tokens) if self.size[forward] and self.layers[forward] else 0.0

    def delays(self, forward: int, thrift: "Thrift") -> tuple[float, float]:
        """The seconds that thrift adds to a forward and to its backward."""
        if thrift.offloaded:
            return (seconds := thrift.layers * self.spare(forward) / (self.costs.device.offload_bytes or inf)), seconds
        return 0.0, self.cost[forward] * thrift.layers / self.layers[forward]

    def pace(self, task: int) -> float:
        """How much of a task's cost one second in a gap pays for. Its own collectives then run beside the LLM."""
        computing = self.cost[task] - self.gap[task]
        return self.costs.fill * (self.cost[task] / computing if computing > 0 else 1.0)


class Thrift(NamedTuple):
    """How many of a chunk's layers keep no activations on the device, and whether those wait on the host instead."""

    layers: int
    offloaded: bool


@dataclass(frozen=True)
class Schedule:
    """What a policy returns.

    Attributes:
        orders: For each stage, its tasks in order. Each lane runs those that it takes part in. ``~task`` begins an
            encoder task as a guest: it runs kernel by kernel while the LLM tasks that follow wait, and whatever
            is left of it runs where the task itself stands.
        recomputed: Encoder forwards that keep no activations, and run again inside their backward.
        lanes: The first lane of each forward and its backward, where that is not 0. The graph has those of step tasks.
        weights: For a task, the backwards of which a slice of the weight gradients follows it. A backward that is
            listed anywhere leaves those out itself, and they come in as many equal slices as it has mentions.
        thrift: The LLM forwards with layers that are recomputed or offloaded.
    """

    orders: list[list[int]]
    recomputed: frozenset[int] = frozenset()
    lanes: Mapping[int, int] = field(default_factory=dict)
    weights: Mapping[int, Sequence[int]] = field(default_factory=dict)
    thrift: Mapping[int, Thrift] = field(default_factory=dict)

    def slices(self) -> Counter[int]:
        return Counter(backward for backwards in self.weights.values() for backward in backwards)
