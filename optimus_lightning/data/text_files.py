"""Remembers where the rows of a text file are, so that each is read only when it is needed."""

import codecs
import json
import zlib
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, Protocol

from optimus_lightning.data import limits
from optimus_lightning.errors import OptimusError

BLANK = " \t\r\n\ufeff\xa0\x1a"  # with the byte-order mark, and the mark with which Windows' `copy` ends a file


class Rows(Protocol):
    """The rows of one file or folder. It holds no open file, so it can be pickled and forked."""

    @property
    def root(self) -> Path:
        """Where relative media paths start."""

    def __len__(self) -> int: ...

    def origin(self, index: int) -> str: ...

    def read(self, index: int) -> Any:
        """The row's fields, or a ValueError or OSError that does not name the row yet."""


def row_name(path: Path, number: int) -> str:
    return f"{path}, row {number}"


def too_long(path: Path, number: int, advice: str) -> OptimusError:
    limit = f"{limits.ROW_CHARACTERS:,} characters"
    return OptimusError(f"{row_name(path, number)}: It is longer than the limit of {limit}. {advice}")


def encoding_of(head: bytes, given: str | None) -> str:
    """The encoding that the first bytes show, or else ``given``. It keeps a byte-order mark as text."""
    found: str = json.detect_encoding(head)
    if found == "utf-8" and given:
        found = codecs.lookup(given).name
    if found in ("utf-16", "utf-32"):
        return found + ("-le" if head.startswith(codecs.BOM_LE) else "-be")
    return found.removesuffix("-sig")


def decode(data: bytes, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        near = data[max(error.start - 20, 0) : error.end + 20].decode(encoding, "replace").strip()
        raise OptimusError(
            f"It is not {encoding.upper()} text, near {near!r}. Save the file as UTF-8, or name its encoding: "
            "encoding=cp1252 is that of Excel on Western Windows."
        ) from None


class TextRows:
    """An index of a file's rows. A scanner passes all text to ``skip`` and ``add``, and ``parse`` reads a row."""

    def __init__(self, path: Path, encoding: str, parse: Callable[[str], Any]) -> None:
        self.path, self.root, self.encoding, self.parse = path, path.parent, encoding, parse
        # Bad bytes pass through the scan unchanged, and are an error of their row alone.
        self._errors = "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
        self._position = 0
        # Arrays, as forked workers would each copy the pages of Python objects.
        self._starts, self._sizes, self._numbers, self._sums = array("q"), array("I"), array("q"), array("I")

    def open(self) -> IO[str]:
        return self.path.open(encoding=self.encoding, errors=self._errors, newline="")

    def lines(self) -> Iterator[str]:
        """The file's lines. One that passes the limit is cut one character after it."""
        with self.open() as file:
            while line := file.readline(limits.ROW_CHARACTERS + 1):
                yield line

    def skip(self, text: str) -> None:
        self._position += len(text.encode(self.encoding, self._errors))

    def add(self, text: str, number: int) -> None:
        data = text.encode(self.encoding, self._errors)
        self._starts.append(self._position)
        self._sizes.append(len(data))
        self._numbers.append(number)
        self._sums.append(zlib.crc32(data))
        self._position += len(data)

    def __len__(self) -> int:
        return len(self._starts)

    def origin(self, index: int) -> str:
        return row_name(self.path, self._numbers[index])

    def read(self, index: int) -> Any:
        with self.path.open("rb", buffering=0) as file:
            file.seek(self._starts[index])
            data = file.read(self._sizes[index])
        if zlib.crc32(data) != self._sums[index]:
            raise OptimusError("The file has changed since it was opened.")
        return self.parse(decode(data, self.encoding))
