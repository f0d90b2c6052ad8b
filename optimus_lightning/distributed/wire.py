"""Tensors and small objects as bytes."""

import pickle
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

_ALIGNMENT = 16
_LENGTH = 8
FRAME = 16384


class TensorMeta(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    on_host: bool
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorMeta":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.is_cpu, tensor.requires_grad)

    @property
    def size(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


def _offsets(described: Sequence[TensorMeta]) -> list[int]:
    """Where each tensor starts, and where the last one ends."""
    offsets = [0]
    for tensor in described:
        offsets[-1] += -offsets[-1] % _ALIGNMENT
        offsets.append(offsets[-1] + tensor.size)
    return offsets


def flat_size(described: Sequence[TensorMeta]) -> int:
    return _offsets(described)[-1]


def flatten(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """The tensors' bytes in a row. A single contiguous tensor on ``device`` is not copied."""
    if len(tensors) == 1 and tensors[0].numel() > 1:
        return tensors[0].detach().to(device).contiguous().view(-1).view(torch.uint8)
    described = [TensorMeta.of(tensor) for tensor in tensors]
    flat = torch.empty(flat_size(described), dtype=torch.uint8, device=device)
    for view, tensor in zip(_views(flat, described), tensors, strict=True):
        view.copy_(tensor.detach())
    return flat


def unflatten(flat: Tensor, described: Sequence[TensorMeta], device: torch.device) -> list[Tensor]:
    """The tensors again, each on the host or on ``device``, as it was for its sender."""
    if len(described) == 1 and (only := described[0]).size and device.type == "cpu":
        return [flat[: only.size].view(only.dtype).view(only.shape).detach().requires_grad_(only.requires_grad)]
    views = zip(_views(flat, described), described, strict=True)
    moved = ((view.cpu() if d.on_host else view.to(device, non_blocking=True), d) for view, d in views)
    return [tensor.detach().requires_grad_(d.requires_grad) for tensor, d in moved]


def _views(flat: Tensor, described: Sequence[TensorMeta]) -> list[Tensor]:
    parts = ((flat[start : start + d.size], d) for start, d in zip(_offsets(described), described, strict=False))
    return [p.view(d.dtype).view(d.shape) if d.size else flat.new_empty(d.shape, dtype=d.dtype) for p, d in parts]


def to_frames(value: Any) -> list[Tensor]:
    """A frame of at most ``FRAME`` bytes, which a peer can wait for, and a second one for whatever did not fit."""
    body = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    data = bytearray(len(body).to_bytes(_LENGTH, "little") + body)
    whole = torch.frombuffer(data, dtype=torch.uint8)
    return [whole] if len(data) <= FRAME else [whole[:FRAME], whole[FRAME:]]


def overflow(frame: Tensor) -> int:
    """The size of the second frame."""
    return max(0, _LENGTH + int.from_bytes(frame.numpy()[:_LENGTH].tobytes(), "little") - FRAME)


def from_frames(frames: Sequence[Tensor]) -> Any:
    """Unpickling ends with the value, so the rest of a frame may hold anything."""
    data = frames[0].numpy().data if len(frames) == 1 else b"".join(frame.numpy().data for frame in frames)
    return pickle.loads(data[_LENGTH:])
