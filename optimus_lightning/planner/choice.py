"""What the user asked for, checked against itself, and what is chosen from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import ceil, inf

from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.costs import CostModel
from optimus_lightning.planner.grids import with_stage_size
from optimus_lightning.planner.plan import Plan
from optimus_lightning.planner.workload import ModuleShape
from optimus_lightning.schedule.graph import OVERLAPS
from optimus_lightning.schedule.placement import LLM, Placement
from optimus_lightning.schedule.preset import Encoders, Preset
from optimus_lightning.schedule.presets import PRESETS

_SLICED = 3  # encoder microbatches to an LLM task under tensor parallelism, as a kernel must fit a collective


@dataclass(frozen=True)
class Request:
    """The strategy's arguments about the plan. With no ``llm``, the planner picks every size."""

    llm: Plan | None
    encoders: Plan | Mapping[str, Plan] | None
    schedule: str
    overlaps: tuple[str, ...] = OVERLAPS  # the benchmark's ablation takes some away
    memory_limit: float | None = None
    shard_optimizer: bool = True
    pipeline: bool = False  # whether it must have one, even if the model fits without

    def __post_init__(self) -> None:
        if self.schedule not in PRESETS:
            raise OptimusError(f"schedule={self.schedule!r} is not available. Use one of {', '.join(PRESETS)}.")
        if not isinstance(self.shard_optimizer, bool):
            raise OptimusError(f"shard_optimizer= takes True or False, not {self.shard_optimizer!r}.")
        if (limit := self.memory_limit) is not None:
            if isinstance(limit, bool) or not isinstance(limit, int | float) or not 0 < limit < inf:
                raise OptimusError(f"memory_limit= takes a positive number of bytes, such as 8 * 2**30, not {limit!r}.")
            if not self.preset.follows_memory_limit:
                able = " or ".join(repr(name) for name, preset in PRESETS.items() if preset.follows_memory_limit)
                raise OptimusError(f"schedule={self.schedule!r} cannot follow a memory_limit=. Use {able}.")
        plans = {} if self.llm is None else {"llm": self.llm}
        if isinstance(self.encoders, Mapping):
            plans |= {f"encoders[{name!r}]": plan for name, plan in self.encoders.items()}
        elif self.encoders is not None:
            plans["encoders"] = self.encoders
        for option, plan in plans.items():
            if not isinstance(plan, Plan):
                raise OptimusError(f"{option}= takes a Plan, such as Plan(pp=2), not {plan!r}.")
            if plan.ep > 1 and option != "llm":
                raise OptimusError(f"{option}={plan}: only the LLM's experts are divided. Leave ep out.")

    @property
    def preset(self) -> Preset:
        return PRESETS[self.schedule]

    def encoder_plans(self, names: list[str]) -> dict[str, Plan]:
        """The plans that were given, by encoder."""
        if not isinstance(self.encoders, Mapping):
            return {} if self.encoders is None else dict.fromkeys(names, self.encoders)
        for name in self.encoders:
            if name not in names:
                raise OptimusError(f"encoders= names {name!r}, but this model's encoders are {names}.")
        return dict(self.encoders)


