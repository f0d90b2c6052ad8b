"""Reads JSON values into dataclasses, and names the field that is wrong."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import UnionType
from typing import Any, ClassVar, TypeVar, get_args, get_origin, get_type_hints

from optimus_lightning.errors import OptimusError

T = TypeVar("T")
S = TypeVar("S", bound="Stored")

_LARGEST_FILE = 64 * 2**20
_LARGEST_NUMBER = 1e30
_NOUNS = {int: "a whole number of at least 0", float: "a number of at least 0", str: "text", bool: "true or false"}


def parse(kind: type[T], value: Any, where: str) -> T:
    """``value`` as a ``kind``. Every number in our files is an amount, so none may be negative."""
    origin, arguments = get_origin(kind), get_args(kind)
    found: Any = value
    if origin is UnionType:
        found = None if value is None else parse(arguments[0], value, where)
    elif dataclasses.is_dataclass(kind):
        found = _record(kind, value, where)
    elif origin is Mapping:
        _expect(isinstance(value, Mapping), where, "a mapping", value)
        found = {str(key): parse(arguments[1], each, _inside(where, key)) for key, each in value.items()}
    elif origin in (tuple, Sequence):
        _expect(isinstance(value, Sequence) and not isinstance(value, str), where, "a list", value)
        found = tuple(parse(arguments[0], each, f"{where}[{index}]") for index, each in enumerate(value))
    elif kind in (int, float):
        number = type(value) in (int, float) and 0 <= value < _LARGEST_NUMBER
        _expect(number and (kind is float or value == math.floor(value)), where, _NOUNS[kind], value)
        found = kind(value)  # type: ignore[call-arg]
    else:
        _expect(isinstance(value, kind), where, _NOUNS[kind], value)
    return found


def require_positive(record: Any, *names: str) -> None:
    for name in names:
        if getattr(record, name) == 0:
            raise OptimusError(f"{name} must be above 0.")


class Stored:
    """Lets a dataclass be saved as JSON, under the name and version of its format."""

    FORMAT: ClassVar[str]
    VERSION: ClassVar[int] = 1

    @classmethod
    def load(cls: type[S], path: str | Path) -> S:
        try:
            with Path(path).expanduser().open("rb") as file:
                data = file.read(_LARGEST_FILE + 1)
            if len(data) > _LARGEST_FILE:
                raise OptimusError(f"It has more than {_LARGEST_FILE // 2**20} MiB.")
            value = json.loads(data)
            _expect(isinstance(value, dict), "The file", "a JSON object", value)
            _expect(value.get("format") == cls.FORMAT, "format", repr(cls.FORMAT), value.pop("format", None))
            found = parse(int, value.pop("version", None), "version")
            wanted = f"from 1 to {cls.VERSION} (a later one needs a newer release)"
            _expect(1 <= found <= cls.VERSION, "version", wanted, found)
            return parse(cls, value, "")
        except (OSError, ValueError, RecursionError) as error:
            raise OptimusError(f"{path} cannot be read as an {cls.FORMAT} file: {error}") from error

    def to_json(self: Any) -> dict[str, Any]:
        return {"format": self.FORMAT, "version": self.VERSION, **dataclasses.asdict(self)}

    def save(self, path: str | Path) -> None:
        Path(path).expanduser().write_text(json.dumps(self.to_json(), indent=1) + "\n", encoding="utf-8")


def _record(kind: Any, value: Any, where: str) -> Any:
    _expect(isinstance(value, Mapping), where, "a mapping", value)
    fields, hints = {field.name: field for field in dataclasses.fields(kind)}, get_type_hints(kind)
    for key in value:
        if key not in fields:
            raise OptimusError(f"{_inside(where, key)} is not a field. Use {', '.join(fields)}.")
    for key, field in fields.items():
        if key not in value and field.default is field.default_factory is dataclasses.MISSING:
            raise OptimusError(f"{_inside(where, key)} is missing.")
    given = {key: parse(hints[key], each, _inside(where, key)) for key, each in value.items()}
    try:
        return kind(**given)
    except OptimusError as error:
        raise OptimusError(_inside(where, error)) from None


def _inside(where: str, key: object) -> str:
    return f"{where}.{key}" if where else str(key)


def _expect(holds: bool, where: str, what: str, value: Any) -> None:
    if not holds:
        raise OptimusError(f"{where} must be {what}, not {value!r:.80}.")
