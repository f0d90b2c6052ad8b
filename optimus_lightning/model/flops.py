"""Counts model FLOPs: the matrix products, convolutions and attention that a task really runs, less recomputation."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import flop_registry

from optimus_lightning import internals

_COUNTED_SHAPES = 16  # of each chunk, before further ones are predicted


class FlopCounter(internals.TorchDispatchMode):
    """Counts while ``counting``. In a backward, whatever runs with gradients enabled is a recomputation.

    Work that all TP ranks repeat counts on the one that ``leads``. The others count only what is ``divided``.
    """

    def __init__(self, leads: bool = True) -> None:
        super().__init__()
        self._leads, self._dividing = leads, False
        self._nodes: list[range] = []  # the sequence numbers of the autograd nodes of divided work
        self.flops = 0
        self.counting = False
        self._backward = False

    def start_backward(self) -> None:
        self._backward = True
        self._nodes.append(range(internals.next_sequence_number(), 2**62))  # those of recomputed layers

    @contextmanager
    def divided(self) -> Iterator[None]:
        first, outer, self._dividing = internals.next_sequence_number(), self._dividing, True
        try:
            yield
        finally:
            self._dividing = outer
            self._nodes.append(range(first, internals.next_sequence_number()))

    def _is_own(self) -> bool:
        if self._leads or self._dividing:
            return True
        node = internals.current_node() if self._backward else None
        return node is not None and any(internals.sequence_number(node)() in nodes for nodes in self._nodes)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if self.counting and not (self._backward and torch.is_grad_enabled()):
            flops = kernel_flops(func, args, kwargs, result)
            self.flops += flops if flops and self._is_own() else 0
        return result


def kernel_flops(func: Any, args: Any, kwargs: Any, result: Any) -> int:
    name = func.overloadpacket.__name__
    if name.startswith("_scaled_dot_product"):
        return 2 * _attention(*args[1:4]) if "backward" in name else _attention(*args[:3])
    formula = flop_registry.get(func.overloadpacket)
    return 0 if formula is None else formula(*args, **kwargs, out_val=result)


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
        if not self._counted:
            return 0.0
        if self._weights is None:
            points, counts = (np.array(column, dtype=float) for column in zip(*self._counted.values(), strict=True))
            scale = np.abs(points).max(axis=0).clip(min=1)
            self._weights = np.linalg.lstsq(points / scale, counts, rcond=1e-9)[0] / scale
        return max(0.0, float(self._weights @ np.array(features, dtype=float)))
