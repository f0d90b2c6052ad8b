"""What an export needs besides weights: the configs of a module's Hugging Face models, and its processor."""

import json
import tempfile
from pathlib import Path
from typing import Any

from torch import nn


def describe_models(module: nn.Module, path: str = "") -> dict[str, dict[str, Any]]:
    """The outermost Hugging Face and peft models, by path, in plain types."""
    if not (hasattr(type(module), "save_pretrained") and hasattr(getattr(module, "config", None), "to_json_string")):
        children = ((f"{path}.{name}".lstrip("."), child) for name, child in module.named_children())
        return {key: value for name, child in children for key, value in describe_models(child, name).items()}
    model: Any = module
    wrapped = hasattr(type(module), "get_base_model")
    base = model.get_base_model() if wrapped else model
    generation = getattr(base, "generation_config", None)
    adapters = {name: config.to_dict() for name, config in getattr(model, "peft_config", {}).items()}
    description = {
        "classes": [kind.__name__ for kind in type(base).__mro__],
        "source": str(base.config.name_or_path),
        "config": base.config.to_json_string(use_diff=False),
        "generation_config": generation and generation.to_json_string(),
        "adapters": json.dumps(adapters, default=lambda value: sorted(value) if isinstance(value, set) else str(value)),
        "active_adapters": _active_adapters(model) if adapters else [],
        "wrapped": wrapped,
    }
    return {path: description}


def _active_adapters(model: Any) -> list[str]:
    active = getattr(model, "active_adapters", None)
    if callable(active):
        try:
            active = active()
        except ValueError:  # peft injected them, so Transformers does not know of them
            active = None
    return list(active or model.peft_config)


def processor_files(*owners: object) -> dict[str, bytes]:
    """The files of the first ``processor``, or else ``tokenizer``, that is an attribute of one of the owners."""
    found = (getattr(owner, name, None) for name in ("processor", "tokenizer") for owner in owners)
    processor = next((each for each in found if each is not None and hasattr(each, "save_pretrained")), None)
    if processor is None:
        return {}
    with tempfile.TemporaryDirectory() as folder:
        processor.save_pretrained(folder)
        files = (file for file in Path(folder).rglob("*") if file.is_file())
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def portable(module: nn.Module, data: object) -> dict[str, Any]:
    trained = [name for name, parameter in module.named_parameters(remove_duplicate=False) if parameter.requires_grad]
    return {"models": describe_models(module), "trained": trained, "processor": processor_files(module, data)}
