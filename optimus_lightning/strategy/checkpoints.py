"""The format of saved checkpoints: an ordinary Lightning checkpoint of the whole model, with a version."""

from collections.abc import Mapping
from typing import Any

from optimus_lightning.plan.errors import OptimusError

FORMAT_KEY = "optimus_format"
FORMAT = 1


def stamp(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    return {**checkpoint, FORMAT_KEY: FORMAT}


def check_format(checkpoint: Mapping[str, Any], path: object) -> None:
    """A checkpoint without a version comes from another strategy, and has the same layout."""
    found = checkpoint.get(FORMAT_KEY, FORMAT)
    if found != FORMAT:
        raise OptimusError(
            f"{path} has checkpoint format {found!r}, but this release reads format {FORMAT}. "
            "Upgrade optimus-lightning."
        )
