"""Cuts a model according to a request, and builds the engine that trains it."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import timedelta
from math import log10

import torch
import torch.distributed as dist
from torch import nn

from optimus_lightning.distributed.buckets import BUCKET_BYTES
from optimus_lightning.distributed.consensus import gather_objects, together
from optimus_lightning.distributed.groups import Groups, host_world
from optimus_lightning.distributed.loading import Sources, load_own
from optimus_lightning.distributed.weights import ModelWeights, list_weights
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.effects import PartState
from optimus_lightning.model.layout import Layout
from optimus_lightning.model.pretrained import pin_kernel_device
from optimus_lightning.model.shapes import checkpoints_layers, precision_of, shapes_of
from optimus_lightning.model.spec import ModelSpec
from optimus_lightning.planner.choice import Request
from optimus_lightning.planner.choose import choose
from optimus_lightning.planner.cluster import Cluster
from optimus_lightning.planner.costs import CPU, GPU, Device
from optimus_lightning.planner.mix import Size
from optimus_lightning.planner.plan import Plan
from optimus_lightning.planner.workload import ModuleShape
from optimus_lightning.runtime.engine import Engine
from optimus_lightning.runtime.profiler import product_rate
from optimus_lightning.runtime.shortcuts import Shortcuts
from optimus_lightning.runtime.tools import Tools
from optimus_lightning.schedule.placement import LLM

_GPU_OVERHEAD, _CPU_OVERHEAD = 512, 16  # tokens
_LAYER_FLOPS = 2e7  # what a core multiplies in the time that a layer's forward spends in Python


def build_engine(
    root: nn.Module,
    layout: Layout | None,
    request: Request,
    microbatch_size: int | None,
    sources: Sources | None,
    device: torch.device,
    timeout: timedelta | None,
    devices_per_node: int,
    precision: str,
    trains: bool,
    sample: Callable[[ModelSpec], list[list[Size]]] | None = None,
) -> Engine:
    """``sample`` gives the rows' sizes in some of this rank's batches."""
    world = host_world(timeout)
    kind = _typical_device(device, world)
    memory = _device_memory(device, devices_per_node)
    memories, nodes = zip(*gather_objects((memory, devices_per_node), world), strict=True)
    cluster = Cluster.around(kind, min(nodes), min(memories))
    with together(world):
        spec = ModelSpec(root, layout)
        request = _keeping_encoders_whole(request, spec)
        shapes = shapes_of(spec)
    if not trains:  # what a rank has frozen does not matter then
        shapes = gather_objects(shapes, world)[0]
    batches = []
    if sample is not None and any(gather_objects(_is_large(shapes, cluster), world)):
        batches = [rows for own in gather_objects(sample(spec), world) for rows in own]
    with together(world):
        manner = precision_of(spec, precision), checkpoints_layers(spec)
        choice = choose(request, shapes, dist.get_world_size(), kind, cluster, *manner, batches)
        holders = spec.holders(choice.placement)
        weights = list_weights(spec, choice.placement, holders, choice.placement.grid.tp_rank(dist.get_rank()))
    plans = gather_objects((choice.arguments(), shapes), world)
    for rank, plan in enumerate(plans):
        if plan != plans[0]:
            cause = f"Ranks 0 and {rank} planned differently ({plans[0][0]} and {plan[0]})."
            raise OptimusError(f"{cause} Give every rank the same model, frozen parts and strategy arguments.")
    groups = Groups(choice.placement, (weight.sharing for weight in weights), timeout)
    groups.warm_up(min(BUCKET_BYTES, sum(weight.nbytes for weight in weights)), device)
    if sources is not None:
        with together(world):
            load_own(root, weights, sources, groups.stage, device)
    model_weights = ModelWeights(root, weights, holders, groups, device)
    model_weights.cut()
    pin_kernel_device(root, device)
    trims = request.preset.trims_padding and not any(one.cross_attention for one in spec.layout.encoders.values())
    overhead, pipelined = _microbatch_overhead(shapes[LLM], kind), choice.placement.grid.pp > 1
    shortcuts = Shortcuts(microbatch_size, spec.layout.split is not None, trims, overhead, pipelined)
    return Engine(Tools(spec, model_weights, choice, shortcuts), model_weights, choice, shapes, kind, request)


def _is_large(shapes: Mapping[str, ModuleShape], cluster: Cluster) -> bool:
    """Whether the plan may depend on the lengths of the data: its weights would take a twentieth of a device."""
    return 4 * sum(size.parameters for shape in shapes.values() for size in shape.sizes) > cluster.usable_bytes / 20


def _keeping_encoders_whole(request: Request, spec: ModelSpec) -> Request:
    """An encoder with hooks or batch statistics can stay with its step only if every rank holds it."""
    staying = any(PartState(spec, name).why_whole() for name in (*spec.encoders, *spec.generators))
    free = bool(request.preset.alternatives) and request.encoders is None
    return replace(request, encoders=Plan(pp=1)) if staying and free else request


def _microbatch_overhead(decoder: ModuleShape, device: Device) -> float:
    """The tokens that take as long as a layer's pass over its weights, and on a CPU as its Python code too."""
    if device.offload_bytes is not None:
        return _GPU_OVERHEAD
    return _CPU_OVERHEAD + _LAYER_FLOPS * len(decoder.layers) / max(1.0, decoder.work(0, None).forward)


def _device_memory(device: torch.device, devices_per_node: int) -> int:
    """In bytes. The CPU ranks of a node share the host's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // devices_per_node


def _typical_device(device: torch.device, world: dist.ProcessGroup) -> Device:
    """A GPU's figures are nominal. CPUs differ far more, so their rate is measured, to the nearest power of ten."""
    if device.type == "cuda":
        return GPU
    if torch.are_deterministic_algorithms_enabled():
        return CPU
    rate = max(gather_objects(product_rate(device, torch.float32, seconds=0.01), world))
    return replace(CPU, flops=CPU.flops * 10.0 ** round(log10(rate / CPU.flops)))
