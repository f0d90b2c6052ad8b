"""The Python state that a part's code can reach beside its arguments, and what has changed in it.

A step may set an attribute on a layer before a call, and a layer or a hook may leave a value for the step. Such changes
are found by comparing containers with copies of them. They are named by paths that mean the same on every rank, so
they can travel with a call and with its result.
"""

import functools
import inspect
import sys
from collections import UserDict
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import suppress
from itertools import chain, repeat
from operator import getitem, is_
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn

from optimus_lightning import internals

Path = tuple[Any, ...]
Containers = dict[Path, Any]  # each a list or a mutable mapping

LIBRARIES = frozenset({"torch", "lightning", "lightning_utilities", "torchmetrics", "transformers", "peft"})
LIBRARIES |= {"accelerate", "diffusers", "bitsandbytes", "liger_kernel", "timm", "optimus_lightning"}
LIBRARIES |= {"pytorch_lightning", "lightning_fabric"}
# A module's own bookkeeping, and what travels with every call in another way.
_PRIVATE = internals.compiled_call, internals.captures, internals.current_hook, internals.metric_attributes
_IGNORED = {*vars(nn.Module()), "forward", "log", *(each.name for each in (*_PRIVATE, *internals.adapter_switches))}
_SCALARS = (bool, int, float, str, type(None))
_LEAVES = (*_SCALARS, Tensor, type)
_DEPTH = 3


def package_of(value: Any) -> str:
    """The top-level package that defines a function, or an object's class."""
    while isinstance(value, functools.partial):
        value = value.func
    return (getattr(value, "__module__", None) or "").partition(".")[0]


def is_cache(value: Any) -> bool:
    return hasattr(type(value), "get_seq_length")


class Change(NamedTuple):
    """A mapping's new ``entries`` and ``removed`` keys. A list's ``entries`` replace the old if ``removed``."""

    entries: Any
    removed: Any = ()


Changes = dict[Path, Change]


class _Variables(MutableMapping[str, Any]):
    """The globals that a function names, and the variables that it closes over."""

    def __init__(self, function: Any) -> None:
        code, self._globals = function.__code__, function.__globals__
        self._cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self._names = [*self._cells, *(name for name in code.co_names if name in self._globals)]

    def __getitem__(self, name: str) -> Any:
        try:
            return self._cells[name].cell_contents if name in self._cells else self._globals.get(name)
        except ValueError:  # not assigned yet
            return None

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._cells:
            self._cells[name].cell_contents = value
        else:
            self._globals[name] = value

    def __delitem__(self, name: str) -> None:
        self[name] = None

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def containers_in(roots: Iterable[tuple[Any, Any]], depth: int = _DEPTH) -> Containers:
    """The mutable containers in some named values. A root may be a module or a function, whose variables count."""
    found: Containers = {}
    seen: set[int] = set()

    def visit(value: Any, path: Path, depth: int, code: bool) -> None:
        if isinstance(value, _LEAVES) or id(value) in seen:
            return
        container = _container(value, len(path) == 1, code)
        if container is None and not isinstance(value, tuple):
            return
        seen.add(id(value))
        if container is not None:
            found[path] = container
        if depth and container is not None and not isinstance(container, list):
            for key in [key for key in container if key not in _IGNORED]:
                visit(container[key], (*path, key), depth - 1, isinstance(container, _Variables))
        elif depth and len(value) <= 8:  # a longer list is a record, and no structure
            for index, part in enumerate(value):
                visit(part, (*path, index), depth - 1, False)

    for name, root in roots:
        for index, part in enumerate(() if isinstance(root, _LEAVES) else _unwrapped(root)):
            visit(part, ((name, index),), depth, True)
    return found


def _unwrapped(root: Any) -> list[Any]:
    """A callable, and the objects that are bound to it."""
    if isinstance(root, functools.partial):
        return [*_unwrapped(root.func), *root.args, *root.keywords.values()]
    return [root.__func__, root.__self__] if inspect.ismethod(root) else [root]


def _container(value: Any, is_root: bool, in_code: bool) -> Any:
    if isinstance(value, list | dict):
        return value
    if isinstance(value, nn.Module | tuple):
        return vars(value) if in_code and isinstance(value, nn.Module) else None
    if isinstance(value, UserDict):
        return value.data
    if inspect.isfunction(value):
        return _Variables(value) if is_root and package_of(value) not in LIBRARIES else None
    package = package_of(type(value))
    own = package not in LIBRARIES and package not in sys.stdlib_module_names and not is_cache(value)
    return getattr(value, "__dict__", None) if own or isinstance(value, SimpleNamespace) else None


class Snapshot:
    """Shallow copies of containers. Finding that nothing has changed takes one pass over the entries that count."""

    def __init__(self, containers: Containers) -> None:
        self.containers, found = containers, list(containers.values())
        self._copies = [list(one) if isinstance(one, list) else dict(one) for one in found]
        keys = [range(len(one)) if isinstance(one, list) else one.keys() - _IGNORED for one in self._copies]
        self._owners = list(chain.from_iterable(map(repeat, found, map(len, keys))))
        self._keys, self._lengths = list(chain.from_iterable(keys)), list(map(len, found))
        self._values = list(map(getitem, self._owners, self._keys))
        self.tensors = [value for value in self._values if isinstance(value, Tensor)]

    def changes(self) -> Changes:
        with suppress(LookupError):
            same_lengths = list(map(len, self.containers.values())) == self._lengths
            if same_lengths and all(map(is_, map(getitem, self._owners, self._keys), self._values)):
                return {}
        pairs = zip(self.containers.items(), self._copies, strict=True)
        return {path: change for (path, now), before in pairs if any(change := _change(before, now))}

    def restore(self) -> None:
        changes = self.changes()
        copies = dict(zip(self.containers, self._copies, strict=True)) if changes else {}
        for path in changes:
            _apply(self.containers[path], _change(self.containers[path], copies[path]))


def same_changes(ours: Changes, theirs: Changes) -> bool:
    alike = (not any(_change(change.entries, theirs[path].entries)) for path, change in ours.items())
    return ours.keys() == theirs.keys() and all(alike)


def apply_changes(changes: Changes, containers: Containers) -> None:
    """A container that this rank lacks belongs to a hook of the other rank's alone."""
    for path in (path for path in changes if path in containers):
        _apply(containers[path], changes[path])


def _apply(container: Any, change: Change) -> None:
    if isinstance(container, list):
        container[0 if change.removed else len(container) :] = change.entries
        return
    container.update(change.entries)
    for key in change.removed:
        container.pop(key, None)


def _change(before: Any, now: Any) -> Change:
    if isinstance(now, list):
        appended = len(now) >= len(before) and all(map(_same, before, now))
        return Change(now[len(before) :]) if appended else Change(list(now), True)
    entries = {k: v for k, v in now.items() if k not in _IGNORED and not (k in before and _same(before[k], v))}
    return Change(entries, tuple(key for key in before if key not in now and key not in _IGNORED))


def _same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and isinstance(one, _SCALARS) and one == other)
