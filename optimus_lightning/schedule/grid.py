"""Each rank's place in the grid of replicas, stages and tensor-parallel ranks."""

from dataclasses import dataclass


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
