"""Brings some ranks' sides of a step to rank 0, on one clock."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from optimus_lightning.distributed.groups import Groups
from optimus_lightning.runtime.profiler import Profiler
from optimus_lightning.schedule.timeline import Timeline
from optimus_lightning.strategy.run import FinishedStep

_ROUND_TRIPS = 8
_HOST = torch.device("cpu")


def gather_step(step: FinishedStep, ranks: Sequence[int], groups: Groups, predicted: bool) -> list[Timeline]:
    """Rank 0 gets the measured timeline of ``ranks``, then the predicted one if asked for, and other ranks nothing.

    Only rank 0 and those ranks take part. The measured step lasts from the first one's start to the last one's end.
    """
    rank, world = dist.get_rank(), groups.host_world
    own = [step.profiler.timeline(rank)] if rank in ranks else []
    if own and predicted:
        simulated = step.simulation.timeline()
        own.append(Timeline({rank: simulated.spans[groups.balance_rank]}, simulated.seconds))
    if rank:
        if own:
            _tell_time(step.profiler, world)
            dist.send_object_list(own, 0, world, _HOST)
        return []
    sides, starts = {0: own}, dict.fromkeys(ranks, 0.0)
    for peer in filter(None, ranks):
        starts[peer] = _start_of(peer, step.profiler, world)
        received: list[Any] = [None] * (1 + predicted)
        dist.recv_object_list(received, peer, world, _HOST)
        sides[peer] = received
    first = min(starts.values())
    measured = _joined({peer: (sides[peer][0], starts[peer] - first) for peer in ranks}, groups)
    return [measured, _joined({peer: (sides[peer][1], 0.0) for peer in ranks}, groups)] if predicted else [measured]


def _joined(sides: dict[int, tuple[Timeline, float]], groups: Groups) -> Timeline:
    """``sides`` has each rank's own timeline, and the time at which that starts."""
    spans = {
        rank: [span._replace(start=span.start + by, end=span.end + by) for span in side.spans[rank]]
        for rank, (side, by) in sides.items()
    }
    return Timeline(spans, max(side.seconds + by for side, by in sides.values()), groups.grid)


def _start_of(peer: int, profiler: Profiler, world: dist.ProcessGroup) -> float:
    """When a peer's timeline starts, on the clock of ours.

    Hosts share no clock, so this asks the peer for its time. The answer dates from between the question and its own
    arrival, so the error is at most half of the quickest round trip.
    """
    time, trips = torch.zeros(1, dtype=torch.float64, device=_HOST), []
    for _ in range(_ROUND_TRIPS):
        asked = profiler.now()
        dist.send(time, peer, world)
        dist.recv(time, peer, world)
        answered = profiler.now()
        trips.append((answered - asked, (asked + answered) / 2 - time.item()))
    return min(trips)[1]


def _tell_time(profiler: Profiler, world: dist.ProcessGroup) -> None:
    time = torch.zeros(1, dtype=torch.float64, device=_HOST)
    for _ in range(_ROUND_TRIPS):
        dist.recv(time, 0, world)
        dist.send(time.fill_(profiler.now()), 0, world)
