"""When each rank did what. The simulator and the executor both yield this."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from optimus_lightning.schedule.graph import Task

CAUSES = ("dp_gather", "dp_reduce", "pp_warmup", "pp_cooldown", "pp_other", "tp", "host")
_COLLECTIVES = ("tp", "dp_gather", "dp_reduce")


class Span(NamedTuple):
    """A stretch of a task, or one of a step's other phases.

    The device computes during tasks and the ``"optimizer"``. The others name the cause of whatever idle time they
    cover: a wait for a collective, or else the ``"pipeline"``, which encloses the tasks.
    """

    what: Task | Literal["pipeline", "dp_gather", "dp_reduce", "tp", "optimizer"]
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    """The spans of some ranks, in seconds from the start of a step that took ``seconds``."""

    spans: Mapping[int, Sequence[Span]]
    seconds: float

    def idle(self) -> dict[str, float]:
        """Seconds in which a device computed nothing, summed over the ranks, by cause."""
        idle = dict.fromkeys(CAUSES, 0.0)
        for spans in self.spans.values():
            tasks = [span for span in spans if isinstance(span.what, Task)]
            # As in the Optimus paper, warm-up and cool-down lie before and after a rank's LLM work.
            tasks = [span for span in tasks if span.what.piece is None] or tasks  # type: ignore[union-attr]
            first = min((span.start for span in tasks), default=self.seconds)
            last = max((span.end for span in tasks), default=self.seconds)
            edges: list[tuple[float, str, int]] = [(self.seconds, "end", 0)]
            for what, start, end in spans:
                name: str = what if isinstance(what, str) and what != "optimizer" else "computing"
                edges += [(start, name, 1), (end, name, -1)]
            inside: Counter[str] = Counter()
            now = 0.0
            for time, name, change in sorted(edges):
                if time > now and not inside["computing"]:
                    waiting = "pp_warmup" if now < first else "pp_cooldown" if now >= last else "pp_other"
                    otherwise = waiting if inside["pipeline"] else "host"
                    idle[next((cause for cause in _COLLECTIVES if inside[cause]), otherwise)] += time - now
                inside[name] += change
                now = max(now, time)
        return idle

    def bubble_ratio(self) -> float:
        return sum(self.idle().values()) / (self.seconds * len(self.spans))
