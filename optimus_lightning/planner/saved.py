"""A plan as a file, which `optimus train plan=FILE` lays over its config."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from optimus_lightning.planner.choice import Request
from optimus_lightning.planner.fields import Stored, require_positive
from optimus_lightning.planner.job import Job
from optimus_lightning.planner.plan import Plan
from optimus_lightning.planner.profile import Precision
from optimus_lightning.planner.trial import Trial
from optimus_lightning.schedule.placement import LLM


@dataclass(frozen=True, kw_only=True)
class SavedPlan(Stored):
    """The settings that run a plan. ``batch_size`` is the loader's. With no ``precision``, the Trainer's stays."""

    FORMAT = "optimus-plan"
    VERSION = 2  # Version 1 has no ep, which is then 1.
    devices: int
    num_nodes: int
    batch_size: int
    accumulate_grad_batches: int
    batch_scope: str
    microbatch_size: int
    schedule: str
    llm: Plan
    encoders: Mapping[str, Plan] = field(default_factory=dict)
    memory_limit: float | None = None
    precision: str | None = None

    def __post_init__(self) -> None:
        require_positive(self, "devices", "num_nodes", "batch_size", "microbatch_size", "accumulate_grad_batches")
        Precision.named(self.precision or "32-true")
        Request(self.llm, self.encoders, self.schedule, memory_limit=self.memory_limit)

    @classmethod
    def of(cls, job: Job, trial: Trial, precision: str | None = None) -> "SavedPlan":
        (llm, encoders), per_node = trial.choice.plans(), min(job.devices, job.cluster.devices_per_node)
        if not trial.choice.preset.chained:  # or set-up would search for the whole encoders' plans again
            encoders = {name: encoders.get(name, Plan(pp=1)) for name in job.shapes if name != LLM}
        by_rank = job.batch % (job.devices * trial.microbatch_size) == 0
        share = job.batch // (job.devices if by_rank else trial.choice.placement.grid.dp)
        size = trial.microbatch_size  # a loss waits for its whole batch, so each microbatch is loaded by itself
        return cls(
            devices=per_node,
            num_nodes=job.devices // per_node,
            batch_size=size,
            accumulate_grad_batches=share // size,
            batch_scope="rank" if by_rank else "replica",
            microbatch_size=trial.microbatch_size,
            schedule=trial.choice.schedule,
            llm=llm,
            encoders=encoders,
            memory_limit=trial.memory_limit,
            precision=precision,
        )

    def arguments(self) -> dict[str, Any]:
        """The arguments of ``OptimusStrategy``."""
        names = ("llm", "encoders", "schedule", "microbatch_size", "batch_scope", "memory_limit")
        return {name: getattr(self, name) for name in names}
