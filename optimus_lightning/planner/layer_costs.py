"""Costs from a job's profile, for planning before anything has run.

``LayerCosts`` has the formulas. ``ProfiledCostModel`` gives them to the scheduler and the simulator as a
``CostModel``, and ``closed_form`` adds them up without a simulation.
"""

from typing import NamedTuple

from optimus_lightning.planner.costs import CostModel, Device
from optimus_lightning.planner.job import Job
from optimus_lightning.planner.workload import LayerSize, Work
from optimus_lightning.schedule.actions import AFTER, Kind
from optimus_lightning.schedule.placement import LLM, STEP, Placement

_MOMENTS = 2  # of Adam


class WeightCosts(NamedTuple):
    """What a rank's weights cost it: bytes, and the seconds to gather them, to sum their gradients and to update."""

    size: float = 0.0
    gather: float = 0.0
    reduce: float = 0.0
    update: float = 0.0

    @classmethod
    def of(cls, job: Job, layers: LayerSize, shards: int, replicas: int) -> "WeightCosts":
        """For weights that are split over ``shards`` ranks, and whose ``replicas`` share the update."""
        sizes, trained, stride = job.precision, layers.trained / shards, job.devices // replicas
        weights = sizes.weight + sizes.activation * (sizes.activation < sizes.weight)  # autocast keeps its casts
        updated = trained / replicas if job.shard_optimizer else trained
        state = (_MOMENTS + (sizes.weight < sizes.gradient)) * sizes.gradient  # 16-bit weights have a master
        size = layers.parameters / shards * weights + trained * sizes.gradient + updated * state
        gather = job.cluster.gather_seconds(trained * sizes.weight, replicas, stride)
        reduce = job.cluster.gather_seconds(trained * sizes.gradient, replicas, stride)
        return cls(size, gather, reduce, updated * job.profile.update_seconds)

    def plus(self, other: "WeightCosts") -> "WeightCosts":
        return WeightCosts(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))


class LayerCosts:
    """One rank's seconds and bytes for layers ``start`` to ``stop`` of a module, by default all of them.

    Attributes:
        flops: Of one token, over all tensor-parallel ranks, without recomputation.
        layers: How many take part in the forward, and in the backward.
        overhead: The seconds that one more chunk adds to a forward and its backward.
    """

    def __init__(self, job: Job, module: str, tp_size: int = 1, start: int = 0, stop: int | None = None) -> None:
        self.job, self.tp_size, self.shape, self.rates = job, tp_size, job.shapes[module], job.profile.modules[module]
        stop = len(self.shape.layers) if stop is None else stop
        forward, backward, *size, backwards, self._keeping = (sums[stop] - sums[start] for sums in job.sums[module])
        (work, weights), (parameters, trained, kept) = self.shape.repeated(tp_size), size
        self.flops, self.layers = Work(forward * work, backward * work), (stop - start, backwards)
        self.size = LayerSize(parameters * weights, trained * weights, kept * work)
        self.overhead = self.rates.forward.task + self.rates.backward.task + 2 * job.cluster.message_microseconds / 1e6

    def seconds(self, backward: bool, tokens: float) -> float:
        rates, share = self.rates, tokens / self.tp_size
        seconds = rates.of(backward).seconds(self.layers[backward], self.flops[backward] * share)
        if backward and self.job.recompute and self._keeping:
            flops = self.flops.forward * self._keeping / self.layers[0]
            seconds += rates.forward.seconds(self._keeping, flops * share) - rates.forward.task
        return seconds

    def head_seconds(self, backward: bool, tokens: float) -> float:
        """Those of the module's output head, if it stays with the step."""
        return self.rates.of(backward).flop * self.shape.head[backward] * tokens

    def tp_comm_time(self, backward: bool, tokens: float) -> float:
        """The seconds of a pass's tensor-parallel collectives."""
        each = self.job.cluster.gather_seconds(self.hidden(tokens), self.tp_size)
        passes, mixture = 1 + (backward and self.job.recompute), self.shape.mixture
        # An all-to-all carries a rank's own tokens, once for each of their experts.
        collectives = self.shape.collectives + (2 * mixture.active / self.tp_size if mixture else 0)
        return each * collectives * passes * (self._keeping if backward else self.layers[0])

    def round_trip(self, tokens: float) -> float:
        """The seconds of a forward and its backward."""
        return sum(self.seconds(backward, tokens) + self.tp_comm_time(backward, tokens) for backward in (False, True))

    def hidden(self, tokens: float) -> float:
        """The bytes that pass from one layer to the next."""
        return tokens * self.shape.width * self.job.precision.activation

    def kept(self, tokens: float) -> float:
        """The bytes that stay from a forward to its backward."""
        return self.checkpointed(tokens) if self.job.recompute else self._activations(tokens)

    def checkpointed(self, tokens: float) -> float:
        """Those that stay if every layer is recomputed, and so keeps only its input."""
        return min(self._activations(tokens), self._keeping * self.hidden(tokens) / self.tp_size)

    def temporaries(self, tokens: float) -> float:
        """Those that a backward needs on top, for a layer's gradients."""
        return self._activations(tokens) / max(1.0, self._keeping) * (0.5 + self.job.recompute)

    def logits(self, tokens: float) -> float:
        """Those that a loss needs on its step's rank, for a moment: the logits, and two gradients of their size."""
        return 3 * tokens * self.shape.vocabulary * self.rates.logit_bytes

    def _activations(self, tokens: float) -> float:
        return self.size.kept * tokens * self.rates.kept_bytes / self.tp_size


