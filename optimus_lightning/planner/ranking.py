"""Searches every schedule, and ranks what it finds beside DDP and FSDP."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import inf, lcm

from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.plan.mix import Mix
from optimus_lightning.plan.placement import LLM
from optimus_lightning.plan.profile import Profile
from optimus_lightning.plan.workload import Work
from optimus_lightning.planner.job import Fixed, Job
from optimus_lightning.planner.peers import PEERS, peer
from optimus_lightning.planner.prices import Prices
from optimus_lightning.planner.search import GIB, Findings, search
from optimus_lightning.planner.trial import Row, Trial, play

EFFORT = 40_000  # simulated tasks for each schedule
_RUNNERS_UP = 3
_DDP_FIRST = 0.97  # FSDP has to win clearly, as its collectives are taken to overlap perfectly
_DOUBLINGS = 7


@dataclass(frozen=True)
class Ranking:
    """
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
        ours, peers = self.best, [row for row in self.rows if row.trial is None]
        rival = min(peers, key=lambda row: row.seconds * (_DDP_FIRST if row.schedule == "ddp" else 1), default=None)
        if rival is not None and (ours is None or rival.seconds <= ours.seconds):
            margin = f"{ours.seconds / rival.seconds:.2f}x as fast as our best plan" if ours else "all that fits"
            return f"{rival.schedule.upper()} is the better choice here ({rival.plan}). It is {margin}."
        assert ours is not None
        margin = f"It is {rival.seconds / ours.seconds:.2f}x as fast as {rival.schedule.upper()}." if rival else ""
        return f"Best: {ours.schedule} with {ours.plan}. {margin or 'Neither DDP nor FSDP can run this job.'}"


def rank(
    job: Job, fixed: Mapping[str, Fixed], effort: int = EFFORT, progress: Callable[[str, float], None] = lambda *_: None
) -> Ranking:
    """``fixed`` names the schedules to search. ``progress`` gets the present one, and the share of all that is done."""
    prices, found = Prices(job), dict[str, Findings]()

    def report(name: str, share: float) -> None:
        progress(name, (len(found) + share) / len(fixed))

    for name, given in fixed.items():
        report(name, 0.0)
        found[name] = search(prices, given, name, effort, partial(report, name))
    if "auto" in found:
        found["auto"].trials += _adopted(prices, found)
    rejected = {name: _why(each) for name, each in found.items() if not each.trials}
    trials = sorted((trial for each in found.values() for trial in each.trials), key=lambda trial: trial.seconds)
    bests = {trial.choice.schedule: trial for trial in reversed(trials)}.values()
    others = [trial for trial in trials if all(trial is not best for best in bests)]
    rows = [_row(prices, trial) for trial in (*reversed(bests), *others[:_RUNNERS_UP])]
    for name in PEERS:
        if isinstance(row := peer(prices, name), str):
            rejected[name] = row
        else:
            rows.append(row)
    if not rows or all(each.least_bytes == inf for each in found.values()):
        raise OptimusError(no_fit(job, fixed, found, rejected))
    used = {trial.choice.placement.grid for trial in trials}
    grids = {grid: why for each in reversed(found.values()) for grid, why in each.rejected.items() if grid not in used}
    rejected |= {f"pp={grid.pp} tp={grid.tp} dp={grid.dp}": why for grid, why in grids.items()}
    order = list(fixed)  # of equals, the one that was named first
    rows.sort(key=lambda row: (row.seconds, order.index(row.schedule) if row.trial else -1))
    return Ranking(job, rows, rejected, sum(each.listed for each in found.values()), len(trials))


def _adopted(prices: Prices, found: Mapping[str, Findings]) -> list[Trial]:
    """``auto`` runs the policies of ``optimus`` and ``phases`` too, so it tries a placement on which they beat it."""
    rivals = [trial for name in ("optimus", "phases") if name in found for trial in found[name].trials]
    best = min(rivals, key=lambda trial: trial.seconds, default=None)
    if best is None or any(trial.seconds <= best.seconds for trial in found["auto"].trials):
        return []
    trial = play(prices, replace(best.choice, schedule="auto"), best.microbatch_size, thrifty=True)
    return [trial] if trial.peak_bytes <= prices.job.cluster.usable_bytes else []


def _why(found: Findings) -> str:
    if found.least_bytes < inf:
        return f"its leanest plan needs {found.least_bytes / GIB:.1f} GiB a rank"
    return str(found.error or next(iter(found.rejected.values())))


def describe(trial: Trial) -> str:
    placement, (llm, plans) = trial.choice.placement, trial.choice.plans()
    laps = " V" if llm.v_shape else f" x{llm.interleave}" if llm.interleave else ""
    words = [f"pp={llm.pp}{laps} tp={llm.tp} dp={llm.dp}"]
    words += [f"{name} pp={plan.pp} tp={plan.tp}" for name, plan in plans.items() if plan.pp]
    words += [f"LLM from stage {placement.chunks[LLM][0].position}"] * (trial.choice.schedule == "disttrain")
    words += [f"{(llm.layers or (0,))[0]} LLM layers first"] * (trial.choice.schedule == "first_stage")
    words += [f"microbatch {trial.microbatch_size}", *["recomputing"] * (trial.memory_limit is not None)]
    return ", ".join(words)


def _row(prices: Prices, trial: Trial) -> Row:
    mfu = prices.mfu(trial.seconds)
    return Row(trial.choice.schedule, describe(trial), trial.seconds, trial.bubbles(), mfu, trial.peak_bytes, trial)


def no_fit(job: Job, fixed: Mapping[str, Fixed], found: Mapping[str, Findings], rejected: Mapping[str, str]) -> str:
    """Each change that it names has been planned, and fits."""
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
        return bool(search(Prices(job), fixed, schedule, 1).trials)
    except OptimusError:  # the fixed degrees do not suit so many devices
        return False


def _changes(job: Job, fixed: Fixed) -> Iterator[list[tuple[str, Job, Fixed]]]:
    """Of each list, only the first that fits is worth naming."""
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
    if any(bulk.trained for bulk in llm.bulk):
        *layers, head = (Work(work.forward, work.forward) for work in (*llm.layers, llm.head))
        *bulks, shared = (bulk._replace(trained=0.0) for bulk in (*llm.bulk, llm.shared))
        frozen = {**job.shapes, LLM: replace(llm, layers=tuple(layers), bulk=tuple(bulks), head=head, shared=shared)}
        yield [("freeze the LLM, or train it through LoRA", replace(job, shapes=frozen), fixed)]
    longest, shorter = max(size.tokens for size in job.mix.samples), []
    for limit in filter(None, (longest // 2, longest // 4)):
        mix = Mix(tuple(replace(size, tokens=min(size.tokens, limit)) for size in job.mix.samples))
        shorter.append((f"samples of at most {limit} tokens", replace(job, mix=mix), fixed))
    yield shorter
