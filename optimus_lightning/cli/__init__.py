"""The `optimus` command, which hands its arguments to one Hydra application."""

import argparse
import importlib
import sys
from pathlib import Path

from optimus_lightning.cli.arguments import rewritten
from optimus_lightning.cli.summary import RunSummary
from optimus_lightning.cli.sweep import hydra_main
from optimus_lightning.errors import OptimusError

__all__ = ["RunSummary", "hydra_main"]

_PACKAGE = Path(__file__).resolve().parents[1]

# A wheel carries the repository's conf/ inside the package; a checkout has it beside the package.
CONF_DIR = str(_PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf")

COMMANDS = {
    "train": "fine-tune a model on your files, or train a recipe",
    "plan": "rank plans for a model and a cluster, and save the best",
    "preprocess": "make training batches on CPU nodes, for trainers elsewhere",
    "check": "list your data's bad rows, or check one step's gradient",
    "bench": "race the schedules against PyTorch's, DDP and FSDP2",
    "export": "turn a checkpoint into a model, an adapter or one file",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="optimus",
        usage="optimus COMMAND [key=value ...]",
        description="Pipelined training of multimodal LLMs for PyTorch Lightning.",
        epilog="`optimus COMMAND --help` lists the command's config groups and keys.",
    )
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)

    command = parser.parse_args(sys.argv[1:2]).command
    if command is None:
        parser.print_help(sys.stderr)
        sys.exit(2)
    del sys.argv[1]  # Hydra reads sys.argv, and would take the command's name for an override.
    if command in ("train", "plan", "preprocess", "check"):
        try:
            sys.argv[1:] = rewritten(sys.argv[1:])
        except OptimusError as error:
            sys.exit(f"optimus {command}: {error}")
    importlib.import_module(f"{__name__}.{command}").main()
