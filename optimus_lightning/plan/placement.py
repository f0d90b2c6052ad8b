"""Where each module's layers live. Decided once, at set-up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from optimus_lightning.plan.grid import Grid

LLM = "llm"


@dataclass(frozen=True)
class Chunk:
    """Layers ``start`` to ``stop`` of a module, at one pipeline position, or on every stage if that is None."""

    start: int
    stop: int
    position: int | None


def chunks_of(counts: Sequence[int]) -> tuple[Chunk, ...]:
    """The chunks of a module that has ``counts[i]`` layers at position ``i``."""
    return tuple(Chunk(sum(counts[:i]), sum(counts[: i + 1]), i) for i, count in enumerate(counts) if count)


@dataclass(frozen=True)
class Placement:
    """The chunks of the LLM and of each encoder, over ``pp * interleave`` positions that wrap around the stages."""

    grid: Grid
    interleave: int
    chunks: Mapping[str, tuple[Chunk, ...]]

    @property
    def positions(self) -> int:
        return self.grid.pp * self.interleave

    @property
    def encoders(self) -> list[str]:
        return [name for name in self.chunks if name != LLM]

    def stage(self, chunk: Chunk) -> int | None:
        return None if chunk.position is None else chunk.position % self.grid.pp

    def stages(self, *chunks: Chunk) -> frozenset[int]:
        """The stages that hold any of these chunks."""
        return frozenset(s for s in range(self.grid.pp) if any(self.stage(chunk) in (s, None) for chunk in chunks))

    def counts(self, module: str) -> tuple[int, ...]:
        """The module's layer count at each position."""
        sizes = {chunk.position: chunk.stop - chunk.start for chunk in self.chunks[module]}
        return tuple(sizes.get(position, 0) for position in range(self.positions))
