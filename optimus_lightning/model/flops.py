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


class KernelMode(internals.TorchDispatchMode):
    """Sees each kernel, and lets compiled code stay so. Dynamo would skip for good what it meets under another mode."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


class FlopCounter(KernelMode):
    """Counts while ``counting``. In a backward, whatever runs with gradients or a checkpoint's hooks is recomputed.

    Work that all TP ranks repeat counts on the one that ``leads``. The others count only what is ``divided``.
    The attention of a ``causal`` part counts half, as in the planner.
    """

    def __init__(self, leads: bool = True, causal: bool = False) -> None:
        super().__init__()
        self._leads, self._causal, self._dividing = leads, causal, False
        self._nodes: dict[range, bool] = {}  # by the sequence numbers of its autograd nodes, whether work is divided
        self.flops = 0
        self.counting = False
        self._backward = False

    def start_backward(self) -> None:
        self._backward = True
        self._nodes[range(internals.next_sequence_number(), 2**62)] = True  # those of recomputed layers

    @contextmanager
    def divided(self, divides: bool) -> Iterator[None]:
        first, outer, self._dividing = internals.next_sequence_number(), self._dividing, divides
        try:
            yield
        finally:
            self._dividing = outer
            self._nodes[range(first, internals.next_sequence_number())] = divides

    def _is_own(self) -> bool:
        if self._leads or self._dividing:
            return True
        if not self._backward or (node := internals.current_node()) is None:
            return False
        around = [nodes for nodes in self._nodes if internals.sequence_number(node)() in nodes]
        return bool(around) and self._nodes[min(around, key=len)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if self.counting and not (self._backward and (torch.is_grad_enabled() or _in_checkpoint())):
            flops = kernel_flops(func, args, kwargs, result, self._causal, exact=True)
            self.flops += flops if flops and self._is_own() else 0
        return result


def _in_checkpoint() -> bool:
    return internals.saved_tensors_hooks(True) is not None


def kernel_flops(func: Any, args: Any, kwargs: Any, result: Any, causal: bool = False, exact: bool = False) -> int:
    """Unless it is to be ``exact``, packed sequences count as equally long, which spares reading their boundaries."""
    packet = getattr(func, "overloadpacket", func)
    name = packet.__name__
    flash = "flash_attn" in func.namespace and name.endswith(("forward", "backward", "fwd", "bwd"))
    if "grouped_mm" in name:  # each row meets one expert's matrix
        return 2 * prod(args[0].shape if args[1].ndim == 3 else args[0].shape[-2:]) * args[1].shape[-1]
    if not (flash or name.startswith(("_scaled_dot_product", "flex_attention"))):
        formula = flop_registry.get(packet) if packet is not func else None
        return 0 if formula is None else formula(*args, **kwargs, out_val=result)
    backward, tensors = "backward" in name or "bwd" in name, [one for one in args if isinstance(one, torch.Tensor)]
    query, key, value = tensors[backward and not name.startswith("flex") :][:3]  # after the output's gradient
    if flash and query.ndim == 3:  # [tokens, heads, size], with the boundaries of the queries and of the keys
        boundaries = next(one for one in (*tensors, *kwargs.values()) if getattr(one, "dtype", None) == torch.int32)
        lengths = boundaries.diff().tolist() if exact else [len(query) / (len(boundaries) - 1)] * (len(boundaries) - 1)
        pairs, square = query.shape[1] * sum(length**2 for length in lengths) * len(key) / len(query), True
    else:
        along = 1 if flash else -2
        pairs, square = prod(query.shape[:-1]) * key.shape[along], key.shape[along] == query.shape[along]
    return round((1 + backward) * (1 if causal and square else 2) * pairs * (query.shape[-1] + value.shape[-1]))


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
