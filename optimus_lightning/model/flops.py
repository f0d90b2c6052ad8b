"""Counts model FLOPs: the matrix products, convolutions and attention that a task really runs, less recomputation."""

from collections.abc import Hashable, Sequence
from math import prod
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

_COUNTED_SHAPES = 16  # of each chunk, before further ones are predicted


class FlopCounter(TorchDispatchMode):
    """Counts while ``counting``. In a ``backward``, whatever runs with gradients enabled is a recomputation."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self.counting = False
        self.backward = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if self.counting and not (self.backward and torch.is_grad_enabled()):
            name = func.overloadpacket.__name__
            if name.startswith("_scaled_dot_product"):
                self.flops += 2 * _attention(*args[1:4]) if "backward" in name else _attention(*args[:3])
            elif func.overloadpacket in flop_registry:
                self.flops += flop_registry[func.overloadpacket](*args, **kwargs, out_val=result)
        return result


def _attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> int:
    """Both products, with no discount for a causal mask."""
    return 2 * prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


class FlopLedger:
    """The FLOPs of one chunk's forward and backward, by input shapes.

    Counting slows a task, so it stops after a few shapes. FLOPs are linear in a few features of the shapes, such as
    tokens and their square, and a fit to the counted shapes gives the rest.
    """

    def __init__(self) -> None:
        self._counted: dict[Hashable, tuple[Sequence[float], int]] = {}
        self._weights: np.ndarray | None = None

    def wants(self, shapes: Hashable) -> bool:
        return shapes not in self._counted and len(self._counted) < _COUNTED_SHAPES

    def record(self, shapes: Hashable, features: Sequence[float], flops: int) -> None:
        self._counted[shapes] = (features, flops)
        self._weights = None

    def flops(self, shapes: Hashable, features: Sequence[float]) -> float:
        if shapes in self._counted:
            return self._counted[shapes][1]
        if self._weights is None:
            points, counts = (np.array(column, dtype=float) for column in zip(*self._counted.values(), strict=True))
            scale = np.abs(points).max(axis=0).clip(min=1)
            self._weights = np.linalg.lstsq(points / scale, counts, rcond=1e-9)[0] / scale
        return max(0.0, float(self._weights @ np.array(features, dtype=float)))
