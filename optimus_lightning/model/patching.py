"""Attributes and methods that are replaced for a while."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import itemgetter
from typing import Any

from optimus_lightning import internals
from optimus_lightning.model.trees import Arguments, Function

Patch = tuple[Any, str, Any]
Route = tuple[Any, str, Callable[[Function, Arguments], Any]]  # an object, its method, and what gets the calls
_UNSET = object()


@contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    """Set each (object, name, value) in the object's own dictionary, and then put back what was there."""
    saved = []
    try:
        for owner, name, value in patches:
            attributes: dict[str, Any] = owner.__dict__
            saved.append((attributes, name, attributes.get(name, _UNSET)))
            attributes[name] = value
        yield
    finally:
        for attributes, name, value in reversed(saved):
            if value is _UNSET:
                attributes.pop(name, None)
            else:
                attributes[name] = value


class StandIns:
    """Takes the place of some methods from set-up to teardown. Their calls are routed only while it is ``active``."""

    def __init__(self, routes: Callable[[], Iterable[Route]]) -> None:
        self._routes, self.active = routes, False
        self._placed = [_StandIn(self, *route) for route in routes()]

    def refresh(self) -> None:
        """A hook may have replaced or compiled a method since set-up, which must then be routed too."""
        if not all(map(_StandIn.is_current, {(id(one.owner), one.name): one for one in self._placed}.values())):
            self.remove()
            self._placed = [_StandIn(self, *route) for route in self._routes()]

    def remove(self) -> None:
        while self._placed:
            self._placed.pop().remove()


class _StandIn:
    def __init__(self, group: StandIns, owner: Any, name: str, route: Callable[[Function, Arguments], Any]) -> None:
        self._group: StandIns | None = group
        self.owner, self.name, self._route, self._real = owner, name, route, getattr(owner, name)
        self._replaced, self._code = vars(owner).get(name, _UNSET), self._read_code()
        vars(owner)[name] = functools.update_wrapper(self, self._real, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._group is not None and self._group.active:
            return self._route(self._real, Arguments(args, kwargs))
        return self._real(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the model gets the real method."""
        return itemgetter(0), ([self._real],)

    def is_current(self) -> bool:
        return vars(self.owner).get(self.name) is self and self._read_code() == self._code

    def remove(self) -> None:
        """If the user's own wrapper has taken it in, it stays there and passes every call on."""
        self._group, attributes = None, vars(self.owner)
        if attributes.get(self.name) is self:
            del attributes[self.name]
            attributes.update({} if self._replaced is _UNSET else {self.name: self._replaced})

    def _read_code(self) -> tuple[Any, bool]:
        return getattr(type(self.owner), self.name, None), internals.compiled_call.get(self.owner) is None
