"""How a Hugging Face model stores and names its weights, fills the buffers that no file has, and collects outputs."""

import json
import os
import sys
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from optimus_lightning import internals
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.trees import Arguments

Readers = dict[str, Callable[[], Tensor]]
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


class StoredTensors:
    """Only the files that hold a wanted tensor are downloaded or opened, unless a folder has no index."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.source = os.fspath(source)
        self._local = Path(self.source).expanduser()
        self.files = self._list()

    def read(self, key: str) -> Tensor:
        """The file is closed again each time, as the pages that were read would stay resident while it is mapped."""
        with self._open(self.files[key]) as file:
            try:
                return file.get_tensor(key)
            except SafetensorError as error:
                cause = f"Cannot read {key} from {self.files[key]} of weights={self.source!r}: {error}."
                raise OptimusError(f"{cause} Check that the index and the files are of the same save.") from None

    def _list(self) -> dict[str, str]:
        if self._local.is_file():
            given, self._local = self._local, self._local.parent
            if given.suffix == ".json":
                return _read_index(given)
            names = [given.name]
        elif (index := self._find(_INDEX)) is not None:
            return _read_index(index)
        elif self._find(_SINGLE) is not None:
            names = [_SINGLE]
        else:
            names = sorted(path.name for path in self._local.glob("*.safetensors"))
        if not names:
            raise OptimusError(f"weights={self.source!r} holds no .safetensors file.")
        files: dict[str, str] = {}
        for name in names:
            with self._open(name) as file:
                keys = file.keys()
            if twice := sorted(files.keys() & keys):
                raise OptimusError(
                    f"weights={self.source!r} has {twice[0]} in both {files[twice[0]]} and {name}, and no {_INDEX} "
                    "to choose between them. Name one file, or remove the other."
                )
            files.update(dict.fromkeys(keys, name))
        return files

    def _find(self, name: str) -> Path | None:
        if self._local.is_dir():
            return self._local / name if (self._local / name).is_file() else None
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        try:
            return Path(hf_hub_download(self.source, name))
        except EntryNotFoundError:
            return None
        except Exception as error:
            raise OptimusError(f"weights={self.source!r} is no folder, and no model on the Hub: {error}") from error

    def _open(self, name: str) -> safe_open:
        path = self._find(name)
        if path is None:
            raise OptimusError(f"weights={self.source!r} lacks {name}, which its index lists.")
        try:
            return safe_open(path, framework="pt")
        except SafetensorError as error:
            raise OptimusError(f"{path} is damaged, or is not a safetensors file: {error}") from None


def _read_index(index: Path) -> dict[str, str]:
    try:
        files = dict(json.loads(index.read_bytes())["weight_map"].items())
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise OptimusError(f"{index} is not a safetensors index with a weight_map: {error!r}.") from None
    for key, name in files.items():
        if not isinstance(name, str) or os.path.isabs(name) or ".." in Path(name).parts:
            raise OptimusError(f"{index} puts {key} in {name!r}, which is not the name of a file in its folder.")
    return files


def is_pretrained(module: nn.Module) -> bool:
    """Looks at the class, as a ``peft`` wrapper passes for its model in all else."""
    return hasattr(type(module), "base_model_prefix") and hasattr(type(module), internals.init_weights.name)


def output_collector() -> dict[str, list[Any]] | None:
    """The lists in which the model that is running gathers what was asked of it, such as router logits."""
    collector = internals.collector.get(sys.modules.get(internals.collector.owner))
    return None if collector is None else collector.get()


def without_packing(call: Arguments, of_model: Mapping[str, Any]) -> Arguments:
    """An encoder's call, less the boundaries of packed text. Models pass their keywords on, even to its kernels."""
    of_text = [key for key in _PACKING if key in call.kwargs and call.kwargs[key] is of_model.get(key)]
    return Arguments(call.args, {key: value for key, value in call.kwargs.items() if key not in of_text})


def pin_kernel_device(root: nn.Module, device: torch.device) -> None:
    """``train()`` and ``eval()`` pick a loaded model's kernels for its first parameter's device, which may be meta.

    Transformers reads this attribute first, as it has the same trouble with offloaded weights.
    """
    for model in filter(is_pretrained, root.modules()):
        internals.kernels_device.set(model, device if any(p.is_meta for _, p in model.named_parameters()) else None)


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
