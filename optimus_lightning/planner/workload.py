"""What planning needs to know about a model: the work and the size of each layer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from optimus_lightning.schedule.placement import LLM


class Work(NamedTuple):
    """FLOPs per token of each pass. Frozen layers have a cheaper backward, or none."""

    forward: float
    backward: float


NO_WORK = Work(0.0, 0.0)


class LayerSize(NamedTuple):
    """A layer's parameters, those of them that train, and the values that it keeps for each token's backward."""

    parameters: float = 0.0
    trained: float = 0.0
    kept: float = 0.0


class Mixture(NamedTuple):
    """A module's experts: their ``number`` in a layer, how many are ``active`` for a token, and their shares."""

    number: int
    active: int
    of_flops: float
    of_parameters: float


@dataclass(frozen=True)
class ModuleShape:
    """A module as a chain of layers. The first and last include whatever the layout puts before and after them.

    Attributes:
        layers: The work of each layer. A module that cannot be cut has one.
        divided: The counts that a tensor-parallel size must divide, each with what it counts.
        unsplittable: Why the module has no tensor-parallel form, if it has none.
        follows: Whether it is a generator, which follows the LLM.
        sizes: That of each layer, if it is known.
        shared: The parameters that stay with the step, which every rank holds.
        head: The work of the LLM's output head, if that stays with the step.
        width: The hidden size.
        vocabulary: The logits of one token.
        attention: A layer's forward FLOPs for each pair of tokens. ``layers`` leaves them out.
        collectives: Those of one pass of one layer under tensor parallelism.
        mixture: Its experts, if it has any that ranks can divide. ``layers`` counts only the active ones.
    """

    layers: tuple[Work, ...]
    divided: tuple[tuple[str, int], ...] = ()
    unsplittable: str | None = None
    follows: bool = False
    sizes: tuple[LayerSize, ...] = ()
    shared: LayerSize = field(default_factory=LayerSize)
    head: Work = NO_WORK
    width: int = 0
    vocabulary: int = 0
    attention: float = 0.0
    collectives: int = 4
    mixture: Mixture | None = None

    def why_not_split(self, size: int) -> str | None:
        """Why so many ranks cannot share its tasks. For a mixture it is enough that they divide its experts."""
        if self.mixture is None:
            return self.why_not_by_heads(size)
        return f"{size} ranks do not divide the {self.mixture.number} experts." if self.mixture.number % size else None

    def repeated(self, size: int) -> tuple[float, float]:
        """By how much its FLOPs and its parameters grow on so many ranks, which repeat what they cannot divide."""
        if self.mixture is None or not self.why_not_by_heads(size):
            return 1.0, 1.0
        return size - (size - 1) * self.mixture.of_flops, size - (size - 1) * self.mixture.of_parameters

    def why_not_by_heads(self, tp_size: int) -> str | None:
        if tp_size > 1 and self.unsplittable:
            return self.unsplittable
        uneven = ((what, count) for what, count in self.divided if count % tp_size)
        causes = (f"tp={tp_size} does not divide the {count} {what}." for what, count in uneven)
        return next(causes, None)

    def with_work(self, change: Callable[[Work], Work]) -> "ModuleShape":
        """A copy in which the work of each layer, and of the head, is changed."""
        return replace(self, layers=tuple(map(change, self.layers)), head=change(self.head))

    def forward_only(self) -> "ModuleShape":
        return self.with_work(lambda work: Work(work.forward, 0.0))

    def attending(self, context: float) -> "ModuleShape":
        """With the work of attention over sequences of ``context`` tokens in its layers."""
        extra = self.attention * context
        layers = tuple(Work(forward + extra, backward and backward + 2 * extra) for forward, backward in self.layers)
        return replace(self, layers=layers, attention=0.0)

    def scaled(self, factor: float) -> "ModuleShape":
        return self.with_work(lambda work: Work(work.forward * factor, work.backward * factor))

    @property
    def flops(self) -> float:
        """Those of both passes of all layers, for one token."""
        return sum(self.work())

    def work(self, start: int = 0, stop: int | None = None) -> Work:
        part = self.layers[start:stop]
        return Work(sum(layer.forward for layer in part), sum(layer.backward for layer in part))


def in_turn(shapes: Mapping[str, ModuleShape]) -> list[str]:
    """The modules in the order that a microbatch meets them."""
    return sorted(shapes, key=lambda name: 1 if name == LLM else 2 * shapes[name].follows)
