"""Tensors that a step holds before their values have been fetched. Using one suspends the step until they are."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from optimus_lightning import internals
from optimus_lightning.internals import tree_map_only
from optimus_lightning.model import host_values
from optimus_lightning.model.effects import graph_nodes
from optimus_lightning.model.modes import Numerics
from optimus_lightning.model.trees import ELEMENTWISE, function_name, tensors_in

Registry = list["weakref.ref[Deferred]"]

SHAPE = frozenset({"shape", "size", "dim", "ndim", "__len__", "numel", "device", "is_cuda", "is_cpu", "is_meta"})
SHAPE |= {"requires_grad", "is_floating_point", "is_nested", "layout"}
SHAPE_AND_DTYPE = SHAPE | {"dtype"}


class Deferred(Tensor):
    """A placeholder whose value ``fetch`` gives. Until then, it answers only what is ``known``.

    The step fetches those of its ``registry`` that it still holds when it ends, so none outlives it without a value.

    An autograd function shows its arguments to no ``__torch_function__``, so the placeholder itself enters its graph,
    as a leaf. The gradient that ends there is ``stranded``, and whoever ran that backward goes on from the value.
    """

    stranded: ClassVar[list[tuple[Tensor, Tensor]]] = []

    _fetch: Callable[[], Tensor] | None
    _value: Tensor | None
    _known: frozenset[str]
    _tracked: bool  # the grad mode in which it was made, and in which it is fetched
    _registry: Registry
    _children: Registry  # the placeholders that were made of it

    @classmethod
    def of(
        cls,
        fetch: Callable[[], Tensor],
        registry: Registry,
        like: Tensor,
        shape: Sequence[int],
        known: frozenset[str] = SHAPE,
    ) -> Any:
        with internals.without_subclasses():
            options = {"dtype": like.dtype, "device": like.device, "requires_grad": torch.is_grad_enabled()}
        deferred = internals.make_wrapper_subclass(cls, shape, **options)  # type: ignore[arg-type]
        deferred._fetch, deferred._value, deferred._registry, deferred._children = fetch, None, registry, []
        deferred._known, deferred._tracked = known, torch.is_grad_enabled()
        registry.append(weakref.ref(deferred))
        if deferred._tracked:
            with internals.without_torch_function():
                deferred.register_hook(functools.partial(_strand, registry[-1]))
        return deferred

    def value(self) -> Tensor:
        if self._value is None:
            assert self._fetch is not None
            with torch.set_grad_enabled(self._tracked):
                self.settle(resolve(self._fetch()))
        assert self._value is not None
        return self._value

    def settle(self, value: Tensor) -> None:
        """What was made of it gets its value too, before the step can edit this one."""
        self._value, self._fetch = value, None
        while self._children:
            resolve(self._children.pop()())

    def adopt(self, child: Any) -> Any:
        self._children.append(weakref.ref(child))
        return child

    def follow(self, name: str, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        """The result of a torch function of it, if that can do without its value."""
        return None

    def before_use(self, name: str) -> None:
        """A torch function is about to get its value."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function_name(func), kwargs or {}
        if args and isinstance(first := args[0], Deferred) and first._value is None:
            if name in first._known:
                with internals.without_subclasses():
                    return func(*args, **kwargs)
            if not internals.in_autograd_function():  # whose result must be a real tensor, to get its node
                with host_values.reading():  # torch has left all modes on its way here
                    if (result := first.follow(name, func, args[1:], kwargs)) is not None:
                        return result
            first.before_use(name)
        args, kwargs = tree_map_only(Deferred, Deferred.value, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Deferred, Deferred.value, (args, kwargs or {}))
        return func(*args, **kwargs)


def _strand(reference: "weakref.ref[Deferred]", gradient: Tensor | None) -> None:
    if (deferred := reference()) is not None and gradient is not None and deferred.value().requires_grad:
        Deferred.stranded.append((deferred.value(), gradient))


