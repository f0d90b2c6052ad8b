"""Temporary attributes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

Patch = tuple[Any, str, Any]
_ABSENT = object()


@contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    """Set each (object, name, value) in the object's own dictionary, and then put back what was there."""
    saved = []
    try:
        for owner, name, value in patches:
            attributes: dict[str, Any] = owner.__dict__
            saved.append((attributes, name, attributes.get(name, _ABSENT)))
            attributes[name] = value
        yield
    finally:
        for attributes, name, value in reversed(saved):
            if value is _ABSENT:
                attributes.pop(name, None)
            else:
                attributes[name] = value
