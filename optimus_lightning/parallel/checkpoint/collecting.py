"""Puts each split or sharded tensor together on one of its holders, so that no checkpoint depends on the plan."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from optimus_lightning.model.parts import Part, assemble
from optimus_lightning.parallel.consensus import gather_objects

_TAG = 7


def collect(held: Mapping[Any, tuple[Part, Tensor]], group: ProcessGroup) -> dict[Any, Tensor]:
    """For each key, the whole tensor on the CPU if this rank is to write it, and else a meta tensor of its shape."""
    rank, holders = group.rank(), dict[Any, dict[Part, list[int]]]()
    for other, parts in enumerate(gather_objects({key: part for key, (part, _) in held.items()}, group)):
        for key, part in parts.items():
            holders.setdefault(key, {}).setdefault(part, []).append(other)
    load, collected = [0] * group.size(), {}
    for key, parts in holders.items():
        writer = min((other for others in parts.values() for other in others), key=load.__getitem__)
        load[writer] += torch.Size(next(iter(parts)).shape).numel()
        if key not in held:
            continue
        own, tensor = held[key]
        pieces = []
        for part, others in parts.items():
            if writer == rank:
                size = torch.Size(part.own_shape).numel()
                piece = tensor.detach().cpu() if part == own else torch.empty(size, dtype=tensor.dtype, device="cpu")
                if part != own:
                    group.recv([piece.view(torch.uint8)], others[0], _TAG).wait()
                pieces.append((part, piece))
            elif rank == others[0] and writer not in others:
                group.send([tensor.detach().cpu().reshape(-1).view(torch.uint8)], writer, _TAG).wait()
        collected[key] = assemble(pieces) if pieces else torch.empty(own.shape, dtype=tensor.dtype, device="meta")
    return collected
