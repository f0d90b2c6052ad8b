"""The search process: it reads graphs from its standard input, and writes each better ranking that it finds."""

import os
import pickle
import signal
import sys
import threading
import time
from contextlib import suppress
from math import inf
from queue import SimpleQueue
from typing import Any

from optimus_lightning.schedule.search import search


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(AttributeError, OSError):  # not on every system
        os.nice(19)
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    jobs: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_read, args=(jobs,), daemon=True).start()
    while True:
        job, graph, seed, budget = jobs.get()
        deadline, best = time.monotonic() + budget, inf
        for seconds, ranking in search(graph, seed):
            if seconds < best:
                best = seconds
                with suppress(BrokenPipeError):
                    pickle.dump((job, ranking), sys.stdout.buffer)
                    sys.stdout.buffer.flush()
            if not jobs.empty() or time.monotonic() > deadline:
                break


def _read(jobs: SimpleQueue[Any]) -> None:
    """The pipe closes when the rank ends, however it does, and this process then ends too."""
    try:
        while True:
            jobs.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)
