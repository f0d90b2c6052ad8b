"""Reads and checks a command's input, and ends the command with one message when that is bad."""

import os
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from hydra.errors import InstantiationException
from omegaconf import DictConfig

from optimus_lightning.errors import OptimusError


@contextmanager
def exit_on_bad_input(command: str) -> Iterator[None]:
    """End ``optimus COMMAND`` with one message and status 1 on an ``OptimusError``, even if Hydra has wrapped it."""
    try:
        yield
    except (OptimusError, InstantiationException) as error:
        cause = error if isinstance(error, OptimusError) else error.__cause__
        if os.environ.get("HYDRA_FULL_ERROR") == "1" or not isinstance(cause, OptimusError):
            raise
        raise SystemExit(f"optimus {command}: {cause}\nSet HYDRA_FULL_ERROR=1 for a stack trace.") from cause


def check_keys(command: str, cfg: DictConfig, keys: Collection[str]) -> None:
    for key in cfg:
        if key not in keys:
            sys.exit(f"optimus {command} has no key {key!r}. Keys begin with one of: {', '.join(keys)}.")


def writable(key: str, value: object) -> Path:
    """Checks an output's path before the work that a bad one would waste."""
    if not isinstance(value, str):
        raise OptimusError(f"{key}={value!r} is invalid: give the path of a JSON file.")
    path = Path(value).expanduser()
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise OptimusError(f"{key}={value} cannot be written: give the path of a file in a writable folder.")
    return path
