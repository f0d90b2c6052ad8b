"""The rows of JSON, JSON Lines and CSV, which ``json`` and ``csv`` parse. No value's type is inferred."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain, count, islice, product
from pathlib import Path
from typing import IO, Any, NamedTuple

from optimus_lightning.data import limits
from optimus_lightning.data.fields import ANSWERS, CHATS, FIELDS, LAYOUTS, Cells, field_name
from optimus_lightning.data.tables import Table, Texts, text_batches
from optimus_lightning.data.values import BLANK, DECODER, invalid_json, parse_json
from optimus_lightning.errors import OptimusError

_JSON = re.compile(r'\{|\[\s*(?:[\[\]{"]|null|-?\d+\s*[,\]]|\Z)')
_CHAT = re.compile(r'\[\s*\{[^{\[]*"(role|from)":\s*"(system|user|human)"')  # a row that is a list of messages
_FOR_ALL_ROWS = re.compile("prompt|question$|instruction|system|context|tools")  # fields beside "data"
_GAP = re.compile(f"[{BLANK},]*")
_CHUNK = 2**20  # characters
_SEPARATORS = ",;\t|"


class _Header(NamedTuple):
    """The names of a CSV file's columns, which stand in its line ``number``."""

    names: list[str]
    separator: str
    number: int


def encoding_of(head: bytes, given: str | None) -> str:
    """``given``, unless the first bytes say that it is Unicode."""
    found: str = json.detect_encoding(head)
    return given if given and found == "utf-8" else found


def open_text(name: str, key: Any, path: Path, encoding: str, columns: Mapping[str, str]) -> Table:
    """A table of each row's text, which is parsed when it is read. So rows may differ in their fields and types."""
    with path.open(encoding=encoding, newline="") as file:
        texts, header = _recognise(file, columns)
        parse = partial(_cells, header) if header else parse_json
        return Table(name, (key, encoding, header), text_batches(texts), parse)


def _recognise(file: IO[str], columns: Mapping[str, str]) -> tuple[Texts, _Header | None]:
    """The texts of a file's rows, which are found on demand, and its header if it is a CSV file."""
    head = file.read(_CHUNK)
    file.seek(0)
    lines = list(islice(io.StringIO(head.replace("\0", "\ufffd"), newline=""), 100))
    first, *others = [line.rstrip(BLANK) for line in lines if line.strip(BLANK)] or ["{}"]
    first = first.lstrip(BLANK)
    # In JSON Lines, a line is a whole object, and the first does not open an array or an object around the others.
    encloses = first.endswith(("{", "[")) or (first[0] == "[" and first[-1] != "]")
    whole = any(line[0] + line.rstrip(",")[-1:] == "{}" for line in (first, *others[:20]))
    whole = whole or bool(_CHAT.match(first))
    is_json, by_line = _JSON.match(head.lstrip(BLANK)), (whole and not encloses) or (first[0] == "{" and not others)
    if not is_json and lines and (header := _header(lines, columns, guess=not by_line)):
        return _csv_rows(file, header), header
    if not (is_json or by_line):
        raise ValueError(f"It is neither JSON nor a table with {LAYOUTS}. It begins with {first[:100]!r}.")
    texts = _json_lines(file) if by_line else _json_values(file)
    return _unwrapped(texts) if first[0] == "{" else texts, None


def _check_length(number: int, length: int) -> None:
    if length > limits.ROW_CHARACTERS:
        advice = 'Close any open quote, keep media in files of their own, and save from pandas with orient="records".'
        raise ValueError(f"Row {number} is longer than the limit of {limits.ROW_CHARACTERS:,} characters. {advice}")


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
            start, at = at, DECODER.raw_decode(text, at)[1]
        except (ValueError, RecursionError) as error:
            if len(text) - at <= limits.ROW_CHARACTERS and (more := file.read(max(_CHUNK, len(text) - at))):
                text, at = text[at:] + more, 0
                continue
            if at == len(text):
                break
            if isinstance(error, json.JSONDecodeError):  # It may be due to the cut at the limit.
                _check_length(number, (len(text) if error.msg.startswith("Unterminated") else error.pos) - at)
            raise ValueError(f"Row {number} is damaged. {invalid_json(error)}") from None
        _check_length(number, at - start)
        yield number, text[start:at]
        number += 1
    if in_array:
        raise ValueError(f"It is cut short before row {number}: its array has no closing ].")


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
            shared = {key: each for key, each in value.items() if _FOR_ALL_ROWS.search(field_name(key))}
            return [shared | row if isinstance(row, dict) else row for row in data]
        return [dict(zip(map(str, columns), row, strict=False)) if isinstance(row, list) else row for row in data]
    if not all(isinstance(each, dict) for each in value.values()):
        return None
    labels = dict.fromkeys(chain.from_iterable(value.values()))
    if names.isdisjoint(FIELDS) and not all(map(str.isdigit, labels)):  # orient="index"
        return list(value.values())
    return [{name: column[label] for name, column in value.items() if label in column} for label in labels]


