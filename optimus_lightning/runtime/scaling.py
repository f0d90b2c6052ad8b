"""Loss scaling for float16 weights, for which Lightning has none. Small gradients would otherwise round to zero."""

from collections.abc import Callable

_LARGEST = 1024.0
_PATIENCE = 200  # steps without an overflow, after which the scale doubles


class LossScale:
    """The backward is seeded with ``value``, and the summed gradient is divided by it. It is equal on all ranks."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self.value, self._say, self._calm = _LARGEST, say, 0
        self._given_up = self._spoiled = False

    def give_up(self, seeded: bool) -> None:
        """A backward may add a gradient of its own, which no seed scales. ``seeded``: one has run in this window."""
        self._spoiled |= seeded and self.value > 1
        self.value, self._given_up = 1.0, True

    def accepts(self, finite: bool) -> bool:
        """End a window, and return whether its gradient can be used."""
        overflowed, spoiled, self._spoiled = not finite and self.value > 1, self._spoiled, False
        self._calm = 0 if overflowed else self._calm + 1
        if overflowed:
            self.value /= 2
        elif self._calm % _PATIENCE == 0 and not self._given_up:
            self.value = min(_LARGEST, 2 * self.value)
        if overflowed or spoiled:
            self._say("A step was skipped, as its float16 gradients needed a lower loss scale.")
        return not (overflowed or spoiled)
