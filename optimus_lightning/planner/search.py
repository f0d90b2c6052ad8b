"""Estimates every candidate of a schedule in closed form, and simulates the most promising ones."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple

from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.candidates import Candidate, candidates, grids
from optimus_lightning.planner.closed_form import RoughEstimate, estimate_roughly
from optimus_lightning.planner.cluster import GIB
from optimus_lightning.planner.job import Fixed, Job
from optimus_lightning.planner.trial import Trial, play
from optimus_lightning.schedule.placement import LLM, Grid

_PRUNING = 1.35  # times the best estimate that led to a plan: a slower candidate is not simulated
_FIRST_SHARE = 0.75  # of the effort, for the LLM's plan
_MOST_TOO_LARGE = 4


@dataclass
class SearchResult:
    """What the search of one schedule has found.

    Attributes:
        trials: Those that fit, in the order of their candidates, so the simplest first.
        rejected: Why a grid has none.
        error: Why no candidate could be placed, if that is so.
        least_bytes: What the leanest candidate needs on a rank.
    """

    trials: list[Trial] = field(default_factory=list)
    rejected: dict[Grid, str] = field(default_factory=dict)
    error: OptimusError | None = None
    least_bytes: float = inf
    listed: int = 0


class _Listed(NamedTuple):
    """A candidate, with its number in the order of listing."""

    number: int
    candidate: Candidate
    estimate: RoughEstimate


def search(
    job: Job, fixed: Fixed, schedule: str, effort: int, progress: Callable[[float], None] = lambda done: None
) -> SearchResult:
    """Search one schedule. ``effort`` counts simulated tasks and not seconds, so every rank and rerun agrees."""
    found, trials = SearchResult(), dict[int, Trial]()
    usable, cutoff, spent, too_large = job.cluster.usable_bytes, inf, 0, 0
    listed = [_Listed(number, *pair) for number, pair in enumerate(_estimates(job, fixed, schedule, found))]
    # A group's candidates differ only in their encoders' plans. The LLM's plan matters more, so it is searched first.
    groups: dict[Any, list[_Listed]] = {}
    for one in sorted(listed, key=lambda one: (max(usable, one.estimate.peak), one.estimate.seconds)):
        groups.setdefault((*one.candidate[:-1], one.candidate.plans[LLM]), []).append(one)

    def simulate(queue: Iterable[_Listed], share: float) -> None:
        nonlocal cutoff, spent, too_large
        for number, candidate, estimate in (one for one in queue if one.estimate.seconds <= cutoff):
            if spent >= share * effort and (trials or too_large >= _MOST_TOO_LARGE):
                return
            try:
                choice = candidate.choice(job)
            except OptimusError as error:
                found.error = error if found.error is None or not number else found.error
                continue
            trial = play(job, choice, candidate.microbatch_size, fixed.may_recompute)
            tasks = sum(2 * len(chain) for simulation in trial.simulations for chain in simulation.graph.chains())
            # Tensor parallelism and recomputation make a task slower to schedule.
            spent += tasks * (1 + candidate.grid.tp // 4) * (1 if trial.memory_limit is None else 4)
            progress(min(1.0, spent / effort))
            found.least_bytes = min(found.least_bytes, trial.peak_bytes)
            if trial.peak_bytes <= usable:
                trials[number], cutoff = trial, min(cutoff, estimate.seconds * _PRUNING)
            else:
                too_large += 1
                found.rejected.setdefault(candidate.grid, f"a rank needs {trial.peak_bytes / GIB:.1f} GiB")

    simulate((group[0] for group in groups.values()), _FIRST_SHARE)
    ranked = sorted(groups.values(), key=lambda group: trial.seconds if (trial := trials.get(group[0].number)) else inf)
    simulate((one for group in ranked for one in group[1:]), 1.0)
    found.trials = [trials[number] for number in sorted(trials)]
    for fitting in found.trials:
        found.rejected.pop(fitting.choice.placement.grid, None)
    return found


def _estimates(job: Job, fixed: Fixed, schedule: str, found: SearchResult) -> Iterator[tuple[Candidate, RoughEstimate]]:
    """The candidates whose weights fit. What is learned of the others goes to ``found``."""
    for grid in grids(job, fixed, schedule):
        if job.batch % (grid.dp * (fixed.microbatch_size or 1)):
            found.rejected[grid] = f"batch={job.batch} does not give {grid.dp} replicas whole microbatches"
            continue
        leanest = inf
        for candidate in candidates(job, fixed, schedule, grid):
            try:
                estimate = estimate_roughly(job, candidate, fixed.may_recompute)
            except OptimusError as error:
                found.error = found.error or error
                continue
            found.listed += 1
            leanest = min(leanest, estimate.state)
            if estimate.state <= job.cluster.usable_bytes:
                yield candidate, estimate
            else:
                found.least_bytes = min(found.least_bytes, estimate.peak)
        if job.cluster.usable_bytes < leanest < inf:
            found.rejected[grid] = f"weights, gradients and optimizer state take {leanest / GIB:.1f} GiB a rank"
