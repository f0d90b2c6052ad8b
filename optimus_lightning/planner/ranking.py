"""Searches every schedule, and ranks what it finds beside DDP and FSDP."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import inf, lcm

from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.closed_form import DATA_PARALLEL, data_parallel
from optimus_lightning.planner.cluster import GIB
from optimus_lightning.planner.job import Fixed, Job
from optimus_lightning.planner.mix import Mix
from optimus_lightning.planner.profile import Profile
from optimus_lightning.planner.search import SearchResult, search
from optimus_lightning.planner.trial import Row, Trial, play
from optimus_lightning.planner.workload import Work
from optimus_lightning.schedule.placement import LLM
from optimus_lightning.schedule.preset import Encoders, Preset
from optimus_lightning.schedule.presets import PRESETS

EFFORT = 40_000  # simulated tasks for each schedule
_RUNNERS_UP = 3
_DDP_FIRST = 0.97  # FSDP has to win clearly, as its collectives are taken to overlap perfectly
_DOUBLINGS = 7


@dataclass(frozen=True)
class Ranking:
    """The table that `optimus plan` prints.

    Attributes:
        rows: The fastest first: the best of each schedule, and a few runners-up.
        rejected: Why each schedule or grid without a row has none.
        listed, simulated: How many candidates.
    """

    job: Job
    rows: list[Row]
    rejected: Mapping[str, str]
    listed: int
    simulated: int

    @property
    def best(self) -> Row | None:
        """The fastest that is ours."""
        return next((row for row in self.rows if row.trial is not None), None)

    def step_seconds(self) -> dict[str, float]:
        found: dict[str, float] = {}
        for row in self.rows:
            found.setdefault(row.schedule, row.seconds)
        return found

    def verdict(self) -> str:
        ours, others = self.best, [row for row in self.rows if row.trial is None]
        other = min(others, key=lambda row: row.seconds * (_DDP_FIRST if row.schedule == "ddp" else 1), default=None)
        if other is not None and (ours is None or other.seconds <= ours.seconds):
            margin = f"{ours.seconds / other.seconds:.2f}x as fast as our best plan" if ours else "all that fits"
            return f"{other.schedule.upper()} is the better choice here ({other.plan}). It is {margin}."
        assert ours is not None
        margin = f"It is {other.seconds / ours.seconds:.2f}x as fast as {other.schedule.upper()}." if other else ""
        return f"Best: {ours.schedule} with {ours.plan}. {margin or 'Neither DDP nor FSDP can run this job.'}"


def rank(
    job: Job, fixed: Mapping[str, Fixed], effort: int = EFFORT, progress: Callable[[str, float], None] = lambda *_: None
) -> Ranking:
    """Search the schedules that ``fixed`` names. ``progress`` gets the present one, and the share that is done."""
    found = dict[str, SearchResult]()

    def report(name: str, share: float) -> None:
        progress(name, (len(found) + share) / len(fixed))

    for name, given in fixed.items():
        report(name, 0.0)
        found[name] = search(job, given, name, effort, partial(report, name))
    for name, each in found.items():
        each.trials += _adopted(job, found, PRESETS[name])
    rejected = {name: _why(each) for name, each in found.items() if not each.trials}
    trials = sorted((trial for each in found.values() for trial in each.trials), key=lambda trial: trial.seconds)
    bests = {trial.choice.schedule: trial for trial in reversed(trials)}.values()
    others = [trial for trial in trials if all(trial is not best for best in bests)]
    rows = [_row(job, trial) for trial in (*reversed(bests), *others[:_RUNNERS_UP])]
    for name in DATA_PARALLEL:
        if isinstance(row := data_parallel(job, name), str):
            rejected[name] = row
        else:
            rows.append(row)
    if not rows or all(each.least_bytes == inf for each in found.values()):
        raise OptimusError(no_fit(job, fixed, found, rejected))
    used = {trial.choice.placement.grid for trial in trials}
    grids = {grid: why for each in reversed(found.values()) for grid, why in each.rejected.items() if grid not in used}
    rejected |= {f"pp={grid.pp} {_within_stage(job)}={grid.tp} dp={grid.dp}": why for grid, why in grids.items()}
    order = list(fixed)  # of equals, the one that was named first
    rows.sort(key=lambda row: (row.seconds, order.index(row.schedule) if row.trial else -1))
    return Ranking(job, rows, rejected, sum(each.listed for each in found.values()), len(trials))


def _within_stage(job: Job) -> str:
    return "tp" if job.shapes[LLM].mixture is None else "ep"


def _adopted(job: Job, found: Mapping[str, SearchResult], preset: Preset) -> list[Trial]:
    """A preset runs its alternatives' schedules too, so it tries a placement on which one of them beats it."""
    names = (other.name for other in preset.alternatives if other.encoders is preset.encoders and other.name in found)
    trials = (trial for name in names for trial in found[name].trials)
    best = min(trials, key=lambda trial: trial.seconds, default=None)
    if best is None or any(trial.seconds <= best.seconds for trial in found[preset.name].trials):
        return []
    trial = play(job, replace(best.choice, schedule=preset.name), best.microbatch_size, may_recompute=True)
    return [trial] if trial.peak_bytes <= job.cluster.usable_bytes else []


