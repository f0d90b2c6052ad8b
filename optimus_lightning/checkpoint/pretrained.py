"""Rebuilds a checkpoint's Hugging Face model, so that Transformers and peft write their own formats."""

import json
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor

from optimus_lightning.checkpoint.loading import Saved
from optimus_lightning.checkpoint.saving import OURS, PORTABLE, PROCESSOR
from optimus_lightning.checkpoint.tensors import MASTER, NAMES
from optimus_lightning.errors import OptimusError

_PEFT_PREFIX = "base_model.model."


class Pretrained:
    def __init__(self, saved: Saved, module: str | None, base: str | None) -> None:
        self._saved, ours = saved, saved.checkpoint.get(OURS) or saved.checkpoint.get(PORTABLE, {})
        models = ours.get("models") or _describe_base(saved, base)
        if module is None and len(models) == 1:
            (module,) = models
        if module is None or module not in models:
            raise OptimusError(f"{saved.location} has Hugging Face models at {list(models)}. Pass one as module=.")
        self._about: dict[str, Any] = models[module]
        self._base: str = base or self._about["source"]
        self._adapters: dict[str, Any] = json.loads(self._about["adapters"])

        prefix = f"{module}." if module else ""
        # Adapters that were injected into a plain model have the same keys as a PeftModel's, less its prefix.
        added = _PEFT_PREFIX if self._adapters and not self._about["wrapped"] else ""
        state = saved.checkpoint["state_dict"]
        self._names = {key: added + key.removeprefix(prefix) for key in state if key.startswith(prefix)}
        self._trained = {self._names[key] for key in ours.get("trained", ()) if key in self._names}
        if outside := [key for key in ours.get("trained", ()) if not key.startswith(prefix)]:
            warnings.warn(
                f"{len(outside)} trained parameters, such as {outside[0]}, are outside {module!r} and are not "
                "exported. format='lightning' keeps them.",
                stacklevel=3,
            )

    def write_model(self, folder: Path, dtype: torch.dtype | None) -> None:
        dtype = dtype or self._source_dtype()
        model = self._load(self._build(), self._names.values(), dtype, wide=dtype == torch.float32)
        _cast(model, dtype, narrow=False)  # Adapters are merged at the higher precision.
        if self._adapters:
            if not hasattr(model.base_model, "merge_and_unload"):
                raise OptimusError("This kind of adapter cannot be merged into its model. Use format='peft'.")
            model = model.merge_and_unload(adapter_names=self._about["active_adapters"])
        _cast(model, dtype)
        for config in (model.config, *(getattr(model.config, name) for name in model.config.sub_configs)):
            if config is not None and dtype is not None:
                config.dtype = dtype
        model.save_pretrained(folder)
        self._write_processor(folder)

    def write_adapters(self, folder: Path, dtype: torch.dtype | None) -> None:
        if not self._adapters:
            raise OptimusError(f"{self._saved.location} records no peft adapter. Use format='huggingface'.")
        model = self._build()
        own = {name for name, parameter in model.named_parameters(remove_duplicate=False) if parameter.requires_grad}
        # Only the active adapters require a gradient, but the others have their names in their keys too.
        own |= {name for name in self._names.values() if not self._adapters.keys().isdisjoint(name.split("."))}
        if lost := sorted(self._trained - own):
            raise OptimusError(
                f"{lost[0].removeprefix(_PEFT_PREFIX)} was trained but is no part of an adapter, which would lose it. "
                "Use format='huggingface', or train it through the adapter's modules_to_save."
            )
        _cast(model := self._load(model, own, None, wide=dtype == torch.float32), dtype)
        model.save_pretrained(folder, save_embedding_layers=False)
        self._write_processor(folder)

    def _source_dtype(self) -> torch.dtype | None:
        """The type that ``base`` is saved in. Training may have used a wider one."""
        try:
            config = transformers.AutoConfig.from_pretrained(self._base) if self._base else None
        except (OSError, ValueError):
            cause = f"The config of {self._base} cannot be read, so the export keeps the checkpoint's types."
            warnings.warn(f"{cause} Pass base= or dtype=.", stacklevel=4)
            return None
        dtype = config and (config.dtype or config.get_text_config().dtype)
        return dtype if isinstance(dtype, torch.dtype) else None

    def _build(self, pretrained: bool = False, dtype: torch.dtype | None = None) -> Any:
        """The model with its adapters: on the meta device, or with the weights of ``base``."""
        kind = _model_class(self._about["classes"])
        config = kind.config_class.from_dict(json.loads(self._about["config"]))
        config.name_or_path = self._base
        if pretrained:
            model = kind.from_pretrained(self._base, config=config, dtype=dtype or "auto")
        else:
            with torch.device("meta"):
                model = kind(config)
        if self._about["generation_config"]:
            model.generation_config = transformers.GenerationConfig.from_dict(
                json.loads(self._about["generation_config"])
            )
        for number, (name, options) in enumerate(self._adapters.items()):
            adapter: Any = peft.PeftConfig.from_peft_type(**options | {"inference_mode": False})
            initialisation = getattr(adapter, "init_lora_weights", None)
            if isinstance(initialisation, str) and not pretrained:
                adapter.init_lora_weights = True  # such as PiSSA, which computes with weights that are not here yet
            if number:
                model.add_adapter(name, adapter)
            else:
                model = peft.get_peft_model(model, adapter, name, autocast_adapter_dtype=False)
            if initialisation is not None:
                model.peft_config[name].init_lora_weights = initialisation
        return model

    def _load(self, model: Any, names: Collection[str], dtype: torch.dtype | None, wide: bool) -> Any:
        """The model with the checkpoint's values of these keys, or if ``wide`` their masters. Others get ``dtype``."""
        wanted, expected = set(names), model.state_dict()
        if unknown := sorted(set(self._names.values()) - expected.keys()):
            raise OptimusError(
                f"{self._saved.location} holds {unknown[0]}, which a {self._about['classes'][0]} built from its config "
                "does not have. Use format='lightning' for a model that was changed after it was built."
            )
        stored = self._saved.checkpoint["state_dict"]
        part = {name: stored[key] for key, name in self._names.items() if name in wanted}
        for name, value in part.items():
            if isinstance(value, Tensor) and value.shape != expected[name].shape:
                raise OptimusError(
                    f"{name} has shape {list(value.shape)} in {self._saved.location}, but its config gives it "
                    f"{list(expected[name].shape)}. Use format='lightning'."
                )
        whole = wanted >= set(self._names.values())
        if lacking := sorted((expected.keys() if whole else wanted) - part.keys()):
            if not self._base:
                raise OptimusError(f"{self._saved.location} lacks {lacking[0]}. Pass the model that has it as base=.")
            model = self._build(pretrained=True, dtype=dtype)
        state = self._saved.fetch({"state_dict": part})["state_dict"]
        state = self._with_masters(state) if wide else state
        # Tied names get one parameter, so that save_pretrained sees the tie.
        names_of_parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
        shared = {id(state[name]): torch.nn.Parameter(state[name], False) for name in names_of_parameters & set(state)}
        model.load_state_dict({k: shared.get(id(v), v) for k, v in state.items()}, strict=False, assign=True)
        return model

    def _with_masters(self, state: dict[str, Any]) -> dict[str, Any]:
        """The state with each 16-bit weight's 32-bit master, except where the weight has changed since its update."""
        found = {}
        for optimizer in self._saved.checkpoint.get("optimizer_states", ()):
            for index, key in optimizer.get(NAMES, {}).items():
                if MASTER in (entry := optimizer["state"].get(index, {})) and self._names.get(key) in state:
                    narrow, master = state[self._names[key]], self._saved.read(key, entry[MASTER])
                    found[id(narrow)] = torch.where(master.to(narrow) == narrow, master, narrow)
        return {name: found.get(id(value), value) for name, value in state.items()}

    def _write_processor(self, folder: Path) -> None:
        if files := self._saved.files(PROCESSOR) or self._saved.checkpoint.get(PORTABLE, {}).get("processor"):
            for name, data in files.items():
                if not (file := folder / name).resolve().is_relative_to(folder.resolve()):
                    raise OptimusError(f"{self._saved.location} lists a file outside itself: {name}.")
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(data)
            return
        reason = "the model was not loaded from a folder or the hub"
        if self._base:
            try:
                transformers.AutoProcessor.from_pretrained(self._base).save_pretrained(folder)
                return
            except (OSError, ValueError, ImportError) as error:
                reason = f"none could be loaded from {self._base} ({str(error).strip():.200})"
        warnings.warn(
            f"The export has no processor: the checkpoint holds none, and {reason}. Pass base=, or keep it in the "
            "`processor` attribute of the LightningModule or the DataModule.",
            stacklevel=4,
        )


