"""Cuts a model according to a request, and builds the engine that trains it."""

from dataclasses import replace
from datetime import timedelta
from math import ceil, log10, prod

import torch
import torch.distributed as dist
from torch import nn

from optimus_lightning.model.anatomy import Anatomy
from optimus_lightning.model.families.pretrained import pin_kernel_device
from optimus_lightning.model.layout import Layout
from optimus_lightning.model.parts import part_of
from optimus_lightning.model.standins import StandIns
from optimus_lightning.parallel.consensus import Attempt, gather_objects
from optimus_lightning.parallel.groups import Groups, host_world
from optimus_lightning.parallel.loading import Sources, load_own
from optimus_lightning.parallel.residency import Residency, list_weights
from optimus_lightning.plan.costs import CPU, GPU, Device
from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.plan.placement import LLM
from optimus_lightning.planner.choose import choose
from optimus_lightning.planner.request import Request
from optimus_lightning.runtime.engine import Engine
from optimus_lightning.runtime.rate import product_rate

_STATE_SHARE = 0.6  # of a GPU's memory, for the LLM's weights, gradients and optimizer state


def build_engine(
    root: nn.Module,
    layout: Layout,
    request: Request,
    sources: Sources | None,
    device: torch.device,
    timeout: timedelta | None,
) -> Engine:
    world, attempt = host_world(timeout), Attempt()
    kind = _typical_device(device, world)
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
    memories = gather_objects(memory, world)
    with attempt.guard():
        anatomy = Anatomy(root, layout)
        shapes = anatomy.shapes()
        least_devices = 1 if memory is None else ceil(_state_bytes(anatomy) / (_STATE_SHARE * min(memories)))
        choice = choose(request, shapes, dist.get_world_size(), kind, least_devices)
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


def _state_bytes(anatomy: Anatomy) -> int:
    """A trained parameter also has a gradient and, under Adam, two moments."""
    parameters = (parameter for layer in anatomy.layers[LLM] for parameter in layer.parameters())
    return sum(prod(part_of(p).shape) * p.element_size() * (4 if p.requires_grad else 1) for p in parameters)
