"""Makes one rank's error every rank's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed import ProcessGroup

from optimus_lightning.plan.errors import OptimusError


class Failure(NamedTuple):
    rank: int
    bad_input: bool
    text: str


class Attempt:
    """Holds back this rank's first error, so that it still takes part in the exchange that tells the others."""

    def __init__(self) -> None:
        self.error: Exception | None = None

    @contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error = self.error or error

    @property
    def failure(self) -> Failure | None:
        if self.error is None:
            return None
        bad_input = isinstance(self.error, OptimusError)
        text = str(self.error) if bad_input else f"{type(self.error).__name__}: {self.error}"
        return Failure(dist.get_rank(), bad_input, text)

    def raise_any(self, failures: Sequence[Failure | None]) -> None:
        """Raise this rank's own error, or else the first of the others'."""
        if self.error is not None:
            raise self.error
        for failure in filter(None, failures):
            raise (OptimusError if failure.bad_input else RuntimeError)(f"On rank {failure.rank}: {failure.text}")

    def settle(self, group: ProcessGroup) -> None:
        self.raise_any(gather_objects(self.failure, group))


def gather_objects(value: Any, group: ProcessGroup) -> list[Any]:
    values = [value] * group.size()
    if len(values) > 1:
        dist.all_gather_object(values, value, group=group)
    return values
