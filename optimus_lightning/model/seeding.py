"""Random state. Every stage runs a part's own forward, so all must draw the same numbers in it."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def mix(*parts: int) -> int:
    """A seed from integers, the same in every process."""
    return hash(parts) & (2**63 - 1)


class Seeder:
    """Sets, saves and restores the random generators of one device and its host."""

    def __init__(self, device: torch.device) -> None:
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            torch.cuda.init()
            self._generators.append(torch.cuda.default_generators[device.index])

    def seed_torch(self, seed: int) -> None:
        for generator in self._generators:
            generator.manual_seed(seed)

    def seed_all(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        self.seed_torch(seed)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Leave the generators as they were, for the step and the loader to draw from."""
        state = self.state()
        try:
            yield
        finally:
            self.restore(state)

    def state(self) -> tuple[Any, ...]:
        return random.getstate(), np.random.get_state(), [generator.get_state() for generator in self._generators]

    def advance(self, before: tuple[Any, ...], after: tuple[Any, ...]) -> bool:
        """Take each generator that moved between two states to ``after``. False if one was not at ``before``."""
        olds, news, nows = ([python, numpy, *others] for python, numpy, others in (before, after, self.state()))
        moved = [not _same(old, new) for old, new in zip(olds, news, strict=True)]
        python, numpy, *others = (new if move else now for new, now, move in zip(news, nows, moved, strict=True))
        self.restore((python, numpy, others))
        return all(_same(old, now) for old, now, move in zip(olds, nows, moved, strict=True) if move)

    def restore(self, state: tuple[Any, ...]) -> None:
        python, numpy, states = state
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, own in zip(self._generators, states, strict=True):
            generator.set_state(own)


class Borrowed:
    """The random states and the default dtype of code that takes turns with other code. Enter it for each turn."""

    def __init__(self, seeder: Seeder) -> None:
        self._seeder, self._other = seeder, (seeder.state(), torch.get_default_dtype())

    def __enter__(self) -> None:
        (state, dtype), self._other = self._other, (self._seeder.state(), torch.get_default_dtype())
        self._seeder.restore(state)
        torch.set_default_dtype(dtype)

    def __exit__(self, *_: object) -> None:
        self.__enter__()


def _same(one: Any, other: Any) -> bool:
    return torch.equal(one, other) if isinstance(one, torch.Tensor) else all(map(np.array_equal, one, other))
