"""The tasks of one step of one pipeline, and what each needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from optimus_lightning.plan.costs import Costs, Kind
from optimus_lightning.plan.placement import LLM, Placement
from optimus_lightning.plan.workload import Microbatch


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
    """Tasks are numbered. A forward has an even number, and its backward, on the same stage, the next one.

    Attributes:
        needs: For each task, the tasks whose results it takes. A backward's own forward is implied.
        size: For each task, the activations that its chunk keeps between forward and backward.
        position: For each task, its pipeline position, or None if any stage can run it.
        llm: For each microbatch, its LLM forwards in chunk order.
        pieces: For each microbatch and each of its pieces, the encoder forwards in chunk order.
    """

    def __init__(self, placement: Placement, microbatches: Sequence[Microbatch], costs: Costs) -> None:
        self.placement, self.costs = placement, costs
        self.microbatches = microbatches
        self.stages = placement.grid.pp
        self.latency = costs.device.transfer_seconds
        self.tasks: list[Task] = []
        self.cost: list[float] = []
        self.size: list[float] = []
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
        for index, chunk in enumerate(self.placement.chunks[module]):
            chain.append(len(self.tasks))
            self.size += [costs.activations(Kind(module, index, False), tokens)] * 2
            for backward in (False, True):
                kind = Kind(module, index, backward)
                self.tasks.append(Task(kind, microbatch, piece, tokens, items))
                self.cost.append(costs.seconds(kind, tokens, items))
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

    def encoder_seconds(self, microbatch: int) -> float:
        return sum(self.cost[task] + self.cost[task + 1] for chain in self.pieces[microbatch] for task in chain)


@dataclass(frozen=True)
class Schedule:
    """What a policy returns.

    Attributes:
        orders: For each stage, its tasks in order.
        recomputed: Encoder forwards that keep no activations, and run again inside their backward.
    """

    orders: list[list[int]]
    recomputed: frozenset[int] = frozenset()
