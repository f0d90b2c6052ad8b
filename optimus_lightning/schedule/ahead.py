"""A round that is planned before its batches are there, from a guess at their sizes."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from math import isclose
from typing import NamedTuple

from optimus_lightning.schedule.graph import BatchSize, Graph
from optimus_lightning.schedule.lowering import Program, lower
from optimus_lightning.schedule.preset import Preset
from optimus_lightning.schedule.selection import Candidate, best, propose, select_schedule
from optimus_lightning.schedule.simulator import Simulation
from optimus_lightning.schedule.validator import validate

_ALIKE = 0.05  # of a microbatch's tokens


class Planned(NamedTuple):
    """A round's schedule, the preset that it is from, and one rank's program."""

    preset: str
    simulation: Simulation
    program: Program

    @classmethod
    def of(cls, graph: Graph, proposals: Sequence[Sequence[Candidate]], rank: int, validated: bool) -> "Planned":
        simulation = select_schedule(graph, proposals)
        programs = lower(simulation, None if validated else rank)
        if validated:
            validate(graph, programs)
        return cls(best(proposals)[0].preset, simulation, programs[rank])

    def serves(self, sizes: Sequence[BatchSize]) -> bool:
        """Whether it has a task of about the right size for each of these batches'. A memory limit allows no error."""
        graph = self.simulation.graph
        if [_outline(batch) for batch in graph.batches] != [_outline(batch) for batch in sizes]:
            return False
        pairs = zip(_tokens(graph.batches), _tokens(sizes), strict=True)
        return all(isclose(planned, real, rel_tol=_ALIKE if graph.limit is None else 1e-4) for planned, real in pairs)


def plan_ahead(
    build: Callable[[], Graph], presets: Sequence[Preset], rank: int, validated: bool
) -> Iterator[tuple[Planned, int]]:
    """Every rank does the whole selection by itself. A checksum of the times shows whether all have got the same."""
    graph = build()
    planned = Planned.of(graph, [propose(graph, presets, share) for share in range(graph.size)], rank, validated)
    yield planned, zlib.crc32(repr((planned.simulation.played, planned.simulation.ranks)).encode())


def _outline(batch: BatchSize) -> tuple[int, list[tuple[str, int, bool]]]:
    return batch.owner, [(call.module, len(call.tokens), call.backward) for call in batch.calls]


def _tokens(batches: Sequence[BatchSize]) -> Iterator[float]:
    return (tokens for batch in batches for call in batch.calls for tokens in call.tokens)
