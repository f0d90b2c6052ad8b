"""The entry point of the `optimus` command, which answers `--help` and `--version` at once.

It lies outside `optimus_lightning`, because importing that package registers the strategy, and so imports torch.
"""

import argparse
import sys
from importlib import metadata
from pathlib import Path

import yaml

# A wheel carries the repository's conf/ inside the package; a checkout has it beside the package.
_ROOT = Path(__file__).resolve().parent
_PACKAGED = _ROOT / "optimus_lightning" / "conf"
CONF_DIR = str(_PACKAGED if _PACKAGED.is_dir() else _ROOT / "conf")

COMMANDS = {
    "train": "fine-tune a model on your files, or train a recipe",
    "plan": "rank plans for a model and a cluster, and save the best",
    "preprocess": "make training batches on CPU nodes, for trainers elsewhere",
    "check": "list your data's bad rows, or check one step's gradient",
    "bench": "race the schedules against PyTorch's, DDP and FSDP2",
    "export": "turn a checkpoint into a model, an adapter or one file",
}
_EXAMPLES = """\
examples:
  optimus train                                       a small LLaVA, on two pipeline stages
  optimus train model.name=NAME data.path=my.jsonl    fine-tune a Hugging Face model on your files

`optimus COMMAND --help` has the command's examples and main keys."""


def main() -> None:
    chosen_command()
    from optimus_lightning import cli

    cli.main()


def chosen_command() -> str:
    """The command that `sys.argv` names. Exits instead if it asks for help or the version, or names no command."""
    parser = argparse.ArgumentParser(
        prog="optimus",
        usage="optimus COMMAND [key=value ...]",
        description="Pipelined training of multimodal LLMs for PyTorch Lightning.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)

    chosen = parser.parse_args(sys.argv[1:2])
    if chosen.version:
        print(f"optimus-lightning {metadata.version('optimus-lightning')}")
        sys.exit(0)
    if chosen.command is None:
        parser.epilog = "`optimus --help` has examples."
        parser.print_help(sys.stderr)
        sys.exit(2)
    if {"-h", "--help"} & set(sys.argv[2:]):
        config = yaml.safe_load(Path(CONF_DIR, f"{chosen.command}.yaml").read_text(encoding="utf-8"))
        print(config["hydra"]["help"]["template"])
        print("Add `--cfg job` to a command to list every key with its value, or `--hydra-help` for Hydra's flags.")
        sys.exit(0)
    return chosen.command
