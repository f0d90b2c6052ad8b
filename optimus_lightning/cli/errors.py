"""Ends a command with one message when its input is bad."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from hydra.errors import InstantiationException

from optimus_lightning.plan.errors import OptimusError


@contextmanager
def exit_on_bad_input(command: str) -> Iterator[None]:
    """An ``OptimusError``, also one that Hydra has wrapped, ends ``optimus COMMAND`` with status 1."""
    try:
        yield
    except (OptimusError, InstantiationException) as error:
        cause = error if isinstance(error, OptimusError) else error.__cause__
        if os.environ.get("HYDRA_FULL_ERROR") == "1" or not isinstance(cause, OptimusError):
            raise
        raise SystemExit(f"optimus {command}: {cause}\nSet HYDRA_FULL_ERROR=1 for a stack trace.") from cause
