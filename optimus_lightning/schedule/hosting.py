"""How far guests get while the LLM waits for its input, and during its tensor-parallel collectives."""

from collections.abc import Sequence
from typing import NamedTuple

from optimus_lightning.schedule.graph import Graph

_SHORTEST = 0.02  # of the LLM task's cost: a shorter wait is not worth waking a guest for


class Turn(NamedTuple):
    """A guest's run in the wait before an LLM task, or its runs in that task's gaps, as if they were one."""

    guest: int
    start: float
    seconds: float
    in_gaps: bool


def host(
    graph: Graph, task: int, start: float, free_at: Sequence[float], guests: Sequence[list[int]], left: list[float]
) -> list[Turn]:
    """Serve the ``guests`` of each lane, oldest first, from when it is free until an LLM task that starts later ends.

    What they get done is taken off ``left``.
    """
    turns, lane = [], 0
    while lane < len(guests):
        width = graph.width[guests[lane][0]] if guests[lane] else 1
        now, end = max(free_at[lane : lane + width]), start + graph.cost[task]
        for guest in guests[lane] if start - now > _SHORTEST * graph.cost[task] else ():
            if (used := min(start - now, left[guest])) > 0:
                turns.append(Turn(guest, now, used, False))
                left[guest], now = left[guest] - used, now + used
        now = end - graph.gap[task]
        for guest in guests[lane]:
            pace = graph.pace(guest)
            if (used := min(end - now, left[guest] / pace)) > 0:
                turns.append(Turn(guest, now, used * graph.costs.fill, True))
                left[guest] = max(0.0, left[guest] - used * pace) if used == end - now else 0.0
                now += used
        lane += width
    return turns
