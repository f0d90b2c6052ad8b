"""Peak tensor memory of one contender, in a process that also holds others."""

import gc
from itertools import accumulate
from typing import Any

import torch
from torch.autograd.profiler import profile, record_function

_RESET = "optimus.bench.reset_peak"


class PeakMemory:
    """The most bytes held between `reset_peak` and `stop` by tensors that were allocated since `start`.

    CUDA's allocator keeps the count. The CPU's only reports to the profiler, so these calls must come from the
    thread that allocates, and the time between them is not to be trusted.
    """

    def __init__(self, device: torch.device) -> None:
        self.bytes = 0
        self._device = device
        self._held_by_others = 0
        self._profile: Any = None
        if device.type == "cpu":
            with profile():  # The profiler complains unless its first use is on the main thread.
                pass

    def start(self) -> None:
        gc.collect()
        if self._device.type == "cuda":
            self._held_by_others = torch.cuda.memory_allocated(self._device)
        else:
            self._profile = profile(profile_memory=True).__enter__()

    def reset_peak(self) -> None:
        gc.collect()
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
        else:
            with record_function(_RESET):
                pass

    def stop(self) -> None:
        if self._device.type == "cuda":
            self.bytes = torch.cuda.max_memory_allocated(self._device) - self._held_by_others
            return
        finished, self._profile = self._profile, None
        finished.__exit__(None, None, None)
        events = [event for event in finished.kineto_results.events() if event.name() in ("[memory]", _RESET)]
        events.sort(key=lambda event: event.start_ns())
        reset = next(index for index, event in enumerate(events) if event.name() == _RESET)
        self.bytes = max(list(accumulate(event.nbytes() for event in events))[reset:])

    def abandon(self) -> None:
        """Leave no profiler running after a failure."""
        if self._profile is not None:
            self._profile.__exit__(None, None, None)
            self._profile = None
