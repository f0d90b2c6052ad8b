"""Gives a model that was built on the meta device its weights. Each rank reads only those that it holds."""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from optimus_lightning import internals
from optimus_lightning.distributed.weights import Weight
from optimus_lightning.errors import OptimusError
from optimus_lightning.model import pretrained
from optimus_lightning.model.pretrained import StoredTensors
from optimus_lightning.model.watched import RemoteParameter

Source = str | os.PathLike[str]
Sources = Source | Mapping[str, Source]
_PEFT_WRAPPER = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def is_unloaded(tensor: Tensor) -> bool:
    return not isinstance(tensor, RemoteParameter) and tensor.is_meta


def has_unloaded(module: nn.Module) -> bool:
    return any(is_unloaded(parameter) for _, parameter in module.named_parameters())


def load_own(root: nn.Module, weights: list[Weight], sources: Sources, stage: int, device: torch.device) -> None:
    """Weights that are real already stay as they are."""
    readers: dict[int, Callable[[], Tensor]] = {}
    for path, source in (sources if isinstance(sources, Mapping) else {_default_path(root): sources}).items():
        readers |= _readers(root, path, source)
    _load_buffers(root, readers, device)
    adapters = {id(p): module for module in root.modules() if _is_lora(module) for p in _lora_parameters(module)}
    unloaded = [weight for weight in weights if is_unloaded(weight.parameter)]
    if missing := [w.name for w in unloaded if id(w.parameter) not in readers and id(w.parameter) not in adapters]:
        cause = f"weights={sources!r} has no tensor for {missing[0]} ({len(missing)} are missing in all)."
        raise OptimusError(f"{cause} Check that it holds this model, and build new modules outside the meta device.")
    fresh: dict[nn.Module, None] = {}
    for weight in unloaded:
        key, weight.loaded = id(weight.parameter), id(weight.parameter) in readers
        if stage in weight.stages:
            value = _read(weight.name, weight.parameter, readers.get(key), device)
            if weight.loaded:
                weight.hold(value, device)
            else:  # it is initialised whole, and shared out with the weights that no file holds
                weight.fill(value)
                fresh[adapters[key]] = None
    for layer in fresh:
        _initialise_lora(root, layer)


def _default_path(root: nn.Module) -> str:
    """The one Hugging Face model that is on the meta device, or else the LightningModule itself."""
    paths: list[str] = []
    for path, module in root.named_modules():
        outermost = not any(path.startswith(f"{outer}.") for outer in paths)
        if outermost and pretrained.is_pretrained(module) and has_unloaded(module):
            paths.append(path)
    if len(paths) > 1:
        raise OptimusError(f"{paths} are all on the meta device. Give weights= a source for each, by those paths.")
    return paths[0] if paths else ""


def _readers(root: nn.Module, path: str, source: Source) -> dict[int, Callable[[], Tensor]]:
    try:
        module = root.get_submodule(path)
    except AttributeError as error:
        raise OptimusError(f"weights= names {path!r}, which is no module of {type(root).__name__}: {error}.") from None
    module = module.get_base_model() if hasattr(type(module), "get_base_model") else module  # type: ignore[operator]
    stored = StoredTensors(source)
    tensors = [(_PEFT_WRAPPER.sub("", f".{name}")[1:], t) for name, t in module.state_dict(keep_vars=True).items()]
    if pretrained.is_pretrained(module):
        by_name = pretrained.readers(module, stored, dict(tensors))
    else:
        by_name = {key: partial(stored.read, key) for key in stored.files}
    return {id(tensor): by_name[name] for name, tensor in tensors if name in by_name}


def _read(name: str, like: Tensor, reader: Callable[[], Tensor] | None, device: torch.device) -> Tensor:
    value = torch.empty(like.shape, dtype=like.dtype, device=device)
    if reader is None:
        return value
    stored = reader()
    if stored.shape != like.shape:
        cause = f"weights= holds {name} with shape {tuple(stored.shape)}, but the model's is {tuple(like.shape)}."
        raise OptimusError(f"{cause} Build the model from the config that was saved with these weights.")
    return value.copy_(stored)


def _load_buffers(root: nn.Module, readers: Mapping[int, Callable[[], Tensor]], device: torch.device) -> None:
    """Every rank keeps all buffers. Those that no file holds are computed by the Hugging Face model around them."""
    models = {part: model for model in root.modules() if pretrained.is_pretrained(model) for part in model.modules()}
    for path, module in root.named_modules():
        unloaded = {name: buffer for name, buffer in module.named_buffers(recurse=False) if buffer.is_meta}
        marks = {}
        for name, buffer in unloaded.items():
            if id(buffer) not in readers:
                marks[name] = torch.nan if buffer.is_floating_point() else 111  # shows a buffer that stays unfilled
                marked = torch.full(buffer.shape, marks[name], dtype=buffer.dtype, device=device)
                internals.buffers(module)[name] = marked
        if marks and module in models and all(parameter.is_meta for _, parameter in module.named_parameters()):
            pretrained.fill_buffers(models[module], module)
        for name, buffer in unloaded.items():
            filled = getattr(module, name)
            if name not in marks:
                internals.buffers(module)[name] = _read(f"{path}.{name}", buffer, readers[id(buffer)], device)
            elif filled.numel() and bool((filled.isnan() | (filled == marks[name])).all()):
                cause = f"The buffer {path}.{name} is on the meta device and in no file of weights=."
                raise OptimusError(f"{cause} Create it with device='cpu'.")


def _is_lora(module: nn.Module) -> bool:
    return hasattr(type(module), "reset_lora_parameters")


def _lora_parameters(layer: nn.Module) -> list[nn.Parameter]:
    return [p for name, p in layer.named_parameters() if re.match(r"lora_(embedding_)?[AB]\.", name)]


def _initialise_lora(root: nn.Module, layer: nn.Module) -> None:
    """New ``peft`` adapters follow their base layer onto the meta device, and start as their config says."""
    configs: Mapping[str, Any] = next((vars(m)["peft_config"] for m in root.modules() if "peft_config" in vars(m)), {})
    for adapter in layer.r:  # type: ignore[union-attr]
        method = configs[adapter].init_lora_weights if adapter in configs else True
        if method not in (True, "gaussian"):
            raise OptimusError(f"LoRA with init_lora_weights={method!r} cannot start on the meta device. Use True.")
        layer.reset_lora_parameters(adapter, method)  # type: ignore[operator]
