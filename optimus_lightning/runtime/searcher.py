"""Runs DIP's search in a process of its own, which gets only CPU time that nothing else wants."""

import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from optimus_lightning.schedule.graph import Graph
from optimus_lightning.schedule.policies.dip import Group

# The package's own __init__ would import Lightning, which takes seconds and hundreds of megabytes.
_PROGRAM = """
import sys, types
sys.modules["optimus_lightning"] = package = types.ModuleType("optimus_lightning")
package.__path__ = [sys.argv[1]]
from optimus_lightning.schedule.serving import serve
serve()
"""


class Searcher:
    """No method waits for the process. If it is slow or has died, there is just no result."""

    def __init__(self) -> None:
        command = [sys.executable, "-I", "-c", _PROGRAM, str(Path(__file__).parents[1])]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._jobs: SimpleQueue[bytes | None] = SimpleQueue()
        self._job = 0
        self._found: tuple[int, list[Group]] = (0, [])
        for target in (self._write, self._read):
            threading.Thread(target=target, daemon=True).start()

    def start(self, graph: Graph, seed: int, seconds: float) -> None:
        """Search for at most this long. It ends the search before."""
        self._job += 1
        if self._jobs.empty() and self._process.poll() is None:
            self._jobs.put(pickle.dumps((self._job, graph, seed, seconds), pickle.HIGHEST_PROTOCOL))

    def take(self) -> list[Group]:
        """The best ranking of the latest search so far. It is given once."""
        job, ranking = self._found
        self._job += 1
        return ranking if job == self._job - 1 else []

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
