"""The tasks of one step of one replica, and what each needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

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

    Attributes:
        cost: For each task, its seconds.
        gap: For each task, the part of its cost in which it waits for tensor-parallel collectives.
        needs: For each task, the tasks whose results it takes. A backward's own forward is implied.
        size: For each task, the activations that each of its ranks keeps between forward and backward.
        width: For each task, the number of neighbouring lanes that run it together.
        position: For each task, its pipeline position, or None if several stages can run it.
        llm: For each microbatch, its LLM forwards in chunk order.
        pieces: For each microbatch and each of its pieces, the encoder forwards in chunk order.
        head: For each stage, when the LLM's updated weights have arrived.
        tail: For each stage, how long summing the LLM's gradients takes, from its last LLM task.
    """

    def __init__(
        self, placement: Placement, microbatches: Sequence[Microbatch], costs: Costs, gaps: Sequence[str] = GAPS
    ) -> None:
        self.placement, self.costs, self.gaps = placement, costs, gaps
        self.microbatches = microbatches
        self.stages, self.lanes, self.seats = placement.grid.pp, placement.grid.tp, placement.grid.seats
        self.latency = costs.device.transfer_seconds
        self.head, self.tail = (costs.head, costs.tail) if "dp" in gaps else ([0.0] * self.stages,) * 2
        self.tasks: list[Task] = []
        self.cost: list[float] = []
        self.gap: list[float] = []
        self.size: list[float] = []
        self.width: list[int] = []
        self.needs: list[list[int]] = []
        self.position: list[int | None] = []
        self.llm: list[list[int]] = []
        self.pieces: list[list[list[int]]] = []
        for index, microbatch in enumerate(microbatches):
            self.llm.append(self._add_chain(LLM, index, None, microbatch.tokens, microbatch.items, costs))
            self.pieces.append([])
            for number, piece in enumerate(microbatch.pieces):
                self.pieces[index].append(self._add_chain(piece.encoder, index, number, piece.tokens, 0, costs))
                self._link(self.pieces[index][number][-1], self.llm[index][0])

    def _add_chain(
        self, module: str, microbatch: int, piece: int | None, tokens: float, items: int, costs: Costs
    ) -> list[int]:
        chain: list[int] = []
        width = self.placement.width(module)
        for index, chunk in enumerate(self.placement.chunks[module]):
            chain.append(len(self.tasks))
            self.size += [costs.activations(Kind(module, index, False), tokens)] * 2
            for backward in (False, True):
                kind = Kind(module, index, backward)
                self.tasks.append(Task(kind, microbatch, piece, tokens, items))
                self.gap.append(costs.gap(kind, tokens, items) if width > 1 else 0.0)
                self.cost.append(costs.seconds(kind, tokens, items) + self.gap[-1])
                self.width.append(width)
                self.needs.append([])
                self.position.append(chunk.position)
            if index:
                self._link(chain[-2], chain[-1])
        return chain

    def _link(self, earlier: int, later: int) -> None:
        self.needs[later].append(earlier)
        self.needs[earlier + 1].append(later + 1)

    def home(self, task: int) -> int | None:
        position = self.position[task]
        return None if position is None else position % self.stages

    def load(self, chain: Sequence[int]) -> float:
        """The seconds that these forwards and their backwards take, summed over ranks."""
        return sum((self.cost[task] + self.cost[task + 1]) * self.width[task] for task in chain)

    def even_load(self) -> float:
        """Each rank's seconds, if all had the same."""
        return self.load(range(0, len(self.tasks), 2)) / self.seats

    def encoder_seconds(self, microbatch: int) -> float:
        return sum(map(self.load, self.pieces[microbatch]))

    def pace(self, task: int) -> float:
        """How much of a task's cost one second in a gap pays for. Its own collectives then run beside the LLM."""
        computing = self.cost[task] - self.gap[task]
        return self.costs.fill * (self.cost[task] / computing if computing > 0 else 1.0)


@dataclass(frozen=True)
class Schedule:
    """What a policy returns.

    Attributes:
        orders: For each stage, its tasks in order. Each lane runs those that it takes part in. ``~task`` begins an
            encoder task as a guest: it runs kernel by kernel while the LLM tasks that follow wait, and whatever
            is left of it runs where the task itself stands.
        recomputed: Encoder forwards that keep no activations, and run again inside their backward.
        lanes: The first lane of each forward and its backward, where that is not 0.
    """

    orders: list[list[int]]
    recomputed: frozenset[int] = frozenset()
    lanes: Mapping[int, int] = field(default_factory=dict)
