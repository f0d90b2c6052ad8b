"""Finds the shape of a call's result without computing it, and without its weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from optimus_lightning.model.packing import pack
from optimus_lightning.model.placeholders import Sketch, Spec, function_name, tensors_in

_KEPT = 1024  # sketches
_SMALL = 256  # elements of an integer argument whose values, such as image sizes, may decide the result's shape


def _to_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class _OnMeta(TorchFunctionMode):
    """Moves whatever meets a weight or a meta tensor to the meta device. Integer bookkeeping stays real."""

    def __init__(self, root: nn.Module) -> None:
        super().__init__()
        self.state = {id(b) for b in root.buffers() if b.is_floating_point() or b.ndim == 0}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function_name(func) != "device" and any(
            tensor.is_meta or isinstance(tensor, nn.Parameter) or id(tensor) in self.state
            for tensor in tensors_in((args, kwargs))
        ):
            args, kwargs = tree_map_only(Tensor, _to_meta, (args, kwargs))
        return func(*args, **kwargs)


class Probe:
    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._sketches: dict[Any, Sketch] = {}

    def sketch(self, path: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Sketch:
        """What ``function`` returns for these arguments. It really runs only if its shapes depend on its data."""
        call = pack((args, kwargs))
        key = (path, call.structure, *map(_signature, call.tensors))
        if key in self._sketches:
            return self._sketches[key]
        try:
            meta_args, meta_kwargs = call.map(lambda t: _to_meta(t) if t.is_floating_point() else t).unpack()
            with torch.no_grad(), _OnMeta(self._root):
                result = function(*meta_args, **meta_kwargs)
        except (RuntimeError, ValueError, TypeError, IndexError):
            with torch.no_grad():
                return Sketch.of(function(*args, **kwargs))
        if len(self._sketches) >= _KEPT:
            self._sketches.clear()
        self._sketches[key] = Sketch.of(result)
        return self._sketches[key]


def _signature(tensor: Tensor) -> tuple[Any, ...]:
    small = not tensor.is_floating_point() and tensor.numel() <= _SMALL
    return Spec.of(tensor), tuple(tensor.flatten().tolist()) if small else None
