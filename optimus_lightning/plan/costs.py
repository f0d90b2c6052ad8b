"""Task durations: analytic at first, then fitted to measurements.

The arithmetic is plain Python on purpose. Every rank of a pipeline fits the same measurements and must get the same
bits, as the schedules that they derive have to agree.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from optimus_lightning.plan.placement import Placement
from optimus_lightning.plan.workload import ModuleShape

_MEMORY = 0.7  # the weight that earlier measurements keep after each step
_SWEEPS = 12


@dataclass(frozen=True)
class Device:
    """Rough figures that stand in for measurements until there are some."""

    flops: float
    task_seconds: float
    transfer_seconds: float
    typical_tokens: int


CPU = Device(flops=5e10, task_seconds=1e-3, transfer_seconds=3e-4, typical_tokens=256)
GPU = Device(flops=3e14, task_seconds=1e-3, transfer_seconds=3e-4, typical_tokens=2048)


class Kind(NamedTuple):
    """The tasks that share one cost curve."""

    module: str
    chunk: int
    backward: bool


class Measurement(NamedTuple):
    """A task's seconds of computing, and those that it waited for its collectives, if they were seen undisturbed."""

    kind: Kind
    tokens: float
    items: int
    seconds: float
    gap: float | None = None


class _Curve:
    """``seconds = a * tokens + b + c * items``, by non-negative least squares that forgets old steps.

    Items count for an LLM that adds image tokens of its own, which the batch's token count does not show.
    """

    def __init__(self) -> None:
        self.gram = [[0.0] * 3 for _ in range(3)]
        self.moment = [0.0] * 3
        self.weights = [0.0] * 3

    def update(self, measurements: list[Measurement]) -> None:
        gram = self.gram = [[value * _MEMORY for value in row] for row in self.gram]
        moment = self.moment = [value * _MEMORY for value in self.moment]
        for _, tokens, items, seconds, _ in measurements:
            point = (tokens, 1.0, items)
            for i in range(3):
                moment[i] += point[i] * seconds
                for j in range(3):
                    gram[i][j] += point[i] * point[j]
        # Coordinate descent starts at the token term, so tasks of one size are taken to scale with their size.
        weights = self.weights
        for _ in range(_SWEEPS):
            for i, row in enumerate(gram):
                if row[i] > 0:
                    fitted = row[0] * weights[0] + row[1] * weights[1] + row[2] * weights[2]
                    weights[i] = max(0.0, weights[i] + (moment[i] - fitted) / row[i])

    def at(self, tokens: float, items: int) -> float:
        per_token, fixed, per_item = self.weights
        return per_token * tokens + fixed + per_item * items


class Costs:
    """Predicts how long each task of a placement takes.

    Attributes:
        head: For each stage, the seconds that gathering the LLM's updated weights takes.
        tail: The same for summing its gradients.
        fill: The share of a tensor-parallel gap that whole encoder kernels fill.
    """

    def __init__(self, shapes: Mapping[str, ModuleShape], placement: Placement, device: Device) -> None:
        self.device = device
        self._flops = {
            Kind(module, index, backward): shapes[module].work(chunk.start, chunk.stop)[backward]
            / placement.width(module)
            for module, chunks in placement.chunks.items()
            for index, chunk in enumerate(chunks)
            for backward in (False, True)
        }
        self.head, self.tail = [0.0] * placement.grid.pp, [0.0] * placement.grid.pp
        self.fill = 0.75
        self._curves: dict[Kind, _Curve] = {}
        self._gaps: dict[Kind, _Curve] = {}
        self._scale = 1.0  # measured over analytic time, for the kinds that have not run yet

    def activations(self, kind: Kind, tokens: float) -> float:
        """What a forward keeps for its backward, in a unit that is only good for comparing tasks."""
        return max(1.0, self._flops[kind]) * tokens

    def flops(self, kind: Kind, tokens: float) -> float:
        """Those of one lane's matrix products."""
        return self._flops[kind] * tokens

    def analytic(self, kind: Kind, tokens: float) -> float:
        return self.device.task_seconds + self.flops(kind, tokens) / self.device.flops

    def seconds(self, kind: Kind, tokens: float, items: int) -> float:
        curve = self._curves.get(kind)
        return self._scale * self.analytic(kind, tokens) if curve is None else curve.at(tokens, items)

    def gap(self, kind: Kind, tokens: float, items: int) -> float:
        """Seconds in tensor-parallel collectives. Nothing is scheduled into them before they have been measured."""
        return self._gaps[kind].at(tokens, items) if kind in self._gaps else 0.0

    def update_fill(self, used: float, offered: float) -> None:
        """Take in how many seconds of gaps one step's guests used, of those in which they had work left."""
        if offered > 0:
            self.fill = _MEMORY * self.fill + (1 - _MEMORY) * min(1.0, max(0.05, used / offered))

    def update(self, measurements: Iterable[Measurement]) -> None:
        """Take in one step's measurements."""
        by_kind: dict[Kind, list[Measurement]] = {}
        measured = analytic = 0.0
        for measurement in measurements:
            by_kind.setdefault(measurement.kind, []).append(measurement)
            measured += measurement.seconds
            analytic += self.analytic(measurement.kind, measurement.tokens)
        for kind, found in by_kind.items():
            self._curves.setdefault(kind, _Curve()).update(found)
            if gaps := [one._replace(seconds=one.gap) for one in found if one.gap is not None]:
                self._gaps.setdefault(kind, _Curve()).update(gaps)
        if analytic:
            self._scale = measured / analytic
