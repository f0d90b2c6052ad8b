"""DDP and FSDP, in closed form. Both get the fastest microbatch size that fits, and checkpointing if they need it."""

from dataclasses import replace
from operator import add
from statistics import fmean
from typing import NamedTuple

from optimus_lightning.planner.cluster import GIB
from optimus_lightning.planner.grids import divisors
from optimus_lightning.planner.job import Job
from optimus_lightning.planner.layer_costs import LayerCosts
from optimus_lightning.planner.mix import Size
from optimus_lightning.planner.trial import Row
from optimus_lightning.schedule.placement import LLM
from optimus_lightning.schedule.timeline import CAUSES

DATA_PARALLEL = ("ddp", "fsdp")


class _Microbatch(NamedTuple):
    """The seconds of each pass, and the peak bytes of activations."""

    forward: float
    backward: float
    kept: float


def data_parallel(job: Job, name: str) -> Row | str:
    """Its row, or why it has none."""
    if job.batch % job.devices:
        return f"batch={job.batch} does not give {job.devices} devices the same number of samples"
    for option in (job, replace(job, recompute=True)):
        rows = [_row(option, name, size) for size in divisors(job.batch // job.devices)]
        if fitting := [row for row in rows if row.peak_bytes <= job.cluster.usable_bytes]:
            return min(reversed(fitting), key=lambda row: row.seconds)
    return f"a rank needs {rows[0].peak_bytes / GIB:.1f} GiB, even with activation checkpointing"


def _row(job: Job, name: str, size: int) -> Row:
    sharded, weight_bytes = name == "fsdp", job.precision.weight
    modules, shared = {module: LayerCosts(job, module) for module in job.shapes}, job.shapes[LLM].shared
    weights, trained, _ = map(sum, zip(shared, *(costs.size for costs in modules.values()), strict=True))
    gather, reduce = (job.cluster.gather_seconds(count * weight_bytes, job.devices) for count in (weights, trained))
    state, update = (weights + 3 * trained) * weight_bytes, trained * job.profile.update_seconds
    if sharded:  # two layers are whole at a time, and the gradients of one
        layer = max((shared.parameters / 2, *(one.parameters for shape in job.shapes.values() for one in shape.sizes)))
        state, update = state / job.devices + 3 * layer * weight_bytes * (job.devices > 1), update / job.devices
    steps, busy, kept, turns = [], [], 0.0, job.batch // job.devices // size
    for sizes in job.steps:
        parts = [_microbatch(job, modules, sizes[start : start + size]) for start in range(0, job.batch, size)]
        ranks = [parts[start : start + turns] for start in range(0, len(parts), turns)]
        loads = [sum(part.forward + part.backward for part in own) for own in ranks]
        if sharded:  # the ranks meet at every layer
            slowest = (max(part.forward + part.backward for part in turn) for turn in zip(*ranks, strict=True))
            steps.append(sum(max(seconds, 2 * gather + reduce) for seconds in slowest))
        else:  # the all-reduce runs beside the last backward
            exposed = (max(0.0, 2 * reduce - own[-1].backward) for own in ranks)
            steps.append(max(map(add, loads, exposed)))
        busy.append(fmean(loads))
        kept = max(kept, *(part.kept for part in parts))
    seconds = fmean(steps) + update + job.profile.step_seconds / 2
    idle = {"dp_gather" if sharded else "dp_reduce": fmean(steps) - fmean(busy), "host": job.profile.step_seconds / 2}
    plan = f"dp={job.devices}, microbatch {size}{', checkpointed' * job.recompute}"
    bubbles = {cause: idle.get(cause, 0.0) / seconds for cause in CAUSES}
    return Row(name, plan, seconds, bubbles, job.mfu(seconds), state + kept)


def _microbatch(job: Job, modules: dict[str, LayerCosts], samples: list[Size]) -> _Microbatch:
    """The costs of one padded microbatch. There are no tasks, so the host's time for one is left out."""
    padded = len(samples) * max(size.tokens for size in samples)
    forward, backward = (modules[LLM].head_seconds(backward, padded) for backward in (False, True))
    kept, temporaries = 0.0, modules[LLM].logits(padded)
    for name, costs in modules.items():
        if tokens := padded if name == LLM else sum(job.tokens(name, size) for size in samples):
            forward += costs.seconds(False, tokens) - costs.rates.forward.task
            backward += costs.seconds(True, tokens) - costs.rates.backward.task
            kept, temporaries = kept + costs.kept(tokens), max(temporaries, costs.temporaries(tokens))
    return _Microbatch(forward, backward, kept + temporaries)
