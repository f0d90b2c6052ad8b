"""What travels from a step through a part's stages and back."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor

from optimus_lightning.model.host_values import Twins
from optimus_lightning.model.modes import Mode, Numerics
from optimus_lightning.model.trees import Packed, pack

EMPTY = pack(None)  # for a task that the schedule has and the step has no use for, or no gradient for yet
NO_GRADIENT = pack([])  # for a forward that will never get one, so that its activations are freed


def is_empty(message: Packed) -> bool:
    return message.structure == EMPTY.structure


class Job(NamedTuple):
    """One microbatch of a call.

    Attributes:
        entry: The path that the step called, or the indices of the layers that it called in a chain.
        arguments: The call's, and what the step has changed in the part's state.
        hooks: The places of the user's hooks in the part.
        carry: The layers whose outputs later stages get, or None for all.
        tower: Whether the result keeps the tower's own outputs beside the features.
        plain: Whether it runs exactly once, so that it may change buffers.
        inspect: Whether to look for effects that are too costly to look for in every task.
        tentative: Whether its division is unchecked, so that an error only says that the call cannot be divided.
        twins: The values that the step's host has of its arguments, so that no stage waits to read them.
    """

    part: str
    entry: str | tuple[int, ...]
    arguments: Packed
    numerics: Numerics
    mode: Mode
    seed: int
    tokens: float
    units: int
    hooks: frozenset[Any]
    carry: frozenset[int] | None
    tower: bool
    plain: bool
    inspect: bool = False
    tentative: bool = False
    twins: Twins = ()


class Retry(NamedTuple):
    """Why a call has to be made again in a plainer way, and the ``layers`` whose outputs a stage lacked."""

    cause: Literal["layers", "error", "state", "unpicklable"]
    layers: frozenset[int] = frozenset()


@dataclass
class StageOutput:
    """What a stage passes on. With a ``result`` or a ``retry``, the ``job`` is None and stages only forward it.

    Attributes:
        length: The tokens of the whole activation, if each tensor-parallel rank hands over its own share.
        layers: For an earlier layer, its result and what it changed in its arguments, if a later stage may need them.
        firsts: The results of the ``Layout(first=)`` modules that the part has called.
        left: What the part has changed in its state and in its arguments, for the step.
        stateful: Whether it has changed anything, buffers included.
        injects: Whether a backward of the part adds a gradient of its own.
        checks: The whole call and each of its microbatches, which run beside the first without gradients or dropout.
    """

    job: Job | None
    hidden: Tensor | None = None
    length: int | None = None
    layers: dict[int, Packed] = field(default_factory=dict)
    firsts: list[Packed] = field(default_factory=list)
    left: Packed | None = None
    result: Packed | None = None
    retry: Retry | None = None
    stateful: bool = False
    injects: bool = False
    checks: list["StageOutput"] = field(default_factory=list)
