"""Timelines: when each rank did what. The simulator and the executor both yield one, so they can be compared."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from optimus_lightning.schedule.actions import Task
from optimus_lightning.schedule.placement import FIRST, LAST, LLM, Grid

CAUSES = ("dp_gather", "dp_reduce", "pp_warmup", "pp_cooldown", "pp_other", "tp", "host")
_COLLECTIVES = ("tp", "dp_gather", "dp_reduce")
PASSES = ("forward", "backward", "weight gradients")
Activity = tuple[str, int] | str  # a module with the index of a pass, or else the optimizer or a bubble's cause


class Span(NamedTuple):
    """A stretch of a task, or one of a step's other phases.

    The device computes during tasks and the ``"optimizer"``. The others name the cause of whatever idle time they
    cover: a wait for a collective, or else the ``"pipeline"``, which encloses the tasks.

    Attributes:
        backward_weight: Whether it is a slice of the weight gradients that its backward task put off.
    """

    what: Task | Literal["pipeline", "dp_gather", "dp_reduce", "tp", "optimizer"]
    start: float
    end: float
    backward_weight: bool = False

    @property
    def computes(self) -> bool:
        return isinstance(self.what, Task) or self.what == "optimizer"


@dataclass(frozen=True)
class Timeline:
    """The spans of some ranks of a ``grid``, in seconds from the start of a step that took ``seconds``."""

    spans: Mapping[int, Sequence[Span]]
    seconds: float
    grid: Grid | None = None

    def bubbles(self, rank: int) -> list[tuple[str, float, float]]:
        """The cause, start and end of each stretch in which a device computed nothing, in order."""
        spans = self.spans[rank]
        tasks = [span for span in spans if isinstance(span.what, Task)]
        # As in the Optimus paper, warm-up and cool-down lie before and after a rank's LLM work.
        tasks = [span for span in tasks if span.what.kind.module == LLM] or tasks  # type: ignore[union-attr]
        first = min((span.start for span in tasks), default=self.seconds)
        last = max((span.end for span in tasks), default=self.seconds)
        edges: list[tuple[float, str, int]] = [(self.seconds, "end", 0)]
        for span in spans:
            name = "computing" if span.computes else str(span.what)
            edges += [(span.start, name, 1), (span.end, name, -1)]
        inside: Counter[str] = Counter()
        found: list[tuple[str, float, float]] = []
        now = 0.0
        for time, name, change in sorted(edges):
            if time > now and not inside["computing"]:
                waiting = "pp_warmup" if now < first else "pp_cooldown" if now >= last else "pp_other"
                otherwise = waiting if inside["pipeline"] else "host"
                cause = next((cause for cause in _COLLECTIVES if inside[cause]), otherwise)
                goes_on = found and found[-1][0] == cause and found[-1][2] == now
                found.append((cause, found.pop()[1] if goes_on else now, time))
            inside[name] += change
            now = max(now, time)
        return found

    def idle(self) -> dict[str, float]:
        """Seconds in which a device computed nothing, summed over the ranks, by cause."""
        idle = dict.fromkeys(CAUSES, 0.0)
        for rank in self.spans:
            for cause, start, end in self.bubbles(rank):
                idle[cause] += end - start
        return idle

    def bubble_ratio(self) -> float:
        return sum(self.idle().values()) / (self.seconds * len(self.spans))


def activity_of(span: Span) -> Activity:
    if isinstance(span.what, Task):
        module = span.what.kind.module
        return LLM if module in (FIRST, LAST) else module, 2 if span.backward_weight else int(span.what.kind.backward)
    return span.what


def activity_name(activity: Activity) -> str:
    if isinstance(activity, str):
        return activity if activity == "optimizer" else f"bubble: {activity}"
    module, index = activity
    return f"{'LLM' if module == LLM else module} {PASSES[index]}"


def rank_name(rank: int, grid: Grid | None) -> str:
    """A rank's label, with its stage where that is another number."""
    if grid is None or grid.pp == 1 or grid.dp == grid.tp == 1:
        return f"rank {rank}"
    return f"rank {rank}, stage {grid.stage(rank)}"
