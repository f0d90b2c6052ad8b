"""The collectives between the TP ranks of one module, with their gradients.

A value that is whole on every TP rank has a partial gradient on each, and the true one is their sum. So cutting such a
value needs no collective in either pass, and every weight that is not split simply has its gradient summed.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from optimus_lightning.distributed.collectives import Communicator, Wait
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.parts import bounds
from optimus_lightning.model.patching import patched


class Runner(Protocol):
    """The task that a thread runs."""

    def collective(self, start: Callable[[], Wait], gathers: bool = False) -> Tensor:
        """Start a collective, spend the time that it takes, and return its result."""

    def divided(self, divides: bool = True) -> AbstractContextManager[Any]:
        """Marks code in which the TP ranks do different work or, within such code, the same."""


_thread = threading.local()


@contextmanager
def running(runner: Runner) -> Iterator[None]:
    """Backward passes stay on this thread, where they can be paused without holding up the device's other passes."""
    with patched([(_thread, "runner", runner)]), torch.autograd.set_multithreading_enabled(False):
        yield


def runner() -> Runner:
    found = getattr(_thread, "runner", None)
    if found is None:
        raise OptimusError(
            "The step calls a module inside a layer that tensor parallelism splits, but only one rank runs the step. "
            "Call the whole layer, or use tp=1."
        )
    return found


class TensorGroup:
    """The ranks that split one module, and their differentiable collectives."""

    def __init__(self, communicator: Communicator) -> None:
        self.communicator, self.tp_rank, self.tp_size = communicator, communicator.index, communicator.size

    def gather(self, part: Tensor, dim: int, length: int) -> Tensor:
        return _Pair.apply(part, lambda t: self._gathering(t, dim, length)(), lambda t: self._scattering(t, dim)())

    def scatter(self, partial: Tensor, dim: int) -> Tensor:
        """This TP rank's part of the TP ranks' sum."""
        length = partial.shape[dim]
        return _Pair.apply(partial, lambda t: self._scattering(t, dim)(), lambda t: self._gathering(t, dim, length)())

    def scatter_product(self, product: Callable[[Tensor], Tensor], inputs: Tensor, dim: int, rounds: int) -> Tensor:
        """``scatter`` of a ``product`` that treats each token by itself. One round travels while the next is computed.

        The backward does the same with its all-gathers.
        """
        parts, flights = inputs.split(self._sizes(inputs.shape[dim]), dim), []
        for slices in zip(*(part.tensor_split(rounds, dim) for part in parts), strict=True):
            partial = product(torch.cat(slices, dim))
            length = partial.shape[dim]
            flight = _Flight(
                lambda t: self._scattering(t, dim, early=True),
                lambda t, length=length: self._gathering(t, dim, length, early=True),  # type: ignore[misc]
            )
            flights.append((_Depart.apply(partial, flight), flight))
        return torch.cat([_Arrive.apply(*flight) for flight in flights], dim)

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """An all-to-all of so many rows to and from each TP rank."""

        def there(out: list[int], back: list[int]) -> Callable[[Tensor], Tensor]:
            return lambda tensor: runner().collective(lambda: self.communicator.all_to_all(tensor, out, back))

        return _Pair.apply(rows, there(sent, received), there(received, sent))

    def sum(self, partial: Tensor) -> Tensor:
        return _Pair.apply(partial, self._sum, self._sum)

    def _sum(self, partial: Tensor) -> Tensor:
        copy = partial.clone(memory_format=torch.contiguous_format)
        return runner().collective(lambda: self.communicator.all_reduce(copy))

    def _sizes(self, length: int) -> list[int]:
        return [len(range(*bounds(length, tp_rank, self.tp_size))) for tp_rank in range(self.tp_size)]

    def _rows(self, like: Tensor, dim: int, size: int) -> Tensor:
        """A buffer for each TP rank's part, padded to the longest."""
        shape = list(like.shape)
        shape[dim] = size
        return like.new_empty(self.tp_size, *shape)

    def _gathering(self, part: Tensor, dim: int, length: int, early: bool = False) -> Wait:
        """``dim`` is negative. The collective starts when its result is asked for, or at once if ``early``."""
        sizes = self._sizes(length)
        if part.shape[dim] != sizes[self.tp_rank]:
            raise OptimusError(
                f"A column module got {part.shape[dim]} tokens where its rank has {sizes[self.tp_rank]}. Under tensor "
                "parallelism, a layer must keep its tokens along dimension -2 outside the parents of its columns."
            )
        rows = self._rows(part, dim, sizes[0])
        rows[self.tp_rank].narrow(dim, 0, sizes[self.tp_rank]).copy_(part)
        wait = self.communicator.all_gather(rows) if early and rows.numel() else None

        def finish() -> Tensor:
            if rows.numel():
                runner().collective(lambda: wait or self.communicator.all_gather(rows), True)
            return torch.cat([row.narrow(dim, 0, size) for row, size in zip(rows, sizes, strict=True)], dim)

        return finish

    def _scattering(self, partial: Tensor, dim: int, early: bool = False) -> Wait:
        sizes = self._sizes(partial.shape[dim])
        parts = partial.split(sizes, dim)
        if sizes[0] == sizes[-1]:
            rows = torch.stack(parts)
        else:
            rows = self._rows(partial, dim, sizes[0]).zero_()
            for row, part in zip(rows, parts, strict=True):
                row.narrow(dim, 0, part.shape[dim]).copy_(part)
        wait = self.communicator.reduce_scatter(rows) if early and rows.numel() else None

        def finish() -> Tensor:
            if not rows.numel():
                return rows[0].clone()
            own = runner().collective(lambda: wait or self.communicator.reduce_scatter(rows))
            return own if sizes[self.tp_rank] == sizes[0] else own.narrow(dim, 0, sizes[self.tp_rank]).clone()

        return finish


class _Flight:
    """A collective and its transpose, each started by one node of the autograd graph and finished by another."""

    def __init__(self, there: Callable[[Tensor], Wait], back: Callable[[Tensor], Wait]) -> None:
        self.there, self.back = there, back
        self.waits: list[Wait] = []


class _Depart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, flight: _Flight) -> Tensor:
        ctx.flight = flight
        with torch.autocast(tensor.device.type, enabled=False):
            flight.waits.append(flight.there(tensor))
        return tensor.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.flight.waits.pop()(), None


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ticket: Tensor, flight: _Flight) -> Tensor:
        ctx.flight = flight
        with torch.autocast(ticket.device.type, enabled=False):
            return flight.waits.pop()()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.flight.waits.append(ctx.flight.back(gradient))
        return gradient.new_empty(0), None


class _Pair(torch.autograd.Function):
    """A linear map across the TP ranks, and its transpose."""

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, there: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.back = back
        with torch.autocast(tensor.device.type, enabled=False):
            return there(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(gradient), None, None
