"""Completes a request at set-up, from a few batches or from a guess."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import inf

from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.candidates import Candidate
from optimus_lightning.planner.choice import Choice, Request
from optimus_lightning.planner.closed_form import estimate_roughly
from optimus_lightning.planner.cluster import GIB, Cluster
from optimus_lightning.planner.costs import Device
from optimus_lightning.planner.grids import llm_grids, with_stage_size
from optimus_lightning.planner.job import Fixed, Job, nominal_mix
from optimus_lightning.planner.mix import Mix, Size
from optimus_lightning.planner.plan import Plan
from optimus_lightning.planner.profile import Profile
from optimus_lightning.planner.search import search
from optimus_lightning.planner.trial import Trial, play
from optimus_lightning.planner.workload import ModuleShape
from optimus_lightning.schedule.placement import LLM, Grid

_MARGIN = 0.98  # a later candidate has to win clearly, as the workload is a guess
_BASELINE_MARGIN = 0.8  # its cut suits only the guessed share of encoder work, and cannot follow another
_MEMORY = 1.03  # real batches and the encoders' copies add to that, up to the 12% which the Optimus paper reports
_GATHERING = 1.05  # times the best step, which a plan may take if it leaves memory to evaluate the whole model
_WORTH_SAYING = 1.3  # how much faster a pipeline that was not chosen has to be
_MICROBATCHES = 2  # of each rank
_EFFORT = 1000


def choose(
    request: Request,
    shapes: Mapping[str, ModuleShape],
    world: int,
    device: Device,
    cluster: Cluster | None = None,
    precision: str = "32-true",
    recompute: bool = False,
    batches: Sequence[Sequence[Size]] = (),
) -> Choice:
    """No pipeline, if the request allows that and the model fits. Otherwise the fastest one.

    It plans for the rows of some ``batches``, or else for single rows of a typical length.

    Only a rank that holds the whole model can run everything that DDP runs, so that comes before speed.
    """
    cluster = cluster or Cluster.around(device, world, None)
    given = request.encoder_plans([name for name in shapes if name != LLM])
    fixed = Fixed(llm=request.llm or Plan(), free_tp=request.llm is None, encoders=given, microbatch_size=1)
    fixed = replace(fixed, at_setup=True, may_recompute=False)
    rows = [_of_model(row, shapes) for batch in batches for row in batch]
    job = Job(
        shapes=shapes,
        mix=Mix.of(rows) if rows else nominal_mix(shapes, device.typical_tokens),
        batch=_MICROBATCHES * world,
        devices=world,
        cluster=cluster,
        profile=Profile.analytic(cluster, precision, shapes),
        recompute=recompute,
        shard_optimizer=request.shard_optimizer,
        most_steps=1,
    )
    reason, usable = "asked", cluster.usable_bytes
    if flat := _without_pipeline(_largest_batch(job, batches), fixed, request):
        choice, needed = flat
        tp = choice.placement.grid.tp
        subject = (
            "the whole model"
            if tp == 1
            else f"a share of the model at {'ep' if choice.placement.experts else 'tp'}={tp}"
        )
        if needed <= usable:
            if fixed.llm.pp is None:
                reason = f"{subject} fits on each device ({needed / GIB:.1f} of {usable / GIB:.1f} GiB)"
                reason += _faster_pipeline(job, fixed, request, choice)
            return replace(choice, reason=reason, gathers=tp == 1 or _gathers(job, play(job, choice, 1)))
        if fixed.llm.pp is None:
            reason = f"{subject} would need {needed / GIB:.1f} of a device's {usable / GIB:.1f} GiB"
    best = _fastest(job, fixed, request)
    if best.peak_bytes > usable and request.memory_limit is None:
        warnings.warn(
            f"With {job.mean_tokens[LLM]:.0f} tokens a microbatch, even the leanest plan would need "
            f"{best.peak_bytes / GIB:.0f} GiB on a device of {cluster.memory_gib:.0f}. llm='auto' allows tensor "
            "parallelism, memory_limit= recomputes, Layout(first=, last=) keeps the embedding and the head on one "
            "stage, and `optimus plan` lists what else would fit.",
            stacklevel=1,
        )
    return replace(best.choice, reason=reason, gathers=_gathers(job, best))


def _of_model(size: Size, shapes: Mapping[str, ModuleShape]) -> Size:
    return replace(size, items={name: count for name, count in size.items.items() if name in shapes})


def _largest_batch(job: Job, batches: Sequence[Sequence[Size]]) -> Job:
    """Without a pipeline, a rank keeps one whole batch at a time. So the largest stands for the data, as one row."""
    if not any(batches):
        return job
    rows = max(batches, key=lambda batch: sum(row.tokens for row in batch))
    totals = {name: sum(row.encoder_tokens(name) for row in rows) for name in job.shapes if name != LLM}
    totals = {name: tokens for name, tokens in totals.items() if tokens}
    return replace(job, mix=Mix((Size(sum(row.tokens for row in rows), dict.fromkeys(totals, 1), totals),)))


def _without_pipeline(job: Job, fixed: Fixed, request: Request) -> tuple[Choice, float] | None:
    """The choice with pp=1 and the bytes that it needs on a rank, unless the request asks for a pipeline."""
    plan = fixed.llm
    asked = request.preset.needs_pipeline or (request.pipeline and plan.pp is None)
    if asked or plan.rounds is not None or len(plan.layers or ()) > 1:
        return None
    grid = llm_grids(plan, job.devices, job.shapes[LLM])[-1]
    if grid.pp > 1:
        return None
    candidate = Candidate(request.schedule, grid, 1, 1, {LLM: plan, **fixed.encoders})
    try:
        choice = candidate.choice(job)
    except OptimusError:  # an encoder's plan needs stages. If it is wrong on every grid, the search says so
        return None
    estimate = estimate_roughly(job, candidate, may_recompute=False)
    return choice, min(estimate.peak, estimate.resident + (request.memory_limit or inf))


def _faster_pipeline(job: Job, fixed: Fixed, request: Request, choice: Choice) -> str:
    """A remark on a pipeline that would be much faster, as it sends less between the nodes."""
    if job.devices <= job.cluster.devices_per_node:
        return ""
    flat = play(job, choice, 1)
    if (1 - sum(flat.bubbles().values())) * _WORTH_SAYING >= 1:  # a pipeline can win only the idle time
        return ""
    trials = search(job, replace(fixed, whole_encoders=True), request.schedule, _EFFORT).trials
    if not trials or (gain := flat.seconds / (best := _best(trials, request.schedule)).seconds) <= _WORTH_SAYING:
        return ""
    placement = best.choice.placement
    plan = with_stage_size(Plan(pp=placement.grid.pp), placement.grid.tp, placement.experts)
    return f", although llm={plan} simulates {gain:.1f}x as fast across these nodes"


def _fastest(job: Job, fixed: Fixed, request: Request) -> Trial:
    """The best pipeline, with whole encoders if they fit. If nothing seems to fit, the leanest: sizes are a guess."""
    larger = job
    trials, least = _trials(job, replace(fixed, whole_encoders=True), request)
    while not trials:
        trials, least = _trials(larger, fixed, request)
        memory = larger.cluster.memory_gib * max(1.0, least / larger.cluster.usable_bytes) * 1.02
        larger = replace(job, cluster=replace(job.cluster, memory_gib=memory))
    best = _best(trials, request.schedule)
    close = (t for t in trials if t.choice.schedule == best.choice.schedule and t.seconds <= best.seconds * _GATHERING)
    gathering = [trial for trial in close if _gathers(job, trial)]
    return _best(gathering, request.schedule) if gathering and not _gathers(job, best) else best


def _gathers(job: Job, trial: Trial) -> bool:
    """Whether each rank has memory for the weights that it lacks. What is resident includes a microbatch's logits."""
    placement = trial.choice.placement
    for stage, resident in enumerate(trial.estimate.resident):
        chunks = ((costs, placement.chunks[name][index]) for (name, index), costs in trial.estimate.chunks.items())
        lacking = sum(c.size.parameters for c, chunk in chunks if c.tp_size > 1 or not placement.holds(stage, chunk))
        if lacking and resident + lacking * job.precision.weight > job.cluster.usable_bytes:
            return False
    return True