def whole_graph(tensors: list[Tensor]) -> Iterator[Any]:
    """The autograd nodes behind some tensors, and behind the values of the placeholders among their leaves."""
    for node in graph_nodes(tensors):
        yield node
        if isinstance(leaf := getattr(node, "variable", None), Deferred):
            yield from whole_graph([leaf.value()])


def resolve(value: Any) -> Any:
    return value.value() if isinstance(value, Deferred) else value


class Trimmed(Deferred):
    """A result of which only the positions that are padding are missing.

    A head and a cross-entropy that ignores those positions work on the rest. Anything else could see the difference,
    so it fetches the untrimmed result. That is the check of trimming, and it runs on every step.
    """

    _partial: Any
    _missing: Tensor  # on the host, with the value's shape but for a last dimension of 1

    @classmethod
    def around(cls, fetch: Callable[[], Tensor], registry: Registry, partial: Tensor, missing: Tensor) -> "Trimmed":
        trimmed = cls.of(fetch, registry, partial, partial.shape, SHAPE_AND_DTYPE)
        trimmed._partial = partial
        trimmed._missing = missing.reshape(*missing.shape, *[1] * (partial.ndim - missing.ndim))
        trimmed._missing = trimmed._missing.expand(*partial.shape[:-1], 1)
        return trimmed

    def settle(self, value: Tensor) -> None:
        super().settle(value)
        self._partial = None

    def follow(self, name: str, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        """It follows the operations that treat each position by itself."""
        partial, missing, others = self._partial, self._missing, list(tensors_in((args, kwargs)))
        if any(isinstance(tensor, Deferred) for tensor in others):
            return None
        if func is F.cross_entropy:
            target = args[0]
            if partial.ndim != 2 or target.is_floating_point():
                return None
            used = (target != kwargs["ignore_index"]).cpu() & missing[:, 0]
            return None if used.any() else func(partial, *args, **kwargs)
        if (moved := reshaped_tokens(self, missing, name, func, args, kwargs)) is not None:
            if others and not moved.any():  # a copy of some positions, none of which is padding
                return func(partial, *args, **kwargs)
            missing = moved
        elif not (func is F.linear or (name in ELEMENTWISE and name != "dropout" and not others)):
            return None
        numerics, device = Numerics.now(partial.device), partial.device

        def fetch() -> Tensor:
            whole = self.value()
            with numerics.applied(device):
                return func(whole, *args, **kwargs)

        return self.adopt(Trimmed.around(fetch, self._registry, func(partial, *args, **kwargs), missing))


def reshaped_tokens(value: Tensor, marks: Tensor, name: str, func: Any, args: Any, kwargs: Any) -> Tensor | None:
    """``marks`` has an entry for each position of ``value``. Return them after an operation that only moves those."""
    if name in ("view", "reshape", "flatten") and not any(isinstance(one, torch.dtype) for one in args):
        shape = func(torch.empty(value.shape, device="meta"), *args, **kwargs).shape
        return marks.reshape(*shape[:-1], 1) if len(shape) > 1 and prod(shape[:-1]) == marks.numel() else None
    if name == "__getitem__" and _spares_last(args[0], value.ndim):
        return marks[tree_map_only(Tensor, lambda index: index.cpu(), args[0])]
    return None


def _spares_last(index: Any, dimensions: int) -> bool:
    entries = index if isinstance(index, tuple) else (index,)
    if not entries or not all(e is Ellipsis or isinstance(e, slice | int) or type(e) is Tensor for e in entries):
        return False
    used = sum(e.ndim if isinstance(e, Tensor) and e.dtype == torch.bool else 1 for e in entries)
    open_ended = used < dimensions and not any(e is Ellipsis for e in entries)
    return open_ended or entries[-1] is Ellipsis or (isinstance(entries[-1], slice) and entries[-1] == slice(None))
