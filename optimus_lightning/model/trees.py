"""Walks the nested values that a model takes and returns, and separates them into tensors and structure."""

import copy
import dataclasses
import inspect
import io
import pickle
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from optimus_lightning.errors import OptimusError

Function = Callable[..., Any]
# Torch functions that treat each element of their one tensor by itself.
ELEMENTWISE = frozenset({"float", "double", "half", "bfloat16", "to", "contiguous", "clone", "detach", "dropout"})
ELEMENTWISE |= {"tanh", "mul", "div", "__mul__", "__rmul__", "__truediv__"}


class Arguments(NamedTuple):
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def to(self, function: Function) -> Any:
        """Call ``function`` with them."""
        return function(*self.args, **self.kwargs)

    def named(self) -> dict[int | str, Any]:
        """Each argument by its position or keyword."""
        return {**dict(enumerate(self.args)), **self.kwargs}  # type: ignore[dict-item]

    def replace(self, changes: Mapping[Any, Any]) -> "Arguments":
        args = tuple(changes.get(index, value) for index, value in enumerate(self.args))
        return Arguments(args, {key: changes.get(key, value) for key, value in self.kwargs.items()})


def hidden_argument(layer: Function, arguments: Arguments) -> tuple[int | str, Tensor]:
    """The position or keyword of a layer's first argument, which is the hidden state, and its value."""
    args, kwargs = arguments
    key = 0 if args else next((name for name in (*inspect.signature(layer).parameters, *kwargs) if name in kwargs), "")
    hidden = args[0] if args else kwargs.get(str(key))
    if not isinstance(hidden, Tensor):
        cause = f"A layer's first argument must be the hidden state, a tensor, not {type(hidden).__name__}."
        raise OptimusError(f"{cause} Name other layers in Layout(layers=).")
    return key, hidden


def children(value: Any) -> dict[Any, Any] | None:
    """A container's entries by key, field or index, or None for anything else."""
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        if not isinstance(value, Mapping):
            return fields
        # A Hugging Face output has a key for each field that is set, and may have more keys or attributes.
        return {name: part for name, part in (fields | vars(value)).items() if part is not None} | dict(value)
    return dict(value) if isinstance(value, Mapping) else None


def rebuild(value: Any, entries: Mapping[Any, Any]) -> Any:
    """A container like ``value`` with other ``entries``."""
    if isinstance(value, tuple | list):
        return type(value)(*entries.values()) if hasattr(value, "_fields") else type(value)(entries.values())
    other = copy.copy(value)
    for key, part in entries.items():
        if isinstance(other, Mapping) and (key in other or not dataclasses.is_dataclass(other)):
            other[key] = part  # type: ignore[index]
        else:
            object.__setattr__(other, key, part)
    return other


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Containers in which ``function`` changes no leaf are kept, so that shared ones stay shared."""
    if isinstance(value, Tensor) or (entries := children(value)) is None:
        return function(value)
    mapped = {key: map_leaves(function, part) for key, part in entries.items()}
    return value if all(mapped[key] is part for key, part in entries.items()) else rebuild(value, mapped)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, value)


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor) or (entries := children(value)) is None:
        yield value
    else:
        for part in entries.values():
            yield from leaves(part)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in tuples, lists and dictionaries, such as a torch function's arguments."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(part)


def function_name(function: Function) -> str:
    """The name of a torch function, or of the property that it reads."""
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]


def is_in_place(name: str) -> bool:
    """Whether the torch function of this name edits its first argument."""
    operators = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__iand__", "__ior__")
    return name in operators or (name.endswith("_") and not name.endswith("__"))


_unpacking = threading.local()


class Packed(NamedTuple):
    """A value as a pickle without its tensors, and those tensors."""

    structure: bytes
    tensors: Sequence[Tensor]

    def unpack(self) -> Any:
        """The value, in fresh containers."""
        _unpacking.tensors = self.tensors
        try:
            return pickle.loads(self.structure)
        finally:
            _unpacking.tensors = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Packed":
        return Packed(self.structure, [function(tensor) for tensor in self.tensors])


def pack(value: Any) -> Packed:
    """A tensor that occurs twice is listed once."""
    stream = io.BytesIO()
    pickler = _Pickler(stream, pickle.HIGHEST_PROTOCOL)
    pickler.tensors = []
    pickler.dump(value)
    return Packed(stream.getvalue(), pickler.tensors)


class _Pickler(pickle.Pickler):
    tensors: list[Tensor]

    def reducer_override(self, obj: Any) -> Any:
        """Unlike ``persistent_id``, it is not called for numbers, strings and plain containers."""
        if not isinstance(obj, Tensor):
            return NotImplemented
        self.tensors.append(obj)
        return _tensor, (len(self.tensors) - 1,)


def _tensor(index: int) -> Tensor:
    return _unpacking.tensors[index]
