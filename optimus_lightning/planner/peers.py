"""DDP and FSDP, in closed form. Both get the fastest microbatch size that fits, and checkpointing if they need it."""

from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from optimus_lightning.plan.mix import Size
from optimus_lightning.plan.placement import LLM
from optimus_lightning.planner.degrees import divisors
from optimus_lightning.planner.prices import Prices
from optimus_lightning.planner.search import GIB
from optimus_lightning.planner.trial import Row
from optimus_lightning.schedule.timeline import CAUSES

PEERS = ("ddp", "fsdp")


class _Microbatch(NamedTuple):
    forward: float
    backward: float
    kept: float


def peer(prices: Prices, name: str) -> Row | str:
    """Its row, or why it has none."""
    job = prices.job
    if job.batch % job.devices:
        return f"batch={job.batch} does not give {job.devices} devices the same number of samples"
    for option in (prices, Prices(replace(job, recompute=True))):
        rows = [_row(option, name, size) for size in divisors(job.batch // job.devices)]
        if fitting := [row for row in rows if row.peak_bytes <= job.cluster.usable_bytes]:
            return min(reversed(fitting), key=lambda row: row.seconds)
    return f"a rank needs {rows[0].peak_bytes / GIB:.1f} GiB, even with activation checkpointing"


def _row(prices: Prices, name: str, size: int) -> Row:
    job, sharded, width = prices.job, name == "fsdp", prices.job.precision.weight
    bulks = [job.shapes[LLM].shared, *(prices.bulk(prices.whole(module)) for module in job.shapes)]
    weights, trained = (sum(bulk[index] for bulk in bulks) for index in (0, 1))
    gather, reduce = (job.cluster.gather_seconds(count * width, job.devices) for count in (weights, trained))
    state, update = (weights + 3 * trained) * width, trained * job.profile.update_seconds
    if sharded:  # two layers are whole at a time, and the gradients of one
        layers = (bulk.parameters for shape in job.shapes.values() for bulk in shape.bulk)
        layer = max((job.shapes[LLM].shared.parameters / 2, *layers))
        state, update = state / job.devices + 3 * layer * width * (job.devices > 1), update / job.devices
    steps, busy, kept, turns = [], [], 0.0, job.batch // job.devices // size
    for sizes in job.steps:
        parts = [_microbatch(prices, sizes[start : start + size]) for start in range(0, job.batch, size)]
        ranks = [parts[start : start + turns] for start in range(0, len(parts), turns)]
        loads = [sum(part.forward + part.backward for part in own) for own in ranks]
        if sharded:  # the ranks meet at every layer
            slowest = (max(part.forward + part.backward for part in turn) for turn in zip(*ranks, strict=True))
            steps.append(sum(max(seconds, 2 * gather + reduce) for seconds in slowest))
        else:  # the all-reduce runs beside the last backward
            steps.append(
                max(load + max(0.0, 2 * reduce - own[-1].backward) for load, own in zip(loads, ranks, strict=True))
            )
        busy.append(fmean(loads))
        kept = max(kept, *(part.kept for part in parts))
    seconds = fmean(steps) + update + job.profile.step_seconds / 2
    idle = {"dp_gather" if sharded else "dp_reduce": fmean(steps) - fmean(busy), "host": job.profile.step_seconds / 2}
    plan = f"dp={job.devices}, microbatch {size}{', checkpointed' * job.recompute}"
    bubbles = {cause: idle.get(cause, 0.0) / seconds for cause in CAUSES}
    return Row(name, plan, seconds, bubbles, prices.mfu(seconds), state + kept)


def _microbatch(prices: Prices, samples: list[Size]) -> _Microbatch:
    """There are no tasks, so the host's time for one is left out."""
    job, padded = prices.job, len(samples) * max(size.tokens for size in samples)
    forward, backward = (prices.head_seconds(backward, padded) for backward in (False, True))
    kept, passing = 0.0, prices.logits(padded)
    for name in job.shapes:
        if tokens := padded if name == LLM else sum(job.tokens(name, size) for size in samples):
            run = prices.whole(name)
            forward += prices.seconds(run, False, tokens) - job.profile.modules[name].forward.task
            backward += prices.seconds(run, True, tokens) - job.profile.modules[name].backward.task
            kept, passing = kept + prices.kept(run, tokens), max(passing, prices.passing(run, tokens))
    return _Microbatch(forward, backward, kept + passing)
