"""The options that decide the batches, and the checks of the DataModule's arguments."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.plan import check_count


@dataclass(frozen=True)
class Settings:
    """What decides the batches, besides the rows and the processor. :class:`ChatDataModule` explains each."""

    batch_size: int = 4
    max_length: int | None = 2048
    too_long: str = "truncate"
    bad_rows: str = "raise"
    packing: bool = False
    balance: bool = True
    weights: list[float] | None = None
    seed: int = 0
    last_turn_only: bool = False
    boxes: str = "auto"
    video_fps: float = 2
    video_frames: int = 8

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size)
        check_count("seed", self.seed, 0)
        check_count("max_length", 2 if self.max_length is None else self.max_length, 2)
        check_count("video_frames", self.video_frames, 2)
        for name in ("packing", "balance", "last_turn_only"):
            check_choice(name, getattr(self, name), True, False)
        check_choice("too_long", self.too_long, "truncate", "skip")
        check_choice("bad_rows", self.bad_rows, "raise", "skip")
        check_choice("boxes", self.boxes, "auto", "pixels", "keep")
        check_positive("video_fps", self.video_fps)
        if self.packing and self.max_length is None:
            raise OptimusError("packing needs a max_length, which is the length of a row.")


def is_number(value: Any) -> bool:
    """Whether it is finite and at least 0."""
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf


def check_choice(name: str, value: Any, *allowed: Any) -> None:
    if value not in allowed:
        raise OptimusError(f"{name} takes {' or '.join(map(repr, allowed))}, not {value!r:.200}.")


def check_positive(name: str, value: Any) -> None:
    if not (is_number(value) and value):
        raise OptimusError(f"{name} must be a positive number, not {value!r}.")


def checked_weights(weights: Any, sources: int) -> list[float]:
    if not isinstance(weights, Sequence) or len(weights) != sources or not all(map(is_number, weights)):
        raise OptimusError(f"weights needs a number of at least 0 for each of {sources} sources, not {weights!r}.")
    if not any(weights):
        raise OptimusError("weights must not all be 0.")
    return [float(weight) for weight in weights]


def check_options(workers: int | None, val_size: float | None, has_val: bool) -> None:
    check_count("workers", 0 if workers is None else workers, 0)
    if val_size is not None and (not is_number(val_size) or (val_size >= 1 and not isinstance(val_size, int))):
        raise OptimusError(f"val_size takes a number of rows or a share below 1, not {val_size!r}.")
    if val_size is not None and has_val:
        raise OptimusError("Give val_path or val_size, not both.")
