"""The output of a layer that another stage has run."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from optimus_lightning import internals
from optimus_lightning.model.trees import function_name, is_in_place, tensors_in

# These turn values into Python objects or into shapes.
_READS = {"__bool__", "__int__", "__float__", "__index__", "__array__", "item", "tolist", "numpy", "equal", "allclose"}
_READS |= {"nonzero", "argwhere", "unique", "masked_select", "bincount", "repeat_interleave", "is_nonzero"}
_METADATA = frozenset({"shape", "size", "dtype", "device", "ndim", "dim", "requires_grad"})


class NeedLayers(BaseException):
    """A stage needs the outputs of ``layers``, which were not sent. The user's own ``try`` blocks let it through."""

    def __init__(self, layers: frozenset[int]) -> None:
        self.layers = layers


class Skipped(Tensor):
    """It has a shape but no values, and so has whatever is computed from it.

    The code between layers may work on it, as the stage's first layer takes the received activation instead. If it
    gets anywhere else, the call is made again, with the outputs of its ``layers`` sent along.
    """

    layers: frozenset[int]

    @classmethod
    def like(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device, layer: int) -> "Skipped":
        return _mark(_zeros(tuple(shape), dtype, device), frozenset([layer]))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function_name(func), kwargs or {}
        if name in _METADATA:
            with internals.without_subclasses():
                return func(*args, **kwargs)
        layers, target = layers_in((args, kwargs)), kwargs.get("out", args[0] if args else None)
        if is_in_place(name) or kwargs.get("inplace") or kwargs.get("out") is not None:
            if not isinstance(target, cls):
                raise NeedLayers(layers)
            # Its base or a view of it would miss the edit.
            if layers != target.layers and _is_view(target):
                raise NeedLayers(layers)
            target.layers = layers
            return target
        indexed = name == "__getitem__" and layers_in(args[1:])
        if name in _READS or indexed or (name == "where" and len(args) == 1):
            raise NeedLayers(layers)
        with internals.without_subclasses():
            result = func(*args, **kwargs)
        converts = name in ("to", "type_as", "view_as", "expand_as") and not layers_in(args[0])
        if name.startswith("new_") or name.endswith("_like") or converts:  # these take only its shape, type or device
            return result
        return internals.tree_map_only(Tensor, lambda tensor: _mark(tensor, layers), result)


def layers_in(value: Any) -> frozenset[int]:
    """The skipped layers that some tensors come from."""
    return frozenset().union(*(tensor.layers for tensor in tensors_in(value) if isinstance(tensor, Skipped)))


@lru_cache(maxsize=64)
def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros((), dtype=dtype, device=device).expand(shape)


def _mark(tensor: Tensor, layers: frozenset[int]) -> Skipped:
    marked = internals.make_subclass(Skipped, tensor)
    marked.layers = layers
    return marked


def _is_view(tensor: Tensor) -> bool:
    with internals.without_subclasses():
        return tensor.untyped_storage().nbytes() != tensor.numel() * tensor.element_size()
