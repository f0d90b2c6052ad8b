"""Finds the rows of a table with a header, as spreadsheets and pandas save it."""

import ast
import csv
import io
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from optimus_lightning.data import limits
from optimus_lightning.data.fields import CHATS, FIELDS, LAYOUTS, NOT_TEXT, asks_and_answers, field_name, is_chat
from optimus_lightning.data.json_files import TOO_DEEP, check_nesting, parse_json
from optimus_lightning.data.text_files import BLANK, Rows, TextRows, row_name, too_long
from optimus_lightning.errors import OptimusError

_SEPARATORS = ",;\t|"
_HEADER_LINES, _HEADER_CHARACTERS = 100, 2**20  # how far down the header may be
_NOTHING = frozenset(("", "nan", "none", "null", "na", "n/a", "#n/a", "<na>"))
_RECORDS = re.compile(r"""\[\s*\{.*?['"](?:role|from)['"]\s*:""", re.IGNORECASE | re.DOTALL)  # that may be messages
_PYTHON_TOKEN = re.compile(
    r"""(?P<value>'[^'\\]*(?:\\.[^'\\]*)*'?|"[^"\\]*(?:\\.[^"\\]*)*"?|[\]}])(?P<gap>\s+(?=['"\[{]))?"""
    r"|\barray(?=\()|,\s*dtype=[^(),]*|(?P<nan>\bnan\b)"
)


@dataclass(frozen=True)
class _Header:
    names: list[str]
    separator: str

    def __call__(self, text: str) -> dict[str, Any]:
        """The fields of the row with this text."""
        try:
            cells = next(_reader(io.StringIO(text, newline=""), self.separator))
        except csv.Error:
            if self.separator != "\t":
                raise OptimusError('Its quotes do not match. Quote the whole cell, and double each " in it.') from None
            cells = text.split("\t")  # Many programs write tab-separated files without quoting.
        if any(cell.strip(BLANK) for cell in cells[len(self.names) :]):
            advice = f"Put quotes around text that holds {self.separator!r}."
            raise OptimusError(f"It has {len(cells)} cells, but the header has {len(self.names)}. {advice}")
        fields = dict.fromkeys(filter(None, self.names))
        return fields | {name: _cell(name, cell) for name, cell in zip(self.names, cells, strict=False) if name}


def open_csv(path: Path, encoding: str) -> Rows:
    rows = TextRows(path, encoding, str)
    skipped, header = _find_header(rows)
    rows.parse = header
    lines, taken, number = rows.lines(), [], skipped
    rows.skip("".join(islice(lines, skipped)))
    size, opened = 0, "A quote may be left open."

    def take() -> Iterator[str]:
        nonlocal size
        for line in lines:
            if (size := size + len(line)) > limits.ROW_CHARACTERS:
                raise too_long(path, number + 1, opened)
            taken.append(line)
            yield line

    reader = _reader(take(), header.separator)
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return rows
        except csv.Error:
            if len(taken) > 1:  # It has swallowed an unknown number of rows.
                raise OptimusError(f"{row_name(path, number + 1)}: A quote opens here and is not closed.") from None
            cells = taken
        number += 1
        # A header comes again where files were joined.
        repeated = bool(cells) and field_name(cells[-1][:100]) == header.names[-1] and _names(cells) == header.names
        if repeated or not "".join(cells).strip(BLANK):
            rows.skip("".join(taken))
        else:
            rows.add("".join(taken), number)
        taken.clear()
        size = 0


def _reader(lines: Iterable[str], separator: str, strict: bool = True) -> Iterator[list[str]]:
    if csv.field_size_limit() < limits.ROW_CHARACTERS:  # Python has only this global setting.
        csv.field_size_limit(limits.ROW_CHARACTERS)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _names(cells: Iterable[str]) -> list[str]:
    return [field_name(cell[:100].strip(BLANK).strip('"')) for cell in cells]


def _find_header(rows: TextRows) -> tuple[int, _Header]:
    """The first line whose cells name a layout, and the number of lines up to and including it."""
    with rows.open() as file:
        lines = list(islice(io.StringIO(file.read(_HEADER_CHARACTERS), newline=""), _HEADER_LINES))
    lines = [line.replace("\0", "\ufffd").lstrip("\ufeff") for line in lines]
    if not (first := next((line.strip(BLANK) for line in lines if line.strip(BLANK)), None)):
        raise OptimusError(f"{rows.path} has no rows.")
    declared = re.match(r'"?sep=([^"\r\n])', lines[0], re.IGNORECASE)
    for number, line in enumerate(lines, 1):
        separators = declared[1] if declared else _SEPARATORS
        headers = (_Header(_names(next(_reader([line], each, strict=False), [])), each) for each in separators)
        header = max(headers, key=lambda each: len(FIELDS.intersection(each.names)))
        known = [name for name in header.names if name in FIELDS]
        if any(name in CHATS for name in known):
            following = next((each for each in lines[number:] if each.strip(BLANK + _SEPARATORS)), "[{")
            found = sum(map(bool, header.names)) > 1 or "[{" in following.replace(" ", "")  # or it is a title
        else:
            found = asks_and_answers(set(known))
        if found:
            if twice := [name for name in FIELDS.intersection(known) if known.count(name) > 1]:
                raise OptimusError(f"{row_name(rows.path, number)}: The header has two columns named {min(twice)}.")
            return number, header
    cause = f"The file is neither JSON nor a table whose header has {LAYOUTS}."
    raise OptimusError(f"{row_name(rows.path, 1)}: {cause} It begins with {first[:100]!r}.")


def _cell(name: str, cell: str) -> Any:
    text = cell.strip(BLANK)
    if name in ("prompt", "completion") and _RECORDS.match(text) and text[-1] == "]":
        return value if is_chat(value := _parsed(name, text)) else text
    if name not in NOT_TEXT:
        return text
    if text.lower() in _NOTHING:
        return None
    return _parsed(name, text) if text[0] + text[-1] in ("[]", "{}") else text


def _parsed(name: str, text: str) -> Any:
    try:
        return parse_json(text)
    except OptimusError as error:
        if str(error) == TOO_DEEP:
            raise
    if len(text) > limits.PYTHON_CELL_CHARACTERS:
        raise OptimusError(f"Its {name} is not JSON, and has over {limits.PYTHON_CELL_CHARACTERS:,} characters.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of backslashes
            value = ast.literal_eval(_PYTHON_TOKEN.sub(_without_numpy, text))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError, OverflowError):
        raise OptimusError(f"Its {name} is neither a JSON list nor a Python list: {text[:60]!r}.") from None
    check_nesting(value)
    return value


def _without_numpy(token: re.Match[str]) -> str:
    """Rewrite a token of a printed NumPy array, which lacks commas or reads ``array(...)``, as Python source."""
    return token["value"] + ("," if token["gap"] else "") if token["value"] else "None" if token["nan"] else ""
