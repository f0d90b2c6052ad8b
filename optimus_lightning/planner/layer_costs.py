"""The seconds and bytes of any run of layers, for a job."""

from itertools import accumulate
from typing import NamedTuple

from optimus_lightning.planner.job import Job
from optimus_lightning.planner.workload import Bulk
from optimus_lightning.schedule.placement import LLM

_MOMENTS = 2  # of Adam
# What is summed over layers, after their FLOPs. The last two count those that have a backward, and that keep something.
_PARAMETERS, _TRAINED, _KEPT, _BACKWARDS, _KEEPING = range(2, 7)


class Run(NamedTuple):
    """Layers ``start`` to ``stop`` of a module, split over ``width`` lanes."""

    module: str
    start: int
    stop: int
    tp_size: int = 1


class State(NamedTuple):
    """What a rank's weights cost it: bytes, and the seconds to gather them, to sum their gradients and to update."""

    size: float = 0.0
    gather: float = 0.0
    reduce: float = 0.0
    update: float = 0.0

    def plus(self, other: "State") -> "State":
        return State(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))


class LayerCosts:
    def __init__(self, job: Job) -> None:
        self.job, self._precision = job, job.precision
        self._sums: dict[str, list[list[float]]] = {}
        for name, shape in job.attending.items():
            bulks = shape.bulk or [Bulk()] * len(shape.layers)
            rows = [
                (*work, *bulk, work.backward > 0, bulk.kept > 0) for work, bulk in zip(shape.layers, bulks, strict=True)
            ]
            self._sums[name] = [[0.0, *accumulate(column)] for column in zip(*rows, strict=True)]

    def whole(self, module: str, tp_size: int = 1) -> Run:
        return Run(module, 0, len(self.job.shapes[module].layers), tp_size)

    def flops(self, run: Run, backward: bool) -> float:
        """Of one token, over all lanes, without recomputation."""
        return self._sum(run, backward)

    def layers(self, run: Run, backward: bool) -> float:
        """Those that take part in a pass."""
        return self._sum(run, _BACKWARDS) if backward else run.stop - run.start

    def bulk(self, run: Run) -> Bulk:
        return Bulk(self._sum(run, _PARAMETERS), self._sum(run, _TRAINED), self._sum(run, _KEPT))

    def seconds(self, run: Run, backward: bool, tokens: float) -> float:
        rates, layers = self.job.profile.modules[run.module], self.layers(run, backward)
        share = tokens / run.tp_size
        seconds = (rates.backward if backward else rates.forward).seconds(layers, self.flops(run, backward) * share)
        if backward and self.job.recompute and (again := self._sum(run, _KEEPING)):
            flops = self.flops(run, False) * again / (run.stop - run.start)
            seconds += rates.forward.seconds(again, flops * share) - rates.forward.task
        return seconds

    def head_seconds(self, backward: bool, tokens: float) -> float:
        """Those of the output head, if it stays with the step."""
        rates = self.job.profile.modules[LLM]
        return (rates.backward if backward else rates.forward).flop * self.job.shapes[LLM].head[backward] * tokens

    def tp_comm_time(self, run: Run, backward: bool, tokens: float) -> float:
        """The seconds of a pass's tensor-parallel collectives."""
        shape, passes = self.job.shapes[run.module], 1 + (backward and self.job.recompute)
        each = self.job.cluster.gather_seconds(self.hidden(run.module, tokens), run.tp_size)
        return each * shape.collectives * passes * (self._sum(run, _KEEPING) if backward else run.stop - run.start)

    def round_trip(self, run: Run, tokens: float) -> float:
        return sum(self.seconds(run, back, tokens) + self.tp_comm_time(run, back, tokens) for back in (False, True))

    def overhead(self, module: str) -> float:
        """The seconds that one more chunk adds to a round trip."""
        rates = self.job.profile.modules[module]
        return rates.forward.task + rates.backward.task + 2 * self.job.cluster.message_microseconds / 1e6

    def hidden(self, module: str, tokens: float) -> float:
        """The bytes that pass from one layer to the next."""
        return tokens * self.job.shapes[module].width * self._precision.activation

    def kept(self, run: Run, tokens: float) -> float:
        """The bytes that each lane keeps from a forward to its backward."""
        return self.least(run, tokens) if self.job.recompute else self._inside(run, tokens)

    def spare(self, run: Run, tokens: float) -> float:
        """Those that the strategy spares for each layer that it recomputes."""
        return (self.kept(run, tokens) - self.least(run, tokens)) / max(1, run.stop - run.start)

    def least(self, run: Run, tokens: float) -> float:
        """Those that it keeps if every layer is recomputed, and so keeps only its input."""
        return min(self._inside(run, tokens), self._sum(run, _KEEPING) * self.hidden(run.module, tokens) / run.tp_size)

    def passing(self, run: Run, tokens: float) -> float:
        """Those that a backward needs on top, for a layer's gradients."""
        return self._inside(run, tokens) / max(1.0, self._sum(run, _KEEPING)) * (0.5 + self.job.recompute)

    def logits(self, tokens: float) -> float:
        """Those that a loss needs on its step's rank, for a moment: the logits, and two gradients of their size."""
        return 3 * tokens * self.job.shapes[LLM].vocabulary * self.job.profile.modules[LLM].logit_bytes

    def state(self, bulk: Bulk, tp_size: int, replicas: int) -> State:
        """For weights that are split over ``width`` lanes, and whose ``replicas`` share the update."""
        sizes, job, trained = self._precision, self.job, bulk.trained / tp_size
        weights = sizes.weight + sizes.activation * (sizes.activation < sizes.weight)  # autocast keeps its casts
        updated = trained / replicas if job.shard_optimizer else trained
        size = bulk.parameters / tp_size * weights + trained * sizes.gradient + updated * _MOMENTS * sizes.weight
        gather, reduce = (
            job.cluster.gather_seconds(trained * each, replicas, job.devices // replicas)
            for each in (sizes.weight, sizes.gradient)
        )
        return State(size, gather, reduce, updated * job.profile.update_seconds)

    def mfu(self, seconds: float) -> float:
        """Of a step that takes so long. Padding and recomputation do not count."""
        job = self.job
        flops = sum(sum(shape.work(0, None)) * job.mean_tokens[name] for name, shape in job.attending.items())
        flops += sum(job.shapes[LLM].head) * job.mean_tokens[LLM]
        return flops * job.batch / (seconds * job.devices * job.cluster.peak_tflops * 1e12)

    def shared(self) -> State:
        return self.state(self.job.shapes[LLM].shared, 1, self.job.devices)

    def _inside(self, run: Run, tokens: float) -> float:
        return self._sum(run, _KEPT) * tokens * self.job.profile.modules[run.module].kept_bytes / run.tp_size

    def _sum(self, run: Run, column: int) -> float:
        sums = self._sums[run.module][column]
        return sums[run.stop] - sums[run.start]
