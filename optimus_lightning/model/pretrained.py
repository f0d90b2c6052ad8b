"""How a Hugging Face model names its weights in files, fills the buffers that are in none, and collects outputs."""

import sys
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from optimus_lightning import internals
from optimus_lightning.model.stored import StoredTensors

Readers = dict[str, Callable[[], Tensor]]


def is_pretrained(module: nn.Module) -> bool:
    """Looks at the class, as a ``peft`` wrapper passes for its model in all else."""
    return hasattr(type(module), "base_model_prefix") and hasattr(type(module), internals.init_weights.name)


def output_collector() -> dict[str, list[Any]] | None:
    """The lists in which the model that is running gathers what was asked of it, such as router logits."""
    collector = internals.collector.get(sys.modules.get(internals.collector.owner))
    return None if collector is None else collector.get()


def pin_kernel_device(root: nn.Module, device: torch.device) -> None:
    """``train()`` and ``eval()`` pick a loaded model's kernels for its first parameter's device, which may be meta.

    Transformers reads this attribute first, as it has the same trouble with offloaded weights.
    """
    for model in filter(is_pretrained, root.modules()):
        vars(model)[internals.kernels_device.name] = (
            device if any(p.is_meta for _, p in model.named_parameters()) else None
        )


def readers(model: Any, stored: StoredTensors, wanted: dict[str, Tensor]) -> Readers:
    """A reader for each of the model's names, through the renamings and fusions that ``from_pretrained`` applies."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    found: Readers = {}
    fused: dict[str, list[tuple[str, str]]] = {}
    for key in sorted(stored.files, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
        if name not in wanted and key in wanted:
            name, pattern = key, None
        if pattern is None:
            found[name] = partial(stored.read, key)
        else:
            fused.setdefault(name, []).append((key, pattern))

    def convert(converter: Any, first: str, name: str) -> Tensor:
        converter = deepcopy(converter)
        for key, pattern in fused[first]:
            converter.add_tensor(first, key, pattern, partial(stored.read, key))
        value = converter.convert(first, model=model, config=model.config)[name]
        return value[0] if isinstance(value, list) else value

    for first, ((_, pattern), *_) in fused.items():
        converter = next(converter for converter in converters if pattern in converter.source_patterns)
        for target in converter.target_patterns:
            name = first.replace(converter.target_patterns[0], target)
            found[name] = partial(convert, converter, first, name)
    return found


def fill_buffers(model: Any, module: nn.Module) -> None:
    """Compute a module's unsaved buffers, such as rotary frequencies. Its parameters must still be on meta."""
    internals.init_weights(model)(module)
