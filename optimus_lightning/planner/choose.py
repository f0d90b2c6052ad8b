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
from optimus_lightning.planner.request import Request
from optimus_lightning.schedule.graph import Graph
from optimus_lightning.schedule.policies import fastest

_USUAL_DEPTH = 8  # deeper pipelines are picked only when the weights need them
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
        llm = Plan(pp=placement.grid.pp, dp=placement.grid.dp, layers=placement.counts(LLM), interleave=interleave)
        cuts = {name: Plan(layers=placement.counts(name)) for name in placement.encoders}
        encoders = f", encoders={cuts!r}" if self.schedule == "balanced" and cuts else ""
        return f"llm={llm}{encoders}, schedule={self.schedule!r}"


def choose(request: Request, shapes: Shapes, world: int, device: Device, least_stages: int = 1) -> Choice:
    """The placement that simulates fastest on a nominal step. ``least_stages`` is what the LLM's weights need."""
    plans = {LLM: request.llm, **request.encoder_plans([name for name in shapes if name != LLM])}
    grid = _grid(request.llm, world, len(shapes[LLM].layers), least_stages)
    best: tuple[float, Choice] | None = None
    errors: list[OptimusError] = []
    for preset in ("optimus", "balanced", "first_stage") if request.schedule == "auto" else (request.schedule,):
        free = request.schedule == "auto" and preset == "optimus"
        presets = ("optimus", "phases", "first_stage") if free else (preset,)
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
            seconds = fastest(_nominal_step(placement, shapes, device), presets).seconds
            if best is None or seconds < best[0] * _MARGIN:
                best = seconds, Choice(placement, presets, "auto" if free else preset)
    if best is None:
        raise errors[0]
    return best[1]


def _grid(plan: Plan, world: int, layers: int, least_stages: int) -> Grid:
    depths = [pp for pp in range(1, world + 1) if world % pp == 0]
    fitting = [pp for pp in depths if plan.pp in (None, pp) and plan.dp in (None, world // pp)]
    if not fitting:
        raise OptimusError(
            f"llm={plan} does not fit {world} devices: pp x dp must equal {world}. "
            f"Use a pp from {depths}, or change Trainer(devices=)."
        )
    if plan.layers is not None:
        count = len(plan.layers)
        fitting = [pp for pp in fitting if count % pp == 0 and plan.interleave in (None, count // pp)]
        if not fitting:
            raise OptimusError(f"llm={plan}: layers= needs pp x interleave entries, and has {count}.")
        pp = fitting[-1]
    else:
        possible = [pp for pp in fitting if pp * (plan.interleave or 1) <= layers] or fitting[:1]
        usual = max((pp for pp in possible if pp <= _USUAL_DEPTH), default=possible[0])
        pp = min((pp for pp in possible if pp >= max(usual, least_stages)), default=possible[-1])
    return Grid(pp, world // pp)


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
