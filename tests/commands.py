"""Runs commands that start ranks of their own, and leaves none of them behind."""

import contextlib
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from support.forked import Forked

ROOT = Path(__file__).parents[1]
OPTIMUS = Path(sysconfig.get_path("scripts")) / "optimus"
LAUNCH_VARIABLES = {"LOCAL_RANK", "NODE_RANK", "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "OMP_NUM_THREADS"}


def python_path(*folders):
    return os.pathsep.join(map(str, [*folders, ROOT]))


@contextlib.contextmanager
def started(*command, cwd, env=None, output=subprocess.PIPE, cold=False, forks=1):
    """A running process, whose whole group is killed on leaving. It imports this checkout, whichever is installed.

    Unless it is ``cold``, a Python command skips its imports by being forked. So do the first ``forks`` Python
    processes that it starts, and the first that each of those starts.
    """
    variables = {name: value for name, value in os.environ.items() if name not in LAUNCH_VARIABLES}
    variables |= {"PYTHONPATH": python_path()} | {name: str(value) for name, value in (env or {}).items()}
    words = [str(part) for part in command]
    if cold or command[0] not in (sys.executable, OPTIMUS):
        streams = {"stdout": output, "stderr": subprocess.STDOUT, "text": True}
        process = subprocess.Popen(words, cwd=cwd, env=variables, start_new_session=True, **streams)
    else:
        process = Forked(words if command[0] == OPTIMUS else words[1:], cwd, variables, output, forks)
    with process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run(*command, cwd, env=None, status=0, timeout=120, **options):
    """The command's output. It must end with this exit status, and leave no process that could add to that output."""
    with started(*command, cwd=cwd, env=env, **options) as process:
        output, _ = process.communicate(timeout=timeout)
    assert process.returncode == status, output
    return output


def run_together(launches, *, cwd, status=0, timeout=180, **options):
    """The outputs of several ``(command, env)`` launches that run at the same time."""
    deadline = time.monotonic() + timeout
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in launches]
        processes = [
            stack.enter_context(started(*command, cwd=cwd, env=env, output=file, **options))
            for (command, env), file in zip(launches, files, strict=True)
        ]
        while True:
            statuses = [process.poll() for process in processes]
            if None not in statuses or set(statuses) - {None, status} or time.monotonic() > deadline:
                break
            time.sleep(0.1)
        for process in processes:
            process.terminate()  # torchrun's ranks are in groups of their own, and only it can end them.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(35)
        outputs = [(file.seek(0), file.read())[1] for file in files]
    assert statuses == [status] * len(launches), "\n".join([str(statuses), *outputs])
    return outputs
