"""Lists the plans that a schedule could have, the usual ones first."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import product
from math import gcd, inf
from typing import NamedTuple

from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.choice import Choice
from optimus_lightning.planner.cuts import most_segments, partition, place
from optimus_lightning.planner.grids import legal_plans, legal_tp_sizes, llm_grids, with_stage_size
from optimus_lightning.planner.job import Fixed, Job
from optimus_lightning.planner.layer_costs import LayerCosts, WeightCosts
from optimus_lightning.planner.plan import Plan
from optimus_lightning.schedule.placement import LLM, Grid
from optimus_lightning.schedule.preset import Encoders
from optimus_lightning.schedule.presets import PRESETS

_MICROBATCH_SIZES = (1, 2, 4, 8, 16)
_MOST_ROUNDS, _SETUP_ROUNDS = 12, 4  # of interleaving
_SETUP_SEGMENTS = 2  # of the LLM. More lose to their messages if rows are shorter than set-up guesses
_ENCODER_PLANS = 3  # of each encoder on each grid, beside its leanest


class Candidate(NamedTuple):
    """A point of the search space. ``plans`` lacks the modules that take the schedule's default."""

    schedule: str
    grid: Grid
    interleave: int
    microbatch_size: int
    plans: Mapping[str, Plan]

    def choice(self, job: Job) -> Choice:
        return Choice(place(self.schedule, self.grid, self.interleave, job.loaded, self.plans), self.schedule)


def grids(job: Job, fixed: Fixed, schedule: str) -> list[Grid]:
    """The grids to search. Those with ``pp=1`` are left out where the schedule needs a pipeline and can have one."""
    shape, found = job.shapes[LLM], []
    per_node = job.cluster.devices_per_node
    tp_sizes = legal_tp_sizes(shape, job.devices if job.devices <= per_node else gcd(job.devices, per_node))
    searched = fixed.free_tp and not any(shape.follows for shape in job.shapes.values())
    for tp in tp_sizes if searched else ():
        with suppress(OptimusError):
            found += llm_grids(with_stage_size(fixed.llm, tp, shape.mixture is not None), job.devices, shape)
    found = found or llm_grids(fixed.llm, job.devices, shape)
    deep = [grid for grid in found if grid.pp > 1]
    return deep if deep and (fixed.at_setup or PRESETS[schedule].needs_pipeline) else found


def candidates(job: Job, fixed: Fixed, schedule: str, grid: Grid) -> Iterator[Candidate]:
    sizes = [size for size in _MICROBATCH_SIZES if job.batch // grid.dp % size == 0]
    options = {name: _encoder_plans(job, fixed, schedule, grid, name) for name in job.shapes if name != LLM}
    sizes_to_try = [fixed.microbatch_size] if fixed.microbatch_size else sizes
    llms = _llm_plans(job, fixed, schedule, grid)
    for size, (interleave, llm), plans in product(sizes_to_try, llms, product(*options.values())):
        given = {name: plan for name, plan in zip(options, plans, strict=True) if plan is not None}
        yield Candidate(schedule, grid, interleave, size, {LLM: llm, **given})


def _llm_plans(job: Job, fixed: Fixed, schedule: str, grid: Grid) -> Iterator[tuple[int, Plan]]:
    preset, plan, layers = PRESETS[schedule], fixed.llm, len(job.shapes[LLM].layers)
    if plan.layers is not None or plan.rounds is not None:
        yield plan.rounds or len(plan.layers or ()) // grid.pp, plan
        return
    if preset.encoders is Encoders.SEGMENTS:
        most = min(most_segments(layers, grid.pp), _segments(job), _SETUP_SEGMENTS if fixed.at_setup else layers)
        yield from ((rounds, replace(plan, interleave=rounds)) for rounds in range(max(1, most), 0, -1))
        return
    # Interleaving keeps more activations than 1F1B. A V does not, and with split backwards it has hardly a bubble.
    fits_v = grid.tp == 1 and (preset.v_shape_from or inf) <= grid.pp <= layers // 2
    v_shapes = [(2, replace(plan, v_shape=True))] if fits_v else []
    yield from [*v_shapes, (1, plan)] if preset.splits_backward else [(1, plan), *v_shapes]
    if preset.encoders is Encoders.FIRST_STAGE and not fixed.at_setup and 1 < grid.pp <= layers:
        yield 1, replace(plan, layers=_behind_the_encoders(job, grid.pp))
    splits = preset.splits_backward and grid.tp == 1 and not job.recompute
    if splits or not preset.interleaves or grid.pp == 1:
        return
    if preset.encoders is Encoders.CHAIN:
        layers = sum(len(shape.layers) for shape in job.shapes.values())
    for rounds in range(2, min(_SETUP_ROUNDS if fixed.at_setup else _MOST_ROUNDS, layers // grid.pp) + 1):
        if rounds in (2, 4) or layers % (rounds * grid.pp) == 0:
            yield rounds, plan


def _segments(job: Job) -> int:
    """DIP's rule: how often the shortest microbatch of any module, which is one item, fits into the LLM's."""
    sizes = ((name, tokens) for size in job.mix.samples for name, tokens in size.item_tokens.items() if tokens)
    decoding = job.attending[LLM].flops * job.mean_tokens[LLM]
    items = (job.attending[name].flops * tokens for name, tokens in sizes if name in job.shapes)
    return int(decoding / min(filter(None, items), default=decoding or 1.0) + 1e-9)


def _behind_the_encoders(job: Job, stages: int) -> tuple[int, ...]:
    """The cut that leaves the first stage as much less of the LLM as its encoders take."""
    encoders = sum(shape.flops for name, shape in job.loaded.items() if name != LLM and not shape.follows)
    first, *rest = partition([encoders, *map(sum, job.loaded[LLM].layers)], stages)
    return (first - 1, *rest)


def _encoder_plans(job: Job, fixed: Fixed, schedule: str, grid: Grid, name: str) -> list[Plan | None]:
    """The few that cost a rank the fewest seconds, and the one that costs it the fewest bytes."""
    if name in fixed.encoders or PRESETS[schedule].chained or fixed.whole_encoders:
        return [fixed.encoders.get(name)]
    legal = [Plan(pp=plan.pp, tp=plan.tp) for plan in legal_plans(grid, job.shapes[name])]
    everywhere = PRESETS[schedule].encoders is Encoders.EVERY_STAGE
    legal = [plan for plan in legal if everywhere or plan.pp == 1 or (plan.pp or 1) < grid.pp // 2]

    def seconds(plan: Plan) -> float:
        costs, parts = LayerCosts(job, name, plan.tp), plan.pp or 1
        weights = WeightCosts.of(job, costs.size, plan.tp * parts, job.devices // (plan.tp * parts))
        work = costs.round_trip(job.mean_tokens[name]) + (parts - 1) * costs.overhead
        too_large = weights.size > job.cluster.usable_bytes / 2
        return weights.gather + weights.reduce + work * plan.tp * job.batch / job.devices + 1e9 * too_large

    best = {*sorted(legal, key=seconds)[:_ENCODER_PLANS], legal[-1]}
    return [plan for plan in legal if plan in best]
