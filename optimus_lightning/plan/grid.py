"""Which rank is which stage of which replica."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Grid:
    """``range(dp * pp)`` reshaped to ``(dp, pp)``: a pipeline lies on consecutive ranks."""

    pp: int
    dp: int

    def stage(self, rank: int) -> int:
        return rank % self.pp

    def replica(self, rank: int) -> int:
        return rank // self.pp

    def pipeline(self, replica: int) -> tuple[int, ...]:
        return tuple(range(replica * self.pp, (replica + 1) * self.pp))

    def ranks(self, stages: Iterable[int]) -> tuple[int, ...]:
        """The ranks of these stages, in every replica."""
        return tuple(sorted(replica * self.pp + stage for stage in stages for replica in range(self.dp)))
