"""Simulates some steps of a job under one choice, with the scheduler and the simulator that training uses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import floor
from statistics import fmean
from typing import NamedTuple

from optimus_lightning.planner.choice import Choice
from optimus_lightning.planner.job import Job
from optimus_lightning.planner.layer_costs import ProfiledCostModel
from optimus_lightning.planner.mix import Size
from optimus_lightning.schedule.graph import BatchSize, CallSize, Graph
from optimus_lightning.schedule.placement import LLM
from optimus_lightning.schedule.policies.recompute import least, peaks
from optimus_lightning.schedule.selection import fastest
from optimus_lightning.schedule.simulator import Simulation
from optimus_lightning.schedule.timeline import CAUSES

_WHOLE_GROUP = 1500  # LLM tasks, at most. Of a larger balance group, only one replica is simulated


@dataclass(frozen=True)
class Trial:
    """A choice with its simulated steps, the ``memory_limit`` that it needs to fit, if any, and its highest peak."""

    choice: Choice
    microbatch_size: int
    memory_limit: float | None
    peak_bytes: float
    estimate: ProfiledCostModel
    simulations: Sequence[Simulation]

    @property
    def seconds(self) -> float:
        """Those of a step, with what its simulation does not cover."""
        outside = sum(self.estimate.unsimulated.values()) + self.estimate.update_seconds
        return fmean(simulation.seconds for simulation in self.simulations) + outside

    def bubbles(self) -> dict[str, float]:
        """The share of the step that is idle, by cause."""
        idle = {cause: self.estimate.unsimulated.get(cause, 0.0) for cause in CAUSES}
        for simulation in self.simulations:
            for cause, seconds in simulation.timeline().idle().items():
                idle[cause] += seconds / simulation.graph.size / len(self.simulations)
        return {cause: seconds / self.seconds for cause, seconds in idle.items()}


class Row(NamedTuple):
    """A line of the planner's table, with idle shares by cause. One without a ``trial`` is DDP's or FSDP's."""

    schedule: str
    plan: str
    seconds: float
    bubbles: Mapping[str, float]
    mfu: float
    peak_bytes: float
    trial: Trial | None = None


def play(job: Job, choice: Choice, microbatch_size: int, may_recompute: bool = False) -> Trial:
    """Simulate the job's steps. With ``may_recompute``, a preset that can do so recomputes layers to fit."""
    estimate = ProfiledCostModel(job, choice.placement, microbatch_size)
    graphs = [_graph(job, choice, estimate, sizes, microbatch_size) for sizes in job.steps]

    def under(limit: float | None) -> Trial:
        for graph in graphs:
            graph.limit = limit
        simulations = [fastest(graph, choice.presets) for graph in graphs]
        by_stage = (each for one in simulations for each in enumerate(peaks(one.graph, one.schedule)))
        peak = max(kept + estimate.resident[stage % simulations[0].graph.pp] for stage, kept in by_stage)
        return Trial(choice, microbatch_size, limit, peak, estimate, simulations)

    trial, memory_budget = under(None), job.cluster.usable_bytes - max(estimate.resident)
    if trial.peak_bytes <= job.cluster.usable_bytes or not (may_recompute and choice.preset.follows_memory_limit):
        return trial
    return under(floor(max(memory_budget, *(least(graph) + 1 for graph in graphs))))


def _graph(job: Job, choice: Choice, estimate: ProfiledCostModel, sizes: list[Size], microbatch_size: int) -> Graph:
    """The graph of the busiest balance group. Each microbatch is a batch, and the ranks take turns to own one."""
    placement, share = choice.placement, job.batch // choice.placement.grid.dp * choice.placement.balance_replicas
    rates = {name: shape.flops for name, shape in job.attending.items()}

    def work(samples: list[Size]) -> float:
        return sum(rate * job.tokens(name, size) for size in samples for name, rate in rates.items())

    sizes = max((sizes[start : start + share] for start in range(0, job.batch, share)), key=work)
    if 2 * len(sizes) // microbatch_size * len(placement.chunks[LLM]) > _WHOLE_GROUP:
        # Rebalancing evens out the replicas, so every n-th sample by size stands for one of them.
        kept = sorted(range(len(sizes)), key=lambda index: -work([sizes[index]]))[:: placement.balance_replicas]
        sizes, placement = [sizes[index] for index in sorted(kept)], replace(placement, balance_replicas=1)
    most = {name: microbatch_size * max(job.tokens(name, size) for size in sizes) for name in job.shapes}
    batches = []
    for index, start in enumerate(range(0, len(sizes), microbatch_size)):
        samples = sizes[start : start + microbatch_size]
        tokens = microbatch_size * max(size.tokens for size in samples)
        calls = []
        for name in placement.encoders:
            items, own = sum(s.items.get(name, 0) for s in samples), sum(s.encoder_tokens(name) for s in samples)
            if items:
                count = min(items, choice.count_microbatches(job.shapes, estimate, name, tokens, own, most[name]))
                edges = pairwise(items * microbatch // count for microbatch in range(count + 1))
                calls.append(CallSize(name, tuple(own * (high - low) / items for low, high in edges)))
        calls.append(CallSize(LLM, (tokens,)))
        calls += [CallSize(name, (sum(job.tokens(name, s) for s in samples),)) for name in placement.generators]
        turn, replica = divmod(index, placement.balance_replicas)
        ranks = placement.grid.replica_size
        batches.append(BatchSize(replica * ranks + turn % ranks, tuple(calls), tokens))
    return Graph(placement, batches, estimate)
