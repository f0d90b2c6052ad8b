"""Checks an output's path before the work that a bad one would waste."""

import os
from pathlib import Path

from optimus_lightning.plan.errors import OptimusError


def writable(key: str, value: object) -> Path:
    if not isinstance(value, str):
        raise OptimusError(f"{key}={value!r} is invalid: give the path of a JSON file.")
    path = Path(value).expanduser()
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise OptimusError(f"{key}={value} cannot be written: give the path of a file in a writable folder.")
    return path