@dataclass(frozen=True)
class Choice:
    """A placement with its schedule: the complete plan that a run follows.

    Attributes:
        reason: Why it was chosen, as a clause that follows "as".
        gathers: Whether every rank has the memory to borrow the whole model's weights for evaluation.
    """

    placement: Placement
    schedule: str
    reason: str = field(default="asked", compare=False)
    gathers: bool = field(default=True, compare=False)

    @property
    def preset(self) -> Preset:
        return PRESETS[self.schedule]

    @property
    def presets(self) -> list[Preset]:
        """Its own, and the alternatives that can run on this placement. ``first_stage`` needs whole encoders."""
        placement = self.placement
        if placement.grid.replica_size == 1:  # they are ways to fill bubbles
            return [self.preset]
        whole = all(len(placement.chunks[name]) == 1 for name in placement.encoders) and not placement.generators
        possible = (self.preset.encoders, Encoders.FIRST_STAGE)[: 1 + whole]
        return [self.preset, *(other for other in self.preset.alternatives if other.encoders in possible)]

    def count_microbatches(
        self,
        shapes: Mapping[str, ModuleShape],
        costs: CostModel,
        encoder: str,
        llm_tokens: float,
        tokens: float,
        most: float,
    ) -> int:
        """Into how many microbatches to divide an encoder call of ``tokens``, where the largest calls have ``most``.

        They are about as long as an LLM task: short enough to fit a bubble, and no less efficient. Except under
        ``dip``, the count never depends on measurements, so neither do the results of a rerun.
        """
        placement, grid = self.placement, self.placement.grid
        chunks, tp_size = placement.chunks[encoder], placement.tp_size(encoder)
        pipelines = grid.tp // tp_size * len(placement.stages(chunks[0]))
        if self.preset.encoders is Encoders.SEGMENTS and grid.pp > 1:
            return max(pipelines, ceil(tokens / max(1.0, costs.efficient_tokens(encoder, most))))
        llm, own = (shapes[name].work().forward for name in (LLM, encoder))
        if chunks[0].virtual_stage is not None or placement.balance_size == 1 or not (llm and own and llm_tokens):
            return pipelines
        # A shallow pipeline needs small microbatches to even out.
        parts = max(placement.balance_replicas, len(placement.chunks[LLM]))
        task = llm * llm_tokens / (parts * grid.tp) / (_SLICED if grid.tp > 1 else 1)
        return max(1, round(own * tokens / (len(chunks) * tp_size) / task))

    def plans(self) -> tuple[Plan, dict[str, Plan]]:
        """The ``llm=`` and ``encoders=`` that give this choice again."""
        placement, plans = self.placement, {}
        grid, counts = placement.grid, self._counts(LLM)
        rounds = len(counts) // grid.pp
        interleave = rounds if rounds > 1 and not placement.v_shape else None
        llm = Plan(pp=grid.pp, dp=grid.dp, layers=counts, interleave=interleave, v_shape=placement.v_shape)
        llm = with_stage_size(llm, grid.tp, placement.experts)
        for name in (*placement.encoders, *placement.generators):
            counts, tp_size, span = self._counts(name), placement.tp_size(name), placement.chunks[name][0].span
            if self.preset.encoders in (Encoders.CHAIN, Encoders.SEGMENTS):
                plans[name] = Plan(layers=counts)
            elif not self.preset.chained and (len(counts) * tp_size > 1 or span):
                copies = len(span) // len(counts) * grid.tp // tp_size * grid.dp if span else None
                plans[name] = Plan(pp=len(counts), tp=tp_size, dp=copies, layers=counts if len(counts) > 1 else None)
        return llm, plans

    def arguments(self) -> str:
        llm, plans = self.plans()
        return f"llm={llm}{f', encoders={plans!r}' if plans else ''}, schedule={self.schedule!r}"

    def _counts(self, module: str) -> tuple[int, ...]:
        """The module's layers at each virtual stage, or at each stage of its own pipeline."""
        chunks, stages = self.placement.chunks[module], self.placement.grid.pp
        if chunks[0].virtual_stage is None:
            return tuple(chunk.stop - chunk.start for chunk in chunks)
        sizes = {chunk.virtual_stage or 0: chunk.stop - chunk.start for chunk in chunks}
        virtual_stages = range(self.placement.virtual_stages)
        if self.preset.encoders is Encoders.SEGMENTS:  # a plan describes only the module's own rounds
            virtual_stages = range(min(sizes) // stages * stages, (max(sizes) // stages + 1) * stages)
        return tuple(sizes.get(virtual_stage, 0) for virtual_stage in virtual_stages)
