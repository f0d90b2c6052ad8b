"""The rows of JSON, JSON Lines and CSV, which ``json`` and ``csv`` parse. No value's type is inferred."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, islice
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from optimus_lightning.data import limits
from optimus_lightning.data.fields import ANSWERS, CHATS, FIELDS, LAYOUTS, Cells, field_name
from optimus_lightning.data.tables import BATCH, Table
from optimus_lightning.data.values import BLANK, DECODER, invalid_json, parse_json
from optimus_lightning.errors import OptimusError

_JSON = re.compile(r'\{|\[\s*(?:[\[\]{"]|null|-?\d+\s*[,\]]|\Z)')
_GAP = re.compile(f"[{BLANK},]*")
_CHUNK = 2**20  # characters
_SEPARATORS = ",;\t|"

Texts = Iterator[tuple[int, str]]  # each row's number and text


class RowError(OptimusError):
    """A fault after which no further row can be found. The caller adds the file's name."""

    def __init__(self, number: int, message: str) -> None:
        super().__init__(f"row {number}: {message}")


def encoding_of(head: bytes, given: str | None) -> str:
    """``given``, unless the first bytes say that it is Unicode."""
    found: str = json.detect_encoding(head)
    return given if given and found == "utf-8" else found


class TextTable(Table):
    """The text of each row, which is parsed when it is read. So rows may differ in their fields and types."""

    def __init__(self, name: str, key: Any, path: Path, encoding: str, columns: Mapping[str, str]) -> None:
        with path.open(encoding=encoding, newline="") as file:
            texts, self._parse = _recognise(file, columns)
            chunks = iter(lambda: list(islice(texts, BATCH)), [])
            kind = pa.struct({"number": pa.int64(), "text": pa.large_string()})
            batches = (pa.RecordBatch.from_struct_array(pa.array(chunk, kind)) for chunk in chunks)
            super().__init__(name, (key, encoding, self._parse is parse_json or self._parse), batches)

    def origin(self, index: int) -> str:
        return f"{self.name}, row {super().read(index)['number']}"

    def read(self, index: int) -> Any:
        return self._parse(super().read(index)["text"])


def _recognise(file: IO[str], columns: Mapping[str, str]) -> tuple[Texts, Callable[[str], Any]]:
    """The texts of a file's rows, which are found on demand, and the function that turns one into its fields."""
    head = file.read(_CHUNK)
    file.seek(0)
    lines = list(islice(io.StringIO(head.replace("\0", "\ufffd"), newline=""), 100))
    if not (filled := [line.rstrip(BLANK) for line in lines if line.strip(BLANK)]):
        return _json_lines(file), parse_json
    first, is_json = filled[0].lstrip(BLANK), _JSON.match(head.lstrip(BLANK))
    if not is_json and (header := _known_header(lines, columns)):
        return header.rows(file), header
    # In JSON Lines, a line is a whole object, and the first does not open an array or an object around the others.
    encloses = first.endswith(("{", "[")) or (first[0] == "[" and first[-1] != "]")
    whole = any(line[0] + line.rstrip(",")[-1:] == "{}" for line in (first, *filled[1:20]))
    if (whole and not encloses) or (first[0] == "{" and len(filled) == 1):
        return _unwrapped(_json_lines(file)), parse_json
    if is_json:
        return _unwrapped(_json_values(file)) if first[0] == "{" else _json_values(file), parse_json
    if header := _any_header(lines):
        return header.rows(file), header
    raise RowError(1, f"The file is neither JSON nor a table with {LAYOUTS}. It begins with {first[:100]!r}.")


def _check_length(number: int, length: int) -> None:
    if length > limits.ROW_CHARACTERS:
        advice = 'Close any open quote, keep media in files of their own, and save from pandas with orient="records".'
        raise RowError(number, f"It is longer than the limit of {limits.ROW_CHARACTERS:,} characters. {advice}")


def _lines(file: IO[str]) -> Iterator[str]:
    return iter(partial(file.readline, limits.ROW_CHARACTERS + 1), "")


def _json_lines(file: IO[str]) -> Texts:
    for number, line in enumerate(_lines(file), 1):
        _check_length(number, len(line))
        if line.strip(BLANK):
            yield number, line


def _json_values(file: IO[str]) -> Texts:
    """The values of an array, or consecutive objects. ``json.load`` would need several times the file's size."""
    text, at, number, in_array = "", 0, 1, False
    while True:
        at = _GAP.match(text, at).end()  # type: ignore[union-attr]
        if text.startswith("]" if in_array else "[", at):
            at, in_array = at + 1, not in_array
            continue
        try:
            end = DECODER.raw_decode(text, at)[1]
        except (ValueError, RecursionError) as error:
            if len(text) - at <= limits.ROW_CHARACTERS and (more := file.read(max(_CHUNK, len(text) - at))):
                text, at = text[at:] + more, 0
                continue
            if at == len(text):
                break
            if isinstance(error, json.JSONDecodeError):  # It may be due to the cut at the limit.
                _check_length(number, (len(text) if error.msg.startswith("Unterminated") else error.pos) - at)
            raise RowError(number, invalid_json(error)) from None
        _check_length(number, end - at)
        yield number, text[at:end]
        at, number = end, number + 1
    if in_array:
        raise RowError(number, "The file is cut short: its array has no closing ].")