def _csv_rows(file: IO[str], header: _Header) -> Texts:
    if twice := [name for name, times in Counter(header.names).items() if name and times > 1]:
        raise ValueError(f"Its header, in row {header.number}, has two columns named {twice[0]}.")
    taken = io.StringIO()

    def take(line: str) -> str:
        taken.write(line)
        _check_length(number, taken.tell())
        return line

    reader = _reader(map(take, islice(_lines(file), header.number, None)), header.separator)
    for number in count(header.number + 1):
        taken, first = io.StringIO(), reader.line_num
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error:  # One in a single line is raised again when the row is read.
            if reader.line_num > first + 1:
                raise ValueError(f"A quote opens in row {number}, and is not closed.") from None
            cells = [taken.getvalue()]
        # A header comes again where files were joined.
        repeated = _names(cells[-1:]) == header.names[-1:] and _names(cells) == header.names
        if "".join(cells).strip(BLANK) and not repeated:
            yield number, taken.getvalue()


def _cells(header: _Header, text: str) -> Cells:
    names, lines = [name or f"column_{number}" for number, name in enumerate(header.names, 1)], text.splitlines()
    if header.separator == "\t" and len(lines) > 1 and all(line.count("\t") == len(names) - 1 > 0 for line in lines):
        raise OptimusError("Its quotes join lines that look like rows. Quote each whole cell, and double its quotes.")
    try:
        cells = next(_reader(io.StringIO(text, newline=""), header.separator))
    except csv.Error:
        if header.separator != "\t":
            raise OptimusError('Its quotes do not match. Quote the whole cell, and double each " in it.') from None
        cells = text.split("\t")  # Many programs write tab-separated files without quoting.
    if any(cell.strip(BLANK) for cell in cells[len(names) :]):
        advice = f"Put quotes around text that holds {header.separator!r}."
        raise OptimusError(f"It has {len(cells)} cells, but the header has {len(names)}. {advice}")
    return Cells(dict.fromkeys(names) | {name: cell.strip(BLANK) for name, cell in zip(names, cells, strict=False)})


def _reader(lines: Iterable[str], separator: str, strict: bool = True) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_CHARACTERS))  # Python has only this global setting.
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _names(cells: Iterable[str]) -> list[str]:
    return [field_name(cell[:100].strip(BLANK).strip('"')) for cell in cells]


def _header(lines: list[str], columns: Mapping[str, str], guess: bool) -> _Header | None:
    """The first line that names a layout. The ``guess`` for other names is the first of the shape with most cells."""
    declared, others = re.match(r'"?sep=([^"\r\n])', lines[0], re.IGNORECASE), []
    for (number, line), separator in product(enumerate(lines, 1), declared[1] if declared else _SEPARATORS):
        header = _Header(names := _names(next(_reader([line], separator, strict=False), [])), separator, number)
        known, several = FIELDS.intersection(columns.get(name, name) for name in names), sum(map(bool, names)) > 1
        following = next((each for each in lines[number:] if each.strip(BLANK + _SEPARATORS)), "[{").replace(" ", "")
        if (known & set(CHATS) and (several or "[{" in following)) or (known & set(ANSWERS) and len(known) > 1):
            return header
        others += [header] * (guess and several)
    shapes = Counter((header.separator, len(header.names)) for header in others)
    return max(others, key=lambda each: shapes[each.separator, len(each.names)] * len(each.names), default=None)
