"""How fast one device runs each module, and how much it keeps: from a data sheet, or measured and saved."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.cluster import Cluster
from optimus_lightning.planner.fields import Stored

_UPDATE_TRAFFIC = 7  # values that AdamW reads and writes for each parameter


class Precision(NamedTuple):
    """The bytes of one weight and of one activation. Gradients are always summed in 32 bits or more."""

    weight: int
    activation: int

    @classmethod
    def named(cls, name: object) -> "Precision":
        if str(name) not in _PRECISIONS:
            raise OptimusError(f"precision={name!r} cannot be planned for. Use one of {', '.join(_PRECISIONS)}.")
        return _PRECISIONS[str(name)]

    @property
    def gradient(self) -> int:
        return max(4, self.weight)


_PRECISIONS = {"32-true": Precision(4, 4), "bf16-mixed": Precision(4, 2), "64-true": Precision(8, 8)}
_PRECISIONS |= {name.partition("-")[0]: precision for name, precision in _PRECISIONS.items()}  # their short names
_PRECISIONS |= dict.fromkeys(("bf16-true", "16-true"), Precision(2, 2))


@dataclass(frozen=True)
class Pass:
    """The seconds of a task: some for each task, some for each of its layers, and some for each FLOP."""

    task: float
    layer: float
    flop: float

    def seconds(self, layers: float, flops: float) -> float:
        return self.task + self.layer * layers + self.flop * flops


@dataclass(frozen=True)
class Rates:
    """A module's speed, and its bytes for each value that a layer is estimated to keep and for each logit."""

    forward: Pass
    backward: Pass
    kept_bytes: float
    logit_bytes: float

    def of(self, backward: bool) -> Pass:
        return self.backward if backward else self.forward


@dataclass(frozen=True)
class Profile(Stored):
    """Each module's rates on one kind of device, in one precision.

    Attributes:
        device: Where it comes from.
        step_seconds: The host's time for one step, outside its tasks and its update.
        update_seconds: The optimizer's time for each parameter.
    """

    FORMAT = "optimus-profile"
    device: str
    precision: str
    modules: Mapping[str, Rates]
    step_seconds: float
    update_seconds: float

    def __post_init__(self) -> None:
        Precision.named(self.precision)
        for name, rates in self.modules.items():
            if not rates.forward.seconds(1, 1):
                raise OptimusError(f"modules.{name}.forward must take some time.")

    @classmethod
    def analytic(cls, cluster: Cluster, precision: str, modules: Iterable[str]) -> "Profile":
        sizes = Precision.named(precision)
        rate = cluster.peak_tflops * 1e12 * cluster.efficiency * (cluster.float32_share if sizes.activation > 2 else 1)
        each = Pass(cluster.task_microseconds / 1e6, cluster.layer_microseconds / 1e6, 1 / rate)
        rates = Rates(each, each, sizes.activation, sizes.gradient)
        update = _UPDATE_TRAFFIC * sizes.weight / (cluster.memory_gigabytes_per_second * 1e9)
        return cls("analytic", precision, dict.fromkeys(modules, rates), 0.0, update)
