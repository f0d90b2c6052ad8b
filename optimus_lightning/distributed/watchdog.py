"""Ends a run on every rank when one fails outside the exchanges that share errors, dies or stalls.

Ranks talk through the store that they met at, which works while their main threads are blocked. Closing a rank's
connections turns each wait on them into an error, so all end by an ordinary exception that tells the first cause.
"""

import itertools
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist

from optimus_lightning import internals
from optimus_lightning.distributed.coroutine import Coroutine
from optimus_lightning.distributed.groups import sever_all

_POLL = 0.5  # seconds between looks at the store
_TOGETHER = 3.0  # ranks that raise within this time keep their connections, so a script can catch the error and go on
_ANSWER = 3 * _POLL
_LAST_CHANCE = 10.0  # for a main thread that waits on no connection, before its process is ended
_LISTED = 4
_LOST_CONTACT = re.compile(r"gloo|NCCL|[Cc]onnection (closed|reset)|[Tt]imed out")
_LIBRARY = re.compile(r"[/\\](torch(metrics)?|lightning(_utilities)?|optimus_lightning)[/\\]|contextlib|threading")
_runs = itertools.count()


class Watchdog:
    """Every rank starts one for each fit, validate, test and predict."""

    def __init__(self) -> None:
        self._rank, self._world = dist.get_rank(), dist.get_world_size()
        self._store = dist.PrefixStore(f"optimus/{next(_runs)}", internals.default_store())
        self._watched = threading.get_ident()
        self._cause = ""
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="optimus-watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(_POLL)

    def fail(self, error: BaseException) -> None:
        """Tell the other ranks of this one's error. If it only lost contact, put the real cause in its message."""
        self._stopped.set()
        lost_contact = isinstance(error, RuntimeError) and bool(_LOST_CONTACT.search(str(error)))
        own = f"Rank {self._rank} failed: {type(error).__name__}: {error}"
        try:
            self._cause = self._store.compare_set("cause", "", own).decode()
            self._store.set(f"rank/{self._rank}", "")
            self._store.add("failed", 1)
            seconds = _ANSWER if lost_contact else _TOGETHER
            self._wait(seconds, lambda: self._all_failed() or self._store.check(["state"]))
            if self._all_failed() and not lost_contact:
                return
            state = self._store.compare_set("state", "", self._describe_others() or " ").decode()
        except RuntimeError:
            state = "" if self._cause else "Rank 0, which the ranks meet at, does not answer: its process has ended."
        if not sever_all():  # or the process would hang at its exit, on what could not be closed
            (timer := threading.Timer(_LAST_CHANCE, self._end)).daemon = True
            timer.start()
        with suppress(RuntimeError):  # the store ends with rank 0, and the others still have to read it
            self._wait(_ANSWER, self._all_failed)
        if lost_contact:
            if self._cause and not _LOST_CONTACT.search(self._cause):
                state = ""  # the cause is known, and it does not matter where the others were
            lines = [self._cause if self._cause != own else "", state.strip(), str(error)]
            error.args = ("\n".join(filter(None, lines)),)

    def _all_failed(self) -> bool:
        return self._store.add("failed", 0) == self._world

    def _wait(self, seconds: float, done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < deadline:
            time.sleep(0.01)

    def _describe_others(self) -> str:
        dead, busy = [], []
        for rank in range(self._world):
            if not self._store.check([f"rank/{rank}"]):
                dead.append(f"Rank {rank} does not answer: its process has died or is frozen.")
            elif place := self._store.get(f"rank/{rank}").decode():
                busy.append(f"Rank {rank} is at {place}.")
        return "\n".join([*dead, *busy][:_LISTED])

    def _watch(self) -> None:
        try:
            while not self._store.check(["cause"]):
                if self._stopped.wait(_POLL):
                    return
            self._cause = self._store.get("cause").decode()
            if not self._stopped.is_set():
                self._store.compare_set(f"rank/{self._rank}", "", self._whereabouts())
        except RuntimeError:  # rank 0 has finished or died, and the main thread will find out which
            return
        if self._stopped.wait(_TOGETHER + _POLL):
            return
        sever_all()
        if not self._stopped.wait(_LAST_CHANCE):
            self._end()

    def _end(self) -> None:
        print(f"{self._cause}\nRank {self._rank} is stuck at {self._whereabouts()}, and ends.", file=sys.stderr)
        sys.stderr.flush()
        os._exit(1)

    def _whereabouts(self) -> str:
        """The innermost line of the user's own code, if the thread that has the turn is in any."""
        frames = traceback.extract_stack(sys._current_frames().get(Coroutine.running or self._watched))
        frame = next((frame for frame in reversed(frames) if not _LIBRARY.search(frame.filename)), frames[-1])
        return f"{frame.filename}:{frame.lineno}, in {frame.name}"
