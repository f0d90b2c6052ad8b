"""Values that a step logged, one per microbatch, reduced to one per optimizer step."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import lightning.pytorch as pl

from optimus_lightning.plan.errors import OptimusError

_REDUCTIONS = {"mean": "mean", "avg": "mean", "sum": "sum", "min": "min", "max": "max"}


def reduction_name(reduce_fx: Any) -> str:
    name = reduce_fx.lower() if isinstance(reduce_fx, str) else getattr(reduce_fx, "__name__", "")
    if name not in _REDUCTIONS:
        raise OptimusError(f"self.log(reduce_fx={reduce_fx!r}) is not supported. Use mean, sum, min or max.")
    return _REDUCTIONS[name]


@dataclass
class Tally:
    """Sums from which each reduction follows. Tallies of different ranks add up."""

    options: dict[str, Any] = field(default_factory=dict)
    is_loss: bool = True
    total: float = 0.0
    least: float = math.inf
    most: float = -math.inf
    by_size: float = 0.0
    size: float = 0.0
    by_weight: float = 0.0
    weight: float = 0.0

    def add(self, value: float, size: float, weight: float, is_loss: bool) -> None:
        """``size`` is the ``batch_size=`` that was given, or else the microbatch's samples."""
        self.is_loss = self.is_loss and (is_loss or not weight)
        if weight or not math.isnan(value):  # a mean over no tokens adds nothing
            self.merge(
                Tally({}, True, value, value, value, value * size, size, value * weight if weight else 0, weight)
            )

    def merge(self, other: "Tally") -> None:
        self.options = self.options or other.options
        self.is_loss = self.is_loss and other.is_loss
        self.least, self.most = min(self.least, other.least), max(self.most, other.most)
        for name in ("total", "by_size", "size", "by_weight", "weight"):
            setattr(self, name, getattr(self, name) + getattr(other, name))

    def mean(self) -> tuple[float, float]:
        """The mean, and the weight that it has in an epoch's mean."""
        if self.is_loss and self.weight and self.options.get("batch_size") is None:
            return self.by_weight / self.weight, self.weight
        return (self.by_size / self.size, self.size) if self.size else (0.0, 0.0)

    def log(self, module: pl.LightningModule, name: str) -> None:
        """Log the value on this rank, as all others do."""
        options = dict(self.options)
        value, weight = self.mean()
        if not weight:
            return
        if options["reduce_fx"] == "sum":  # the sum is global already, so one rank contributes it to sync_dist
            value = self.total if module.global_rank == 0 or not options["sync_dist"] else 0.0
        elif options["reduce_fx"] != "mean":
            value = self.least if options["reduce_fx"] == "min" else self.most
        elif options["on_epoch"] is not True:
            options["sync_dist"] = False  # all ranks agree, so it would only cost a collective
        options["batch_size"] = int(weight) if weight == int(weight) else weight
        module.log(name, value, **options)


def merge_tallies(parts: Iterable[dict[Any, Tally]]) -> dict[Any, Tally]:
    merged: dict[Any, Tally] = {}
    for part in parts:
        for key, tally in part.items():
            merged.setdefault(key, Tally()).merge(tally)
    return merged
