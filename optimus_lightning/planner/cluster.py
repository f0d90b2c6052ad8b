"""The hardware that a plan is made for."""

from dataclasses import dataclass
from math import ceil

from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.costs import Device
from optimus_lightning.planner.fields import require_positive

GIB = 2**30
_USABLE = 0.9  # of a device's memory. The rest goes to the allocator's slack and to communication buffers


@dataclass(frozen=True)
class Link:
    """What one device can send in one direction."""

    gigabytes_per_second: float
    microseconds: float

    def __post_init__(self) -> None:
        require_positive(self, "gigabytes_per_second")

    def seconds(self, size: float, links: int = 1) -> float:
        return self.microseconds / 1e6 + size / (links * self.gigabytes_per_second * 1e9)


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """Identical nodes, with their devices and links.

    Attributes:
        peak_tflops: The dense rate in 16 bits, which MFU is measured against.
        float32_share: The share of that rate which is left in 32 bits.
        efficiency: The share of the rate that a layer's kernels reach together.
        memory_gigabytes_per_second: It bounds the optimizer's update.
        host_link: To the host's memory, if the device has its own.
        layer_microseconds: What one pass of one layer takes however small it is.
        task_microseconds: The host's time to start one task. A profile replaces this and the two above.
        message_microseconds: The host's time for the messages of one task of a pipeline.
        step_microseconds: The host's time for the exchanges of one step.
    """

    name: str
    devices_per_node: int
    memory_gib: float
    peak_tflops: float
    efficiency: float
    memory_gigabytes_per_second: float
    node_link: Link
    network: Link
    host_link: Link | None = None
    float32_share: float = 1.0
    layer_microseconds: float = 0.0
    task_microseconds: float = 0.0
    message_microseconds: float = 0.0
    step_microseconds: float = 0.0

    def __post_init__(self) -> None:
        require_positive(self, "devices_per_node", "memory_gib", "peak_tflops", "memory_gigabytes_per_second")
        for name in ("efficiency", "float32_share"):
            if not 0 < getattr(self, name) <= 1:
                raise OptimusError(f"{name} must be above 0 and at most 1, not {getattr(self, name)}.")

    @classmethod
    def around(cls, device: Device, devices_per_node: int, memory: float | None) -> "Cluster":
        """Nominal figures, where only the kind of device is known. With no ``memory``, everything fits."""
        latency, gpu = device.transfer_seconds * 1e6, device.offload_bytes is not None
        return cls(
            name="GPU" if gpu else "CPU",
            devices_per_node=devices_per_node,
            memory_gib=(memory or 2**60) / GIB,
            peak_tflops=device.flops / 1e12,
            efficiency=1.0,
            memory_gigabytes_per_second=2000.0 if gpu else 10.0,
            node_link=Link(100.0, 50.0) if gpu else Link(1.0, latency),
            network=Link(20.0, latency) if gpu else Link(1.0, latency),
            host_link=Link(device.offload_bytes / 1e9, 0.0) if device.offload_bytes else None,
            message_microseconds=latency,
            task_microseconds=device.task_seconds * 1e6,
        )

    @property
    def usable_bytes(self) -> float:
        return self.memory_gib * GIB * _USABLE

    def link(self, devices: int) -> Link:
        """The slowest link among so many neighbouring devices."""
        return self.node_link if devices <= self.devices_per_node else self.network

    def gather_seconds(self, size: float, ranks: int, stride: int = 1) -> float:
        """An all-gather or reduce-scatter of ``size`` bytes in all, among every ``stride``-th device.

        Ranks on one node share the traffic that leaves it, so their network links add up.
        """
        if ranks == 1 or not size:
            return 0.0
        size *= (ranks - 1) / ranks
        inside = self.node_link.seconds(size)
        if ranks * stride <= self.devices_per_node:
            return inside
        return max(inside, self.network.seconds(size, ceil(self.devices_per_node / stride)))
