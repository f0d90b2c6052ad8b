"""The tasks of one step of one pod, and what each needs."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import pairwise
from math import inf
from typing import Any, NamedTuple

from optimus_lightning.plan.costs import Costs, Kind
from optimus_lightning.plan.placement import LLM, Placement
from optimus_lightning.plan.workload import Microbatch

GAPS = ("pp", "dp", "tp")


class Task(NamedTuple):
    """One pass of one chunk over a microbatch, or over one piece of its items."""

    kind: Kind
    microbatch: int
    piece: int | None
    tokens: float
    items: int

    def __str__(self) -> str:
        module, chunk, backward = self.kind
        piece = "" if self.piece is None else f", piece {self.piece}"
        return f"{module} {'backward' if backward else 'forward'} (chunk {chunk}, microbatch {self.microbatch}{piece})"


class Graph:
    """Tasks are numbered. A forward has an even number, and its backward, on the same ranks, the next one.

    Args:
        gaps: Where encoder work may run, other than before and after the LLM's: inside the pipeline, during the
            LLM's data-parallel collectives, and during its tensor-parallel ones.
        replicas: Those of the pod that the graph covers. Their stages are numbered in a row, and so are their seats.
        limit: The bytes of activations that a rank may keep.

    Attributes:
        cost: For each task, its seconds.
        gap: For each task, the part of its cost in which it waits for tensor-parallel collectives.
        weighing: For each task, the part of its cost that computes weight gradients and can be put off.
        needs: For each task, the tasks whose results it takes. A backward's own forward is implied.
        size: For each task, the activations that each of its ranks keeps between forward and backward.
        layers: For each task, those of its chunk.
        width: For each task, the number of neighbouring lanes that run it together.
        position: For each task, its pipeline position, or None if several stages can run it.
        homes: For each task, the stage of that position.
        llm: For each microbatch, its LLM forwards in chunk order.
        pieces: For each microbatch and each of its pieces, the encoder forwards in chunk order.
        generators: The same for each of its generators, which run before the LLM's last chunk.
        head: For each stage, when the LLM's updated weights have arrived.
        tail: For each stage, how long summing the LLM's gradients takes, from its last LLM task.
        slowness: For each seat, by how much it stretches a task that has no position.
    """

    def __init__(
        self,
        placement: Placement,
        microbatches: Sequence[Microbatch],
        costs: Costs,
        gaps: Sequence[str] = GAPS,
        replicas: range = range(1),
        limit: float | None = None,
    ) -> None:
        self.placement, self.costs, self.gaps = placement, costs, gaps
        self.microbatches, self.replicas, self.limit = microbatches, replicas, limit
        grid, count = placement.grid, len(replicas)
        self.pp, self.stages, self.lanes, self.seats = grid.pp, grid.pp * count, grid.tp, grid.seats * count
        self.latency = costs.device.transfer_seconds
        self.head, self.tail = (costs.head * count, costs.tail * count) if "dp" in gaps else ([0.0] * self.stages,) * 2
        first = replicas.start * grid.seats
        self.slowness = costs.slowness[first : first + self.seats] if self.lanes == 1 else [1.0] * self.seats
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
        self.llm: list[list[int]] = []
        self.pieces: list[list[list[int]]] = []
        self.generators: list[list[list[int]]] = []
        self._rows: dict[tuple[str, float, int, int], list[tuple[Any, ...]]] = {}
        for index, microbatch in enumerate(microbatches):
            self.llm.append(self._add_chain(LLM, index, None, microbatch.tokens, microbatch.items))
            self.pieces.append([])
            for number, piece in enumerate(microbatch.pieces):
                self.pieces[index].append(self._add_chain(piece.encoder, index, number, piece.tokens, 0))
                self._link(self.pieces[index][number][-1], self.llm[index][0])
            self.generators.append([])
            for number, piece in enumerate(microbatch.generated, len(microbatch.pieces)):
                self.generators[index].append(chain := self._add_chain(piece.encoder, index, number, piece.tokens, 0))
                self._link(self.llm[index][-2], chain[0])
                self._link(chain[-1], self.llm[index][-1])

    def part(self, replica: int) -> tuple["Graph", int]:
        """The graph of one replica, and the number of its first task here. Microbatches must be sorted by replica."""
        if len(self.replicas) == 1:
            return self, 0
        own = [index for index, microbatch in enumerate(self.microbatches) if microbatch.replica == replica]
        microbatches, replicas = [self.microbatches[index] for index in own], range(replica, replica + 1)
        part = Graph(self.placement, microbatches, self.costs, self.gaps, replicas, self.limit)
        return part, self.llm[own[0]][0] if own else 0

    def without_pieces(self) -> "Graph":
        """The same tasks and numbers, but none of them waits for an encoder."""
        alone, encoders = copy(self), self.placement.encoders
        alone.pieces = [[] for _ in self.pieces]
        alone.needs = [[need for need in needs if self.tasks[need].kind.module not in encoders] for needs in self.needs]
        return alone

    def holds(self, stage: int, task: int) -> bool:
        if self.homes[task] is not None:
            return self.homes[task] == stage
        module, chunk, _ = self.tasks[task].kind
        return self.placement.holds(stage % self.pp, self.placement.chunks[module][chunk])

    def _add_chain(self, module: str, microbatch: int, piece: int | None, tokens: float, items: int) -> list[int]:
        key = (module, tokens, items, (self.microbatches[microbatch].replica - self.replicas.start) * self.pp)
        if key not in self._rows:
            self._rows[key] = list(zip(*self._describe(*key), strict=True))
        kinds, *columns = self._rows[key]
        chain = list(range(len(self.tasks), len(self.tasks) + len(kinds), 2))
        self.tasks += [Task(kind, microbatch, piece, tokens, items) for kind in kinds]
        self.needs += [[] for _ in kinds]
        amounts: list[list[Any]] = [self.cost, self.gap, self.weighing, self.size, self.layers, self.width]
        places: list[list[Any]] = [self.position, self.homes]
        for values, column in zip(amounts + places, columns, strict=True):
            values.extend(column)
        for earlier, later in pairwise(chain):
            self._link(earlier, later)
        return chain

    def _describe(self, module: str, tokens: float, items: int, first_stage: int) -> Iterator[tuple[Any, ...]]:
        costs, placement, width = self.costs, self.placement, self.placement.width(module)
        for index, chunk in enumerate(placement.chunks[module]):
            size = costs.activations(Kind(module, index, False), tokens)
            home = None if chunk.position is None else first_stage + placement.stage_of(chunk.position)
            for kind in (Kind(module, index, False), Kind(module, index, True)):
                seconds, gap = costs.seconds(kind, tokens, items), costs.gap(kind, tokens, items) if width > 1 else 0.0
                weighing = seconds * costs.weight_share(kind) if self.lanes == 1 else 0.0
                yield kind, seconds + gap, gap, weighing, size, chunk.stop - chunk.start, width, chunk.position, home

    def _link(self, earlier: int, later: int) -> None:
        self.needs[later].append(earlier)
        self.needs[earlier + 1].append(later + 1)

    def is_llm(self, task: int) -> bool:
        return self.tasks[task].piece is None

    def load(self, chain: Sequence[int]) -> float:
        """The seconds that these forwards and their backwards take, summed over ranks."""
        return sum((self.cost[task] + self.cost[task + 1]) * self.width[task] for task in chain)

    def even_load(self) -> float:
        """Each rank's seconds, if all had the same."""
        return self.load(range(0, len(self.tasks), 2)) / self.seats

    def encoder_seconds(self, microbatch: int) -> float:
        return sum(map(self.load, self.pieces[microbatch]))

    def spare(self, forward: int) -> float:
        """The activations that each recomputed or offloaded layer spares."""
        return self.costs.spare(self.tasks[forward].kind, self.tasks[forward].tokens)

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
        lanes: The first lane of each forward and its backward, where that is not 0.
        weights: For a task, the backwards of which a slice of the weight gradients follows it. A backward that is
            listed anywhere leaves those out itself, and they come in as many equal slices as it has mentions.
        thrift: The LLM forwards with layers that are recomputed or offloaded.
    """

    orders: list[list[int]]
    recomputed: frozenset[int] = frozenset()
    lanes: Mapping[int, int] = field(default_factory=dict)
    weights: Mapping[int, Sequence[int]] = field(default_factory=dict)
    thrift: Mapping[int, Thrift] = field(default_factory=dict)

    @classmethod
    def joined(cls, parts: Sequence[tuple["Schedule", int]]) -> "Schedule":
        """The schedules of a pod's replicas, each with the number of its first task, as one."""
        return cls(
            [[t + at if t >= 0 else t - at for t in order] for part, at in parts for order in part.orders],
            frozenset(task + at for part, at in parts for task in part.recomputed),
            {task + at: lane for part, at in parts for task, lane in part.lanes.items()},
            {task + at: [t + at for t in after] for part, at in parts for task, after in part.weights.items()},
            {task + at: thrift for part, at in parts for task, thrift in part.thrift.items()},
        )

    def slices(self) -> Counter[int]:
        return Counter(backward for backwards in self.weights.values() for backward in backwards)
