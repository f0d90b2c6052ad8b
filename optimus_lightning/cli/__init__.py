"""The `optimus` command, which hands its arguments to one Hydra application."""

import importlib
import sys

from optimus_launcher import CONF_DIR, chosen_command
from optimus_lightning.cli.arguments import rewritten
from optimus_lightning.cli.summary import RunSummary
from optimus_lightning.cli.sweep import hydra_main
from optimus_lightning.errors import OptimusError

__all__ = ["CONF_DIR", "RunSummary", "hydra_main"]


def main() -> None:
    command = chosen_command()
    del sys.argv[1]  # Hydra reads sys.argv, and would take the command's name for an override.
    if command in ("train", "plan", "preprocess", "check"):
        try:
            sys.argv[1:] = rewritten(sys.argv[1:])
        except OptimusError as error:
            sys.exit(f"optimus {command}: {error}")
    importlib.import_module(f"{__name__}.{command}").main()
