"""A process that works on the next step's schedule, on CPU time that training leaves idle."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

# The package's own __init__ would import Lightning, which takes seconds and hundreds of megabytes.
_PROGRAM = """
import sys, types
sys.modules["optimus_lightning"] = package = types.ModuleType("optimus_lightning")
package.__path__ = [sys.argv[1]]
from optimus_lightning.schedule.background import serve
serve()
"""


class Background:
    """No method waits for the process, which may be slow or have died."""

    def __init__(self) -> None:
        command = [sys.executable, "-I", "-c", _PROGRAM, str(Path(__file__).parents[1])]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._jobs: SimpleQueue[bytes | None] = SimpleQueue()
        self._job = 0
        self._found: tuple[int, Any] = (0, None)
        for target in (self._write, self._read):
            threading.Thread(target=target, daemon=True).start()

    def start(self, work: Callable[[], Iterator[Any]]) -> None:
        """``work`` yields ever better results, or None where it may be interrupted. It ends the work before."""
        self._job += 1
        if self._jobs.empty() and self._process.poll() is None:
            self._jobs.put(pickle.dumps((self._job, work), pickle.HIGHEST_PROTOCOL))

    def take(self) -> Any:
        """The last result of the latest work, if it has one yet. It is given once."""
        job, result = self._found
        self._job += 1
        return result if job == self._job - 1 else None

    def close(self) -> None:
        self._jobs.put(None)
        self._process.kill()
        self._process.wait()

    def _write(self) -> None:
        pipe: Any = self._process.stdin
        with suppress(OSError), pipe:
            while (job := self._jobs.get()) is not None:
                pipe.write(job)
                pipe.flush()

    def _read(self) -> None:
        pipe: Any = self._process.stdout
        with suppress(OSError, EOFError, pickle.UnpicklingError), pipe:
            while True:
                self._found = pickle.load(pipe)


def serve() -> None:
    """Read work from the standard input, and write its results."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(AttributeError, OSError):  # not on every system
        os.nice(19)
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    jobs: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_read, args=(jobs,), daemon=True).start()
    while True:
        job, work = jobs.get()
        for result in work():
            if result is not None:
                with suppress(BrokenPipeError):
                    sys.stdout.buffer.write(pickle.dumps((job, result), pickle.HIGHEST_PROTOCOL))
                    sys.stdout.buffer.flush()
            if not jobs.empty():
                break


def _read(jobs: SimpleQueue[Any]) -> None:
    """The pipe closes when the rank ends, however it does, and this process then ends too."""
    try:
        while True:
            jobs.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)
