"""A layout, resolved against a model: its parts, and the ways in which a step may call them."""

from collections.abc import Iterable
from functools import reduce
from math import prod
from typing import Any, NamedTuple

from torch import nn

from optimus_lightning import internals
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.finding import FoundEncoder, find_layout
from optimus_lightning.model.layer_plans import LayerPlan, has_plan, plan_layer
from optimus_lightning.model.layout import Encoder, Layout
from optimus_lightning.model.parts import part_of
from optimus_lightning.model.pretrained import is_pretrained
from optimus_lightning.model.splitting import Splitting
from optimus_lightning.model.state import package_of
from optimus_lightning.schedule.placement import FIRST, LAST, LLM, Chunk, Placement


class Entry(NamedTuple):
    """An attribute that a step calls to run a part."""

    part: str
    owner: Any
    attribute: str


class PartSpec(NamedTuple):
    """The decoder, an encoder or a generator, or the modules of ``Layout(first=)`` or ``Layout(last=)``.

    Attributes:
        placed: The modules that only the part's stages hold, other than its layers.
        scope: The modules that a call may run.
        elements_per_token: The input elements that make one of its tokens.
    """

    layers: list[nn.Module]
    placed: list[nn.Module]
    scope: list[nn.Module]
    splitting: Splitting | None = None
    listing: Encoder | None = None
    elements_per_token: int = 1


def resolve(root: nn.Module, path: str, option: str) -> Any:
    try:
        return reduce(getattr, filter(None, path.split(".")), root)
    except AttributeError as error:
        raise OptimusError(f"{option}={path!r} is not a path from {type(root).__name__}: {error}.") from None


def entry_of(module: nn.Module) -> tuple[nn.Module, str]:
    """Where a module's call is taken over: inside its hooks, but outside what ``Module.compile`` compiled."""
    return module, "forward" if internals.compiled_call(module) is None else internals.compiled_call.name


def tracking_norms(root: nn.Module) -> list[Any]:
    return [m for m in root.modules() if isinstance(m, internals.Norm) and m.track_running_stats]


def all_modules(modules: Iterable[nn.Module]) -> list[nn.Module]:
    return list(dict.fromkeys(inner for module in modules for inner in module.modules()))


