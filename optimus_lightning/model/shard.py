"""A tensor of which each TP rank has a part, and that passes for the whole in the model's own code."""

from typing import Any, Protocol

import torch
from torch import Tensor

from optimus_lightning import internals
from optimus_lightning.model.parts import bounds
from optimus_lightning.model.trees import ELEMENTWISE, function_name, tensors_in

SEQUENCE, VOCABULARY = -2, -1

_OF_THE_PART = {"dtype", "device", "ndim", "dim", "layout", "is_floating_point", "is_meta", "is_cuda", "is_cpu"}
_OF_THE_PART |= {"requires_grad", "requires_grad_", "grad", "grad_fn", "backward", "__set__", "__hash__", "is_nested"}
_OF_THE_PART |= {"is_leaf", "get_device", "element_size", "is_sparse", "is_complex", "retains_grad"}
_OF_THE_PART |= {internals.version.name, internals.is_view.name}


class TensorGroupLike(Protocol):
    """The ranks that share a module's work."""

    tp_rank: int
    tp_size: int

    def gather(self, part: Tensor, dim: int, length: int) -> Tensor:
        """All TP ranks' parts in a row, with a gradient."""


class Shard(Tensor):
    """Its data is this TP rank's tokens.

    Shapes read as those of the whole. Elementwise operations work on the parts. Anything else first gathers them, once,
    so code between the layers and after them runs unchanged.
    """

    _tp_group: TensorGroupLike
    _length: int
    _whole: Tensor | None

    @classmethod
    def of(cls, part: Tensor, tp_group: TensorGroupLike, length: int) -> "Shard":
        shard = part.as_subclass(cls)
        shard._tp_group, shard._length, shard._whole = tp_group, length, None
        return shard

    def whole(self) -> Tensor:
        if self._whole is None:
            with torch.set_grad_enabled(self.requires_grad or torch.is_grad_enabled()):
                self._whole = self._tp_group.gather(self._part(), SEQUENCE, self._length)
        return self._whole

    def _part(self) -> Tensor:
        with internals.without_subclasses():
            return self.as_subclass(Tensor)

    def _edited(self) -> bool:
        return self._whole is not None and (self._whole.is_inference() or internals.version(self._whole) > 0)

    def _shape(self) -> torch.Size:
        with internals.without_subclasses():
            shape = list(self.shape)
        shape[SEQUENCE] = self._length
        return torch.Size(shape)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function_name(func), kwargs or {}
        if name in _OF_THE_PART:
            with internals.without_subclasses():
                return func(*args, **kwargs)
        if args and isinstance(shard := args[0], cls):
            if name in ("shape", "size", "numel"):
                return func(torch.empty(shard._shape(), device="meta"), *args[1:], **kwargs)
            if name in ELEMENTWISE and not shard._edited() and not list(tensors_in((args[1:], kwargs))):
                result = func(part := shard._part(), *args[1:], **kwargs)
                return shard if result is part else cls.of(result, shard._tp_group, shard._length)
        args, kwargs = internals.tree_map_only(cls, cls.whole, (args, kwargs))
        return func(*args, **kwargs)


def within(ids: Tensor, start: int, stop: int, length: int) -> Tensor:
    """Which ids a TP rank looks up. The outer TP ranks also take those outside the vocabulary, and so raise on them."""
    return ((ids >= start) | (start == 0)) & ((ids < stop) | (stop == length))


def own_part(tensor: Tensor, tp_group: TensorGroupLike) -> Tensor:
    """This TP rank's tokens of a shard, or of a tensor that is whole on every TP rank."""
    if isinstance(tensor, Shard):
        if tensor._tp_group is tp_group and not tensor._edited():
            return tensor._part()
        tensor = tensor.whole()
    start, stop = bounds(tensor.shape[SEQUENCE], tp_group.tp_rank, tp_group.tp_size)
    return tensor.narrow(SEQUENCE, start, stop - start).clone(memory_format=torch.contiguous_format)


def whole(tensor: Tensor) -> Tensor:
    return tensor.whole() if isinstance(tensor, Shard) else tensor
