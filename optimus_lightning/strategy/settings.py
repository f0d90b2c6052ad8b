"""The strategy's arguments, checked."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from optimus_lightning.distributed.loading import Sources
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.layout import Layout
from optimus_lightning.planner.choice import Request
from optimus_lightning.planner.plan import Plan, check_count
from optimus_lightning.runtime.loss import LossWeight, check_loss_weight


@dataclass
class Settings:
    """The strategy's arguments, checked. A model that is not ``used_afterwards`` stays cut when a run ends."""

    request: Request
    microbatch_size: int | None
    batch_scope: str
    loss_weight: LossWeight
    evaluation: str
    sharded_checkpoints: bool | None
    layout: Layout | None
    weights: Sources | None
    timeout: timedelta | None
    used_afterwards: bool = True

    def __post_init__(self) -> None:
        check_loss_weight(self.loss_weight)
        if self.microbatch_size is not None:
            check_count("microbatch_size=", self.microbatch_size)
        sources = self.weights.values() if isinstance(self.weights, Mapping) else [self.weights]
        named = self.weights is None or all(isinstance(source, str | os.PathLike) for source in sources)
        for name, valid, wanted in (
            ("batch_scope", self.batch_scope in ("rank", "replica"), "'rank' or 'replica'"),
            ("evaluation", self.evaluation in ("auto", "gathered", "pipelined"), "'auto', 'gathered' or 'pipelined'"),
            ("sharded_checkpoints", isinstance(self.sharded_checkpoints, bool | None), "True, False or None"),
            ("weights", named, "a folder or Hub name, or one for each module path"),
            ("layout", isinstance(self.layout, Layout | None), "a Layout"),
            ("timeout", isinstance(self.timeout, timedelta | None), "a timedelta, such as timedelta(minutes=10)"),
        ):
            if not valid:
                raise OptimusError(f"{name}= takes {wanted}, not {getattr(self, name)!r}.")

    @property
    def by_replica(self) -> bool:
        """Whether the ranks of a replica load the same training batches, of which only the first rank's count."""
        return self.batch_scope == "replica"

    @property
    def split(self) -> Callable[[Any], Sequence[Any]] | None:
        return self.layout.split if self.layout else None

    def needing_the_engine(self, world: int) -> str | None:
        """An argument that a run as under DDP would have to ignore."""
        request = self.request
        encoders = request.encoders.values() if isinstance(request.encoders, Mapping) else [request.encoders]

        def cuts(plan: Plan | None) -> bool:
            sizes = plan is not None and ((plan.pp or 1) * plan.stage_size > 1 or plan.dp not in (None, world))
            return sizes or bool(plan and plan.layers)

        given = {
            f"llm={request.llm}": cuts(request.llm),
            "encoders=": any(map(cuts, encoders)),
            f"schedule={request.schedule!r}": request.preset.needs_pipeline,
            "memory_limit=": request.memory_limit is not None,
            "Layout(split=)": self.split is not None,
            "batch_scope='replica'": self.by_replica,
            "weights=": self.weights is not None,
        }
        return next((argument for argument, present in given.items() if present), None)
