"""One 16-bit copy of each weight for all of a step's microbatches, where autocast would make one for each."""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from optimus_lightning import internals

_MARK = "_optimus_cast"


class Casts:
    """A frozen weight's copy lives only while a backward needs it, so that it takes no more memory than under DDP."""

    def __init__(self) -> None:
        self._trained: dict[Any, Tensor] = {}
        self._frozen: WeakValueDictionary[Any, Tensor] = WeakValueDictionary()

    def of(self, weight: Tensor) -> Tensor:
        """The weight as a matrix product under the present autocast takes it."""
        kind = weight.device.type
        if weight.dtype != torch.float32 or not isinstance(weight, torch.nn.Parameter) or not _autocasts(kind):
            return weight
        dtype, copies = torch.get_autocast_dtype(kind), self._trained if weight.requires_grad else self._frozen
        key = id(weight), weight.data_ptr(), internals.version(weight), dtype
        if (cast := copies.get(key)) is None:
            with torch.enable_grad():  # its node saves nothing, so any number of backwards may pass it
                cast = copies[key] = weight.to(dtype)
            vars(cast)[_MARK] = True
        return cast

    def clear(self) -> None:
        """After each batch, as a hook may edit weights in ways that do not show."""
        self._trained.clear()
        self._frozen.clear()


def is_weight(tensor: Tensor | None) -> bool:
    """Whether it is a parameter or the shared copy of one."""
    return tensor is not None and (isinstance(tensor, torch.nn.Parameter) or _MARK in vars(tensor))


def _autocasts(kind: str) -> bool:
    return kind != "meta" and torch.is_autocast_enabled(kind)
