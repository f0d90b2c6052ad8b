"""What planning knows of a model, from the sizes of its weight matrices and from which of them train."""

from collections.abc import Iterable
from dataclasses import replace
from math import prod

from torch import nn

from optimus_lightning.model.anatomy import Anatomy
from optimus_lightning.model.parts import part_of
from optimus_lightning.model.splitting import Splitting
from optimus_lightning.plan.placement import LLM
from optimus_lightning.plan.workload import Bulk, ModuleShape, Work

_ATTENDING = 4  # a layer with fewer matrices cannot hold both attention and an MLP

Parameters = list[nn.Parameter]


def shapes_of(anatomy: Anatomy) -> dict[str, ModuleShape]:
    shapes, listed = {}, set()
    for name, encoder in anatomy.encoders.items():
        layers = encoder.layers or [nn.ModuleList(encoder.parts)]
        inside, ordered = set(_parameters(layers)), _parameters(encoder.parts)
        entry = next((index for index, parameter in enumerate(ordered) if parameter in inside), 0)
        before, after = ordered[:entry], [parameter for parameter in ordered[entry:] if parameter not in inside]
        follows = name in anatomy.following
        upstream = follows or any(p.requires_grad for p in before)
        shape = _shape(layers, upstream, before, after, encoder.last_cut, encoder.splitting)
        shapes[name] = replace(shape, follows=follows, attention=shape.attention * bool(encoder.layers))
        listed |= {*inside, *ordered}
    layers, first, head = anatomy.layers[LLM], _parameters(anatomy.first.values()), _parameters(anatomy.last.values())
    downstream = {*_parameters(layers), *head}
    upstream = any(p.requires_grad and p not in downstream for p in anatomy.root.parameters())
    llm = _shape(layers, upstream, first, head, len(layers) - 1, anatomy.splittings[LLM])
    listed |= {*downstream, *first}
    llm = replace(
        llm,
        attention=llm.attention / 2,  # it is causal
        vocabulary=next((_size(p)[0] for p in reversed(head) if p.ndim > 1), 0),
        shared=_bulk([p for p in anatomy.root.parameters() if p not in listed], 0.0),
    )
    return {LLM: llm, **shapes}


def precision_of(anatomy: Anatomy, setting: str) -> str:
    """A model that was loaded in 16 bits stays so under the Trainer's default ``setting``."""
    largest = max(_parameters(anatomy.layers[LLM]), key=lambda p: prod(_size(p)), default=None)
    by_size = {2: "bf16-true", 8: "64-true"}.get(4 if largest is None else largest.element_size())
    if setting in ("bf16-true", "16-true", "64-true"):
        return setting
    return by_size or ("bf16-mixed" if "16" in setting or "transformer-engine" in setting else "32-true")


def checkpoints_layers(anatomy: Anatomy) -> bool:
    """As far as a Hugging Face model says so."""
    return any(getattr(layer, "gradient_checkpointing", None) is True for layer in anatomy.layers[LLM])


def _shape(
    layers: list[nn.Module], upstream: bool, stem: Parameters, head: Parameters, last_cut: int, splitting: Splitting
) -> ModuleShape:
    """A layer computes weight gradients only if it trains, and input gradients only if something before it does."""
    works, bulks = [], []
    for index, layer in enumerate(layers):
        own, last = list(layer.parameters()), index == len(layers) - 1
        forward = backward = 0.0
        for parameters in (own, head) if last else (own,):
            matrices = [(2.0 * prod(_size(p)), p.requires_grad) for p in parameters if p.ndim > 1]
            upstream = upstream or any(parameter.requires_grad for parameter in parameters)
            forward += sum(flops for flops, _ in matrices)
            backward += sum(flops * (upstream + trained) for flops, trained in matrices)
        works.append(Work(forward, backward))
        # A transformer layer keeps about as many values as go into and come out of its matrices.
        kept = sum(sum(_size(p)[-2:]) for p in own if p.ndim > 1) * upstream
        bulks.append(_bulk([*(() if index else stem), *own, *(head if last else ())], kept))
    sizes = [_size(p) for p in layers[0].parameters() if p.ndim > 1]
    width = sizes[0][-1] if sizes else 0
    return ModuleShape(
        tuple(works),
        last_cut,
        tuple((what, count) for count, what in splitting.divided.items()),
        splitting.unsplittable,
        bulk=tuple(bulks),
        width=width,
        attention=4.0 * width * (len(sizes) >= _ATTENDING),
        collectives=2 * len(splitting.rows) // len(layers),
    )


def _bulk(parameters: Parameters, kept: float) -> Bulk:
    counts = [(prod(_size(p)), p.requires_grad) for p in parameters]
    return Bulk(sum(count for count, _ in counts), sum(count for count, trained in counts if trained), kept)


def _size(parameter: nn.Parameter) -> tuple[int, ...]:
    return tuple(part_of(parameter).shape)


def _parameters(modules: Iterable[nn.Module]) -> Parameters:
    return [parameter for module in modules for parameter in module.parameters()]
