"""The costs of one placement's tasks and weights, before anything has run."""

from optimus_lightning.plan.costs import AFTER, Costs, Device, Kind
from optimus_lightning.plan.placement import LLM, STEP, Placement
from optimus_lightning.planner.prices import Prices, Run, State


class Estimate(Costs):
    """It stands where training has measurements, so the policies and the simulator need no changes.

    Attributes:
        resident: For each stage, the bytes that a rank needs beside the activations that its schedule keeps.
        around: By cause, the seconds of a step that lie outside its simulation.
    """

    def __init__(self, prices: Prices, placement: Placement, microbatch_size: int) -> None:
        job, grid, cluster = prices.job, placement.grid, prices.job.cluster
        tokens = {name: mean * microbatch_size for name, mean in job.mean_tokens.items()}
        latency = cluster.link(grid.seats).seconds(prices.hidden(LLM, tokens[LLM]) / grid.tp)
        offload = cluster.host_link.gigabytes_per_second * 1e9 if cluster.host_link else None
        super().__init__(job.attending, placement, Device(1.0, 0.0, latency, round(tokens[LLM]), offload))
        self._prices, self._message = prices, cluster.message_microseconds / 1e6 * (grid.seats * placement.pod > 1)
        self._runs: dict[tuple[str, int], Run] = {}
        longest = microbatch_size * max(size.tokens for sizes in job.steps for size in sizes)
        llm, others, passing = [State()] * grid.pp, [prices.shared()] * grid.pp, [prices.logits(longest)] * grid.pp
        for name, chunks in placement.chunks.items():
            for index, chunk in enumerate(chunks):
                run = self._runs[name, index] = Run(name, chunk.start, chunk.stop, placement.width(name))
                stages, states = placement.stages(chunk), llm if name == LLM else others
                state = prices.state(prices.bulk(run), run.width, len(stages) * grid.tp // run.width * grid.dp)
                for stage in stages:
                    states[stage] = states[stage].plus(state)
                    passing[stage] = max(passing[stage], prices.passing(run, tokens[name]))
        both = [ours.plus(theirs) for ours, theirs in zip(llm, others, strict=True)]
        # All other weights are gathered before the LLM's, and their gradients are summed after everything.
        first, last = max(state.gather for state in others), max(state.reduce for state in others)
        self.head, self.tail = [max(0.0, state.gather - first) for state in both], [state.reduce for state in llm]
        embeddings = prices.hidden(LLM, job.mean_tokens[LLM]) * job.batch / job.devices  # of a rank's open steps
        self.resident = [state.size + extra + embeddings for state, extra in zip(both, passing, strict=True)]
        host = job.profile.step_seconds + cluster.step_microseconds / 1e6 * (job.devices > 1)
        self.around = {"dp_gather": first, "dp_reduce": last, "host": host}
        self.update_seconds = max(state.update for state in both)

    def seconds(self, kind: Kind, tokens: float) -> float:
        if kind[:2] not in self._runs:
            own = self._prices.head_seconds(kind.backward, tokens) if kind[:2] == (STEP, AFTER) else 0.0
            return own + self._message
        return self._prices.seconds(self._runs[kind[:2]], kind.backward, tokens) + self._message

    def gap(self, kind: Kind, tokens: float) -> float:
        return self._prices.gap(self._runs[kind[:2]], kind.backward, tokens)

    def activations(self, kind: Kind, tokens: float) -> float:
        """The policies share room by these sizes, so a chunk that keeps nothing gets a negligible one above 0."""
        return self._prices.kept(self._runs[kind[:2]], tokens) or super().activations(kind, tokens) * 1e-12

    def spare(self, kind: Kind, tokens: float) -> float:
        return self._prices.spare(self._runs[kind[:2]], tokens)

    def weight_share(self, kind: Kind) -> float:
        """Checkpointed layers never put off their weight gradients."""
        return 0.0 if self._prices.job.recompute else super().weight_share(kind)
