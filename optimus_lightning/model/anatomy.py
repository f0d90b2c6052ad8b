"""A layout, resolved against a model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import Any

from torch import nn

from optimus_lightning.model.items import Items
from optimus_lightning.model.layout import Encoder, Layout
from optimus_lightning.model.parts import part_of
from optimus_lightning.model.sidelines import Sidelines
from optimus_lightning.model.splitting import Splitting
from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.plan.placement import LLM, Placement


@dataclass(frozen=True, kw_only=True)
class KnownEncoder(Encoder):
    """What a recognised family knows beyond :class:`Encoder`.

    Attributes:
        items: How its items lie in a batch.
        parts: The modules that the encoder's method runs, in order.
        last_cut: The first layer whose output the encoder reads again at its end.
        feeds: The number of leading LLM layers after which the model adds in features.
        masks_labels: Whether the model's loss skips the labels at which ``attention_mask`` is 0.
    """

    items: Items
    parts: tuple[str, ...]
    last_cut: int | None = None
    feeds: int = 0
    masks_labels: bool = False


def resolve(root: nn.Module, path: str, option: str) -> Any:
    try:
        return reduce(getattr, path.split("."), root)
    except AttributeError as error:
        raise OptimusError(f"{option}={path!r} is not a path from {type(root).__name__}: {error}.") from None


def tracking_norms(root: nn.Module) -> list[Any]:
    return [m for m in root.modules() if isinstance(m, nn.modules.batchnorm._NormBase) and m.track_running_stats]


def _module(root: nn.Module, path: str, option: str) -> nn.Module:
    module = resolve(root, path, option)
    if not isinstance(module, nn.Module):
        raise OptimusError(f"{option}={path!r} must name a module, not a {type(module).__name__}.")
    return module


def _layers(root: nn.Module, path: str, option: str) -> list[nn.Module]:
    layers = resolve(root, path, option)
    if not isinstance(layers, nn.ModuleList | nn.Sequential) or not len(layers):
        raise OptimusError(f"{option}={path!r} must name a ModuleList with layers in it, not {type(layers).__name__}.")
    if len(set(layers)) < len(layers):
        raise OptimusError(f"{option}={path!r} holds one module several times. Wrap each use in a module of its own.")
    return list(layers)


def _splitting(layers: list[nn.Module], listing: Encoder | Layout) -> Splitting:
    return Splitting(layers, listing.layers, listing.column, listing.row, listing.heads)  # type: ignore[arg-type]


class EncoderAnatomy:
    def __init__(self, root: nn.Module, encoder: Encoder) -> None:
        self._root, self.path = root, encoder.module
        target = resolve(root, self.path, "Encoder(module)")
        if not callable(target):
            raise OptimusError(f"Encoder(module)={self.path!r} must name a module or a method.")
        parent, _, name = self.path.rpartition(".")
        owner = resolve(root, parent, "Encoder(module)") if parent else root
        self.entry: tuple[Any, str] = (target, "forward") if isinstance(target, nn.Module) else (owner, name)
        self.layers = _layers(root, encoder.layers, "Encoder(layers)") if encoder.layers else []
        self.splitting = _splitting(self.layers, encoder)
        self.last_cut = max(0, len(self.layers) - 1)
        self.items, self.feeds = Items(encoder), 0
        self.parts = [target] if isinstance(target, nn.Module) else []
        if isinstance(encoder, KnownEncoder):
            self.items, self.feeds = encoder.items, encoder.feeds
            self.parts = [_module(root, part, "part") for part in encoder.parts]
            self.last_cut = self.last_cut if encoder.last_cut is None else encoder.last_cut
        weights = (p for module in self.parts or self.layers for p in module.parameters() if p.ndim > 1)
        # The first matrix of an encoder is its patch embedding, whose fan-in turns input elements into tokens.
        self.elements_per_token = next((prod(part_of(weight).shape[1:]) for weight in weights), 1)

    def function(self) -> Callable[..., Any]:
        """The encoder without the hooks of its module, which run where the step calls it."""
        return getattr(*self.entry)

    def couples_items(self, llm_layers: Iterable[nn.Module]) -> bool:
        """Whether dividing a call would change its result: batch statistics do, and so do dropout masks."""
        modules = {module for part in self.parts or [self._root] for module in part.modules()}
        if not self.parts:
            modules -= {module for layer in llm_layers for module in layer.modules()}
        return any(
            (isinstance(m, nn.modules.batchnorm._BatchNorm) and (m.training or not m.track_running_stats))
            or (isinstance(m, nn.modules.dropout._DropoutNd) and m.training and m.p > 0)
            for m in modules
        )


class Anatomy:
    """The parts of one LightningModule. Its ``encoders`` include the generators, which ``following`` names."""

    def __init__(self, root: nn.Module, layout: Layout) -> None:
        assert layout.layers is not None
        self.root = root
        self.layers = {LLM: _layers(root, layout.layers, "Layout(layers)")}
        listings: dict[str, Any] = {**layout.encoders, **layout.generators}
        self.encoders = {name: EncoderAnatomy(root, listing) for name, listing in listings.items()}
        self.following = tuple(layout.generators)
        for name in (name for name, encoder in layout.encoders.items() if encoder.cross_attention):
            self.encoders[name].feeds = len(self.layers[LLM])
        self.layers |= {name: encoder.layers for name, encoder in self.encoders.items()}
        self.first = {path: _module(root, path, "Layout(first)") for path in layout.first}
        self.last = {path: _module(root, path, "Layout(last)") for path in layout.last}
        self.splittings = {LLM: _splitting(self.layers[LLM], layout)}
        self.splittings |= {name: encoder.splitting for name, encoder in self.encoders.items()}
        self.splittings[LLM].add_vocabulary(list(self.first.values()), list(self.last.values()))
        names = layout.layers.split(".")
        around = [resolve(root, ".".join(names[:depth]), "") for depth in range(1, len(names))]
        if "_orig_mod" in names or any(getattr(m, "_compiled_call_impl", None) for m in (root, *around)):
            raise OptimusError("A model that is compiled as a whole cannot be cut. Compile each of its layers instead.")
        # Hugging Face models that can generate also compute the loss, and shift the labels to do so.
        self.talkers = [module for module in around if hasattr(module, "generate") and hasattr(module, "config")]
        self.shifts_labels = bool(self.talkers)
        self.masks_labels = any(isinstance(e, KnownEncoder) and e.masks_labels for e in layout.encoders.values())
        self.sidelines = Sidelines(around)
        listed = {**self.first, **self.last, **{e.path: part for e in self.encoders.values() for part in e.parts}}
        for path, module in listed.items():
            if self.layers[LLM][0] in module.modules():
                raise OptimusError(f"The layout lists {path!r}, which contains the LLM's layers. List a part of it.")
        if len({(id(encoder.entry[0]), encoder.entry[1]) for encoder in self.encoders.values()}) < len(self.encoders):
            raise OptimusError("Two encoders name one module. Give each a method of its own in Encoder(module=).")
        parts = [*listed.values(), *(layer for layers in self.layers.values() for layer in layers)]
        claimed = {module for part in parts for module in part.modules()}
        self._unlisted_norms = [module for module in tracking_norms(root) if module not in claimed]

    def keep_statistics(self) -> Callable[[], None]:
        """Return a function that undoes what a replay on placeholders does to replicated batch norms from now on."""
        saved = [(buffer, buffer.clone()) for norm in self._unlisted_norms for buffer in norm.buffers(recurse=False)]

        def restore() -> None:
            for buffer, value in saved:
                buffer.data.copy_(value)

        return restore

    def holders(self, placement: Placement) -> dict[nn.Module, frozenset[int]]:
        """For each module, the stages that need its own parameters."""
        llm = placement.chunks[LLM]
        in_layers: dict[nn.Module, frozenset[int]] = {}
        outside: dict[nn.Module, frozenset[int]] = {}

        def claim(claims: dict[nn.Module, frozenset[int]], parts: Iterable[nn.Module], stages: frozenset[int]) -> None:
            for module in (module for part in parts for module in part.modules()):
                claims[module] = claims.get(module, frozenset()) | stages

        for name, chunks in placement.chunks.items():
            for chunk in chunks:
                claim(in_layers, self.layers[name][chunk.start : chunk.stop], placement.stages(chunk))
        for name, encoder in self.encoders.items():
            if not encoder.items.guessed:  # an unlisted model may use its parts anywhere, so all stages hold them
                claim(outside, encoder.parts, placement.stages(*placement.chunks[name]))
        claim(outside, self.first.values(), placement.stages(llm[0]))
        claim(outside, self.last.values(), placement.stages(llm[-1]))
        everywhere = frozenset(range(placement.grid.pp))
        return dict.fromkeys(self.root.modules(), everywhere) | outside | in_layers

    def llm_only(self) -> set[nn.Module]:
        """The modules that nothing but the LLM's tasks runs."""
        llm = [*self.layers[LLM], *self.first.values(), *self.last.values()]
        others = [part for encoder in self.encoders.values() for part in (*encoder.parts, *encoder.layers)]
        return set(nn.ModuleList(llm).modules()) - set(nn.ModuleList(others).modules())
