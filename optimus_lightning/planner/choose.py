"""Completes a request at set-up, before any data has been seen."""

from dataclasses import dataclass
from itertools import cycle

from optimus_lightning.plan.costs import Costs, Device
from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.plan.grid import Grid
from optimus_lightning.plan.placement import LLM, Placement
from optimus_lightning.plan.plan import Plan
from optimus_lightning.plan.workload import Microbatch, Piece, piece_count
from optimus_lightning.planner.cuts import Shapes, place
from optimus_lightning.planner.degrees import llm_grid
from optimus_lightning.planner.request import Request
from optimus_lightning.schedule.graph import Graph
from optimus_lightning.schedule.policies import fastest

_MARGIN = 0.98  # a later candidate has to win clearly, as the workload is a guess


@dataclass(frozen=True)
class Choice:
    """A placement, the presets that compete for each step on it, and the ``schedule=`` that reproduces both."""

    placement: Placement
    presets: tuple[str, ...]
    schedule: str

    def arguments(self) -> str:
        """Strategy arguments that give this choice again."""
        placement = self.placement
        interleave = placement.interleave if placement.interleave > 1 else None
        grid, plans = placement.grid, {}
        llm = Plan(pp=grid.pp, tp=grid.tp, dp=grid.dp, layers=placement.counts(LLM), interleave=interleave)
        for name in placement.encoders:
            counts, width = placement.counts(name), placement.width(name)
            if self.schedule == "balanced":
                plans[name] = Plan(layers=counts)
            elif self.schedule != "first_stage" and len(counts) * width > 1:
                plans[name] = Plan(pp=len(counts), tp=width, layers=counts if len(counts) > 1 else None)
        return f"llm={llm}{f', encoders={plans!r}' if plans else ''}, schedule={self.schedule!r}"


def choose(request: Request, shapes: Shapes, world: int, device: Device, least_devices: int = 1) -> Choice:
    """The placement that simulates fastest on a nominal step. ``least_devices`` is what the LLM's weights need."""
    plans = {LLM: request.llm, **request.encoder_plans([name for name in shapes if name != LLM])}
    grid = llm_grid(request.llm, world, shapes[LLM], least_devices)
    best: tuple[float, Choice] | None = None
    errors: list[OptimusError] = []
    for preset in ("optimus", "balanced", "first_stage") if request.schedule == "auto" else (request.schedule,):
        free = request.schedule == "auto" and preset == "optimus"
        for interleave in _interleaves(request.llm, grid, preset):
            try:
                placement = place(preset, grid, interleave, shapes, plans)
            except OptimusError as error:
                errors.append(error)
                continue
            if (
                best is not None
                and preset != request.schedule
                and len(placement.stages(*placement.chunks[LLM])) < grid.pp
            ):
                continue  # only a guess says that the encoders can keep a whole stage busy
            presets = _rivals(placement) if free else (preset,)
            seconds = fastest(_nominal_step(placement, shapes, device), presets).seconds
            if best is None or seconds < best[0] * _MARGIN:
                best = seconds, Choice(placement, presets, "auto" if free else preset)
    if best is None:
        raise errors[0]
    return best[1]


def _rivals(placement: Placement) -> tuple[str, ...]:
    """The first stage can take all encoder work only if it holds whole encoders."""
    whole = all(len(placement.chunks[name]) == 1 for name in placement.encoders)
    return ("optimus", "phases", "first_stage") if whole else ("optimus", "phases")


def _interleaves(plan: Plan, grid: Grid, preset: str) -> tuple[int, ...]:
    if plan.layers is not None:
        return (len(plan.layers) // grid.pp,)
    if plan.interleave is not None:
        return (plan.interleave,)
    return (1,) if preset == "first_stage" or grid.pp == 1 else (1, 2, 4)


def _nominal_step(placement: Placement, shapes: Shapes, device: Device) -> Graph:
    """Two microbatches a rank with uneven item counts, in which each encoder sees as many tokens as the LLM."""
    tokens, stages = device.typical_tokens, placement.grid.pp
    microbatches = []
    for index, count in zip(range(2 * stages), cycle((2, 6, 0, 8)), strict=False):
        pieces = []
        for name in placement.encoders if count else ():
            parts = min(count, piece_count(placement, shapes, name, tokens, count * tokens / 4))
            pieces += [Piece(name, part, part + 1, count * tokens / 4 / parts) for part in range(parts)]
        microbatches.append(Microbatch(index % stages, tokens, tuple(pieces)))
    return Graph(placement, microbatches, Costs(shapes, placement, device))
