"""What an export needs besides weights, for a checkpoint that another strategy writes."""

from typing import Any

from torch import nn

from optimus_lightning.strategy.provenance import PROCESSOR, describe_models, processor_files

PORTABLE = "optimus_export_1"  # its key in a checkpoint, with its version


def portable(module: nn.Module, data: object) -> dict[str, Any]:
    trained = [name for name, parameter in module.named_parameters(remove_duplicate=False) if parameter.requires_grad]
    files = {name.removeprefix(PROCESSOR): content for name, content in processor_files(module, data).items()}
    return {"models": describe_models(module), "trained": trained, "processor": files}
