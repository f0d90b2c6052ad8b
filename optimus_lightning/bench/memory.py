"""Peak tensor memory of one contender, in a process that also holds others."""

import gc
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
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
        events = list(_walk(finished.kineto_results.experimental_event_tree()))
        reset = next(event.start_time_ns for event in events if event.name == _RESET)
        changes = sorted((event for event in events if event.name == "[memory]"), key=lambda event: event.start_time_ns)
        blocks = LiveBlocks()
        for event in changes:
            if event.start_time_ns >= reset:
                self.bytes = max(self.bytes, blocks.bytes)
            blocks.change(event.extra_fields.ptr, event.extra_fields.alloc_size)
        self.bytes = max(self.bytes, blocks.bytes)

    def abandon(self) -> None:
        """Leave no profiler running after a failure."""
        if self._profile is not None:
            self._profile.__exit__(None, None, None)
            self._profile = None


class LiveBlocks:
    """Replays an allocator's events.

    The profiler misses what gloo's threads free, so a block also counts as freed once its addresses are used again.
    """

    def __init__(self) -> None:
        self.bytes = 0
        self._blocks: list[tuple[int, int]] = []  # start and end addresses, in order

    def change(self, address: int, size: int) -> None:
        """Record an allocation or, with a negative size, a release."""
        first = bisect_right(self._blocks, address, key=lambda block: block[1])
        last = bisect_left(self._blocks, address + abs(size), key=lambda block: block[0])
        self.bytes += max(size, 0) - sum(end - start for start, end in self._blocks[first:last])
        self._blocks[first:last] = [(address, address + size)] if size > 0 else []


def _walk(events: Iterable[Any]) -> Iterator[Any]:
    for event in events:
        yield event
        yield from _walk(event.children)
