"""A field's value: whether it has one, and the lists and objects that a file holds as text."""

import ast
import json
import math
import re
import reprlib
import warnings
from typing import Any

from optimus_lightning.data import limits
from optimus_lightning.errors import OptimusError

BLANK = " \t\r\n\ufeff\xa0\x1a"  # with the byte-order mark, and the mark with which Windows' `copy` ends a file
DECODER = json.JSONDecoder(strict=False)  # People type tabs into strings.

_TOO_DEEP = f"It is nested deeper than the limit of {limits.NESTING} levels."
_SURROGATE = re.compile("[\ud800-\udfff]")
_PYTHON_TOKEN = re.compile(
    r"""(?P<value>'[^'\\]*(?:\\.[^'\\]*)*'?|"[^"\\]*(?:\\.[^"\\]*)*"?|[\]}])(?P<gap>\s+(?=['"\[{]))?"""
    r"|\barray(?=\()|,\s*dtype=[^(),]*|(?P<nan>\bnan\b)"
)


def missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else missing(value) or (isinstance(value, list) and not value)


def as_list(value: Any) -> list[Any]:
    return [each for each in (value if isinstance(value, list | tuple) else [value]) if not blank(each)]


def as_text(value: Any, what: str) -> str:
    if not isinstance(value, str | int | float) or missing(value):
        raise OptimusError(f"{what} must be text, not {reprlib.repr(value)}.")
    text = str(value)
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise OptimusError(f"{what} holds {half[0]!a}, which is half of a character. No tokenizer takes it.")
    return text


def parse_json(text: str) -> Any:
    try:
        value = DECODER.decode(text.strip(BLANK).removesuffix(","))
    except (ValueError, RecursionError) as error:
        raise OptimusError(invalid_json(error)) from None
    return _shallow(value) if text.count("[") + text.count("{") > limits.NESTING else value


def invalid_json(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
        return f"It is not valid JSON: {error.msg.removesuffix(' at').removesuffix(' starting')}, near {near!r}."
    return _TOO_DEEP if isinstance(error, RecursionError) else "It holds a number with too many digits."


def structured(value: Any, name: str) -> Any:
    """The list or object that a text spells, as JSON or as Python and NumPy print it. Other values stay as they are."""
    if not isinstance(value, str) or (text := value.strip(BLANK))[:1] + text[-1:] not in ("[]", "{}"):
        return value
    try:
        return parse_json(text)
    except OptimusError as error:
        if str(error) == _TOO_DEEP:
            raise
    if len(text) > limits.PYTHON_CELL_CHARACTERS:
        raise OptimusError(f"Its {name} is not JSON, and has over {limits.PYTHON_CELL_CHARACTERS:,} characters.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of backslashes
            value = ast.literal_eval(_PYTHON_TOKEN.sub(_without_numpy, text))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError, OverflowError):
        raise OptimusError(f"Its {name} is neither a JSON list nor a Python list: {text[:60]!r}.") from None
    return _shallow(value)


def _without_numpy(token: re.Match[str]) -> str:
    """Rewrite a token of a printed NumPy array, which lacks commas or reads ``array(...)``, as Python source."""
    return token["value"] + ("," if token["gap"] else "") if token["value"] else "None" if token["nan"] else ""


def _shallow(value: Any) -> Any:
    level = [value]
    for _ in range(limits.NESTING):
        inside = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [each for values in inside for each in values if isinstance(each, dict | list)]):
            return value
    raise OptimusError(_TOO_DEEP)
