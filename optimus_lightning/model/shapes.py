"""What planning knows of a model, from the sizes of its weight matrices and from which of them train."""

from collections.abc import Iterable
from dataclasses import replace
from math import gcd, prod
from typing import Any

import torch
from torch import nn

from optimus_lightning.model.experts import Experts, find_experts
from optimus_lightning.model.finding import FoundEncoder
from optimus_lightning.model.parts import part_of
from optimus_lightning.model.spec import ModelSpec
from optimus_lightning.model.splitting import Splitting
from optimus_lightning.planner.workload import LayerSize, Mixture, ModuleShape, Work
from optimus_lightning.schedule.placement import FIRST, LAST, LLM

_ATTENDING = 4  # a layer with fewer matrices cannot hold both attention and an MLP

Parameters = list[nn.Parameter]


def shapes_of(spec: ModelSpec) -> dict[str, ModuleShape]:
    shapes, listed = {}, set()
    for name in (*spec.encoders, *spec.generators):
        part = spec.parts[name]
        helpers = part.listing.helpers if isinstance(part.listing, FoundEncoder) else ()
        modules = [*part.placed, *map(spec.root.get_submodule, helpers)]
        layers = part.layers or [nn.ModuleList(modules)]
        inside, ordered = set(_parameters(layers)), _parameters(modules)
        entry = next((index for index, parameter in enumerate(ordered) if parameter in inside), 0)
        before, after = ordered[:entry], [parameter for parameter in ordered[entry:] if parameter not in inside]
        follows = name in spec.generators
        shape = _shape(layers, follows or any(p.requires_grad for p in before), before, after, part.splitting)
        shapes[name] = replace(shape, follows=follows, attention=shape.attention * bool(part.layers))
        listed |= {*inside, *ordered}
    decoder, (first, last) = spec.parts[LLM], (_parameters(spec.parts[name].placed) for name in (FIRST, LAST))
    listed |= {*_parameters(decoder.layers), *first, *last}
    shared = [parameter for _, parameter in spec.root.named_parameters() if parameter not in listed]
    head = _head(spec, set(shared)) if not any(parameter.ndim > 1 for parameter in last) else []
    downstream = {*_parameters(decoder.layers), *last, *head}
    upstream = any(p.requires_grad and p not in downstream for _, p in spec.root.named_parameters())
    llm = _shape(decoder.layers, upstream, first, last, decoder.splitting)
    flops = sum(2.0 * prod(_size(weight)) for weight in head)
    llm = replace(
        llm,
        attention=llm.attention / 2,  # it is causal
        vocabulary=next((_size(p)[0] for p in reversed([*last, *head]) if p.ndim > 1), 0),
        shared=_layer_size(shared, 0.0),
        head=Work(flops, flops * (1 + any(weight.requires_grad for weight in head))),
    )
    return {LLM: llm, **shapes}


def _head(spec: ModelSpec, shared: set[nn.Parameter]) -> Parameters:
    """The weight of the output head that the step runs: its largest linear module."""
    modules = (spec.talkers[-1] if spec.talkers else spec.root).modules()
    weights: list[Any] = [m.weight for m in modules if isinstance(m, nn.Linear) and m.weight in shared]
    return sorted(weights, key=lambda weight: prod(_size(weight)))[-1:]


def precision_of(spec: ModelSpec, setting: str) -> str:
    """A model that was loaded in 16 bits stays so under the Trainer's default ``setting``."""
    largest = max(_parameters(spec.parts[LLM].layers), key=lambda p: prod(_size(p)), default=None)
    by_size = {2: "bf16-true", 8: "64-true"}.get(4 if largest is None else _dtype(largest).itemsize)
    if setting in ("bf16-true", "16-true", "64-true"):
        return setting
    return by_size or ("bf16-mixed" if "16" in setting or "transformer-engine" in setting else "32-true")


def checkpoints_layers(spec: ModelSpec) -> bool:
    """As far as a Hugging Face model says so."""
    return any(getattr(layer, "gradient_checkpointing", None) is True for layer in spec.parts[LLM].layers)


def _shape(
    layers: list[nn.Module], upstream: bool, stem: Parameters, head: Parameters, splitting: Splitting | None
) -> ModuleShape:
    """A layer computes weight gradients only if it trains, and input gradients only if something before it does."""
    assert splitting is not None
    works, layer_sizes = [], []
    found = [experts for layer in layers for experts in find_experts(layer)]
    routed = {p: experts for experts in found for p in experts.modules[0].parameters()}
    for index, layer in enumerate(layers):
        own, last = list(layer.parameters()), index == len(layers) - 1
        forward = backward = 0.0
        for parameters in (own, head) if last else (own,):
            matrices = [(_flops(p, routed.get(p)), p.requires_grad) for p in parameters if p.ndim > 1]
            upstream = upstream or any(parameter.requires_grad for parameter in parameters)
            forward += sum(flops for flops, _ in matrices)
            backward += sum(flops * (upstream + trained) for flops, trained in matrices)
        works.append(Work(forward, backward))
        # A transformer layer keeps about as many values as go into and come out of its matrices.
        kept = sum(sum(_size(p)[-2:]) * (routed[p].active if p in routed else 1) for p in own if p.ndim > 1) * upstream
        layer_sizes.append(_layer_size([*(() if index else stem), *own, *(head if last else ())], kept))
    sizes = [_size(p) for p in layers[0].parameters() if p.ndim > 1]
    width = sizes[0][-1] if sizes else 0
    mixture = None
    if splitting.experts:
        of_flops = sum(_flops(*each) for each in routed.items()) / sum(work.forward for work in works)
        of_parameters = sum(prod(_size(p)) for p in routed) / sum(size.parameters for size in layer_sizes)
        mixture = Mixture(gcd(*(one.shares for one in found)), found[0].active, of_flops, min(1.0, of_parameters))
    return ModuleShape(
        tuple(works),
        tuple((what, count) for count, what in splitting.divided.items()),
        splitting.unsplittable,
        sizes=tuple(layer_sizes),
        width=width,
        attention=4.0 * width * (len(sizes) >= _ATTENDING),
        collectives=2 * len(splitting.rows) // len(layers),
        mixture=mixture,
    )


def _flops(matrix: nn.Parameter, experts: Experts | None) -> float:
    """For one token, which passes only its own experts."""
    return 2.0 * prod(_size(matrix)) * (1.0 if experts is None else experts.active / experts.number)


def _layer_size(parameters: Parameters, kept: float) -> LayerSize:
    """A quantised weight counts as the plain values that would take its bytes."""
    counts = [(prod(part_of(p).shape) * p.element_size() / _dtype(p).itemsize, p.requires_grad) for p in parameters]
    return LayerSize(sum(count for count, _ in counts), sum(count for count, trained in counts if trained), kept)


def _size(parameter: nn.Parameter) -> tuple[int, ...]:
    """bitsandbytes packs a 4-bit matrix into one column, and keeps its shape and type beside it."""
    return tuple(getattr(vars(parameter).get("quant_state"), "shape", None) or part_of(parameter).shape)


def _dtype(parameter: nn.Parameter) -> torch.dtype:
    """The type in which it takes part in products."""
    plain = parameter.dtype if parameter.element_size() > 1 else torch.bfloat16
    return getattr(vars(parameter).get("quant_state"), "dtype", None) or plain


def _parameters(modules: Iterable[nn.Module]) -> Parameters:
    return [parameter for module in modules for parameter in module.parameters()]
