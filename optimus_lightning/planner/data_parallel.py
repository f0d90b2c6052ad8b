"""DDP and FSDP, in closed form. Both get the fastest microbatch size that fits, and checkpointing if they need it."""

from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from optimus_lightning.planner.grids import divisors
from optimus_lightning.planner.layer_costs import LayerCosts
from optimus_lightning.planner.mix import Size
from optimus_lightning.planner.search import GIB
from optimus_lightning.planner.trial import Row
from optimus_lightning.schedule.placement import LLM
from optimus_lightning.schedule.timeline import CAUSES

DATA_PARALLEL = ("ddp", "fsdp")


class _Microbatch(NamedTuple):
    forward: float
    backward: float
    kept: float


def data_parallel(layer_costs: LayerCosts, name: str) -> Row | str:
    """Its row, or why it has none."""
    job = layer_costs.job
    if job.batch % job.devices:
        return f"batch={job.batch} does not give {job.devices} devices the same number of samples"
    for option in (layer_costs, LayerCosts(replace(job, recompute=True))):
        rows = [_row(option, name, size) for size in divisors(job.batch // job.devices)]
        if fitting := [row for row in rows if row.peak_bytes <= job.cluster.usable_bytes]:
            return min(reversed(fitting), key=lambda row: row.seconds)
    return f"a rank needs {rows[0].peak_bytes / GIB:.1f} GiB, even with activation checkpointing"


def _row(layer_costs: LayerCosts, name: str, size: int) -> Row:
    job, sharded, weight_bytes = layer_costs.job, name == "fsdp", layer_costs.job.precision.weight
    bulks = [job.shapes[LLM].shared, *(layer_costs.bulk(layer_costs.whole(module)) for module in job.shapes)]
    weights, trained = (sum(bulk[index] for bulk in bulks) for index in (0, 1))
    gather, reduce = (job.cluster.gather_seconds(count * weight_bytes, job.devices) for count in (weights, trained))
    state, update = (weights + 3 * trained) * weight_bytes, trained * job.profile.update_seconds
    if sharded:  # two layers are whole at a time, and the gradients of one
        layers = (bulk.parameters for shape in job.shapes.values() for bulk in shape.bulk)
        layer = max((job.shapes[LLM].shared.parameters / 2, *layers))
        state, update = state / job.devices + 3 * layer * weight_bytes * (job.devices > 1), update / job.devices
    steps, busy, kept, turns = [], [], 0.0, job.batch // job.devices // size
    for sizes in job.steps:
        parts = [_microbatch(layer_costs, sizes[start : start + size]) for start in range(0, job.batch, size)]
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
    return Row(name, plan, seconds, bubbles, layer_costs.mfu(seconds), state + kept)


def _microbatch(layer_costs: LayerCosts, samples: list[Size]) -> _Microbatch:
    """There are no tasks, so the host's time for one is left out."""
    job, padded = layer_costs.job, len(samples) * max(size.tokens for size in samples)
    forward, backward = (layer_costs.head_seconds(backward, padded) for backward in (False, True))
    kept, passing = 0.0, layer_costs.logits(padded)
    for name in job.shapes:
        if tokens := padded if name == LLM else sum(job.tokens(name, size) for size in samples):
            run = layer_costs.whole(name)
            forward += layer_costs.seconds(run, False, tokens) - job.profile.modules[name].forward.task
            backward += layer_costs.seconds(run, True, tokens) - job.profile.modules[name].backward.task
            kept, passing = kept + layer_costs.kept(run, tokens), max(passing, layer_costs.passing(run, tokens))
    return _Microbatch(forward, backward, kept + passing)
