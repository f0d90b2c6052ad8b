"""What the user asked for, checked against itself."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf

from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.plan.plan import Plan
from optimus_lightning.schedule.graph import GAPS
from optimus_lightning.schedule.policies import POLICIES

SCHEDULES = tuple(POLICIES)
THRIFTY = ("auto", "dip")  # those that follow a memory limit


@dataclass(frozen=True)
class Request:
    """With no ``llm``, the planner picks every degree."""

    llm: Plan | None
    encoders: Plan | Mapping[str, Plan] | None
    schedule: str
    gaps: tuple[str, ...] = GAPS  # the benchmark's ablation takes some away
    memory_limit: float | None = None

    def __post_init__(self) -> None:
        if self.schedule not in SCHEDULES:
            raise OptimusError(f"schedule={self.schedule!r} is not available. Use one of {', '.join(SCHEDULES)}.")
        if (limit := self.memory_limit) is not None:
            if isinstance(limit, bool) or not isinstance(limit, int | float) or not 0 < limit < inf:
                raise OptimusError(f"memory_limit= takes a positive number of bytes, such as 8 * 2**30, not {limit!r}.")
            if self.schedule not in THRIFTY:
                raise OptimusError(f"schedule={self.schedule!r} cannot follow a memory_limit=. Use 'auto' or 'dip'.")
        plans = {} if self.llm is None else {"llm": self.llm}
        if isinstance(self.encoders, Mapping):
            plans |= {f"encoders[{name!r}]": plan for name, plan in self.encoders.items()}
        elif self.encoders is not None:
            plans["encoders"] = self.encoders
        for option, plan in plans.items():
            if not isinstance(plan, Plan):
                raise OptimusError(f"{option}= takes a Plan, such as Plan(pp=2), not {plan!r}.")

    def encoder_plans(self, names: list[str]) -> dict[str, Plan]:
        """The plans that were given, by encoder."""
        if not isinstance(self.encoders, Mapping):
            return {} if self.encoders is None else dict.fromkeys(names, self.encoders)
        for name in self.encoders:
            if name not in names:
                raise OptimusError(f"encoders= names {name!r}, but this model's encoders are {names}.")
        return dict(self.encoders)
