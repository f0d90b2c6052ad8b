"""Turns a library's error into one that says which file or row caused it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from optimus_lightning.errors import OptimusError
from optimus_lightning.report.sweep_table import one_line


@contextmanager
def naming(where: str, kinds: Any = Exception) -> Iterator[None]:
    """Begin an error's message with ``where``. Decoders and file systems raise errors of every kind."""
    try:
        yield
    except kinds as error:
        raise OptimusError(one_line(f"{where}: {cause(error)}")) from error


def cause(error: Exception) -> str:
    """An error as a sentence, without the path that an OSError repeats."""
    if isinstance(error, UnicodeDecodeError):
        near = error.object[max(error.start - 20, 0) : error.end + 20].decode(error.encoding, "replace").strip()
        advice = "Save it as UTF-8, or name its encoding: encoding=cp1252 is that of Excel on Western Windows."
        return f"It is not {error.encoding.upper()} text, near {near!r}. {advice}"
    text = getattr(error, "strerror", None) or getattr(error, "error_string", None) or str(error)
    return text if isinstance(error, OptimusError) else f"{text or type(error).__name__:.500}".rstrip(".") + "."
