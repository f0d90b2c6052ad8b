"""What scheduling needs to know about a model and about one step's data."""

from dataclasses import dataclass
from typing import NamedTuple


class Work(NamedTuple):
    """FLOPs per token of each pass. Frozen layers have a cheaper backward, or none."""

    forward: float
    backward: float


@dataclass(frozen=True)
class ModuleShape:
    """A module as a chain of layers. The first and last include whatever comes before and after them.

    Attributes:
        layers: The work of each layer. A module that cannot be cut has one.
        last_cut: The greatest layer index at which a chunk may start.
    """

    layers: tuple[Work, ...]
    last_cut: int

    def work(self, start: int, stop: int) -> Work:
        part = self.layers[start:stop]
        return Work(sum(layer.forward for layer in part), sum(layer.backward for layer in part))


class Piece(NamedTuple):
    """Items ``start`` to ``stop`` of one microbatch, which one task encodes.

    ``tokens`` estimates the encoder's sequence length. ``differentiable`` says that the encoder's arguments come
    from trainable parameters, so their gradient has to return to the stage that computed them.
    """

    encoder: str
    start: int
    stop: int
    tokens: float
    differentiable: bool = False


class Microbatch(NamedTuple):
    """The size of one microbatch, and the stage that loaded it."""

    owner: int
    tokens: int
    pieces: tuple[Piece, ...] = ()

    @property
    def items(self) -> int:
        return sum(piece.stop - piece.start for piece in self.pieces)
