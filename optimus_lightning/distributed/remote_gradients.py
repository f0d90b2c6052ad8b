"""Lets a hook log and clip by the whole gradient's norm, while the gradients stay on their stages."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from optimus_lightning import internals
from optimus_lightning.distributed.weights import ModelWeights, Weight
from optimus_lightning.errors import OptimusError
from optimus_lightning.internals import tree_map_only
from optimus_lightning.model.watched import METADATA, UNAVAILABLE, operation

_NORMS = ("norm", "linalg_norm", "linalg_vector_norm")
_PRODUCTS = ("mul_", "__imul__")


class RemoteGradients:
    """The gradients of the cut weights, during one run of hooks. ``borrow`` fetches the real ones.

    Edits wait until the hooks end, or another rank that borrows the gradients meanwhile would get them twice.
    """

    def __init__(self, model_weights: ModelWeights, borrow: Callable[[], None]) -> None:
        self._model_weights, self._cut, self._borrow = model_weights, model_weights.cut_weights, borrow
        self._norms: dict[str, Tensor] = {}
        self._factors: dict[str, Any] = {}  # None for a gradient that was dropped
        self.measured = self._real = self._stale = False

    def measure(self) -> None:
        """All ranks call it."""
        model_weights, groups, weights = self._model_weights, self._model_weights.groups, self._cut
        table = torch.zeros(len(weights), 2, dtype=torch.float64, device=model_weights.device)
        for index, weight in enumerate(weights):
            first = groups.stage == min(weight.stages) and groups.tp_rank < weight.part.tp_size
            if first and (gradient := weight.parameter.grad) is not None:
                wide = torch.promote_types(gradient.dtype, torch.float32)
                table[index, 0], table[index, 1] = 1, torch.linalg.vector_norm(gradient, dtype=wide).double() ** 2
        dist.all_reduce(table, group=groups.pipeline)
        rows = zip(weights, table[:, 0].tolist(), table[:, 1].sqrt(), strict=True)
        self._norms, self.measured = {weight.name: norm for weight, reached, norm in rows if reached}, True

    def stand_in(self, weight: Weight) -> Tensor | None:
        return _Gradient(self, weight, self._model_weights.device) if weight.name in self._norms else None

    def assign(self, weight: Weight, value: Tensor | None) -> Any:
        if value is None:
            self._norms.pop(weight.name, None)
            self._factors[weight.name] = None
        elif not (isinstance(value, _Gradient) and value.weight is weight):
            self.real(weight)
            return NotImplemented
        return None

    def norm(self, weight: Weight) -> Tensor:
        return self._norms[weight.name] * abs(self._factors.get(weight.name, 1.0))

    def scale(self, weight: Weight, factor: Any) -> None:
        self._factors[weight.name] = self._factors.get(weight.name, 1.0) * factor

    def real(self, weight: Weight) -> Any:
        if not (self._real or self._stale):
            self._borrow()
        if self._stale or not self._real:
            raise OptimusError(UNAVAILABLE.format(f"The gradient of {weight.name}"))
        return weight.parameter.grad

    def apply_edits(self) -> None:
        """From here on, the parameters' own ``grad`` is the true one."""
        for weight in (weight for weight in self._cut if weight.name in self._factors):
            if (factor := self._factors[weight.name]) is None:
                weight.parameter.grad = None
            elif (gradient := weight.parameter.grad) is not None:
                gradient.mul_(factor.to(gradient.device) if isinstance(factor, Tensor) else factor)
        self._norms, self._factors, self._real = {}, {}, True

    def finish(self) -> None:
        self.apply_edits()
        self._stale = True


class _Gradient(Tensor):
    """It has no values. It knows its 2-norm, can be scaled, and fetches the real gradient for anything else."""

    owner: RemoteGradients
    weight: Weight

    def __new__(cls, owner: RemoteGradients, weight: Weight, device: torch.device) -> "_Gradient":
        gradient = internals.make_wrapper_subclass(cls, weight.part.shape, dtype=weight.parameter.dtype, device=device)
        gradient.owner, gradient.weight = owner, weight
        return gradient

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, first = operation(func), kwargs or {}, args[0] if args else None
        if name in METADATA:
            with internals.without_subclasses():
                return func(*args, **kwargs)
        if isinstance(first, cls) and first.weight.name in first.owner._norms:
            if name in ("data", "detach") and all(other is first for other in args):
                return first
            order = args[1] if len(args) > 1 else kwargs.get("p", kwargs.get("ord"))
            whole = len(args) < 3 and kwargs.get("dim") is None and not kwargs.get("keepdim")
            if name in _NORMS and whole and (order is None or (name != "linalg_norm" and order in (2, "fro"))):
                return first.owner.norm(first.weight).to(kwargs.get("dtype") or first.dtype)
            if name in _PRODUCTS and len(args) == 2 and not getattr(args[1], "ndim", 0):
                first.owner.scale(first.weight, args[1])
                return first
        if func in (internals.foreach_norm, internals.foreach_mul_) and not isinstance(args[-1], list | tuple):
            method = torch.linalg.vector_norm if func is internals.foreach_norm else Tensor.mul_
            return [method(tensor, *args[1:], **kwargs) for tensor in args[0]]
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda gradient: gradient.owner.real(gradient.weight), (args, kwargs or {}))
        return func(*args, **kwargs)
