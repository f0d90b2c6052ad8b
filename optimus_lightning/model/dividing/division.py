"""A call as units that microbatches can take."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from optimus_lightning.model.trees import Arguments


class Trim(NamedTuple):
    """How a decoder call's rows lose their padding.

    Attributes:
        order: The rows, from the longest to the shortest, as the microbatches take them.
        lengths: Theirs without the padding, in that order.
    """

    columns: int
    order: list[int]
    lengths: tuple[int, ...]
    on_left: bool


class Division:
    """A call as units with ``sizes`` in tokens, of a ``kind`` that shares one check. This base class stays whole."""

    trim: Trim | None = None
    units = "items"

    def __init__(self, arguments: Arguments, sizes: Sequence[float], kind: Hashable = "whole") -> None:
        self.arguments, self.sizes, self.kind, self.divides = arguments, sizes, kind, kind != "whole"

    def take(self, start: int, stop: int) -> Arguments:
        """The arguments for a range of the units."""
        return self.arguments

    def pieces(self, start: int, stop: int) -> list[int] | None:
        """If units are parts of items, the item that each of a microbatch's own items is a piece of."""
        return None

    def whole(self) -> "Division":
        return Division(self.arguments, [sum(self.sizes)])