class ModelSpec:
    """A module's ``parts`` by name, its ``entries`` by path, and the Hugging Face ``talkers`` around its decoder."""

    def __init__(self, root: nn.Module, given: Layout | None = None) -> None:
        self.root, self.layout = root, find_layout(root, given)
        layout, names = self.layout, str(self.layout.layers).split(".")
        layers = _layers(root, str(layout.layers), "Layout(layers)")
        around = [resolve(root, ".".join(names[:depth]), "") for depth in range(1, len(names))]
        if internals.uncompiled_module.name in names or any(internals.compiled_call.get(m) for m in (root, *around)):
            raise OptimusError("The model is compiled as a whole. Compile each of its layers instead.")
        self.talkers = [module for module in around if hasattr(module, "generate") and hasattr(module, "config")]
        self.title = type(self.talkers[-1] if self.talkers else root).__name__
        self.encoders, self.generators = tuple(layout.encoders), tuple(layout.generators)
        self.entries: dict[str, Entry] = {}
        self.parts: dict[str, PartSpec] = {}
        listings: dict[str, Any] = {**layout.encoders, **layout.generators}
        for name, listing in listings.items():
            self.parts[name] = self._add_encoder(name, listing, layers)
        ends = {FIRST: layout.first, LAST: layout.last}
        for name, paths in ends.items():
            modules = [self._add_entry(name, path, f"Layout({name})", layers) for path in paths]
            if not all(isinstance(module, nn.Module) for module in modules):
                raise OptimusError(f"Layout({name})={paths!r} must name modules.")
            self.parts[name] = PartSpec([], modules, all_modules(modules))
        splitting = _splitting(layers, layout, getattr(around[-1], "config", None) if around else None)
        splitting.add_vocabulary(self.parts[FIRST].placed, self.parts[LAST].placed)
        scope = layers
        if around and self._is_decoder(around[-1], layers):
            self.entries[".".join(names[:-1])], scope = Entry(LLM, *entry_of(around[-1])), around[-1:]
        self.parts[LLM] = PartSpec(layers, [], all_modules(scope), splitting)

    def chunks(self, placement: Placement, part: str) -> tuple[Chunk, ...]:
        """Those of a part. The first and last modules have one without layers, where the decoder starts or ends."""
        if part in (FIRST, LAST):
            return (Chunk(0, 0, placement.chunks[LLM][-(part == LAST)].virtual_stage),)
        return placement.chunks[part]

    def holders(self, placement: Placement) -> dict[nn.Module, frozenset[int]]:
        """For each module, the stages that need its own parameters."""
        in_layers: dict[nn.Module, frozenset[int]] = {}
        outside: dict[nn.Module, frozenset[int]] = {}

        def claim(claims: dict[nn.Module, frozenset[int]], modules: list[nn.Module], stages: frozenset[int]) -> None:
            for module in all_modules(modules):
                claims[module] = claims.get(module, frozenset()) | stages

        for name, part in self.parts.items():
            claim(outside, part.placed, placement.stages(*self.chunks(placement, name)))
            for chunk in self.chunks(placement, name):
                claim(in_layers, part.layers[chunk.start : chunk.stop], placement.stages(chunk))
        everywhere = frozenset(range(placement.grid.pp))
        return dict.fromkeys(self.root.modules(), everywhere) | outside | in_layers

    def llm_only(self) -> set[nn.Module]:
        """The modules that only the decoder's tasks run, unless a call stays with its step."""
        others = (part.scope for name, part in self.parts.items() if name != LLM)
        return set(all_modules(self.parts[LLM].layers)).difference(*others)

    def _add_entry(self, part: str, path: str, option: str, decoder: list[nn.Module]) -> Any:
        target = resolve(self.root, path, option)
        if not callable(target):
            raise OptimusError(f"{option}={path!r} must name a module or a method.")
        parent, _, name = path.rpartition(".")
        if not isinstance(target, nn.Module):
            entry = Entry(part, resolve(self.root, parent, option), name)
        elif decoder[0] in target.modules():
            raise OptimusError(f"The layout lists {path!r}, which contains the LLM's layers. List a part of it.")
        else:
            entry = Entry(part, *entry_of(target))
        if any(other.owner is entry.owner and other.attribute == entry.attribute for other in self.entries.values()):
            raise OptimusError(f"The layout names {path!r} twice. Give each part a module or method of its own.")
        self.entries[path] = entry
        return target

    def _add_encoder(self, name: str, listing: Encoder, decoder: list[nn.Module]) -> PartSpec:
        paths = (listing.module, *(listing.entries if isinstance(listing, FoundEncoder) else ()))
        targets = [self._add_entry(name, path, "Encoder(module)", decoder) for path in paths]
        placed = [target for target in targets if isinstance(target, nn.Module)]
        layers = _layers(self.root, listing.layers, "Encoder(layers)") if listing.layers else []
        if isinstance(listing, FoundEncoder):
            scope = all_modules([*placed, *map(self.root.get_submodule, listing.helpers)])
        else:  # a method may run any module of its owner
            owner = self.entries[listing.module].owner
            outside = set(all_modules(decoder))
            modules = all_modules([*[owner] * isinstance(owner, nn.Module), *layers])
            scope = [m for m in modules if m not in outside and package_of(type(m)) != "torchmetrics"]
        # The first matrix of an encoder is its patch embedding, whose fan-in turns input elements into tokens.
        weights = (p for module in placed or layers for p in module.parameters() if p.ndim > 1)
        elements = next((prod(part_of(weight).shape[1:]) for weight in weights), 1)
        return PartSpec(layers, placed, scope, _splitting(layers, listing), listing, elements)

    def _is_decoder(self, module: nn.Module, layers: list[nn.Module]) -> bool:
        """Whether the module around the layers is a decoder alone, without an encoder or a head in it."""
        inside = set(all_modules(layers))
        others = [inner for inner in module.modules() if inner not in inside]
        encoders = [self.entries[path].owner for path in self.entries if self.entries[path].part not in (FIRST, LAST)]
        if type(module).forward is nn.Module.forward or any(owner in others for owner in encoders):
            return False
        if is_pretrained(module):
            return not hasattr(module, "lm_head")
        return not any(parameter.ndim > 1 for inner in others for parameter in inner.parameters(recurse=False))


def _layers(root: nn.Module, path: str, option: str) -> list[nn.Module]:
    """An entry that is itself a list, such as a pair of a block and its cross-attention, stands for its members."""
    found = resolve(root, path, option)
    if not isinstance(found, nn.ModuleList | nn.Sequential) or not len(found):
        raise OptimusError(f"{option}={path!r} must name a ModuleList with layers in it, not {type(found).__name__}.")
    layers = [layer for entry in found for layer in (entry if isinstance(entry, nn.ModuleList) else [entry])]
    if len(set(layers)) < len(layers):
        raise OptimusError(f"The list {path!r} holds one module several times. Wrap each use in a module of its own.")
    return layers


def _splitting(layers: list[nn.Module], listing: Any, config: Any = None) -> Splitting:
    """What the layout lists goes before a model's own plan."""
    if has_plan(config) and not listing.column:
        return Splitting(layers, listing.layers, [plan_layer(layer, config) for layer in layers])
    return Splitting(layers, listing.layers, [LayerPlan(listing.column, listing.row, listing.heads)] * len(layers))
