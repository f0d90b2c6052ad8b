"""Runs a command that starts ranks of its own, and leaves none of them behind."""

import contextlib
import os
import signal
import subprocess

_LAUNCH_VARIABLES = {"LOCAL_RANK", "NODE_RANK", "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "OMP_NUM_THREADS"}


def run(*command, cwd, env=None, status=0, timeout=120):
    """The command's output. It must end with this exit status."""
    inherited = {name: value for name, value in os.environ.items() if name not in {*_LAUNCH_VARIABLES, "PYTHONPATH"}}
    with subprocess.Popen(
        [str(part) for part in command],
        cwd=cwd,
        env=inherited | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == status, output
    return output
