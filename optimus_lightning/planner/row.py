"""One line of the planner's table."""

from collections.abc import Mapping
from dataclasses import dataclass

from optimus_lightning.planner.trial import Trial


@dataclass(frozen=True, kw_only=True)
class Row:
    """A row without a ``trial`` is DDP's or FSDP's.

    Attributes:
        bubbles: The share of the step that is idle, by cause.
    """

    schedule: str
    plan: str
    seconds: float
    bubbles: Mapping[str, float]
    mfu: float
    peak_bytes: float
    trial: Trial | None = None