def _best(trials: list[Trial], schedule: str) -> Trial:
    """The clearly fastest trial. It may take only a little more memory than its grid's first, the simplest."""
    best, simplest = trials[0], dict[Grid, Trial]()
    for trial in trials:
        placement = trial.choice.placement
        lean = trial.peak_bytes <= _MEMORY * simplest.setdefault(placement.grid, trial).peak_bytes or placement.v_shape
        margin = _BASELINE_MARGIN if best.choice.schedule == schedule != trial.choice.schedule else _MARGIN
        best = trial if lean and trial.seconds < best.seconds * margin else best
    return best


def _trials(job: Job, fixed: Fixed, request: Request) -> tuple[list[Trial], float]:
    """The trials that fit, and the bytes that the leanest needs. ``auto`` may settle on a baseline's placement."""
    own = search(job, fixed, request.schedule, _EFFORT)
    trials, least = list(own.trials), own.least_bytes
    for preset in request.preset.alternatives if request.memory_limit is None and len(job.shapes) > 1 else ():
        if preset.chained:
            other = search(job, fixed, preset.name, _EFFORT // 4)
            least = min(least, other.least_bytes)
            for trial in other.trials:
                placement = trial.choice.placement
                # Only a guess says that the encoders can keep a whole stage busy.
                if not own.trials or len(placement.stages(*placement.chunks[LLM])) == placement.grid.pp:
                    trials.append(trial)
    if least == inf:
        assert own.error is not None
        raise own.error
    return trials, least
