"""`optimus export`: convert the checkpoint that `conf/export.yaml` names."""

import inspect
import sys
from typing import Any

import hydra
from omegaconf import DictConfig, OmegaConf

from optimus_lightning.checkpoint.export import export_checkpoint
from optimus_lightning.cli import CONF_DIR
from optimus_lightning.cli.arguments import check_keys, exit_on_bad_input


@hydra.main(config_path=CONF_DIR, config_name="export", version_base="1.3")
def main(cfg: DictConfig) -> None:
    check_keys("export", cfg, inspect.signature(export_checkpoint).parameters)
    options: Any = OmegaConf.to_container(cfg, resolve=True)
    for key, value in options.items():
        kind, noun = (bool, "true or false") if key == "weights_only" else (str | None, "text")
        if not isinstance(value, kind):
            sys.exit(f"optimus export: {key} takes {noun}, not {value}.")
    if not options.get("checkpoint") or not options.get("output"):
        sys.exit("optimus export needs checkpoint=PATH and output=PATH. `optimus export --help` has examples.")
    with exit_on_bad_input("export"):
        print(f"Wrote {export_checkpoint(**options)}")