class ProfiledCostModel(CostModel):
    """The ``CostModel`` of a placement, with a profile where training has measurements.

    Attributes:
        chunks: The costs of each module's chunks.
        resident: For each stage, the bytes that a rank needs beside the activations that its schedule keeps.
        unsimulated: By cause, the idle seconds of a step that lie outside its simulation.
    """

    def __init__(self, job: Job, placement: Placement, microbatch_size: int) -> None:
        grid, cluster, self._llm = placement.grid, job.cluster, LayerCosts(job, LLM)
        tokens = {name: mean * microbatch_size for name, mean in job.mean_tokens.items()}
        latency = cluster.link(grid.replica_size).seconds(self._llm.hidden(tokens[LLM]) / grid.tp)
        offload = cluster.host_link.gigabytes_per_second * 1e9 if cluster.host_link else None
        super().__init__(job.attending, placement, Device(1.0, 0.0, latency, round(tokens[LLM]), offload))
        self._message = cluster.message_microseconds / 1e6 * (placement.balance_size > 1)
        self.chunks: dict[tuple[str, int], LayerCosts] = {}
        longest = microbatch_size * max(size.tokens for sizes in job.steps for size in sizes)
        llm, others = [WeightCosts()] * grid.pp, [WeightCosts.of(job, job.shapes[LLM].shared, 1, job.devices)] * grid.pp
        temporaries = [self._llm.logits(longest)] * grid.pp
        for name, chunks in placement.chunks.items():
            tp_size, totals = placement.tp_size(name), llm if name == LLM else others
            for index, chunk in enumerate(chunks):
                costs = self.chunks[name, index] = LayerCosts(job, name, tp_size, chunk.start, chunk.stop)
                stages = placement.stages(chunk)
                weights = WeightCosts.of(job, costs.size, tp_size, len(stages) * grid.tp // tp_size * grid.dp)
                for stage in stages:
                    totals[stage] = totals[stage].plus(weights)
                    temporaries[stage] = max(temporaries[stage], costs.temporaries(tokens[name]))
        both = [ours.plus(theirs) for ours, theirs in zip(llm, others, strict=True)]
        # All other weights are gathered before the LLM's, and their gradients are summed after everything.
        first, last = max(weights.gather for weights in others), max(weights.reduce for weights in others)
        self.all_gather_time = [max(0.0, weights.gather - first) for weights in both]
        self.reduce_time = [weights.reduce for weights in llm]
        embeddings = self._llm.hidden(job.mean_tokens[LLM]) * job.batch / job.devices  # of a rank's open steps
        self.resident = [weights.size + extra + embeddings for weights, extra in zip(both, temporaries, strict=True)]
        host = job.profile.step_seconds + cluster.step_microseconds / 1e6 * (job.devices > 1)
        self.unsimulated = {"dp_gather": first, "dp_reduce": last, "host": host}
        self.update_seconds = max(weights.update for weights in both)

    def seconds(self, kind: Kind, tokens: float) -> float:
        if kind[:2] in self.chunks:
            return self.chunks[kind[:2]].seconds(kind.backward, tokens) + self._message
        return (self._llm.head_seconds(kind.backward, tokens) if kind[:2] == (STEP, AFTER) else 0.0) + self._message

    def tp_comm_time(self, kind: Kind, tokens: float) -> float:
        return self.chunks[kind[:2]].tp_comm_time(kind.backward, tokens)

    def activations(self, kind: Kind, tokens: float) -> float:
        """The policies share memory by these sizes, so a chunk that keeps nothing gets a negligible one above 0."""
        return self.chunks[kind[:2]].kept(tokens) or super().activations(kind, tokens) * 1e-12

    def spare(self, kind: Kind, tokens: float) -> float:
        costs = self.chunks[kind[:2]]
        return (costs.kept(tokens) - costs.checkpointed(tokens)) / max(1, costs.layers[0])

    def weight_share(self, kind: Kind) -> float:
        """Checkpointed layers never put off their weight gradients."""
        return 0.0 if self._llm.job.recompute else super().weight_share(kind)
