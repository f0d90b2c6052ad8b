"""Recognises Hugging Face models, by their attributes alone: transformers is never imported."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from optimus_lightning.model.anatomy import KnownEncoder, resolve
from optimus_lightning.model.families.clips import Clips
from optimus_lightning.model.families.pixels import PIXELS, ByImage, ByPatch, BySample
from optimus_lightning.model.families.projections import projections
from optimus_lightning.model.families.unlisted import arguments, guess_pixels
from optimus_lightning.model.items import Items
from optimus_lightning.model.layout import Layout
from optimus_lightning.plan.errors import OptimusError

_DECODERS = ("language_model", "text_model")


@dataclass(frozen=True)
class Family:
    """Paths are relative to the base model: the module that has the tower and the decoder.

    ``entry`` is the method or module that the model calls to encode, and ``first`` lists what it runs on the result.
    ``parts``, ``last_cut``, ``feeds`` and ``masks_labels`` are as in :class:`KnownEncoder`.
    """

    title: str
    items: Callable[[Any], Items]
    parts: tuple[str, ...]
    decoder: str = "language_model"
    last_cut: Callable[[Any], int | None] = lambda config: None
    feeds: Callable[[Any], int] = lambda config: 0
    encoder: str = "vision"
    entry: str = "get_image_features"
    first: tuple[str, ...] = ()
    masks_labels: bool = False


def _deepstack(config: Any) -> int:
    return len(getattr(getattr(config, "vision_config", None), "deepstack_visual_indexes", None) or ())


def _llava_last_cut(config: Any) -> int:
    picked = config.vision_feature_layer
    states = config.vision_config.num_hidden_layers + 1
    return max(0, min(index % states for index in ([picked] if isinstance(picked, int) else picked)) - 1)


_IDEFICS3 = Family("Idefics3/SmolVLM", BySample, ("vision_model", "connector"), decoder="text_model")
FAMILIES = {
    "llava": Family("LLaVA", ByImage, ("vision_tower", "multi_modal_projector"), last_cut=_llava_last_cut),
    "qwen2_5_vl": Family("Qwen2.5-VL", ByPatch, ("visual",)),
    "qwen3_vl": Family(
        "Qwen3-VL",
        ByPatch,
        ("visual",),
        last_cut=lambda config: min(config.vision_config.deepstack_visual_indexes, default=None),
        feeds=_deepstack,
    ),
    "gemma3": Family("Gemma 3", ByImage, ("vision_tower", "multi_modal_projector")),
    "idefics3": _IDEFICS3,
    "smolvlm": _IDEFICS3,
    "qwen2_audio": Family(
        "Qwen2-Audio",
        Clips,
        ("audio_tower",),
        encoder="audio",
        entry="audio_tower",
        first=("multi_modal_projector",),
        masks_labels=True,
    ),
}


def recognise(root: nn.Module, layout: Layout | None) -> tuple[str, Layout]:
    """The model's family and whole layout. A layout that names its layers is taken as it is."""
    if layout is not None and layout.layers is not None:
        return type(root).__name__, layout
    found = {path: family for path, module in root.named_modules() if (family := _listed(module) or _unlisted(module))}
    if len(found) > 1:
        trained = [path for path in found if any(p.requires_grad for p in root.get_submodule(path).parameters())]
        found = {path: found[path] for path in trained} or found
    if len(found) != 1:
        titles = ", ".join(dict.fromkeys(family.title for family in FAMILIES.values()))
        what = f"several models ({', '.join(found)})" if found else "none"
        raise OptimusError(
            f"strategy='optimus' recognises one model of these families: {titles}, or another Hugging Face model with "
            f"get_image_features(pixel_values, ...) and a decoder with layers. {type(root).__name__} holds {what}. "
            "Describe it with OptimusStrategy(layout=Layout(layers='path.to.layers', "
            "encoders={'vision': Encoder(module='path.to.encoder')}))."
        )
    ((path, family),) = found.items()
    return family.title, _layout(root, path, family)


def _listed(module: nn.Module) -> Family | None:
    family = FAMILIES.get(getattr(vars(module).get("config"), "model_type", ""))
    return family if family and {family.decoder, *family.parts} <= module._modules.keys() else None


def _unlisted(module: nn.Module) -> Family | None:
    if "config" not in vars(module) or not hasattr(type(module), "get_image_features"):
        return None
    children = dict(module.named_children())
    decoders = [name for name in _DECODERS if isinstance(getattr(children.get(name), "layers", None), nn.ModuleList)]
    if len(decoders) != 1 or arguments(module)[:1] != (PIXELS,):
        return None
    # Which modules the method runs is not known. They only estimate its cost, with the largest as the tower.
    sizes = {name: sum(p.numel() for p in child.parameters()) for name, child in children.items()}
    parts = [name for name in sizes if name not in (*decoders, "lm_head") and "audio" not in name]
    parts.sort(key=lambda name: -sizes[name])
    title = f"{type(module).__name__} (not a listed family, so its first batch is checked)"
    return Family(title, guess_pixels, tuple(parts), decoder=decoders[0], feeds=_deepstack) if parts else None


def _layout(root: nn.Module, path: str, family: Family) -> Layout:
    base = resolve(root, path, "model")
    items, tower = family.items(base), f"{path}.{family.parts[0]}"
    lists = [name for name, m in root.get_submodule(tower).named_modules() if isinstance(m, nn.ModuleList)]
    # Nothing says which of its inner states an unlisted tower reads again, so it is never cut.
    layers = None if items.guessed else next((n for n in lists if n.rpartition(".")[2] in ("layers", "blocks")), None)
    encoder = KnownEncoder(
        module=f"{path}.{family.entry}",
        layers=layers and f"{tower}.{layers}",
        items=items,
        parts=tuple(f"{path}.{part}" for part in family.parts),
        last_cut=family.last_cut(base.config) if layers else None,
        feeds=family.feeds(base.config),
        masks_labels=family.masks_labels,
        **(projections(root.get_submodule(f"{tower}.{layers}")) if layers else {}),
    )
    decoder = f"{path}.{family.decoder}"
    head = ".".join([*path.split(".")[:-1], "lm_head"])
    present = dict(root.named_modules(remove_duplicate=False))
    first = [f"{decoder}.embed_tokens", *(f"{path}.{name}" for name in family.first)]
    if items.guessed:  # its check stands in for these, and knows only how an embedding answers
        first = [name for name in first if isinstance(present.get(name), nn.Embedding)]
    return Layout(
        layers=f"{decoder}.layers",
        encoders={family.encoder: encoder},
        first=[name for name in first if name in present],
        last=[name for name in (f"{decoder}.norm", head) if name in present],
        **projections(present[f"{decoder}.layers"], getattr(present[decoder], "config", None)),
    )
