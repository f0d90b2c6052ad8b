"""Estimates every candidate of a schedule in closed form, and simulates the most promising ones."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from math import inf
from typing import Any

from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.candidates import Candidate, candidates, grids
from optimus_lightning.planner.closed_form import RoughEstimate, estimate_roughly
from optimus_lightning.planner.job import Fixed
from optimus_lightning.planner.layer_costs import LayerCosts
from optimus_lightning.planner.trial import Trial, play
from optimus_lightning.schedule.grid import Grid
from optimus_lightning.schedule.placement import LLM
from optimus_lightning.schedule.presets import PRESETS

GIB = 2**30
_HOPELESS = 1.35  # times the best estimate that led to a plan
_FIRST_SHARE = 0.75  # of the effort, for the LLM's plan
_MOST_MISFITS = 4


@dataclass
class Findings:
    """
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


def search(
    layer_costs: LayerCosts,
    fixed: Fixed,
    schedule: str,
    effort: int,
    progress: Callable[[float], None] = lambda done: None,
) -> Findings:
    """``effort`` counts simulated tasks and never seconds, so that every rank and every rerun finds the same."""
    job, found, trials = layer_costs.job, Findings(), dict[int, Trial]()
    usable, bar, spent, misfits = job.cluster.usable_bytes, inf, 0, 0
    estimated = [
        (drawn, index, one) for index, (drawn, one) in enumerate(rough_estimates(layer_costs, fixed, schedule, found))
    ]
    estimated.sort(key=lambda entry: (max(usable, entry[0].peak), entry[0].seconds))
    # Candidates that differ only in their encoders' plans are siblings. The LLM's plan matters more, so it goes first.
    siblings: dict[Any, list[tuple[RoughEstimate, int, Candidate]]] = {}
    for entry in estimated:
        siblings.setdefault((*entry[2][:-1], entry[2].plans[LLM]), []).append(entry)

    def attempt(drawn: RoughEstimate, index: int, candidate: Candidate) -> None:
        nonlocal bar, spent, misfits
        try:
            choice = candidate.choice(job)
        except OptimusError as error:
            found.error = error if found.error is None or not index else found.error
            return
        trial = play(
            layer_costs,
            choice,
            candidate.microbatch_size,
            fixed.may_recompute and PRESETS[schedule].follows_memory_limit,
        )
        tasks = sum(2 * len(chain) for simulation in trial.simulations for chain in simulation.graph.chains())
        # Tensor parallelism and recomputation make a task dearer to schedule.
        spent += tasks * (1 + candidate.grid.tp // 4) * (1 if trial.memory_limit is None else 4)
        progress(min(1.0, spent / effort))
        found.least_bytes = min(found.least_bytes, trial.peak_bytes)
        if trial.peak_bytes <= usable:
            trials[index], bar = trial, min(bar, drawn.seconds * _HOPELESS)
        else:
            misfits += 1
            found.rejected.setdefault(candidate.grid, f"a rank needs {trial.peak_bytes / GIB:.1f} GiB")

    def try_in_turn(entries: Iterable[tuple[RoughEstimate, int, Candidate]], share: float) -> None:
        for entry in entries:
            if spent >= share * effort and (trials or misfits >= _MOST_MISFITS):
                return
            if entry[0].seconds <= bar:
                attempt(*entry)

    def measured(family: list[tuple[RoughEstimate, int, Candidate]]) -> float:
        return trials[family[0][1]].seconds if family[0][1] in trials else inf

    try_in_turn((family[0] for family in siblings.values()), _FIRST_SHARE)
    try_in_turn((entry for family in sorted(siblings.values(), key=measured) for entry in family[1:]), 1.0)
    found.trials = [trials[index] for index in sorted(trials)]
    for trial in found.trials:
        found.rejected.pop(trial.choice.placement.grid, None)
    return found


def rough_estimates(
    layer_costs: LayerCosts, fixed: Fixed, schedule: str, found: Findings
) -> Iterator[tuple[RoughEstimate, Candidate]]:
    """The candidates whose weights fit. What is learned of the others goes to ``found``."""
    job = layer_costs.job
    for grid in grids(job, fixed, schedule):
        if job.batch % (grid.dp * (fixed.microbatch_size or 1)):
            found.rejected[grid] = f"batch={job.batch} does not give {grid.dp} replicas whole microbatches"
            continue
        leanest = None
        for candidate in candidates(layer_costs, fixed, schedule, grid):
            try:
                drawn = estimate_roughly(
                    layer_costs, candidate, fixed.may_recompute and PRESETS[schedule].follows_memory_limit
                )
            except OptimusError as error:
                found.error = found.error or error
                continue
            found.listed += 1
            leanest = drawn if leanest is None or drawn.state < leanest.state else leanest
            if drawn.state <= job.cluster.usable_bytes:
                yield drawn, candidate
            else:
                found.least_bytes = min(found.least_bytes, drawn.peak)
        if leanest is not None and leanest.state > job.cluster.usable_bytes:
            found.rejected[grid] = f"weights, gradients and optimizer state take {leanest.state / GIB:.1f} GiB a rank"
