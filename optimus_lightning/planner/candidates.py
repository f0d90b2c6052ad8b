"""Lists the plans that a schedule could have, the usual ones first."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import product
from math import gcd
from typing import NamedTuple

from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.plan.grid import Grid
from optimus_lightning.plan.partition import partition
from optimus_lightning.plan.placement import LLM
from optimus_lightning.plan.plan import Plan
from optimus_lightning.planner.choice import Choice
from optimus_lightning.planner.cuts import place
from optimus_lightning.planner.degrees import legal_plans, legal_widths, llm_grids
from optimus_lightning.planner.job import Fixed, Job
from optimus_lightning.planner.prices import Prices

CHAINED = ("first_stage", "balanced", "dip")  # their encoders have no grid of their own
_MICROBATCH_SIZES = (1, 2, 4, 8, 16)
_ENCODER_PLANS = 3  # of each encoder on each grid, beside its leanest


class Candidate(NamedTuple):
    """``plans`` has the LLM's, and those of the modules that do not take the schedule's default."""

    schedule: str
    grid: Grid
    interleave: int
    microbatch_size: int
    plans: Mapping[str, Plan]

    def choice(self, job: Job) -> Choice:
        return Choice(place(self.schedule, self.grid, self.interleave, job.loaded, self.plans), self.schedule)


def grids(job: Job, fixed: Fixed, schedule: str) -> list[Grid]:
    """A schedule is a pipeline, unless no deeper grid is possible."""
    shape, found = job.shapes[LLM], []
    per_node = job.cluster.devices_per_node
    widths = legal_widths(shape, job.devices if job.devices <= per_node else gcd(job.devices, per_node))
    searched = fixed.free_tp and not any(shape.follows for shape in job.shapes.values())
    for tp in widths if searched else ():
        with suppress(OptimusError):
            found += llm_grids(replace(fixed.llm, tp=tp), job.devices, shape)
    found = found or llm_grids(fixed.llm, job.devices, shape)
    deep = [grid for grid in found if grid.pp > 1]
    return found if not deep or (fixed.flat and schedule == "auto") else deep


def candidates(prices: Prices, fixed: Fixed, schedule: str, grid: Grid) -> Iterator[Candidate]:
    job, share = prices.job, prices.job.batch // grid.dp
    sizes = [size for size in _MICROBATCH_SIZES if share % size == 0]
    options = {name: _encoder_plans(prices, fixed, schedule, grid, name) for name in job.shapes if name != LLM}
    for size, (interleave, llm), plans in product(
        [fixed.microbatch_size] if fixed.microbatch_size else sizes,
        list(_llm_plans(job, fixed, schedule, grid)),
        list(product(*options.values())),
    ):
        given = {name: plan for name, plan in zip(options, plans, strict=True) if plan is not None}
        yield Candidate(schedule, grid, interleave, size, {LLM: llm, **given})


def _llm_plans(job: Job, fixed: Fixed, schedule: str, grid: Grid) -> Iterator[tuple[int, Plan]]:
    plan, layers = fixed.llm, len(job.shapes[LLM].layers)
    if plan.layers is not None or plan.laps is not None:
        yield plan.laps or len(plan.layers or ()) // grid.pp, plan
        return
    # Interleaving keeps more activations than 1F1B. A V does not, and with split backwards it has hardly a bubble.
    v_shapes = [(2, replace(plan, v_shape=True))] * (grid.tp == 1 < grid.pp <= layers // 2)
    if schedule == "auto":
        yield from v_shapes
    yield 1, plan
    if schedule == "optimus" and grid.pp > 2:  # of two stages, the one with both ends takes a tenth more memory
        yield from v_shapes
    if schedule == "first_stage" and fixed.uneven and 1 < grid.pp <= layers:
        yield 1, replace(plan, layers=_behind_the_encoders(job, grid.pp))
    splits = schedule == "auto" and grid.tp == 1 and not job.recompute
    if splits or schedule in ("first_stage", "dip", "disttrain") or grid.pp == 1:
        return
    if schedule == "balanced":
        layers = sum(len(shape.layers) for shape in job.shapes.values())
    for laps in range(2, min(fixed.most_laps, layers // grid.pp) + 1):
        if laps in (2, 4) or layers % (laps * grid.pp) == 0:
            yield laps, plan


def _behind_the_encoders(job: Job, stages: int) -> tuple[int, ...]:
    """The cut that leaves the first stage as much less of the LLM as its encoders take."""
    encoders = sum(sum(shape.work(0, None)) for name, shape in job.loaded.items() if name != LLM and not shape.follows)
    first, *rest = partition([encoders, *map(sum, job.loaded[LLM].layers)], stages)
    return (first - 1, *rest)


def _encoder_plans(prices: Prices, fixed: Fixed, schedule: str, grid: Grid, name: str) -> list[Plan | None]:
    """The few that cost a rank the fewest seconds, and the one that costs it the fewest bytes."""
    job = prices.job
    if name in fixed.encoders or schedule in CHAINED or fixed.whole_encoders:
        return [fixed.encoders.get(name)]
    legal = [Plan(pp=plan.pp, tp=plan.tp) for plan in legal_plans(grid, job.shapes[name])]
    legal = [plan for plan in legal if schedule != "disttrain" or plan.pp == 1 or (plan.pp or 1) < grid.pp // 2]

    def seconds(plan: Plan) -> float:
        run, parts = prices.whole(name, plan.tp), plan.pp or 1
        state = prices.state(prices.bulk(run), plan.tp * parts, job.devices // (plan.tp * parts))
        work = prices.round_trip(run, job.mean_tokens[name]) + (parts - 1) * prices.overhead(name)
        too_large = state.size > job.cluster.usable_bytes / 2
        return state.gather + state.reduce + work * plan.tp * job.batch / job.devices + 1e9 * too_large

    best = {*sorted(legal, key=seconds)[:_ENCODER_PLANS], legal[-1]}
    return [plan for plan in legal if plan in best]
