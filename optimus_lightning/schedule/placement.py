"""Where each module's layers live. Decided once, at set-up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

LLM = "llm"
# Pseudo-modules, which have tasks and no chunks: the code of `training_step` itself, and `Layout(first=, last=)`.
STEP, FIRST, LAST = "step", "first", "last"


@dataclass(frozen=True)
class Grid:
    """The parallel sizes. The ranks are ``range(dp * pp * tp)`` reshaped to ``(dp, pp, tp)``."""

    pp: int
    dp: int
    tp: int = 1

    @property
    def replica_size(self) -> int:
        return self.pp * self.tp

    def tp_rank(self, rank: int) -> int:
        return rank % self.tp

    def stage(self, rank: int) -> int:
        return rank % self.replica_size // self.tp

    def replica(self, rank: int) -> int:
        return rank // self.replica_size


@dataclass(frozen=True)
class Chunk:
    """Layers ``start`` to ``stop`` of a module, at one virtual stage.

    Without one, the chunk is stage ``part`` of an encoder's own pipeline of ``parts`` stages, whose copies lie
    side by side on the stages of ``span``, or on all.
    """

    start: int
    stop: int
    virtual_stage: int | None
    part: int = 0
    parts: int = 1
    span: range | None = None


def chunks_of(counts: Sequence[int]) -> tuple[Chunk, ...]:
    """The chunks of a module that has ``counts[i]`` layers at virtual stage ``i``."""
    return tuple(Chunk(sum(counts[:i]), sum(counts[: i + 1]), i) for i, count in enumerate(counts) if count)


@dataclass(frozen=True)
class Placement:
    """The chunks of the LLM and of each encoder, over ``pp * interleave`` virtual stages.

    Attributes:
        tp_sizes: The tensor-parallel sizes above 1. A module with a smaller one has copies side by side in a stage.
        v_shape: Whether every second interleave round runs back up the stages.
        generators: The modules that follow the LLM.
        balance_replicas: How many neighbouring replicas share their microbatches.
        experts: Whether the LLM is a mixture, whose experts the ``tp`` ranks of a stage divide.
    """

    grid: Grid
    interleave: int
    chunks: Mapping[str, tuple[Chunk, ...]]
    tp_sizes: Mapping[str, int] = field(default_factory=dict)
    v_shape: bool = False
    generators: tuple[str, ...] = ()
    balance_replicas: int = 1
    experts: bool = False

    @property
    def virtual_stages(self) -> int:
        return self.grid.pp * self.interleave

    @property
    def balance_size(self) -> int:
        """The ranks of a balance group."""
        return self.grid.replica_size * self.balance_replicas

    @property
    def encoders(self) -> list[str]:
        return [name for name in self.chunks if name != LLM and name not in self.generators]

    def tp_size(self, module: str) -> int:
        return self.tp_sizes.get(LLM if module in (FIRST, LAST) else module, 1)

    def stage_of(self, virtual_stage: int) -> int:
        interleave_round, stage = divmod(virtual_stage, self.grid.pp)
        return self.grid.pp - 1 - stage if self.v_shape and interleave_round % 2 else stage

    def holds(self, stage: int, chunk: Chunk) -> bool:
        if chunk.virtual_stage is not None:
            return self.stage_of(chunk.virtual_stage) == stage
        span = chunk.span or range(self.grid.pp)
        return stage in span and (stage - span.start) % chunk.parts == chunk.part

    def stages(self, *chunks: Chunk) -> frozenset[int]:
        """The stages that hold any of these chunks."""
        return frozenset(s for s in range(self.grid.pp) if any(self.holds(s, chunk) for chunk in chunks))
