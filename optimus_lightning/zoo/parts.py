"""Chooses the weights that a fine-tuning trains: whole parts of the model, or LoRA adapters on them."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from optimus_lightning.data.processors import loading
from optimus_lightning.errors import OptimusError

PARTS = ("encoder", "projector", "llm")
_PROJECTOR = re.compile(r"(projector|connector|merger)[^.]*(?=\.)")
_ENCODER = re.compile(r"(^|\.)(vision|visual|image|audio|speech)[^.]*\.")
_LAYER = {
    "llm": re.compile(r"(language_model|text_model)\.(.*\.)?layers\.\d+\."),
    "encoder": re.compile(r"\.(layers?|blocks)\.\d+\."),
}
_ADAPTER_NAME = re.compile(r"\.(modules_to_save\.)?default(?=\.|$)")  # which peft leaves out of its files


def part_named(name: str) -> str:
    """The part that has the parameter or the module of this name."""
    return "projector" if _PROJECTOR.search(name) else "encoder" if _ENCODER.search(name) else "llm"


def train_whole(model: nn.Module, parts: Collection[str]) -> None:
    for name, parameter in model.named_parameters():
        if part_named(name) not in parts:
            parameter.requires_grad = False


@dataclass(frozen=True)
class Lora:
    """The options of new adapters. ``targets`` are the ends of modules' names, or None for all linear layers."""

    rank: int
    alpha: float
    dropout: float
    targets: Sequence[str] | None

    def wrap(self, model: Any, parts: Collection[str]) -> Any:
        """The model with adapters on the blocks of these parts. A projector is small, so it trains whole."""
        import peft

        linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
        targets = [name for name in linear if (part := part_named(name)) in parts and part in _LAYER]
        targets = [name for name in targets if _LAYER[part_named(name)].search(name)]
        if not targets:
            raise OptimusError(f"The model has no layers for adapters in its {' or '.join(parts)}. Use another tune.")
        for end in self.targets or ():
            if not any(name.endswith(f".{end}") for name in targets):
                ends = ", ".join(sorted({name.rpartition(".")[2] for name in targets}))
                raise OptimusError(f"lora_targets has {end}, but the linear layers of the parts that train are {ends}.")
        if self.targets is not None:
            targets = [name for name in targets if name.endswith(tuple(f".{end}" for end in self.targets))]
        found = (_PROJECTOR.search(name) for name, _ in model.named_parameters())
        projectors = sorted({_module_of(model, match) for match in found if match and "projector" in parts})
        options: dict[str, Any] = {"r": self.rank, "lora_alpha": self.alpha, "lora_dropout": self.dropout}
        return peft.get_peft_model(
            model, peft.LoraConfig(**options, target_modules=targets, modules_to_save=projectors)
        )


def _module_of(model: nn.Module, match: re.Match[str]) -> str:
    """The name of the projector that a parameter's name has matched. Qwen3-VL keeps several in a list."""
    name, rest = match.string[: match.end()], match.string[match.end() :]
    return f"{name}.{rest.split('.')[1]}" if isinstance(model.get_submodule(name), nn.ModuleList) else name


def with_saved_adapter(model: Any, adapter: str) -> Any:
    """The model with a saved LoRA adapter that goes on training. Its other weights may be on the meta device."""
    import peft

    with loading("adapter", adapter):
        config, saved = peft.PeftConfig.from_pretrained(adapter), peft.load_peft_weights(adapter, device="cpu")
        if not isinstance(config, peft.LoraConfig):
            raise ValueError(f"It is of the kind {config.peft_type}, and not LoRA.")
        config.inference_mode, config.base_model_name_or_path = False, None
        model = peft.get_peft_model(model, config)
    own = {_ADAPTER_NAME.sub("", name): (name, p) for name, p in model.named_parameters() if p.requires_grad}
    differing = own.keys() ^ saved.keys() or {key for key in own if own[key][1].shape != saved[key].shape}
    if differing:
        raise OptimusError(
            f"adapter={adapter} does not fit the model at {min(differing)}. Name the model that it is of."
        )
    model.load_state_dict({name: saved[key].to(p.dtype) for key, (name, p) in own.items()}, strict=False, assign=True)
    return model
