"""When each rank did what. The simulator and the executor both yield this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from optimus_lightning.schedule.graph import Task

CAUSES = ("pp_warmup", "pp_cooldown", "pp_other", "dp_reduce", "host")


class Span(NamedTuple):
    """A task, or one of a step's other phases.

    The device computes during tasks and the ``"optimizer"``. It idles during ``"dp_reduce"``, and wherever the
    ``"pipeline"``, which encloses the tasks, has none.
    """

    what: Task | Literal["pipeline", "dp_reduce", "optimizer"]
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
            phases = [span for span in spans if not isinstance(span.what, Task)]
            for what, start, end in phases:
                if what == "dp_reduce":
                    idle["dp_reduce"] += end - start
                elif what == "pipeline":
                    first, last = (tasks[0].start, tasks[-1].end) if tasks else (end, end)
                    idle["pp_warmup"] += first - start
                    idle["pp_cooldown"] += end - last
                    idle["pp_other"] += last - first - sum(span.end - span.start for span in tasks)
            idle["host"] += self.seconds - sum(span.end - span.start for span in phases)
        return {cause: max(0.0, seconds) for cause, seconds in idle.items()}

    def bubble_ratio(self) -> float:
        return sum(self.idle().values()) / (self.seconds * len(self.spans))
