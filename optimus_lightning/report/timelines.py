"""Writes timelines to a file: as a picture, or as a trace for Perfetto."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.report.trace import trace
from optimus_lightning.schedule.timeline import Timeline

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
