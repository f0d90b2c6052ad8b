"""Writes timelines to a file: as a picture, or as a trace for Perfetto."""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from optimus_lightning.errors import OptimusError
from optimus_lightning.schedule.actions import Task
from optimus_lightning.schedule.placement import STEP
from optimus_lightning.schedule.timeline import Timeline, activity_name, activity_of, rank_name

PICTURES = ("png", "svg")


def check_path(path: str | os.PathLike[str]) -> None:
    """Refuse a path that ``write_timelines`` would fail on. It leaves nothing behind, and tries no remote write."""
    if not isinstance(path, str | os.PathLike) or _format(path) not in (*PICTURES, "json"):
        raise OptimusError(f"A timeline's file must end in .png, .svg or .json (a Perfetto trace), not {str(path)!r}.")
    try:
        system, name = url_to_fs(os.fspath(path))
        if isinstance(system, LocalFileSystem):
            if (nearest := next(each for each in (Path(name), *Path(name).parents) if each.exists())) == Path(name):
                nearest.open("ab").close()
            else:
                tempfile.TemporaryFile(dir=nearest).close()
    except (OSError, ValueError, ImportError) as error:
        raise _unwritable(path, error) from error


def write_timelines(timelines: Mapping[str, Timeline], path: str | os.PathLike[str]) -> bytes:
    """Write each timeline under its title, all on one time axis, and return the file's content.

    The suffix picks the format: ``.png``, ``.svg``, or ``.json`` for Perfetto. Missing folders are made, and the
    path may be a URL of fsspec's.
    """
    check_path(path)
    content = render(timelines, _format(path))
    try:
        system, name = url_to_fs(os.fspath(path))
        system.makedirs(name.rpartition("/")[0] or "/", exist_ok=True)
        system.pipe_file(name, content)
    except OSError as error:
        raise _unwritable(path, error) from error
    return content


def render(timelines: Mapping[str, Timeline], format: str) -> bytes:
    if not timelines or not all(timeline.spans and timeline.seconds > 0 for timeline in timelines.values()):
        raise OptimusError("There is nothing to draw: give at least one timeline, each with a rank and a duration.")
    if format == "json":
        return trace(timelines)
    from optimus_lightning.report.chart import chart  # matplotlib takes most of a second to import

    return chart(timelines, format)


def _format(path: str | os.PathLike[str]) -> str:
    return Path(path).suffix.lower().removeprefix(".")


def _unwritable(path: str | os.PathLike[str], error: Exception) -> OptimusError:
    reason = getattr(error, "strerror", None) or str(error).rstrip(".")
    return OptimusError(f"A timeline cannot be written to {os.fspath(path)}: {reason}. Choose another place.")


def trace(timelines: Mapping[str, Timeline]) -> bytes:
    """The timelines in Perfetto's Trace Event Format. A timeline is a process, and a rank a thread."""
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
    arguments = {"name": name, "sort_index": max(ids.values())}
    return [{"ph": "M", "name": f"{kind}_{key}", "args": {key: value}, **ids} for key, value in arguments.items()]


def _slices(timeline: Timeline, rank: int) -> Iterator[dict[str, Any]]:
    """A rank's trace events, in whole microseconds so that rounding makes no neighbours overlap."""
    found: list[tuple[str, str, float, float, dict[str, Any]]] = []
    for span in timeline.spans[rank]:
        if span.computes:
            details: dict[str, Any] = {}
            if isinstance(task := span.what, Task):
                details = {"batch": task.batch, "call": task.call, "tokens": task.tokens}
                details |= {} if task.kind.module == STEP else {"microbatch": task.microbatch, "chunk": task.kind.chunk}
            found.append((activity_name(activity_of(span)), "compute", span.start, span.end, details))
    found += [(activity_name(cause), "bubble", start, end, {}) for cause, start, end in timeline.bubbles(rank)]
    for name, category, start, end, details in found:
        if (duration := round(end * 1e6) - (begin := round(start * 1e6))) > 0:
            yield {"ph": "X", "name": name, "cat": category, "ts": begin, "dur": duration, "args": details}
