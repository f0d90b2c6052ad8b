"""Starts each optimizer step from rank 0's buffers, as DDP does."""

import torch
import torch.distributed as dist

from optimus_lightning.distributed.weights import ModelWeights
from optimus_lightning.model.state import package_of


class SharedBuffers:
    """The buffers that every stage holds. Transformers' own are left out, as they are constants and caches."""

    def __init__(self, weights: ModelWeights) -> None:
        everywhere = (m for m in weights.root.modules() if len(weights.holders[m]) == weights.groups.grid.pp)
        modules = [m for m in everywhere if package_of(type(m)) != "transformers" and dist.get_world_size() > 1]
        self._slots = [(m, name, t.nbytes) for m in modules for name, t in m.named_buffers(recurse=False) if t.numel()]
        self._device = weights.device

    def broadcast(self) -> None:
        """A buffer that has changed its size, here or on rank 0, keeps its values. A byte before each says so."""
        if not self._slots:
            return
        sizes = [1 + size for *_, size in self._slots]
        flat, own = torch.zeros(sum(sizes), dtype=torch.uint8, device=self._device), []
        for (module, name, size), part in zip(self._slots, flat.split(sizes), strict=True):
            if (buffer := getattr(module, name, None)) is not None and not buffer.is_sparse and buffer.nbytes == size:
                own.append((buffer.data, values := buffer.data.contiguous().view(-1).view(torch.uint8), part))
                part[0], part[1:] = 1, values
        dist.broadcast(flat, 0)
        for buffer, values, part in own if dist.get_rank() else ():
            received = torch.where(part[0].bool(), part[1:], values.to(self._device))
            buffer.copy_(received.view(buffer.dtype).view(buffer.shape))
