"""Finds the rows of JSON Lines, of a JSON array, and of the tables that pandas writes as one JSON object."""

import json
import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from optimus_lightning.data import limits
from optimus_lightning.data.fields import CHATS, FIELDS, field_name
from optimus_lightning.data.text_files import BLANK, Rows, TextRows, row_name, too_long
from optimus_lightning.errors import OptimusError

TOO_DEEP = f"It is nested deeper than the limit of {limits.NESTING} levels."

_DECODER = json.JSONDecoder(strict=False)  # People type tabs into strings.
_ARRAY = re.compile(r'\[\s*(?:[\[\]{"]|null|-?\d+\s*,|\Z)')
_GAP = re.compile(f"[{BLANK},]*")
_CHUNK = 2**20  # characters
_MARGIN = 16  # A value or an error this near the end of a chunk may be due to the cut.
_PROBED_LINES = 20
_SHRINK = 'Keep media in files of their own, and save tables from pandas with orient="records".'


@dataclass(frozen=True)
class _Loaded:
    """Rows that share one JSON object, and so cannot be read one at a time."""

    path: Path
    root: Path
    rows: list[Any]

    def __len__(self) -> int:
        return len(self.rows)

    def origin(self, index: int) -> str:
        return row_name(self.path, index + 1)

    def read(self, index: int) -> Any:
        return self.rows[index]


def open_json(path: Path, encoding: str) -> Rows | None:
    """The rows of a JSON or JSON Lines file, or None if it is neither."""
    rows = TextRows(path, encoding, parse_json)
    with rows.open() as file:
        head = file.read(_CHUNK).lstrip(BLANK)
    lines = [line.rstrip(BLANK) for line in islice(filter(str.strip, re.split("[\r\n]", head)), _PROBED_LINES)]
    if _ARRAY.match(head):
        by_line = len(lines) > 1 and _is_json(lines[0])
    elif head.startswith("{"):
        by_line = len(lines) == 1 or any(line[:1] + line.rstrip(",")[-1:] == "{}" for line in lines)
        by_line = by_line and not (len(lines) > 1 and lines[0].endswith(("{", "[")))
    elif any(line[:1] == "{" and _is_json(line) for line in lines[:3]) and not lines[0].count('"') % 2:
        by_line = True  # with a bad first row, unless it is a table whose cell goes on in the next line
    else:
        return None
    if by_line:
        _scan_lines(rows)
    else:
        _scan_values(rows)
    try:
        table = _table(rows.read(0)) if len(rows) == 1 and head.startswith("{") else None
    except OptimusError:  # It is raised again when the row is read.
        table = None
    return rows if table is None else _Loaded(path, rows.root, table)


def parse_json(text: str) -> Any:
    text = text.strip(BLANK).removesuffix(",")
    try:
        value = _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise OptimusError(_invalid(error)) from None
    if text.count("[") + text.count("{") > limits.NESTING:
        check_nesting(value)
    return value


def check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(limits.NESTING):
        inside = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [each for values in inside for each in values if isinstance(each, dict | list)]):
            return
    raise OptimusError(TOO_DEEP)


def _invalid(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
        return f"It is not valid JSON: {error.msg.removesuffix(' at').removesuffix(' starting')}, near {near!r}."
    return TOO_DEEP if isinstance(error, RecursionError) else "It holds a number with too many digits."


def _is_json(text: str) -> bool:
    try:
        parse_json(text)
    except OptimusError:
        return False
    return True


def _scan_lines(rows: TextRows) -> None:
    for number, line in enumerate(rows.lines(), 1):
        if len(line) > limits.ROW_CHARACTERS:
            raise too_long(rows.path, number, _SHRINK)
        if line.strip(BLANK):
            rows.add(line, number)
        else:
            rows.skip(line)


def _scan_values(rows: TextRows) -> None:
    """The values of an array, or objects that follow each other over several lines each.

    Only parsing a value finds its end, so no row after an invalid one can be found.
    """
    text, at, ended, in_array = "", 0, False, False
    with rows.open() as file:
        while True:
            start = _GAP.match(text, at).end()  # type: ignore[union-attr]
            rows.skip(text[at:start])
            at, mark, number = start, text[start : start + 1], len(rows) + 1
            if mark == ("]" if in_array else "["):
                rows.skip(mark)
                at, in_array = at + 1, not in_array
                continue
            if ended and not mark:
                break
            try:
                end = _DECODER.raw_decode(text, at)[1]
            except (ValueError, RecursionError) as error:
                cut = isinstance(error, json.JSONDecodeError) and (
                    error.pos > len(text) - _MARGIN or error.msg.startswith("Unterminated")
                )
                if ended or not cut:
                    raise OptimusError(f"{row_name(rows.path, number)}: {_invalid(error)}") from None
                end = len(text)
            if end - at > limits.ROW_CHARACTERS:
                raise too_long(rows.path, number, _SHRINK)
            if ended or end <= len(text) - _MARGIN:
                rows.add(text[at:end], number)
                at = end
            else:
                more = file.read(max(_CHUNK, min(len(text) - at, limits.ROW_CHARACTERS - (len(text) - at))))
                text, at, ended = text[at:] + more, 0, not more
    if in_array:
        raise OptimusError(f"{row_name(rows.path, len(rows) + 1)}: The file is cut short: its array has no closing ].")


def _table(value: Any) -> list[Any] | None:
    """The rows of an object that is a whole table, or None if it is one row."""
    if not isinstance(value, dict) or not value:
        return None
    names = set(map(field_name, value))
    data, columns = value.get("data"), value.get("columns")
    if isinstance(data, list) and names.isdisjoint(CHATS) and len(names & FIELDS) < 2:
        if not isinstance(columns, list):  # orient="table", and many a hand-made file
            return data
        return [dict(zip(map(str, columns), row, strict=False)) if isinstance(row, list) else row for row in data]
    if not all(isinstance(each, dict) for each in value.values()):
        return None
    if names.isdisjoint(FIELDS):  # orient="index"
        return list(value.values())
    rows: dict[str, dict[str, Any]] = {}
    for name, column in value.items():
        for label, cell in column.items():
            rows.setdefault(label, {})[name] = cell
    return list(rows.values())
