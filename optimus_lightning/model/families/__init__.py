"""Recognises Hugging Face models, by their attributes alone: transformers is never imported."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from optimus_lightning.model.anatomy import KnownEncoder, resolve
from optimus_lightning.model.families.pixels import ByImage, ByPatch, BySample, Pixels
from optimus_lightning.model.layout import Layout
from optimus_lightning.plan.errors import OptimusError


@dataclass(frozen=True)
class Family:
    """Paths are relative to the base model: the module that has ``get_image_features``, the tower and the decoder."""

    title: str
    pixels: Callable[[Any], Pixels]
    parts: tuple[str, ...]
    decoder: str = "language_model"
    last_cut: Callable[[Any], int | None] = lambda config: None
    feeds: Callable[[Any], int] = lambda config: 0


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
        feeds=lambda config: len(config.vision_config.deepstack_visual_indexes),
    ),
    "gemma3": Family("Gemma 3", ByImage, ("vision_tower", "multi_modal_projector")),
    "idefics3": _IDEFICS3,
    "smolvlm": _IDEFICS3,
}


def recognise(root: nn.Module, layout: Layout | None) -> tuple[str, Layout]:
    """The model's family and whole layout. A layout that names its layers is taken as it is."""
    if layout is not None and layout.layers is not None:
        return type(root).__name__, layout
    found = [(path, module) for path, module in root.named_modules() if _is_base_model(module)]
    if len(found) > 1:
        found = [(path, module) for path, module in found if any(p.requires_grad for p in module.parameters())] or found
    if len(found) != 1:
        titles = ", ".join(dict.fromkeys(family.title for family in FAMILIES.values()))
        what = f"several models ({', '.join(path for path, _ in found)})" if found else "none"
        raise OptimusError(
            f"strategy='optimus' recognises one model of these families: {titles}. {type(root).__name__} holds {what}. "
            "Describe it with OptimusStrategy(layout=Layout(layers='path.to.layers', "
            "encoders={'vision': Encoder(module='path.to.encoder')}))."
        )
    path, base = found[0]
    family = FAMILIES[base.config.model_type]
    return family.title, _layout(root, path, family)


def _is_base_model(module: nn.Module) -> bool:
    family = FAMILIES.get(getattr(vars(module).get("config"), "model_type", ""))
    return family is not None and {family.decoder, *family.parts} <= module._modules.keys()


def _layout(root: nn.Module, path: str, family: Family) -> Layout:
    config = resolve(root, f"{path}.config", "model")
    tower = f"{path}.{family.parts[0]}"
    lists = [name for name, m in root.get_submodule(tower).named_modules() if isinstance(m, nn.ModuleList)]
    layers = next((name for name in lists if name.rpartition(".")[2] in ("layers", "blocks")), None)
    vision = KnownEncoder(
        module=f"{path}.get_image_features",
        layers=layers and f"{tower}.{layers}",
        items=family.pixels(config),
        parts=tuple(f"{path}.{part}" for part in family.parts),
        last_cut=family.last_cut(config) if layers else None,
        feeds=family.feeds(config),
    )
    decoder = f"{path}.{family.decoder}"
    head = ".".join([*path.split(".")[:-1], "lm_head"])
    present = {name for name, _ in root.named_modules(remove_duplicate=False)}
    return Layout(
        layers=f"{decoder}.layers",
        encoders={"vision": vision},
        first=[name for name in (f"{decoder}.embed_tokens",) if name in present],
        last=[name for name in (f"{decoder}.norm", head) if name in present],
    )
