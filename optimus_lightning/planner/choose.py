"""Completes a request at set-up, before any data has been seen."""

from dataclasses import dataclass, replace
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
from optimus_lightning.schedule.contest import fastest
from optimus_lightning.schedule.graph import Graph

_MARGIN = 0.98  # a later candidate has to win clearly, as the workload is a guess


@dataclass(frozen=True)
class Choice:
    """A placement, the presets that compete for each step on it, and the ``schedule=`` that reproduces both."""

    placement: Placement
    presets: tuple[str, ...]
    schedule: str

    def arguments(self) -> str:
        """Strategy arguments that give this choice again."""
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
        return f"llm={llm}{f', encoders={plans!r}' if plans else ''}, schedule={self.schedule!r}"

    def _counts(self, module: str) -> tuple[int, ...]:
        """Under ``dip``, a plan describes only the module's own laps."""
        counts, stages = self.placement.counts(module), self.placement.grid.pp
        if self.schedule != "dip":
            return counts
        first, last = ((self.placement.chunks[module][index].position or 0) // stages for index in (0, -1))
        return counts[first * stages : (last + 1) * stages]


def choose(request: Request, shapes: Shapes, world: int, device: Device, least_devices: int = 1) -> Choice:
    """The placement that simulates fastest on a nominal step. ``least_devices`` is what the LLM's weights need."""
    plans = {LLM: request.llm, **request.encoder_plans([name for name in shapes if name != LLM])}
    grid = llm_grid(request.llm, world, shapes[LLM], least_devices)
    best: tuple[float, Choice] | None = None
    errors: list[OptimusError] = []
    baselines = ("balanced", "first_stage") if request.schedule == "auto" and request.memory_limit is None else ()
    for preset in (request.schedule, *baselines):
        for interleave, v_shape in _laps(request.llm, grid, preset):
            llm = replace(request.llm, v_shape=v_shape)
            try:
                placement = place(preset, grid, interleave, shapes, plans | {LLM: llm})
            except OptimusError as error:
                errors += [error] if llm == request.llm else []
                continue
            if best is not None and preset in baselines and len(placement.stages(*placement.chunks[LLM])) < grid.pp:
                continue  # only a guess says that the encoders can keep a whole stage busy
            presets = _rivals(placement) if preset == "auto" else (preset,)
            seconds = fastest(_nominal_step(placement, shapes, device), presets).seconds
            if best is None or seconds < best[0] * _MARGIN:
                best = seconds, Choice(placement, presets, preset)
    if best is None:
        raise errors[0]
    return best[1]


def _rivals(placement: Placement) -> tuple[str, ...]:
    """The first stage can take all encoder work only if it holds whole encoders."""
    whole = all(len(placement.chunks[name]) == 1 for name in placement.encoders) and not placement.generators
    return ("auto", "optimus", "phases", "first_stage")[: 3 + whole]


def _laps(plan: Plan, grid: Grid, preset: str) -> list[tuple[int, bool]]:
    """The positions a stage to try, each with whether they form a V."""
    if plan.layers is not None or plan.laps is not None:
        return [(plan.laps or len(plan.layers or ()) // grid.pp, plan.v_shape)]
    if preset in ("first_stage", "dip", "disttrain") or grid.pp == 1:
        return [(1, False)]
    # Interleaving keeps more activations than 1F1B. A V does not, and with split backwards it has hardly a bubble.
    return [(1, False), (2, True)] if preset == "auto" and grid.tp == 1 else [(1, False), (2, False), (4, False)]


def _nominal_step(placement: Placement, shapes: Shapes, device: Device) -> Graph:
    """Two microbatches a rank with uneven item counts, in which each encoder sees as many tokens as the LLM."""
    tokens, stages = device.typical_tokens, placement.grid.pp
    microbatches = []
    for index, count in zip(range(2 * stages), cycle((2, 6, 0, 8)), strict=False):
        pieces = []
        for name in placement.encoders if count else ():
            parts = min(count, piece_count(placement, shapes, name, tokens, count * tokens / 4))
            pieces += [Piece(name, part, part + 1, count * tokens / 4 / parts) for part in range(parts)]
        generated = tuple(Piece(name, 0, 1, tokens, True) for name in placement.generators)
        microbatches.append(Microbatch(index % stages, tokens, tuple(pieces), generated))
    return Graph(placement, microbatches, Costs(shapes, placement, device))