def _unwrapped(texts: Texts) -> Texts:
    """The same rows or, if the file is one object that holds a whole table, the rows of that."""
    start, table = list(islice(texts, 2)), None
    with suppress(OptimusError):  # It is raised again when the row is read.
        table = _table(parse_json(start[0][1])) if len(start) == 1 else None
    yield from chain(start, texts) if table is None else enumerate(map(json.dumps, table), 1)


def _table(value: Any) -> list[Any] | None:
    if not isinstance(value, dict) or not value:
        return None
    names, data, columns = set(map(field_name, value)), value.get("data"), value.get("columns")
    if isinstance(data, list) and names.isdisjoint(CHATS) and len(names & FIELDS) < 2:
        if not isinstance(columns, list):  # orient="table", and many a hand-made file
            return data
        return [dict(zip(map(str, columns), row, strict=False)) if isinstance(row, list) else row for row in data]
    if not all(isinstance(each, dict) for each in value.values()):
        return None
    labels = dict.fromkeys(chain.from_iterable(value.values()))
    if names.isdisjoint(FIELDS) and not all(map(str.isdigit, labels)):  # orient="index"
        return list(value.values())
    return [{name: column[label] for name, column in value.items() if label in column} for label in labels]


@dataclass(frozen=True)
class _Header:
    """The names of a CSV file's columns, which stand in its line ``number``. Calling it parses a row."""

    names: list[str]
    separator: str
    number: int

    def rows(self, file: IO[str]) -> Texts:
        if twice := [name for name, times in Counter(self.names).items() if name and times > 1]:
            raise RowError(self.number, f"The header has two columns named {twice[0]}.")
        taken = io.StringIO()

        def take(line: str) -> str:
            _check_length(number, taken.write(line) and taken.tell())
            return line

        reader = _reader(map(take, islice(_lines(file), self.number, None)), self.separator)
        for number in count(self.number + 1):
            taken, first = io.StringIO(), reader.line_num
            try:
                if (cells := next(reader, None)) is None:
                    return
            except csv.Error:
                if reader.line_num > first + 1:  # It has swallowed an unknown number of rows.
                    raise RowError(number, "A quote opens here and is not closed.") from None
                cells = [taken.getvalue()]
            # A header comes again where files were joined.
            repeated = cells and field_name(cells[-1][:100]) == self.names[-1] and _names(cells) == self.names
            if not repeated and "".join(cells).strip(BLANK):
                yield number, taken.getvalue()

    def __call__(self, text: str) -> Cells:
        try:
            cells = next(_reader(io.StringIO(text, newline=""), self.separator))
        except csv.Error:
            if self.separator != "\t":
                raise OptimusError('Its quotes do not match. Quote the whole cell, and double each " in it.') from None
            cells = text.split("\t")  # Many programs write tab-separated files without quoting.
        if any(cell.strip(BLANK) for cell in cells[len(self.names) :]):
            advice = f"Put quotes around text that holds {self.separator!r}."
            raise OptimusError(f"It has {len(cells)} cells, but the header has {len(self.names)}. {advice}")
        names = [name or f"column_{number}" for number, name in enumerate(self.names, 1)]
        return Cells(dict.fromkeys(names) | {name: cell.strip(BLANK) for name, cell in zip(names, cells, strict=False)})


def _reader(lines: Iterable[str], separator: str, strict: bool = True) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_CHARACTERS))  # Python has only this global setting.
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _names(cells: Iterable[str]) -> list[str]:
    return [field_name(cell[:100].strip(BLANK).strip('"')) for cell in cells]


def _headers(lines: list[str]) -> Iterator[_Header]:
    """Each line as a header, under each separator."""
    declared = re.match(r'"?sep=([^"\r\n])', lines[0], re.IGNORECASE)
    for number, line in enumerate(lines, 1):
        for separator in declared[1] if declared else _SEPARATORS:
            yield _Header(_names(next(_reader([line], separator, strict=False), [])), separator, number)


def _known_header(lines: list[str], columns: Mapping[str, str]) -> _Header | None:
    """The first line whose cells name a layout."""
    for header in _headers(lines):
        known = FIELDS.intersection(columns.get(name, name) for name in header.names)
        following = next((each for each in lines[header.number :] if each.strip(BLANK + _SEPARATORS)), "[{")
        is_title = sum(map(bool, header.names)) < 2 and "[{" not in following.replace(" ", "")
        if (known & set(CHATS) and not is_title) or (known & set(ANSWERS) and len(known) > 1):
            return header
    return None


def _any_header(lines: list[str]) -> _Header | None:
    """The first of the lines whose separator and length account for the most cells. Its names are the user's own."""
    headers = [header for header in _headers(lines) if sum(map(bool, header.names)) > 1]
    shapes = Counter((header.separator, len(header.names)) for header in headers)
    return max(headers, key=lambda each: shapes[each.separator, len(each.names)] * len(each.names), default=None)
