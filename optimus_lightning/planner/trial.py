"""Plays some steps of a job under one choice, with the policies and the simulator that training uses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import floor
from statistics import fmean
from typing import NamedTuple

from optimus_lightning.planner.choice import Choice
from optimus_lightning.planner.costs import CostModel, Device
from optimus_lightning.planner.job import Job
from optimus_lightning.planner.layer_costs import LayerCosts, Run, State
from optimus_lightning.planner.mix import Size
from optimus_lightning.schedule.actions import AFTER, Kind
from optimus_lightning.schedule.graph import BatchSize, CallSize, Graph
from optimus_lightning.schedule.placement import LLM, STEP, Placement
from optimus_lightning.schedule.policies.recompute import least, peaks
from optimus_lightning.schedule.selection import fastest
from optimus_lightning.schedule.simulator import Simulation
from optimus_lightning.schedule.timeline import CAUSES

_WHOLE_GROUP = 1500  # LLM tasks, at most. Of a larger pod, only one replica is played


class ProfiledCostModel(CostModel):
    """It stands where training has measurements, so the policies and the simulator need no changes.

    Attributes:
        resident: For each stage, the bytes that a rank needs beside the activations that its schedule keeps.
        around: By cause, the seconds of a step that lie outside its simulation.
    """

    def __init__(self, layer_costs: LayerCosts, placement: Placement, microbatch_size: int) -> None:
        job, grid, cluster = layer_costs.job, placement.grid, layer_costs.job.cluster
        tokens = {name: mean * microbatch_size for name, mean in job.mean_tokens.items()}
        latency = cluster.link(grid.replica_size).seconds(layer_costs.hidden(LLM, tokens[LLM]) / grid.tp)
        offload = cluster.host_link.gigabytes_per_second * 1e9 if cluster.host_link else None
        super().__init__(job.attending, placement, Device(1.0, 0.0, latency, round(tokens[LLM]), offload))
        self._layer_costs, self._message = (
            layer_costs,
            cluster.message_microseconds / 1e6 * (grid.replica_size * placement.balance_replicas > 1),
        )
        self._runs: dict[tuple[str, int], Run] = {}
        longest = microbatch_size * max(size.tokens for sizes in job.steps for size in sizes)
        llm, others, passing = (
            [State()] * grid.pp,
            [layer_costs.shared()] * grid.pp,
            [layer_costs.logits(longest)] * grid.pp,
        )
        for name, chunks in placement.chunks.items():
            for index, chunk in enumerate(chunks):
                run = self._runs[name, index] = Run(name, chunk.start, chunk.stop, placement.tp_size(name))
                stages, states = placement.stages(chunk), llm if name == LLM else others
                state = layer_costs.state(
                    layer_costs.bulk(run), run.tp_size, len(stages) * grid.tp // run.tp_size * grid.dp
                )
                for stage in stages:
                    states[stage] = states[stage].plus(state)
                    passing[stage] = max(passing[stage], layer_costs.passing(run, tokens[name]))
        both = [ours.plus(theirs) for ours, theirs in zip(llm, others, strict=True)]
        # All other weights are gathered before the LLM's, and their gradients are summed after everything.
        first, last = max(state.gather for state in others), max(state.reduce for state in others)
        self.all_gather_time, self.reduce_time = (
            [max(0.0, state.gather - first) for state in both],
            [state.reduce for state in llm],
        )
        embeddings = layer_costs.hidden(LLM, job.mean_tokens[LLM]) * job.batch / job.devices  # of a rank's open steps
        self.resident = [state.size + extra + embeddings for state, extra in zip(both, passing, strict=True)]
        host = job.profile.step_seconds + cluster.step_microseconds / 1e6 * (job.devices > 1)
        self.around = {"dp_gather": first, "dp_reduce": last, "host": host}
        self.update_seconds = max(state.update for state in both)

    def seconds(self, kind: Kind, tokens: float) -> float:
        if kind[:2] not in self._runs:
            own = self._layer_costs.head_seconds(kind.backward, tokens) if kind[:2] == (STEP, AFTER) else 0.0
            return own + self._message
        return self._layer_costs.seconds(self._runs[kind[:2]], kind.backward, tokens) + self._message

    def tp_comm_time(self, kind: Kind, tokens: float) -> float:
        return self._layer_costs.tp_comm_time(self._runs[kind[:2]], kind.backward, tokens)

    def activations(self, kind: Kind, tokens: float) -> float:
        """The policies share room by these sizes, so a chunk that keeps nothing gets a negligible one above 0."""
        return self._layer_costs.kept(self._runs[kind[:2]], tokens) or super().activations(kind, tokens) * 1e-12

    def spare(self, kind: Kind, tokens: float) -> float:
        return self._layer_costs.spare(self._runs[kind[:2]], tokens)

    def weight_share(self, kind: Kind) -> float:
        """Checkpointed layers never put off their weight gradients."""
        return 0.0 if self._layer_costs.job.recompute else super().weight_share(kind)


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
    estimate: ProfiledCostModel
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
                idle[cause] += seconds / simulation.graph.size / len(self.simulations)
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


def play(layer_costs: LayerCosts, choice: Choice, microbatch_size: int, may_recompute: bool = False) -> Trial:
    """If it is ``thrifty``, layers are recomputed as far as the device's memory asks."""
    job, estimate = layer_costs.job, ProfiledCostModel(layer_costs, choice.placement, microbatch_size)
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

    trial, memory_budget = under(None), job.cluster.usable_bytes - max(estimate.resident)
    if trial.peak_bytes <= job.cluster.usable_bytes or not may_recompute:
        return trial
    return under(floor(max(memory_budget, *(least(graph) + 1 for graph in graphs))))


def _graph(job: Job, choice: Choice, estimate: ProfiledCostModel, sizes: list[Size], microbatch_size: int) -> Graph:
    """The step ends with its busiest pod. Each microbatch is a batch, and the ranks take turns to own one."""
    placement, grid = choice.placement, choice.placement.grid
    share = job.batch // grid.dp
    rates = {name: sum(shape.work(0, None)) for name, shape in job.attending.items()}

    def work(samples: list[Size]) -> float:
        return sum(rate * job.tokens(name, size) for size in samples for name, rate in rates.items())

    starts = range(0, job.batch, share * placement.balance_replicas)
    sizes = max((sizes[start : start + share * placement.balance_replicas] for start in starts), key=work)
    if 2 * len(sizes) // microbatch_size * len(placement.chunks[LLM]) > _WHOLE_GROUP:
        # Dealing evens out the replicas, so every n-th sample by size stands for one of them.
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
        batches.append(BatchSize(index % (grid.replica_size * placement.balance_replicas), tuple(calls), tokens))
    return Graph(placement, batches, estimate)
