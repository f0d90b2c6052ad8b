"""A complete plan: where the layers live, and which policies compete for each step."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil

from optimus_lightning.plan.costs import Costs
from optimus_lightning.plan.placement import LLM, Placement
from optimus_lightning.plan.plan import Plan
from optimus_lightning.plan.workload import ModuleShape, piece_count


@dataclass(frozen=True)
class Choice:
    placement: Placement
    schedule: str

    @property
    def presets(self) -> tuple[str, ...]:
        """The first stage can take all encoder work only if it holds whole encoders."""
        placement = self.placement
        whole = all(len(placement.chunks[name]) == 1 for name in placement.encoders) and not placement.generators
        return (
            ("auto", "optimus", "phases", "first_stage")[: 3 + whole] if self.schedule == "auto" else (self.schedule,)
        )

    def pieces(
        self,
        shapes: Mapping[str, ModuleShape],
        costs: Costs,
        encoder: str,
        llm_tokens: float,
        tokens: float,
        most: float,
    ) -> int:
        """Into how many pieces to divide an encoder call of ``tokens``, where the largest calls have ``most``."""
        count = piece_count(self.placement, shapes, encoder, llm_tokens, tokens)
        if self.schedule != "dip" or self.placement.grid.pp == 1:
            return count
        return max(count, ceil(tokens / max(1.0, costs.efficient_tokens(encoder, most))))

    def plans(self) -> tuple[Plan, dict[str, Plan]]:
        """The ``llm=`` and ``encoders=`` that give this choice again."""
        placement, plans = self.placement, {}
        grid, counts = placement.grid, self._counts(LLM)
        laps = len(counts) // grid.pp
        interleave = laps if laps > 1 and not placement.v_shape else None
        llm = Plan(pp=grid.pp, tp=grid.tp, dp=grid.dp, layers=counts, interleave=interleave, v_shape=placement.v_shape)
        for name in (*placement.encoders, *placement.generators):
            counts, width, span = self._counts(name), placement.width(name), placement.chunks[name][0].span
            if self.schedule in ("balanced", "dip"):
                plans[name] = Plan(layers=counts)
            elif self.schedule != "first_stage" and (len(counts) * width > 1 or span):
                copies = len(span) // len(counts) * grid.tp // width * grid.dp if span else None
                plans[name] = Plan(pp=len(counts), tp=width, dp=copies, layers=counts if len(counts) > 1 else None)
        return llm, plans

    def arguments(self) -> str:
        llm, plans = self.plans()
        return f"llm={llm}{f', encoders={plans!r}' if plans else ''}, schedule={self.schedule!r}"

    def _counts(self, module: str) -> tuple[int, ...]:
        """Under ``dip``, a plan describes only the module's own laps."""
        counts, stages = self.placement.counts(module), self.placement.grid.pp
        if self.schedule != "dip":
            return counts
        first, last = ((self.placement.chunks[module][index].position or 0) // stages for index in (0, -1))
        return counts[first * stages : (last + 1) * stages]
