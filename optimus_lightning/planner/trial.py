"""Plays some steps of a job under one choice, with the policies and the simulator that training uses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import floor
from statistics import fmean
from typing import NamedTuple

from optimus_lightning.plan.mix import Size
from optimus_lightning.plan.placement import LLM
from optimus_lightning.plan.workload import BatchSize, CallSize
from optimus_lightning.planner.choice import Choice
from optimus_lightning.planner.estimate import Estimate
from optimus_lightning.planner.job import Job
from optimus_lightning.planner.prices import Prices
from optimus_lightning.schedule.contest import fastest
from optimus_lightning.schedule.graph import Graph
from optimus_lightning.schedule.policies.thrift import least, peaks
from optimus_lightning.schedule.simulator import Simulation
from optimus_lightning.schedule.timeline import CAUSES

_WHOLE_POD = 1500  # LLM tasks, at most. Of a larger pod, only one replica is played


@dataclass(frozen=True)
class Trial:
    """
    Attributes:
        memory_limit: That with which the choice fits, if it needs one.
        peak_bytes: The most on any rank in any step.
    """

    choice: Choice
    microbatch_size: int
    memory_limit: float | None
    peak_bytes: float
    estimate: Estimate
    simulations: Sequence[Simulation]

    @property
    def seconds(self) -> float:
        """Those of a step, with what its simulation does not cover."""
        outside = sum(self.estimate.around.values()) + self.estimate.update_seconds
        return fmean(simulation.seconds for simulation in self.simulations) + outside

    def bubbles(self) -> dict[str, float]:
        """The share of the step that is idle, by cause."""
        idle = {cause: self.estimate.around.get(cause, 0.0) for cause in CAUSES}
        for simulation in self.simulations:
            for cause, seconds in simulation.timeline().idle().items():
                idle[cause] += seconds / simulation.graph.seats / len(self.simulations)
        return {cause: seconds / self.seconds for cause, seconds in idle.items()}


class Row(NamedTuple):
    """One line of the planner's table. A row without a ``trial`` is DDP's or FSDP's.

    Attributes:
        bubbles: The share of the step that is idle, by cause.
    """

    schedule: str
    plan: str
    seconds: float
    bubbles: Mapping[str, float]
    mfu: float
    peak_bytes: float
    trial: Trial | None = None


def play(prices: Prices, choice: Choice, microbatch_size: int, thrifty: bool = False) -> Trial:
    """If it is ``thrifty``, layers are recomputed as far as the device's memory asks."""
    job, estimate = prices.job, Estimate(prices, choice.placement, microbatch_size)
    graphs = [_graph(job, choice, estimate, sizes, microbatch_size) for sizes in job.steps]

    def under(limit: float | None) -> Trial:
        for graph in graphs:
            graph.limit = limit
        simulations = [fastest(graph, choice.presets) for graph in graphs]
        peak = max(
            kept + estimate.resident[stage % one.graph.pp]
            for one in simulations
            for stage, kept in enumerate(peaks(one.graph, one.schedule))
        )
        return Trial(choice, microbatch_size, limit, peak, estimate, simulations)

    trial, room = under(None), job.cluster.usable_bytes - max(estimate.resident)
    if trial.peak_bytes <= job.cluster.usable_bytes or not thrifty:
        return trial
    return under(floor(max(room, *(least(graph) + 1 for graph in graphs))))


def _graph(job: Job, choice: Choice, estimate: Estimate, sizes: list[Size], microbatch_size: int) -> Graph:
    """The step ends with its busiest pod. Each microbatch is a batch, and the ranks take turns to own one."""
    placement, grid = choice.placement, choice.placement.grid
    share = job.batch // grid.dp
    rates = {name: sum(shape.work(0, None)) for name, shape in job.attending.items()}

    def work(samples: list[Size]) -> float:
        return sum(rate * job.tokens(name, size) for size in samples for name, rate in rates.items())

    starts = range(0, job.batch, share * placement.pod)
    sizes = max((sizes[start : start + share * placement.pod] for start in starts), key=work)
    if 2 * len(sizes) // microbatch_size * len(placement.chunks[LLM]) > _WHOLE_POD:
        # Dealing evens out the replicas, so every n-th sample by size stands for one of them.
        kept = sorted(range(len(sizes)), key=lambda index: -work([sizes[index]]))[:: placement.pod]
        sizes, placement = [sizes[index] for index in sorted(kept)], replace(placement, pod=1)
    most = {name: microbatch_size * max(job.tokens(name, size) for size in sizes) for name in job.shapes}
    batches = []
    for index, start in enumerate(range(0, len(sizes), microbatch_size)):
        samples = sizes[start : start + microbatch_size]
        tokens = microbatch_size * max(size.tokens for size in samples)
        calls = []
        for name in placement.encoders:
            items, own = sum(s.items.get(name, 0) for s in samples), sum(s.encoder_tokens(name) for s in samples)
            if items:
                count = min(items, choice.pieces(job.shapes, estimate, name, tokens, own, most[name]))
                edges = pairwise(items * piece // count for piece in range(count + 1))
                calls.append(CallSize(name, tuple(own * (high - low) / items for low, high in edges)))
        calls.append(CallSize(LLM, (tokens,)))
        calls += [CallSize(name, (sum(job.tokens(name, s) for s in samples),)) for name in placement.generators]
        batches.append(BatchSize(index % (grid.seats * placement.pod), tuple(calls), tokens))
    return Graph(placement, batches, estimate)
