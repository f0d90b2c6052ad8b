"""Peak tensor memory of one contender, in a process that also holds others."""

import gc
import weakref
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from optimus_lightning import internals


class PeakMemory(internals.TorchDispatchMode):
    """The most bytes that one contender's tensors hold between `reset_peak` and `stop`.

    CUDA's allocator keeps the count. On the CPU this follows each storage that an operator touches after `start`, so
    these calls must come from the training thread, and the time between them is not to be trusted.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self._live = device, weakref.WeakKeyDictionary[torch.UntypedStorage, int]()
        self.bytes = self._held_by_others = self._at_most = 0

    def start(self) -> None:
        gc.collect()
        if self._device.type == "cuda":
            self._held_by_others = torch.cuda.memory_allocated(self._device)
        else:
            internals.push_dispatch_mode(self)  # `with` would set flags of the process, which contenders share

    def reset_peak(self) -> None:
        gc.collect()
        self.bytes = 0
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)

    def stop(self) -> None:
        if self._device.type == "cuda":
            self.bytes = torch.cuda.max_memory_allocated(self._device) - self._held_by_others
        elif self in internals.dispatch_modes()[-1:]:
            internals.pop_dispatch_mode()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # its local operators come back here
        output = func(*args, **kwargs or {})
        for leaf in internals.tree_leaves((args, output)):
            if type(leaf) in (torch.Tensor, torch.nn.Parameter) and leaf.is_cpu and leaf.layout == torch.strided:
                storage = leaf.untyped_storage()
                self._at_most += storage.nbytes() - self._live.get(storage, 0)
                self._live[storage] = storage.nbytes()
        if self._at_most > self.bytes:  # only now is it worth finding out what has been freed or shrunk
            self._live = weakref.WeakKeyDictionary({storage: storage.nbytes() for storage in self._live})
            self._at_most = sum(self._live.values())
            self.bytes = max(self.bytes, self._at_most)
        return output
