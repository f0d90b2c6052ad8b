"""The record that describes a preset. The planner and the runtime read it, and never its name."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

from optimus_lightning.schedule.graph import Graph, Schedule


class Encoders(Enum):
    """Where a preset puts the encoders and generators."""

    FIRST_STAGE = auto()  # whole, on the LLM's first stage, and the generators on its last
    CHAIN = auto()  # cut together with the LLM, as one chain of layers
    SEGMENTS = auto()  # each module in interleave rounds of its own, down all stages
    UNITS = auto()  # each module on stages of its own
    EVERY_STAGE = auto()  # copies on all stages, each with a grid of its own, so that their work can move


@dataclass(frozen=True, kw_only=True)
class Preset:
    """A value of ``schedule=``: how it orders a step, and what it asks of the planner and the runtime.

    Attributes:
        name: What users pass as ``schedule=``.
        candidates: Yields schedules for a step, the most promising first. The simulator picks among them.
        alternatives: Other presets whose candidates compete with its own, and whose placements the planner may take.
        balances: Whether replicas share their microbatches.
        interleaves: Whether the planner tries several virtual stages on each rank.
        v_shape_from: The fewest stages on which the planner tries a V, if it ever does.
        splits_backward: Whether its backwards put off their weight gradients.
        fills_bubbles: Whether it runs encoder work while the LLM waits.
        follows_memory_limit: Whether it recomputes or offloads layers to meet ``memory_limit=``.
        trims_padding: Whether decoder calls lose their padding.
        needs_pipeline: Whether the planner gives it one even if the model fits without.
        searches: Whether a process searches for the next step's schedule while this one runs.
        overlaps_tp: Whether tensor-parallel traffic is hidden behind the module's own products.
    """

    name: str
    candidates: Callable[[Graph], Iterator[Schedule]]
    encoders: Encoders
    alternatives: tuple["Preset", ...] = ()
    balances: bool = True
    interleaves: bool = False
    v_shape_from: int | None = None
    splits_backward: bool = False
    fills_bubbles: bool = False
    follows_memory_limit: bool = False
    trims_padding: bool = False
    needs_pipeline: bool = True
    searches: bool = False
    overlaps_tp: bool = False

    @property
    def chained(self) -> bool:
        """Whether its encoders lie along the LLM's pipeline, without a grid of their own."""
        return self.encoders not in (Encoders.UNITS, Encoders.EVERY_STAGE)
