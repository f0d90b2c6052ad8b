"""Checks the options of ``ChatDataModule`` that need neither its rows nor its processor."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from optimus_lightning.data.batches import Settings
from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.plan import check_count


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf


def checked_weights(weights: Any, sources: int) -> list[float]:
    if not isinstance(weights, Sequence) or len(weights) != sources or not all(map(_is_number, weights)):
        raise OptimusError(f"weights needs a number of at least 0 for each of {sources} sources, not {weights!r}.")
    if not any(weights):
        raise OptimusError("weights must not all be 0.")
    return [float(weight) for weight in weights]


def check_options(
    settings: Settings, workers: int | None, val_size: float | None, has_val: bool, allow_urls: bool
) -> None:
    check_count("batch_size", settings.batch_size)
    check_count("seed", settings.seed, 0)
    check_count("workers", 0 if workers is None else workers, 0)
    check_count("max_length", 2 if settings.max_length is None else settings.max_length, 2)
    values = asdict(settings) | {"allow_urls": allow_urls}
    choices = {"too_long": ("truncate", "skip"), "bad_rows": ("raise", "skip")}
    for name, allowed in (choices | dict.fromkeys(("packing", "balance", "allow_urls"), (True, False))).items():
        if values[name] not in allowed:
            raise OptimusError(f"{name} takes {allowed[0]!r} or {allowed[1]!r}, not {values[name]!r}.")
    if settings.packing and settings.max_length is None:
        raise OptimusError("packing needs a max_length, which is the length of a row.")
    if val_size is not None and (not _is_number(val_size) or (val_size >= 1 and not isinstance(val_size, int))):
        raise OptimusError(f"val_size takes a number of rows or a share below 1, not {val_size!r}.")
    if val_size is not None and has_val:
        raise OptimusError("Give val_path or val_size, not both.")