def _why(found: SearchResult) -> str:
    if found.least_bytes < inf:
        return f"its leanest plan needs {found.least_bytes / GIB:.1f} GiB a rank"
    return str(found.error or next(iter(found.rejected.values())))


def describe(trial: Trial) -> str:
    """A trial's plan, in the few words of a table's cell."""
    (llm, plans), encoders = trial.choice.plans(), trial.choice.preset.encoders
    rounds = " V" if llm.v_shape else f" x{llm.interleave}" if llm.interleave else ""
    within = f"ep={llm.ep}" if trial.choice.placement.experts else f"tp={llm.tp}"
    words = [f"pp={llm.pp}{rounds} {within} dp={llm.dp}"]
    words += [f"{name} pp={plan.pp} tp={plan.tp}" for name, plan in plans.items() if plan.pp]
    words += [f"LLM from stage {trial.choice.placement.chunks[LLM][0].virtual_stage}"] * (encoders is Encoders.UNITS)
    words += [f"{(llm.layers or (0,))[0]} LLM layers first"] * (encoders is Encoders.FIRST_STAGE)
    words += [f"microbatch {trial.microbatch_size}", *["recomputing"] * (trial.memory_limit is not None)]
    return ", ".join(words)


def _row(job: Job, trial: Trial) -> Row:
    mfu = job.mfu(trial.seconds)
    return Row(trial.choice.schedule, describe(trial), trial.seconds, trial.bubbles(), mfu, trial.peak_bytes, trial)


def no_fit(job: Job, fixed: Mapping[str, Fixed], found: Mapping[str, SearchResult], rejected: Mapping[str, str]) -> str:
    """The message for a job that nothing fits. Each change that it suggests has been planned, and fits."""
    name = min(found, key=lambda name: found[name].least_bytes)
    needed, usable = found[name].least_bytes, job.cluster.usable_bytes
    if needed == inf:
        return f"No plan is possible. Under {name}: {rejected[name]}"
    changes: list[str] = []
    for alternatives in _changes(job, fixed[name]):
        fitting = (text for text, other, given in alternatives if _fits(other, given, name))
        changes += filter(None, [next(fitting, None)])
    advice = "".join(f"\n  - {change}" for change in changes)
    return (
        f"Nothing fits: {(needed - usable) / GIB:.1f} GiB a device are missing. The leanest plan, under {name}, needs "
        f"{needed / GIB:.1f} GiB, and {usable / GIB:.1f} of the {job.cluster.memory_gib:g} can be used. "
        + (f"Any one of these changes would fit:{advice}" if changes else "No single change makes up for that.")
    )


def _fits(job: Job, fixed: Fixed, schedule: str) -> bool:
    try:
        return bool(search(job, fixed, schedule, 1).trials)
    except OptimusError:  # the fixed sizes do not suit so many devices
        return False


def _changes(job: Job, fixed: Fixed) -> Iterator[list[tuple[str, Job, Fixed]]]:
    """Changes that might make a job fit. Of each list, only the first that fits is worth naming."""
    if fixed != Fixed():
        yield [("leave llm=, encoders= and microbatch_size= to the search", job, Fixed())]
    node = job.cluster.devices_per_node
    larger = (job.devices * 2**power for power in range(1, _DOUBLINGS))
    counts = [count if count <= node else -(-count // node) * node for count in larger]
    yield [
        (f"devices={count}{f' batch={total}' * (total != job.batch)}", replace(job, devices=count, batch=total), fixed)
        for count in counts
        for total in dict.fromkeys((job.batch, lcm(job.batch, count)))
    ]
    if job.precision.weight > 2 and job.profile.device == "analytic":
        halved = replace(job, profile=Profile.analytic(job.cluster, "bf16-true", job.shapes))
        yield [("precision=bf16-true", halved, fixed)]
    if not job.recompute:
        yield [("recompute=true, for a model that checkpoints its layers", replace(job, recompute=True), fixed)]
    llm = job.shapes[LLM]
    if any(size.trained for size in llm.sizes):
        *sizes, shared = (size._replace(trained=0.0) for size in (*llm.sizes, llm.shared))
        frozen = replace(llm, sizes=tuple(sizes), shared=shared).with_work(lambda w: Work(w.forward, w.forward))
        yield [("freeze the LLM, or train it through LoRA", replace(job, shapes={**job.shapes, LLM: frozen}), fixed)]
    longest, shorter = max(size.tokens for size in job.mix.samples), []
    for limit in filter(None, (longest // 2, longest // 4)):
        mix = Mix(tuple(replace(size, tokens=min(size.tokens, limit)) for size in job.mix.samples))
        shorter.append((f"samples of at most {limit} tokens", replace(job, mix=mix), fixed))
    yield shorter
