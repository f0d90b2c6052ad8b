"""A CPU made slow: matrix products take a time that is proportional to their FLOPs, and spend it asleep."""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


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
            library._destroy()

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
