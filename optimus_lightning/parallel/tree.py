"""Merges a value from every rank of a group, with two messages a rank."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.distributed import ProcessGroup

from optimus_lightning.parallel import wire

_FRAME, _OVERFLOW = 3, 4  # tags


def combine(
    value: Any,
    merge: Callable[[list[Any]], Any],
    group: ProcessGroup,
    awaiting: Callable[[int], AbstractContextManager[Any]] = lambda peer: nullcontext(),
) -> Any:
    """Up a binomial tree in rank order, and down again. ``merge`` gets values and results of earlier merges alike."""
    rank, size = group.rank(), group.size()
    reach = rank & -rank or size
    children = [rank + (1 << bit) for bit in range(size.bit_length()) if 1 << bit < reach and rank + (1 << bit) < size]

    def receive(peer: int) -> list[torch.Tensor]:
        with awaiting(peer):
            frames = [torch.empty(wire.FRAME, dtype=torch.uint8, device="cpu")]
            group.recv(frames, peer, _FRAME).wait()
            if more := wire.overflow(frames[0]):
                frames.append(torch.empty(more, dtype=torch.uint8, device="cpu"))
                group.recv(frames[1:], peer, _OVERFLOW).wait()
        return frames

    def send(frames: list[torch.Tensor], peer: int) -> None:
        with awaiting(peer):
            for frame, tag in zip(frames, (_FRAME, _OVERFLOW), strict=False):
                group.send([frame], peer, tag).wait()

    if size == 1:
        return value
    if children:
        value = merge([value, *(wire.from_frames(receive(child)) for child in children)])
    frames = wire.to_frames(value)
    if rank:
        send(frames, rank - reach)
        frames = receive(rank - reach)
    for child in reversed(children):
        send(frames, child)
    return wire.from_frames(frames)
