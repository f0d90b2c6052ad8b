"""Runs a function that can pause half-way, on a thread of which only one runs at a time.

A thread, unlike a greenlet, has its own grad mode, autocast and dispatch modes.
"""

import os
import threading
from collections.abc import Callable
from contextvars import copy_context
from queue import SimpleQueue
from typing import Any, ClassVar

import torch

_idle: list[SimpleQueue["Coroutine"]] = []  # threads are reused, as cuDNN and OpenMP keep state for each
os.register_at_fork(after_in_child=_idle.clear)


class _Abandoned(BaseException):
    """Unwinds a coroutine. It is no ``Exception``, so that the user's own ``try`` blocks let it through."""


class Coroutine:
    """A function on its own thread, which runs only while its caller waits. ``running`` identifies that thread."""

    running: ClassVar[int | None] = None

    def __init__(self, work: Callable[[], None], stream: Any = None) -> None:
        """``stream`` is the CUDA stream on which it runs."""
        self._work: Any = work
        self._context, self._stream, self._thread = copy_context(), stream, 0
        self._own_turn, self._callers_turn = threading.Lock(), threading.Lock()
        self._own_turn.acquire()
        self._callers_turn.acquire()
        self._started = self._paused = self._abandoned = self.done = False
        self._error: BaseException | None = None

    def resume(self) -> None:
        """Run until the next pause or the end, and raise what the function raises."""
        outer, self._paused = Coroutine.running, False
        if self._started:
            self._own_turn.release()
        else:
            self._started = True
            (_idle.pop() if _idle else _new_thread()).put(self)
        self._callers_turn.acquire()
        Coroutine.running = outer
        error, self._error = self._error, None
        if error is not None and not self._abandoned:
            try:
                raise error
            finally:
                del error

    def pause(self) -> None:
        """Called on the coroutine's own thread."""
        if not self._abandoned:
            self._paused = True
            self._callers_turn.release()
            self._own_turn.acquire()
            Coroutine.running = self._thread
        if self._abandoned:
            raise _Abandoned

    def abandon(self) -> None:
        """One that is still running, because its caller was interrupted, unwinds at its next pause."""
        self._abandoned = True
        if self._paused:
            self.resume()

    def _run(self, jobs: SimpleQueue["Coroutine"]) -> None:
        Coroutine.running = self._thread = threading.get_ident()
        try:
            torch.init_num_threads()  # or BLAS would take all cores
            if self._stream is not None:
                torch.cuda.set_stream(self._stream)  # which also selects its device
            self._context.run(self._work)
        except BaseException as error:
            self._error = error
        self._work, self.done, Coroutine.running = None, True, None
        _idle.append(jobs)
        self._callers_turn.release()


def _new_thread() -> SimpleQueue[Coroutine]:
    jobs: SimpleQueue[Coroutine] = SimpleQueue()

    def serve() -> None:
        while True:
            jobs.get()._run(jobs)

    threading.Thread(target=serve, name="optimus-coroutine", daemon=True).start()
    return jobs
