"""Completes a request at set-up, before any data has been seen."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from math import inf

from optimus_lightning.plan.cluster import Cluster
from optimus_lightning.plan.costs import Device
from optimus_lightning.plan.grid import Grid
from optimus_lightning.plan.placement import LLM
from optimus_lightning.plan.plan import Plan
from optimus_lightning.plan.profile import Profile
from optimus_lightning.plan.workload import ModuleShape
from optimus_lightning.planner.choice import Choice, Request
from optimus_lightning.planner.job import Fixed, Job, nominal_mix
from optimus_lightning.planner.prices import Prices
from optimus_lightning.planner.search import GIB, search
from optimus_lightning.planner.trial import Trial

_MARGIN = 0.98  # a later candidate has to win clearly, as the workload is a guess
_BASELINE_MARGIN = 0.8  # its cut suits only the guessed share of encoder work, and cannot follow another
_MEMORY = 1.03  # real batches and the encoders' copies add to that, up to the 12% which the Optimus paper reports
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
) -> Choice:
    """The pipeline that simulates fastest on a nominal step.

    Encoders stay whole if that fits. If nothing seems to, the leanest plan is tried anyway, as the sizes are a guess.
    """
    cluster = cluster or Cluster.around(device, world, None)
    given = request.encoder_plans([name for name in shapes if name != LLM])
    fixed = Fixed(llm=request.llm or Plan(), free_tp=request.llm is None, encoders=given, microbatch_size=1)
    fixed = replace(fixed, flat=False, uneven=False, thrifty=False, most_laps=4)
    job = Job(
        shapes=shapes,
        mix=nominal_mix(shapes, device.typical_tokens),
        batch=_MICROBATCHES * world,
        devices=world,
        cluster=cluster,
        profile=Profile.analytic(cluster, precision, shapes),
        recompute=recompute,
        most_steps=1,
    )
    trials, least = _trials(job, replace(fixed, whole_encoders=True), request)
    while not trials:
        trials, least = _trials(job, fixed, request)
        roomier = job.cluster.memory_gib * max(1.0, least / job.cluster.usable_bytes) * 1.02
        job = replace(job, cluster=replace(cluster, memory_gib=roomier))
    best = _best(trials, request.schedule)
    if best.peak_bytes > cluster.usable_bytes and request.memory_limit is None:
        warnings.warn(
            f"With {device.typical_tokens} tokens a microbatch, even the leanest plan would need "
            f"{best.peak_bytes / GIB:.0f} GiB on a device of {cluster.memory_gib:.0f}. llm='auto' allows tensor "
            "parallelism, memory_limit= recomputes, Layout(first=, last=) keeps the embedding and the head on one "
            "stage, and `optimus plan` lists what else would fit.",
            stacklevel=1,
        )
    return best.choice


def _best(trials: list[Trial], schedule: str) -> Trial:
    """Of each grid, the first trial is the simplest, and interleaving may take only a little more memory."""
    best, simplest = trials[0], dict[Grid, Trial]()
    for trial in trials:
        placement = trial.choice.placement
        lean = trial.peak_bytes <= _MEMORY * simplest.setdefault(placement.grid, trial).peak_bytes or placement.v_shape
        margin = _BASELINE_MARGIN if best.choice.schedule == schedule != trial.choice.schedule else _MARGIN
        best = trial if lean and trial.seconds < best.seconds * margin else best
    return best


def _trials(job: Job, fixed: Fixed, request: Request) -> tuple[list[Trial], float]:
    """Those that fit, and the bytes that the leanest needs. ``auto`` may settle on a baseline's placement."""
    prices = Prices(job)
    found = [own := search(prices, fixed, request.schedule, _EFFORT)]
    if request.schedule == "auto" and request.memory_limit is None and len(job.shapes) > 1:
        found += [search(prices, fixed, name, _EFFORT // 4) for name in ("balanced", "first_stage")]
    trials = list(own.trials)
    for trial in (trial for other in found[1:] for trial in other.trials):
        placement = trial.choice.placement
        # Only a guess says that the encoders can keep a whole stage busy.
        if not own.trials or len(placement.stages(*placement.chunks[LLM])) == placement.grid.pp:
            trials.append(trial)
    if (least := min(each.least_bytes for each in found)) == inf:
        assert own.error is not None
        raise own.error
    return trials, least
