"""`optimus export`: convert the checkpoint that `conf/export.yaml` names."""

import inspect
import os
import sys
from typing import Any

import hydra
from omegaconf import DictConfig, OmegaConf

from optimus_lightning.cli import CONF_DIR
from optimus_lightning.export.checkpoint import export_checkpoint
from optimus_lightning.plan.errors import OptimusError

_KEYS = tuple(inspect.signature(export_checkpoint).parameters)


@hydra.main(config_path=CONF_DIR, config_name="export", version_base="1.3")
def main(cfg: DictConfig) -> None:
    options: Any = OmegaConf.to_container(cfg, resolve=True)
    for key, value in options.items():
        if key not in _KEYS:
            sys.exit(f"optimus export has no key {key!r}. Its keys are: {', '.join(_KEYS)}.")
        if not isinstance(value, bool if key == "weights_only" else str | None):
            sys.exit(
                f"optimus export: {key} takes {'true or false' if key == 'weights_only' else 'text'}, not {value}."
            )
    if not options.get("checkpoint") or not options.get("output"):
        sys.exit("optimus export needs checkpoint=PATH and output=PATH. `optimus export --help` has examples.")
    try:
        print(f"Wrote {export_checkpoint(**options)}")
    except OptimusError as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        sys.exit(f"optimus export: {error}")
