"""The cost model: each task's time and memory, analytic at first and then fitted to measurements.

The arithmetic is plain Python on purpose. Every rank of a pipeline fits the same measurements and must get the same
bits, as the schedules that they derive have to agree.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from optimus_lightning.planner.workload import NO_WORK, ModuleShape
from optimus_lightning.schedule.actions import AFTER, BEFORE, BETWEEN, Kind
from optimus_lightning.schedule.placement import FIRST, LAST, LLM, STEP, Placement

_DECAY = 0.7  # the weight that earlier measurements keep after each step
_SWEEPS = 12
_EFFICIENT = 0.95
_SLOWNESS_DECAY = 0.9  # what remains of a rank's slowness after a step in which it ran no encoder task


@dataclass(frozen=True)
class Device:
    """Rough figures that stand in for measurements until there are some."""

    flops: float
    task_seconds: float
    transfer_seconds: float
    typical_tokens: int
    offload_bytes: float | None = None  # a second, to or from the host, if the device has memory of its own


CPU = Device(flops=5e10, task_seconds=1e-3, transfer_seconds=3e-4, typical_tokens=256)
GPU = Device(flops=3e14, task_seconds=1e-3, transfer_seconds=3e-4, typical_tokens=2048, offload_bytes=2.5e10)


class Measurement(NamedTuple):
    """A task's seconds of computing.

    Attributes:
        tp_comm_time: Those that it waited for its collectives, if they were seen undisturbed.
        weight_time: Those of its weight gradients, if they were computed apart.
        rank: Where it ran, if other ranks could have run it.
    """

    kind: Kind
    tokens: float
    seconds: float
    tp_comm_time: float | None = None
    weight_time: float | None = None
    rank: int | None = None


class Footprint(NamedTuple):
    """The bytes that a forward over ``tokens`` keeps, and those that are spared by each layer that is recomputed."""

    tokens: float
    kept: float
    spare: float


class _Curve:
    """``seconds = a * tokens + b``, by non-negative least squares that forgets old steps."""

    def __init__(self) -> None:
        self.sums = [0.0] * 5
        self.per_token = self.fixed = 0.0

    def update(self, points: Iterable[tuple[float, float]]) -> None:
        terms = [(1.0, tokens, tokens * tokens, seconds, tokens * seconds) for tokens, seconds in points]
        self.sums = [_DECAY * old + sum(new) for old, *new in zip(self.sums, *terms, strict=True)]
        count, tokens, squares, seconds, products = self.sums
        # Coordinate descent starts at the token term, so tasks of one size are taken to scale with their size.
        for _ in range(_SWEEPS):
            self.per_token = max(0.0, (products - self.fixed * tokens) / squares) if squares else 0.0
            self.fixed = max(0.0, (seconds - self.per_token * tokens) / count)

    def at(self, tokens: float) -> float:
        return self.per_token * tokens + self.fixed


class CostModel:
    """Predicts the time and memory of each task of a placement, for the scheduler, the simulator and the planner.

    Attributes:
        all_gather_time: For each stage, the seconds that gathering the LLM's updated weights takes.
        reduce_time: The same for summing its gradients.
        fill: The share of a tensor-parallel collective's time that whole encoder kernels fill.
        footprints: For each forward that has been measured, the largest bytes a token so far, at the most tokens.
        slowness: For each rank of the balance group, its time for an encoder task over the fastest rank's.
        latest: The measurements of the last step.
    """

    def __init__(self, shapes: Mapping[str, ModuleShape], placement: Placement, device: Device) -> None:
        self.device = device
        chunks = (((name, index), chunk) for name, own in placement.chunks.items() for index, chunk in enumerate(own))
        works = {key: shapes[key[0]].work(chunk.start, chunk.stop) for key, chunk in chunks}
        works |= dict.fromkeys([(STEP, BEFORE), (STEP, BETWEEN), (FIRST, 0), (LAST, 0)], NO_WORK)
        works[STEP, AFTER] = shapes[LLM].head
        kinds = (Kind(*key, backward) for key in works for backward in (False, True))
        self._flops = {kind: works[kind[:2]][kind.backward] / placement.tp_size(kind.module) for kind in kinds}
        backwards = ((k, flops) for k, flops in self._flops.items() if k.backward and flops and k.module != STEP)
        self._weight_share = {k: max(0.0, 1 - self._flops[k._replace(backward=False)] / f) for k, f in backwards}
        self.slowness = [1.0] * placement.balance_size
        self.footprints: dict[Kind, Footprint] = {}
        self._bytes = 1.0  # of activations, for each FLOP of the kinds that have not been measured
        self.all_gather_time, self.reduce_time = [0.0] * placement.grid.pp, [0.0] * placement.grid.pp
        self.fill = 0.75
        self.latest: list[Measurement] = []
        self._curves: dict[Kind, _Curve] = {}
        self._tp_comm_times: dict[Kind, _Curve] = {}
        self._scale = 1.0  # measured over analytic time, for the kinds that have not run yet

    def activations(self, kind: Kind, tokens: float) -> float:
        """What a forward keeps for its backward: bytes once there are footprints, and FLOPs until then."""
        if (known := self.footprints.get(kind)) is not None:
            return known.kept * tokens / known.tokens
        return self._bytes * max(1.0, self._flops[kind]) * tokens

    def spare(self, kind: Kind, tokens: float) -> float:
        """The bytes that each recomputed layer spares."""
        known = self.footprints.get(kind)
        return 0.0 if known is None else known.spare * tokens / known.tokens

    def update_footprints(self, found: Iterable[tuple[Kind, Footprint]]) -> None:
        for kind, new in found:
            both = (self.footprints.get(kind, new), new)
            tokens, largest = max(one.tokens for one in both), max(both, key=lambda one: one.kept / one.tokens)
            self.footprints[kind] = Footprint(*(value * tokens / largest.tokens for value in largest))
        if flops := sum(self.flops(kind, known.tokens) for kind, known in self.footprints.items()):
            self._bytes = sum(known.kept for known in self.footprints.values()) / flops

    def efficient_tokens(self, module: str, most: float) -> float:
        """The smallest call of a module that reaches 95% of the throughput of one of ``most`` tokens."""
        kinds = [kind for kind in self._flops if kind.module == module]
        fixed, whole = (sum(self.seconds(kind, tokens) for kind in kinds) for tokens in (0.0, most))
        return most * fixed / (whole / _EFFICIENT - whole + fixed) if whole > 0 else most

    def flops(self, kind: Kind, tokens: float) -> float:
        """Those of one rank's matrix products."""
        return self._flops[kind] * tokens

    def analytic(self, kind: Kind, tokens: float) -> float:
        """The seconds that FLOPs suggest. A step's first forward has run before planning, so it takes none."""
        if kind == (STEP, BEFORE, False):
            return 0.0
        return self.device.task_seconds + self.flops(kind, tokens) / self.device.flops

    def seconds(self, kind: Kind, tokens: float) -> float:
        curve = self._curves.get(kind)
        return self._scale * self.analytic(kind, tokens) if curve is None else curve.at(tokens)

    def tp_comm_time(self, kind: Kind, tokens: float) -> float:
        """Seconds in tensor-parallel collectives. Nothing is scheduled into them before they have been measured."""
        return self._tp_comm_times[kind].at(tokens) if kind in self._tp_comm_times else 0.0

    def weight_share(self, kind: Kind) -> float:
        """The part of a backward that computes weight gradients, for which no other task waits."""
        return self._weight_share.get(kind, 0.0)

    def update_fill(self, used: float, offered: float) -> None:
        """Take in the seconds that a step's overlapped tasks used, of those in which they had work left."""
        if offered > 0:
            self.fill = _DECAY * self.fill + (1 - _DECAY) * min(1.0, max(0.05, used / offered))

    def update(self, measurements: Iterable[Measurement]) -> None:
        """Take in one step's measurements."""
        self.latest = measurements = list(measurements)
        self._update_slowness([one for one in measurements if one.rank is not None])
        by_kind: dict[Kind, list[Measurement]] = {}
        for measurement in measurements:
            by_kind.setdefault(measurement.kind, []).append(measurement)
        for kind, found in by_kind.items():
            points = ((m.tokens, m.seconds / (1.0 if m.rank is None else self.slowness[m.rank])) for m in found)
            self._curves.setdefault(kind, _Curve()).update(points)
            if overlaps := [(one.tokens, one.tp_comm_time) for one in found if one.tp_comm_time is not None]:
                self._tp_comm_times.setdefault(kind, _Curve()).update(overlaps)
            split = [(one.weight_time, one.seconds) for one in found if one.weight_time is not None and one.seconds]
            if split:
                weight_time, whole = map(sum, zip(*split, strict=True))
                self._weight_share[kind] = _DECAY * self.weight_share(kind) + (1 - _DECAY) * weight_time / whole
        if analytic := sum(self.analytic(one.kind, one.tokens) for one in measurements):
            self._scale = sum(one.seconds for one in measurements) / analytic

    def _update_slowness(self, measurements: list[Measurement]) -> None:
        """Compare each rank's tasks with their predictions. The median counts, as one late task says little."""
        ratios: dict[int | None, list[float]] = {}
        for one in measurements:
            if (expected := self.seconds(one.kind, one.tokens)) > 0 and one.kind in self._curves:
                ratios.setdefault(one.rank, []).append(one.seconds / expected)
        medians = {rank: median(found) for rank, found in ratios.items()}
        if len(medians) < 2 or min(medians.values()) <= 0:
            medians = {}
        usual = min((ratio / self.slowness[rank or 0] for rank, ratio in medians.items()), default=1.0)
        slowness = [
            (old + medians[rank] / usual) / 2 if rank in medians else 1 + (old - 1) * _SLOWNESS_DECAY
            for rank, old in enumerate(self.slowness)
        ]
        self.slowness = [value / min(slowness) for value in slowness]
