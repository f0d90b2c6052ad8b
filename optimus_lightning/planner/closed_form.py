"""A candidate's step time and memory in closed form. It only decides which ones are worth simulating."""

from math import ceil
from typing import NamedTuple

from optimus_lightning.planner.candidates import Candidate
from optimus_lightning.planner.cuts import spans
from optimus_lightning.planner.grids import legal_tp_sizes
from optimus_lightning.planner.layer_costs import LayerCosts, State
from optimus_lightning.planner.plan import Plan
from optimus_lightning.schedule.placement import LLM
from optimus_lightning.schedule.preset import Encoders
from optimus_lightning.schedule.presets import PRESETS

_FILLED = 0.7  # of the bubbles, by encoder work
_STALLED = 0.4  # of the spread of lengths, as the stages wait for the longer microbatches
_LEFT_BY_SPLITTING = {False: 0.5, True: 0.3}  # of a pipeline's bubble, without and with a V


class RoughEstimate(NamedTuple):
    """
    Attributes:
        state: The bytes of weights, gradients and optimizer state, which no schedule can spare.
        resident: Those and the temporaries of a backward: the peak without the activations that are kept.
    """

    seconds: float
    state: float
    resident: float
    peak: float


class _Load(NamedTuple):
    """One module's seconds and activations for one microbatch, as if one stage ran it all, and a rank's weights."""

    seconds: float
    kept: float
    state: State


def estimate_roughly(layer_costs: LayerCosts, candidate: Candidate, may_recompute: bool) -> RoughEstimate:
    job, (schedule, grid, rounds, size, plans) = layer_costs.job, candidate
    count, (tokens, spread) = job.batch // grid.dp / size, job.lengths(size)
    preset, units = PRESETS[schedule], {}
    if preset.encoders is Encoders.UNITS:
        units = {name: len(span) for name, span in spans(grid, job.loaded, plans).items()}
    loads = {name: _load(layer_costs, candidate, name, units.get(name, grid.pp)) for name in job.shapes}
    llm, run = loads.pop(LLM), layer_costs.whole(LLM, grid.tp)
    encoding, others = sum(load.seconds for load in loads.values()), layer_costs.shared()
    for load in loads.values():
        others = others.plus(load.state)
    stages, hops = units.get(LLM, grid.pp), rounds * layer_costs.overhead(LLM)
    if preset.encoders is Encoders.CHAIN:
        stages = max(1, round(rounds * grid.pp * llm.seconds / (llm.seconds + encoding))) / rounds  # type: ignore[assignment]
    layers = (ceil(run.stop / stages) + rounds * ceil(run.stop / (stages * rounds))) / 2 * stages / grid.pp
    beat = max(
        llm.seconds * layers / run.stop * grid.pp / stages, (llm.seconds + encoding) / grid.pp * (preset.chained)
    )
    if units:
        beat = max(beat, *(load.seconds / units[name] for name, load in loads.items()), 0.0)
    elif preset.encoders is Encoders.FIRST_STAGE:
        beat = max(beat, encoding + (0.0 if plans[LLM].layers else llm.seconds / grid.pp))
    beat += hops + sum(layer_costs.head_seconds(backward, tokens) for backward in (False, True)) / grid.pp
    bubble = (grid.pp - 1) * (
        beat / rounds + 2 * job.cluster.link(grid.replica_size).seconds(layer_costs.hidden(LLM, tokens) / grid.tp)
    )
    bubble += max(0.0, grid.pp - count) * beat * (1 - 1 / rounds) + llm.state.gather + llm.state.reduce
    if preset.splits_backward and grid.tp == 1 and not job.recompute:
        bubble *= _LEFT_BY_SPLITTING[plans[LLM].v_shape] * rounds
    bubble += _STALLED * spread / tokens * count * beat * (1 - 1 / grid.pp)
    exposed = 0.0 if units or preset.chained else count * encoding / grid.pp
    if preset.fills_bubbles:
        waits = count * sum(layer_costs.tp_comm_time(run, backward, tokens) for backward in (False, True)) / grid.pp
        exposed = max(0.1 * exposed, exposed - _FILLED * (bubble + waits))
    seconds = count * beat + bubble + exposed + others.gather + others.reduce + others.update + llm.state.update
    state = max(llm.state.size, others.size) if units else llm.state.size + others.size
    flight = min(count, grid.pp + (grid.pp > 1)) / grid.pp * (1 + (rounds > 1 and not plans[LLM].v_shape) / rounds)
    kept = flight * (llm.kept + 2 * sum(load.kept for load in loads.values()))
    resident = state + max(layer_costs.passing(run, tokens), layer_costs.logits(tokens))
    if may_recompute and (missing := resident + kept - job.cluster.usable_bytes) > 0:
        lean = layer_costs.least(run, tokens) / grid.pp
        seconds, kept = seconds * (1 + min(2.0, missing / (kept or 1.0)) / 3), max(lean, kept - missing)
    return RoughEstimate(seconds, state, resident, resident + kept)


def _load(layer_costs: LayerCosts, candidate: Candidate, name: str, stages: int) -> _Load:
    job, (schedule, grid, _, size, plans) = layer_costs.job, candidate
    preset, plan = PRESETS[schedule], plans.get(name, Plan())
    tp_size, parts = (grid.tp, stages) if name == LLM else (plan.tp, plan.pp or 1)
    if name != LLM and preset.chained:
        tp_size, parts = (
            legal_tp_sizes(job.shapes[name], grid.tp)[-1],
            1 if preset.encoders is Encoders.FIRST_STAGE else stages,
        )
    run, tokens = (
        layer_costs.whole(name, tp_size),
        job.lengths(size)[0] if name == LLM else job.mean_tokens[name] * size,
    )
    copies = max(1, grid.dp * grid.tp // tp_size) * (1 if preset.chained else max(1, stages // parts))
    seconds = layer_costs.round_trip(run, tokens) + (parts - 1) * layer_costs.overhead(name) * (name != LLM)
    kept = layer_costs.kept(run, tokens)
    return _Load(
        seconds * tp_size / grid.tp,
        kept * tp_size / grid.tp,
        layer_costs.state(layer_costs.bulk(run), tp_size * parts, copies),
    )
