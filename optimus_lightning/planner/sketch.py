"""A candidate's step time and memory in closed form. It only decides which ones are worth simulating."""

from math import ceil
from typing import NamedTuple

from optimus_lightning.plan.placement import LLM
from optimus_lightning.plan.plan import Plan
from optimus_lightning.planner.candidates import CHAINED, Candidate
from optimus_lightning.planner.cuts import spans
from optimus_lightning.planner.degrees import legal_widths
from optimus_lightning.planner.prices import Prices, State

_FILLED = 0.7  # of the bubbles, by encoder work
_STALLED = 0.4  # of the spread of lengths, as the stages wait for the longer microbatches
_LEFT_BY_SPLITTING = {False: 0.5, True: 0.3}  # of a pipeline's bubble, without and with a V


class Sketch(NamedTuple):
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


def sketch(prices: Prices, candidate: Candidate, thrifty: bool) -> Sketch:
    job, (schedule, grid, laps, size, plans) = prices.job, candidate
    count, (tokens, spread) = job.batch // grid.dp / size, job.lengths(size)
    units = {}
    if schedule == "disttrain":
        units = {name: len(span) for name, span in spans(grid, job.loaded, plans).items()}
    loads = {name: _load(prices, candidate, name, units.get(name, grid.pp)) for name in job.shapes}
    llm, run = loads.pop(LLM), prices.whole(LLM, grid.tp)
    encoding, others = sum(load.seconds for load in loads.values()), prices.shared()
    for load in loads.values():
        others = others.plus(load.state)
    stages, hops = units.get(LLM, grid.pp), laps * prices.overhead(LLM)
    if schedule == "balanced":
        stages = max(1, round(laps * grid.pp * llm.seconds / (llm.seconds + encoding))) / laps  # type: ignore[assignment]
    layers = (ceil(run.stop / stages) + laps * ceil(run.stop / (stages * laps))) / 2 * stages / grid.pp
    beat = max(
        llm.seconds * layers / run.stop * grid.pp / stages, (llm.seconds + encoding) / grid.pp * (schedule in CHAINED)
    )
    if units:
        beat = max(beat, *(load.seconds / units[name] for name, load in loads.items()), 0.0)
    elif schedule == "first_stage":
        beat = max(beat, encoding + (0.0 if plans[LLM].layers else llm.seconds / grid.pp))
    beat += hops + sum(prices.head_seconds(backward, tokens) for backward in (False, True)) / grid.pp
    bubble = (grid.pp - 1) * (
        beat / laps + 2 * job.cluster.link(grid.seats).seconds(prices.hidden(LLM, tokens) / grid.tp)
    )
    bubble += max(0.0, grid.pp - count) * beat * (1 - 1 / laps) + llm.state.gather + llm.state.reduce
    if schedule == "auto" and grid.tp == 1 and not job.recompute:
        bubble *= _LEFT_BY_SPLITTING[plans[LLM].v_shape] * laps
    bubble += _STALLED * spread / tokens * count * beat * (1 - 1 / grid.pp)
    exposed = 0.0 if units or schedule in CHAINED else count * encoding / grid.pp
    if schedule in ("optimus", "auto"):
        gaps = count * sum(prices.gap(run, backward, tokens) for backward in (False, True)) / grid.pp
        exposed = max(0.1 * exposed, exposed - _FILLED * (bubble + gaps))
    seconds = count * beat + bubble + exposed + others.gather + others.reduce + others.update + llm.state.update
    state = max(llm.state.size, others.size) if units else llm.state.size + others.size
    flight = min(count, grid.pp + (grid.pp > 1)) / grid.pp * (1 + (laps > 1 and not plans[LLM].v_shape) / laps)
    kept = flight * (llm.kept + 2 * sum(load.kept for load in loads.values()))
    resident = state + max(prices.passing(run, tokens), prices.logits(tokens))
    if thrifty and (missing := resident + kept - job.cluster.usable_bytes) > 0:
        lean = prices.least(run, tokens) / grid.pp
        seconds, kept = seconds * (1 + min(2.0, missing / (kept or 1.0)) / 3), max(lean, kept - missing)
    return Sketch(seconds, state, resident, resident + kept)


def _load(prices: Prices, candidate: Candidate, name: str, stages: int) -> _Load:
    job, (schedule, grid, _, size, plans) = prices.job, candidate
    plan = plans.get(name, Plan())
    width, parts = (grid.tp, stages) if name == LLM else (plan.tp, plan.pp or 1)
    if name != LLM and schedule in CHAINED:
        width, parts = legal_widths(job.shapes[name], grid.tp)[-1], 1 if schedule == "first_stage" else stages
    run, tokens = prices.whole(name, width), job.lengths(size)[0] if name == LLM else job.mean_tokens[name] * size
    copies = max(1, grid.dp * grid.tp // width) * (1 if schedule in CHAINED else max(1, stages // parts))
    seconds = prices.round_trip(run, tokens) + (parts - 1) * prices.overhead(name) * (name != LLM)
    kept = prices.kept(run, tokens)
    return _Load(
        seconds * width / grid.tp, kept * width / grid.tp, prices.state(prices.bulk(run), width * parts, copies)
    )
