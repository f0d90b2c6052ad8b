"""The collectives of tensor and data parallelism. Each is started here and waited for by whoever needs its result."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, all_reduce, all_to_all_single

_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
_DIRECT = 8  # up to this many ranks, one hop and a local sum take a third of the time of gloo's reduce-scatter

Wait = Callable[[], Tensor]
Link = Callable[["Communicator", Any, int], Any]


def is_gloo(group: ProcessGroup) -> bool:
    """Any other backend is taken to follow NCCL's rules."""
    return dist.get_backend(group) == "gloo"


class Communicator:
    """A process group. Tensors are contiguous, with one row for each member.

    Attributes:
        neighbours: How many of the members are TP ranks of each stage, which usually share a node.
        link: Set by the paced benchmark. It gets the group, the work and the bytes of the whole tensor, twice for an
            all-reduce, and returns the work to wait for instead.
    """

    link: ClassVar[Link | None] = None

    def __init__(self, group: ProcessGroup, neighbours: int) -> None:
        self._group, self.neighbours = group, neighbours
        self.size, self.index = group.size(), group.rank()
        self._gloo = is_gloo(group)

    def all_gather(self, rows: Tensor) -> Wait:
        """Fill the other members' rows, in place."""
        staged = self._staged(rows)
        work = _all_gather(staged.view(-1), staged[self.index].view(-1), self._group, async_op=True)
        return self._waiter(work, rows.nbytes, lambda: rows if staged is rows else rows.copy_(staged))

    def reduce_scatter(self, rows: Tensor) -> Wait:
        """This member's row of the sum."""
        staged, device = self._staged(rows), rows.device
        if self._gloo and self.size <= _DIRECT:
            received = torch.empty_like(staged)
            work = all_to_all_single(received, staged, group=self._group, async_op=True)
            return self._waiter(work, rows.nbytes, lambda: received.sum(0, dtype=received.dtype).to(device))
        own = torch.empty_like(staged[0])
        work = _reduce_scatter(own.view(-1), staged.view(-1), group=self._group, async_op=True)
        return self._waiter(work, rows.nbytes, lambda: own.to(device))

    def all_reduce(self, tensor: Tensor) -> Wait:
        """Sum in place."""
        return self._waiter(all_reduce(tensor, group=self._group, async_op=True), 2 * tensor.nbytes, lambda: tensor)

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Wait:
        """Send so many rows to each member, and return those that arrive."""
        staged, device = self._staged(rows.contiguous()), rows.device
        arriving = staged.new_empty(sum(received), *rows.shape[1:])
        work = all_to_all_single(arriving, staged, received, sent, self._group, async_op=True)
        return self._waiter(work, rows.nbytes, lambda: arriving.to(device))

    def warm_up(self, size: int, device: torch.device) -> None:
        """Make each kind of collective, on a few values and on about ``size`` bytes."""
        for columns in () if self._gloo else (1, 1 + size // 4 // self.size):
            rows = torch.zeros(self.size, columns, dtype=torch.float32, device=device)
            for collective in (self.all_reduce, self.reduce_scatter, self.all_gather):
                collective(rows)()

    def _staged(self, tensor: Tensor) -> Tensor:
        return tensor.cpu() if self._gloo else tensor

    def _waiter(self, work: Any, size: int, result: Wait) -> Wait:
        if Communicator.link is not None:
            work = Communicator.link(self, work, size)

        def wait() -> Tensor:
            work.wait()
            return result()

        return wait
