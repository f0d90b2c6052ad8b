"""A candidate's step time and memory in closed form. It only decides which ones are worth simulating."""

from math import ceil, inf
from typing import NamedTuple

from optimus_lightning.planner.candidates import Candidate
from optimus_lightning.planner.cuts import spans
from optimus_lightning.planner.grids import legal_tp_sizes
from optimus_lightning.planner.job import Job
from optimus_lightning.planner.layer_costs import LayerCosts, WeightCosts
from optimus_lightning.planner.plan import Plan
from optimus_lightning.schedule.placement import LLM
from optimus_lightning.schedule.preset import Encoders
from optimus_lightning.schedule.presets import PRESETS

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
