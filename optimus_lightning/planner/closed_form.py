"""Step time and memory in closed form: of a candidate, to pick those worth simulating, and of DDP and FSDP."""

from dataclasses import replace
from math import ceil, inf
from operator import add
from statistics import fmean
from typing import NamedTuple

from optimus_lightning.planner.candidates import Candidate
from optimus_lightning.planner.cluster import GIB
from optimus_lightning.planner.cuts import spans
from optimus_lightning.planner.grids import divisors, legal_tp_sizes
from optimus_lightning.planner.job import Job
from optimus_lightning.planner.layer_costs import LayerCosts, WeightCosts
from optimus_lightning.planner.mix import Size
from optimus_lightning.planner.plan import Plan
from optimus_lightning.planner.trial import Row
from optimus_lightning.schedule.placement import LLM
from optimus_lightning.schedule.preset import Encoders
from optimus_lightning.schedule.presets import PRESETS
from optimus_lightning.schedule.timeline import CAUSES

DATA_PARALLEL = ("ddp", "fsdp")
_FILLED = 0.7  # of the bubbles, by encoder work
_STALLED = 0.4  # of the spread of lengths, as the stages wait for the longer microbatches
_LEFT_BY_SPLITTING = {False: 0.5, True: 0.3}  # of a pipeline's bubble, without and with a V


class RoughEstimate(NamedTuple):
    """A candidate's seconds for a step, and its bytes on a rank.

    Attributes:
        state: The bytes of weights, gradients and optimizer state, which no schedule can spare.
        resident: Those and the temporaries of a backward: the peak without the activations that are kept.
    """

    seconds: float
    state: float
    resident: float
    peak: float


def estimate_roughly(job: Job, candidate: Candidate, may_recompute: bool) -> RoughEstimate:
    """A step is one ``period`` of the slowest stage for each microbatch, plus bubbles and exposed encoder work."""
    schedule, grid, rounds, size, plans = candidate
    count, (tokens, spread) = job.batch // grid.dp / size, job.lengths(size)
    preset, llm, units = PRESETS[schedule], LayerCosts(job, LLM, grid.tp), {}
    if preset.encoders is Encoders.UNITS:
        units = {name: len(span) for name, span in spans(grid, job.loaded, plans).items()}
    stages: float = units.get(LLM, grid.pp)
    decoding, depth = llm.round_trip(tokens), llm.layers[0]
    weights = WeightCosts.of(job, llm.size, grid.tp * int(stages), grid.dp)
    others, encoding, encoder_kept, slowest_unit = WeightCosts.of(job, llm.shape.shared, 1, job.devices), 0.0, 0.0, 0.0
    for name in (name for name in job.shapes if name != LLM):
        seconds, kept, own = _encoder_costs(job, candidate, name, units.get(name, grid.pp))
        others, encoding, encoder_kept = others.plus(own), encoding + seconds, encoder_kept + kept
        slowest_unit = max(slowest_unit, seconds / units.get(name, inf))
    if preset.encoders is Encoders.CHAIN:
        stages = max(1, round(rounds * grid.pp * decoding / (decoding + encoding))) / rounds
    layers = (ceil(depth / stages) + rounds * ceil(depth / (stages * rounds))) / 2 * stages / grid.pp
    chain = (decoding + encoding) / grid.pp * preset.chained
    period = max(decoding * layers / depth * grid.pp / stages, chain, slowest_unit)
    if preset.encoders is Encoders.FIRST_STAGE:
        period = max(period, encoding + (0.0 if plans[LLM].layers else decoding / grid.pp))
    period += rounds * llm.overhead + sum(llm.head_seconds(backward, tokens) for backward in (False, True)) / grid.pp
    latency = job.cluster.link(grid.replica_size).seconds(llm.hidden(tokens) / grid.tp)
    bubble = (grid.pp - 1) * (period / rounds + 2 * latency)
    bubble += max(0.0, grid.pp - count) * period * (1 - 1 / rounds) + weights.gather + weights.reduce
    if preset.splits_backward and grid.tp == 1 and not job.recompute:
        bubble *= _LEFT_BY_SPLITTING[plans[LLM].v_shape] * rounds
    bubble += _STALLED * spread / tokens * count * period * (1 - 1 / grid.pp)
    exposed = 0.0 if units or preset.chained else count * encoding / grid.pp
    if preset.fills_bubbles:
        waits = count * sum(llm.tp_comm_time(backward, tokens) for backward in (False, True)) / grid.pp
        exposed = max(0.1 * exposed, exposed - _FILLED * (bubble + waits))
    seconds = count * period + bubble + exposed + others.gather + others.reduce + others.update + weights.update
    state = max(weights.size, others.size) if units else weights.size + others.size
    flight = min(count, grid.pp + (grid.pp > 1)) / grid.pp * (1 + (rounds > 1 and not plans[LLM].v_shape) / rounds)
    kept = flight * (llm.kept(tokens) + 2 * encoder_kept)
    resident = state + max(llm.temporaries(tokens), llm.logits(tokens))
    if may_recompute and preset.follows_memory_limit and (missing := resident + kept - job.cluster.usable_bytes) > 0:
        seconds *= 1 + min(2.0, missing / (kept or 1.0)) / 3
        kept = max(llm.checkpointed(tokens) / grid.pp, kept - missing)
    return RoughEstimate(seconds, state, resident, resident + kept)


def _encoder_costs(job: Job, candidate: Candidate, name: str, stages: int) -> tuple[float, float, WeightCosts]:
    """An encoder's seconds and activations for one microbatch, as if one stage ran it all, and a rank's weights."""
    preset, grid, plan = PRESETS[candidate.schedule], candidate.grid, candidate.plans.get(name, Plan())
    tp_size, parts = plan.tp, plan.pp or 1
    if preset.chained:
        tp_size = legal_tp_sizes(job.shapes[name], grid.tp)[-1]
        parts = 1 if preset.encoders is Encoders.FIRST_STAGE else stages
    costs, tokens = LayerCosts(job, name, tp_size), job.mean_tokens[name] * candidate.microbatch_size
    copies = max(1, grid.dp * grid.tp // tp_size) * (1 if preset.chained else max(1, stages // parts))
    seconds = costs.round_trip(tokens) + (parts - 1) * costs.overhead
    weights = WeightCosts.of(job, costs.size, tp_size * parts, copies)
    return seconds * tp_size / grid.tp, costs.kept(tokens) * tp_size / grid.tp, weights


class _Microbatch(NamedTuple):
    """The seconds of each pass, and the peak bytes of activations."""

    forward: float
    backward: float
    kept: float


def data_parallel(job: Job, name: str) -> Row | str:
    """DDP's or FSDP's row, or why it has none. It gets the fastest microbatch size, and checkpointing if need be."""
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
    totals = [shared, *(costs.size for costs in modules.values())]
    weights, trained = sum(one.parameters for one in totals), sum(one.trained for one in totals)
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
