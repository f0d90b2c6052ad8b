"""Completes a request at set-up, before any data has been seen."""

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
from optimus_lightning.planner.choice import Choice
from optimus_lightning.planner.job import Fixed, Job, nominal_mix
from optimus_lightning.planner.prices import Prices
from optimus_lightning.planner.request import Request
from optimus_lightning.planner.search import search
from optimus_lightning.planner.trial import Trial

_MARGIN = 0.98  # a later candidate has to win clearly, as the workload is a guess
_BASELINE_MARGIN = 0.8  # its cut suits only the guessed share of encoder work, and cannot follow another
_MEMORY = 1.08  # with the encoders' copies, that is about the 12% over the baselines which the Optimus paper reports
_MICROBATCHES = 2  # of each rank
_EFFORT = 4000


def choose(
    request: Request,
    shapes: Mapping[str, ModuleShape],
    world: int,
    device: Device,
    cluster: Cluster | None = None,
    precision: str = "32-true",
) -> Choice:
    """The pipeline that simulates fastest on a nominal step.

    Encoders stay whole if that fits. If nothing seems to, the leanest grid is tried anyway, as the sizes are a guess.
    """
    cluster = cluster or Cluster.around(device, world, None)
    given = request.encoder_plans([name for name in shapes if name != LLM])
    fixed = Fixed(llm=request.llm or Plan(), free_tp=request.llm is None, encoders=given, microbatch_size=1)
    fixed, mix = (
        replace(fixed, flat=False, uneven=False, thrifty=False, most_laps=4),
        nominal_mix(shapes, device.typical_tokens),
    )
    profile = Profile.analytic(cluster, precision, shapes)
    job = Job(shapes=shapes, mix=mix, batch=_MICROBATCHES * world, devices=world, cluster=cluster, profile=profile)
    for whole in (True, False):
        if trials := _trials(job, replace(fixed, whole_encoders=whole), request):
            return _best(trials, request.schedule).choice
    return choose(request, shapes, world, device, replace(cluster, memory_gib=cluster.memory_gib * 1.5), precision)


def _best(trials: list[Trial], schedule: str) -> Trial:
    """Of each grid, the first trial is the simplest, and interleaving may take only a little more memory."""
    best, simplest = trials[0], dict[Grid, Trial]()
    for trial in trials:
        placement = trial.choice.placement
        lean = trial.peak_bytes <= _MEMORY * simplest.setdefault(placement.grid, trial).peak_bytes or placement.v_shape
        margin = _BASELINE_MARGIN if best.choice.schedule == schedule != trial.choice.schedule else _MARGIN
        best = trial if lean and trial.seconds < best.seconds * margin else best
    return best


def _trials(job: Job, fixed: Fixed, request: Request) -> list[Trial]:
    """``auto`` may settle on a baseline's placement."""
    prices = Prices(job)
    own = search(prices, fixed, request.schedule, _EFFORT)
    baselines = ("balanced", "first_stage") if request.schedule == "auto" and request.memory_limit is None else ()
    trials = list(own.trials)
    for trial in (trial for name in baselines for trial in search(prices, fixed, name, _EFFORT // 4).trials):
        placement = trial.choice.placement
        # Only a guess says that the encoders can keep a whole stage busy.
        if not own.trials or len(placement.stages(*placement.chunks[LLM])) == placement.grid.pp:
            trials.append(trial)
    if not trials and own.error is not None and own.least_bytes == inf:
        raise own.error
    return trials
