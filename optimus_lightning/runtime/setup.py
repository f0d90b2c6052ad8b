"""Cuts a model according to a request, and builds the engine that trains it."""

from dataclasses import replace
from datetime import timedelta
from math import log10

import torch
import torch.distributed as dist
from torch import nn

from optimus_lightning.model.anatomy import Anatomy
from optimus_lightning.model.families.pretrained import pin_kernel_device
from optimus_lightning.model.layout import Layout
from optimus_lightning.model.shapes import checkpoints_layers, precision_of, shapes_of
from optimus_lightning.model.standins import StandIns
from optimus_lightning.parallel.consensus import Attempt, gather_objects
from optimus_lightning.parallel.groups import Groups, host_world
from optimus_lightning.parallel.loading import Sources, load_own
from optimus_lightning.parallel.residency import Residency, list_weights
from optimus_lightning.plan.cluster import Cluster
from optimus_lightning.plan.costs import CPU, GPU, Device
from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.planner.choose import choose
from optimus_lightning.planner.request import Request
from optimus_lightning.runtime.engine import Engine
from optimus_lightning.runtime.rate import product_rate


def build_engine(
    root: nn.Module,
    layout: Layout,
    request: Request,
    sources: Sources | None,
    device: torch.device,
    timeout: timedelta | None,
    devices_per_node: int,
    precision: str,
) -> Engine:
    world, attempt = host_world(timeout), Attempt()
    kind = _typical_device(device, world)
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
    memories, nodes = zip(*gather_objects((memory, devices_per_node), world), strict=True)
    cluster = Cluster.around(kind, min(nodes), memory and min(memories))
    with attempt.guard():
        anatomy = Anatomy(root, layout)
        shapes = shapes_of(anatomy)
        manner = precision_of(anatomy, precision), checkpoints_layers(anatomy)
        choice = choose(request, shapes, dist.get_world_size(), kind, cluster, *manner)
        holders = anatomy.holders(choice.placement)
        weights = list_weights(anatomy, choice.placement, holders, choice.placement.grid.lane(dist.get_rank()))
    attempt.settle(world)
    plans = gather_objects((choice.arguments(), shapes), world)
    for rank, plan in enumerate(plans):
        if plan != plans[0]:
            raise OptimusError(
                f"Ranks 0 and {rank} planned differently ({plans[0][0]} and {plan[0]}). Give every rank the same "
                "model, frozen parts and strategy arguments."
            )
    groups = Groups(choice.placement, (weight.sharing for weight in weights), timeout)
    if sources is not None:
        with attempt.guard():
            load_own(root, weights, sources, groups.stage, device)
        attempt.settle(world)
    residency = Residency(root, weights, holders, groups, device)
    residency.cut()
    pin_kernel_device(root, device)
    return Engine(StandIns(anatomy, device), residency, choice, shapes, kind, request)


def _typical_device(device: torch.device, world: dist.ProcessGroup) -> Device:
    """A GPU's figures are nominal. CPUs differ far more, so their rate is measured, to the nearest power of ten."""
    if device.type == "cuda":
        return GPU
    if torch.are_deterministic_algorithms_enabled():
        return CPU
    rate = max(gather_objects(product_rate(device, torch.float32, seconds=0.01), world))
    return replace(CPU, flops=CPU.flops * 10.0 ** round(log10(rate / CPU.flops)))
