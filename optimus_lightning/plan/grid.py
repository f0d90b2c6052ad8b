"""Which rank is which lane of which stage of which replica."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Grid:
    """``range(dp * pp * tp)`` reshaped to ``(dp, pp, tp)``.

    A rank's lane is its place in its stage, and its seat is its place in its replica.
    """

    pp: int
    dp: int
    tp: int = 1

    @property
    def seats(self) -> int:
        return self.pp * self.tp

    def lane(self, rank: int) -> int:
        return rank % self.tp

    def stage(self, rank: int) -> int:
        return rank % self.seats // self.tp

    def replica(self, rank: int) -> int:
        return rank // self.seats

    def pipeline(self, replica: int) -> tuple[int, ...]:
        return tuple(range(replica * self.seats, (replica + 1) * self.seats))

    def ranks(self, stages: Iterable[int], lanes: Iterable[int]) -> tuple[int, ...]:
        """The ranks of these lanes of these stages, in every replica."""
        seats = sorted(stage * self.tp + lane for lane in lanes for stage in stages)
        return tuple(replica * self.seats + seat for replica in range(self.dp) for seat in seats)
