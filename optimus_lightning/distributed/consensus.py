"""Makes one rank's value or error every rank's."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from optimus_lightning.distributed import wire
from optimus_lightning.errors import OptimusError

_FRAME, _OVERFLOW = 3, 4  # tags
_KINDS = (OptimusError, torch.OutOfMemoryError)  # which the other ranks raise too, in place of a RuntimeError
_ADVICE = (
    " Under strategy='optimus', lower the loader's batch size, or give OptimusStrategy a memory_limit= or a deeper "
    "llm=Plan(pp=). If it happened in an evaluation, pass evaluation='pipelined'."
)


class Failure(NamedTuple):
    """One rank's error, as it travels to the others."""

    rank: int
    kind: type[Exception]
    text: str


def add_advice(error: BaseException) -> None:
    """Running out of memory stays torch's own error, with the options that would help."""
    if isinstance(error, torch.OutOfMemoryError) and _ADVICE not in str(error):
        error.args = (f"{error}{_ADVICE}",)


class Attempt:
    """Holds back this rank's first error, so that it still takes part in the exchange that tells the others."""

    def __init__(self) -> None:
        self.error: Exception | None = None

    @contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError):
                add_advice(error)
                traceback.clear_frames(error.__traceback__)  # whose variables hold activations
            self.error = self.error or error

    @property
    def failure(self) -> Failure | None:
        if self.error is None:
            return None
        kind = next((kind for kind in _KINDS if isinstance(self.error, kind)), RuntimeError)
        text = str(self.error) if kind in _KINDS else f"{type(self.error).__name__}: {self.error}"
        return Failure(dist.get_rank(), kind, text)

    def raise_any(self, failures: Sequence[Failure | None]) -> None:
        """Raise this rank's own error, or else the first of the others'."""
        if self.error is not None:
            raise self.error
        for failure in filter(None, failures):
            raise failure.kind(f"On rank {failure.rank}: {failure.text}")

    def settle(self, group: ProcessGroup) -> None:
        self.raise_any(gather_objects(self.failure, group))


@contextmanager
def together(group: ProcessGroup) -> Iterator[None]:
    """An error on one rank is raised on all."""
    with (attempt := Attempt()).guard():
        yield
    attempt.settle(group)


def gather_objects(value: Any, group: ProcessGroup) -> list[Any]:
    values = [value] * group.size()
    if len(values) > 1:
        dist.all_gather_object(values, value, group=group)
    return values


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
