"""Runs a Python command line in a fork of the server, which has done its imports."""

import gc
import os
import runpy
import subprocess
import sys
import time
from multiprocessing.connection import Connection, wait

from support import spares
from support.server import CONTEXT


def _main(arguments, cwd, variables, output, forks):
    gc.freeze()
    os.setsid()
    with output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)
    while command := spares.keep(forks):
        (arguments, cwd, variables), forks = command, 1  # This is a spare now, and may start a second rank.
    _run(arguments, cwd, variables)


def _run(arguments, cwd, variables):
    from lightning.fabric.utilities.rank_zero import _get_rank, rank_zero_only

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    # What a fresh interpreter would have read from these variables by now.
    time.tzset()
    rank_zero_only.rank = _get_rank() or 0
    sys.path[:0] = variables["PYTHONPATH"].split(os.pathsep)
    sys.orig_argv = [sys.executable, *arguments]
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = list(arguments)
        runpy.run_path(os.path.abspath(arguments[0]), run_name="__main__")


class Forked:
    """The part of ``Popen`` that the tests use, for ``python *arguments`` in a session of its own."""

    def __init__(self, arguments, cwd, variables, output, forks):
        self.args = arguments
        self._reader, writer = os.pipe() if output == subprocess.PIPE else (None, os.dup(output.fileno()))
        with Connection(writer, readable=False) as shared:  # A connection takes its descriptor to another process.
            self._process = CONTEXT.Process(target=_main, args=(arguments, cwd, variables, shared, forks))
            self._process.start()
        self.pid, self.terminate = self._process.pid, self._process.terminate

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()
        if self._reader is not None:
            os.close(self._reader)

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)

    def communicate(self, timeout):
        output, deadline = b"", time.monotonic() + timeout
        while wait([self._reader], max(0.0, deadline - time.monotonic())):
            if not (more := os.read(self._reader, 1 << 16)):
                self.wait(timeout)
                return output.decode(), None
            output += more
        raise subprocess.TimeoutExpired(self.args, timeout, output)