def _cast(model: Any, dtype: torch.dtype | None, narrow: bool = True) -> None:
    for parameter in model.parameters():
        if parameter.is_floating_point() and dtype is not None:
            parameter.data = parameter.data.to(dtype if narrow else torch.promote_types(parameter.dtype, dtype))


def _model_class(names: list[str]) -> Any:
    """The model's class, or the nearest one of Transformers that it derives from."""
    for name in names:
        kind = getattr(transformers, name, None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel) and kind.config_class:
            return kind
    raise OptimusError(f"{names[0]} is not a model of Transformers itself. Use format='lightning'.")


def _describe_base(saved: Saved, base: str | None) -> dict[str, dict[str, Any]]:
    """For a checkpoint of another strategy, which records no config."""
    if base is None:
        raise OptimusError(
            f"{saved.location} records no Hugging Face model. If it holds one, pass the folder or hub name that has "
            "its config as base=. Otherwise use format='lightning'."
        )
    config = transformers.AutoConfig.from_pretrained(base)
    classes = config.architectures or [type(config).__name__]
    with torch.device("meta"):
        keys = _model_class(classes)(config).state_dict().keys()
    try:
        generation = transformers.GenerationConfig.from_pretrained(base).to_json_string()
    except OSError:
        generation = None
    about = {"classes": classes, "source": base, "config": config.to_json_string(use_diff=False), "adapters": "{}"}
    paths = _paths_of(keys, saved.checkpoint["state_dict"])
    if not paths:
        raise OptimusError(f"{saved.location} does not hold the weights of the {classes[0]} in {base}.")
    return dict.fromkeys(paths, about | {"generation_config": generation})


def _paths_of(keys: Collection[str], state: Mapping[str, Any]) -> list[str]:
    """The prefixes under which the state has the most of these keys."""
    splits = (key.split(".") for key in state)
    counts = Counter(".".join(s[:cut]) for s in splits for cut in range(len(s)) if ".".join(s[cut:]) in keys)
    return [path for path, count in counts.items() if count == max(counts.values())]
