"""A machine made slow: matrix products sleep by their FLOPs, and collectives by a latency and their bytes."""

import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optimus_lightning import internals
from optimus_lightning.distributed.collectives import Communicator


class PacedDevice:
    """Kernels for `aten::mm`, `addmm` and `addmm_` that give the right result, at `flops_per_second`."""

    def __init__(self, flops_per_second: float) -> None:
        self.flops_per_second = flops_per_second
        self.flops = 0
        self._overslept = 0.0

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Replace the CPU's kernels in the whole process until the block ends."""
        library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
            library.impl("mm", self._mm, "CPU")
            library.impl("addmm", self._addmm, "CPU")
            library.impl("addmm_", self._addmm_, "CPU")
        self._overslept = 0.0
        try:
            yield
        finally:
            internals.destroy_library(library)()

    # The `out=` overloads are operators of their own, so they still reach the real kernels.
    def _mm(self, left: Tensor, right: Tensor) -> Tensor:
        start = time.perf_counter()
        result = torch.mm(left, right, out=left.new_empty(0))
        self._sleep(start, 2 * left.numel() * right.shape[1])
        return result

    def _addmm(self, bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
        start = time.perf_counter()
        result = torch.addmm(bias, left, right, beta=beta, alpha=alpha, out=left.new_empty(0))
        self._sleep(start, 2 * left.numel() * right.shape[1])
        return result

    def _addmm_(self, total: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
        return total.copy_(self._addmm(total, left, right, beta=beta, alpha=alpha))

    def _sleep(self, start: float, flops: int) -> None:
        """Sleep out the product's time, less what earlier products overslept, so that the sum stays exact."""
        self.flops += flops
        deadline = start + flops / self.flops_per_second - self._overslept
        remaining = deadline - time.perf_counter()
        if remaining > 0:
            time.sleep(remaining)
        self._overslept = time.perf_counter() - deadline


class Link(NamedTuple):
    """One rank's connection to the other TP ranks of its stage (tp), or to other stages and replicas (dp)."""

    latency_ms: float
    megabytes_per_second: float

    def seconds(self, size: float) -> float:
        return self.latency_ms / 1e3 + size / (self.megabytes_per_second * 1e6)


class _Transfer:
    """A paced collective. It starts once the real one has ended, so all ranks have joined, and its link is free."""

    def __init__(self, work: Any, seconds: float, ahead: "_Transfer | None") -> None:
        self._work, self._seconds, self._ahead = work, seconds, ahead
        self._joined: list[float] = []
        self._end: float | None = None
        with suppress(RuntimeError):  # not every collective has a future
            work.get_future().add_done_callback(lambda _, joined=self._joined: joined.append(time.perf_counter()))

    def end(self) -> float:
        if self._end is None:
            free = 0.0 if self._ahead is None else self._ahead.end()
            self._work.wait()
            self._end = max(min(self._joined, default=time.perf_counter()), free) + self._seconds
            self._work = self._ahead = None
        return self._end

    def wait(self) -> None:
        time.sleep(max(0.0, self.end() - time.perf_counter()))


class PacedLinks:
    """Slows collectives down to the links' rates, one at a time on each link. `busy` adds up each link's seconds."""

    def __init__(self, links: Mapping[str, Link]) -> None:
        self._links = links
        self._latest: dict[str, _Transfer] = {}
        self.busy = dict.fromkeys(links, 0.0)

    @contextmanager
    def installed(self) -> Iterator[None]:
        Communicator.link = self._carry
        try:
            yield
        finally:
            Communicator.link = None

    def _carry(self, communicator: Communicator, work: Any, size: int) -> Any:
        """Pace a collective. As on a cluster, TP ranks exchange their shards, and each sends only its own further."""
        near, stages = communicator.neighbours, communicator.size // communicator.neighbours
        sizes = {"tp": size * (1 - 1 / near), "dp": size / near * (1 - 1 / stages)}
        times = {name: link.seconds(sizes[name]) for name, link in self._links.items() if sizes[name]}
        if not times:
            return work
        for name, seconds in times.items():
            self.busy[name] += seconds
        queue = "dp" if stages > 1 else "tp"
        self._latest[queue] = _Transfer(work, sum(times.values()), self._latest.get(queue))
        return self._latest[queue]
