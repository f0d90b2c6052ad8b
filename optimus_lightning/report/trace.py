"""Timelines in the Trace Event Format, which Perfetto opens. A timeline is a process, and a rank a thread."""

import json
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

from optimus_lightning.plan.placement import STEP
from optimus_lightning.report.naming import activity_name, activity_of, rank_name
from optimus_lightning.schedule.graph import Task
from optimus_lightning.schedule.timeline import Timeline


def trace(timelines: Mapping[str, Timeline]) -> bytes:
    events: list[dict[str, Any]] = []
    ids = count(1)  # as in an operating system, no two processes or threads share one, and 0 is taken
    for title, timeline in timelines.items():
        events += _declare("process", title, {"pid": (process := next(ids))})
        for rank in sorted(timeline.spans):
            # Slices of one thread must not overlap, as those of a GPU's two streams may.
            free_from: dict[int, int] = {}
            for event in sorted(_slices(timeline, rank), key=lambda event: event["ts"]):
                thread = next((thread for thread, time in free_from.items() if time <= event["ts"]), None)
                if thread is None:
                    name = rank_name(rank, timeline.grid) + (", alongside" if free_from else "")
                    events += _declare("thread", name, {"pid": process, "tid": (thread := next(ids))})
                free_from[thread] = event["ts"] + event["dur"]
                events.append(event | {"pid": process, "tid": thread})
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}, separators=(",", ":")).encode()


def _declare(kind: str, name: str, ids: dict[str, int]) -> list[dict[str, Any]]:
    return [
        {"ph": "M", "name": f"{kind}_name", "args": {"name": name}, **ids},
        {"ph": "M", "name": f"{kind}_sort_index", "args": {"sort_index": max(ids.values())}, **ids},
    ]


def _slices(timeline: Timeline, rank: int) -> Iterator[dict[str, Any]]:
    """In whole microseconds, so that rounding makes no neighbours overlap."""
    found: list[tuple[str, str, float, float, dict[str, Any]]] = []
    for span in timeline.spans[rank]:
        if span.computes:
            details: dict[str, Any] = {}
            if isinstance(task := span.what, Task):
                details = {"batch": task.batch, "call": task.call, "tokens": task.tokens}
                details |= {} if task.kind.module == STEP else {"microbatch": task.piece, "chunk": task.kind.chunk}
            found.append((activity_name(activity_of(span)), "compute", span.start, span.end, details))
    found += [(activity_name(cause), "bubble", start, end, {}) for cause, start, end in timeline.bubbles(rank)]
    for name, category, start, end, details in found:
        if (duration := round(end * 1e6) - (begin := round(start * 1e6))) > 0:
            yield {"ph": "X", "name": name, "cat": category, "ts": begin, "dur": duration, "args": details}
