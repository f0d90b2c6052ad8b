"""A rank's side of ``optimus preprocess``: orders its batches ahead, and orders again whatever does not come.

Only threads touch the network, so the rank itself waits no longer than the timeout.
"""

import json
import math
import socket
import threading
import time
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from datetime import timedelta
from functools import partial
from itertools import islice
from typing import Any

import torch.distributed as dist

from optimus_lightning.data import wire
from optimus_lightning.data.batches import Batches, Made, Order
from optimus_lightning.data.sources import digest
from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.plan import check_count
from optimus_lightning.report.sweep_table import one_line

_RETRY = 10.0  # seconds between attempts to reach a producer that was lost
_LATECOMERS = 2.0  # seconds that the other producers get, once one has answered


class _Task(threading.Thread):
    """Runs ``work`` on a daemon thread, and keeps its result or error. ``work`` gets an event that asks it to stop."""

    def __init__(self, work: Callable[[threading.Event], Any]) -> None:
        super().__init__(daemon=True)
        self._work, self.cancelled, self.begun = work, threading.Event(), time.monotonic()
        self.result: Any = None
        self.error: Exception | None = None
        self.start()

    def run(self) -> None:
        try:
            self.result = self._work(self.cancelled)
        except Exception as error:
            self.error = error


class _Line:
    """The connections to one producer. It is ``up`` from a successful greeting to the first failure."""

    def __init__(self, address: str, timeout: float) -> None:
        self.address, self._place, self._timeout = address, wire.address_of(address), timeout
        self.up = False
        self.greeting: _Task | None = None
        self._idle: list[dist.TCPStore] = []

    def greet(self, identity: dict[str, Any], _: threading.Event) -> None:
        self._idle = []
        store = self._connect()
        theirs = json.loads(store.get(wire.SETTINGS))
        for key, value in (wire.VERSION | identity).items():
            if theirs.get(key) != value:
                raise OptimusError(
                    one_line(f"The producer at {self.address} has {key}={theirs.get(key)}, but this trainer has ")
                    + f"{key}={value}. Start both with the same model.name, seed and data settings."
                )
        self._idle.append(store)
        self.up = True

    def fetch(self, identity: str, order: Order, cancelled: threading.Event) -> Made | None:
        idle, name = self._idle, uuid.uuid4().hex
        wanted, answer = f"wanted/{name}", f"answer/{name}"
        try:
            store = idle.pop()
        except IndexError:
            store = self._connect()
        store.add(wanted, 1)
        store.queue_push(wire.ORDERS, json.dumps({"name": name, "identity": identity, "order": order}))
        while not store.check([answer]):
            if cancelled.wait(wire.POLL) or not store.check([wanted]):
                store.delete_key(wanted)
                return None

        def read(part: int) -> bytes:
            store.add(wanted, 1)
            return store.get(f"{answer}/{part}")

        header = json.loads(store.get(answer))
        made = None if "refusal" in header else wire.decode(header, read)
        store.delete_key(wanted)
        idle.append(store)
        if made is None:
            raise RuntimeError(header["refusal"])
        return made

    def _connect(self) -> dist.TCPStore:
        socket.create_connection(self._place, self._timeout).close()  # A store would keep trying, and log each try.
        return dist.TCPStore(*self._place, timeout=timedelta(seconds=self._timeout))


class Feed:
    def __init__(self, producers: str | Sequence[str], prefetch: int, timeout: float) -> None:
        check_count("prefetch", prefetch)
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise OptimusError(f"producer_timeout must be a positive number of seconds, not {timeout!r}.")
        addresses = producers if isinstance(producers, list | tuple) else [producers]
        self._lines = [_Line(str(address), timeout) for address in addresses]
        self._prefetch, self._timeout, self._met = prefetch, timeout, False

    def meet(self, identity: dict[str, Any]) -> None:
        """Wait for a producer to answer. One whose settings differ is an error."""
        deadline = time.monotonic() + self._timeout
        for line in self._lines:
            line.up, line.greeting = False, None
        while not all(line.up for line in self._lines) and time.monotonic() < deadline:
            if refusals := self._greet(identity, pause=0.2):
                raise refusals[0]
            if any(line.up for line in self._lines):
                deadline = min(deadline, time.monotonic() + _LATECOMERS)
            time.sleep(wire.POLL)
        silent = ", ".join(line.address for line in self._lines if not line.up)
        if not any(line.up for line in self._lines):
            raise OptimusError(
                f"No producer answered at {silent} within producer_timeout={self._timeout} seconds. Start "
                "`optimus preprocess` there with an address= that this node can reach, or leave producers out."
            )
        if silent:
            warnings.warn(f"No producer answers at {silent} yet. Training starts with the others.", stacklevel=1)
        self._met = True

    def supply(self, identity: dict[str, Any], local: Batches, orders: Iterable[Order]) -> Generator[Made, None, None]:
        """The ordered batches, fetched ahead from the producers. While none is up, ``local`` makes them."""
        if not self._met:
            self.meet(identity)
        orders, name = iter(orders), digest(identity)
        queue: deque[Order] = deque()
        placed: dict[Order, tuple[_Line, _Task]] = {}
        try:
            while True:
                ahead = max(self._prefetch, queue[0].accumulate if queue else 0)
                queue.extend(islice(orders, ahead + 1 - len(queue)))
                if not queue:
                    return
                for refusal in self._greet(identity, _RETRY):
                    warnings.warn(str(refusal), stacklevel=1)
                lines = [line for line in self._lines if line.up]
                for order in queue:
                    if order in placed and not placed[order][0].up:
                        placed.pop(order)[1].cancelled.set()
                    if order not in placed and lines:
                        line = lines[(order.number + order.rank) % len(lines)]
                        placed[order] = line, _Task(partial(line.fetch, name, order))
                made = self._await(*placed.pop(queue[0])) if queue[0] in placed else local[queue[0]]
                if made is not None:
                    queue.popleft()
                    yield made
        finally:
            for _, task in placed.values():
                task.cancelled.set()
            deadline = time.monotonic() + 1
            for _, task in placed.values():
                task.join(max(0.0, deadline - time.monotonic()))

    def _await(self, line: _Line, task: _Task) -> Made | None:
        task.join(self._timeout)
        made = task.result
        if made is None:
            task.cancelled.set()
            line.up, line.greeting = False, _Task(lambda _: None)  # which puts off the next greeting
            reason = str(task.error or "a batch did not come in time").splitlines()[0]
            others = "the other producers" if any(each.up for each in self._lines) else "this rank itself"
            lost = f"Lost the producer at {line.address} ({reason:.200})."
            message = f"{lost} Until it is back, {others} will do its work."
            warnings.warn(one_line(message), stacklevel=1)
        return made

    def _greet(self, identity: dict[str, Any], pause: float) -> list[OptimusError]:
        """Try again, in the background, the producers that are not up. Return what the earlier tries refused."""
        refusals = []
        for line in self._lines:
            last = line.greeting
            if not line.up and (last is None or (not last.is_alive() and time.monotonic() > last.begun + pause)):
                if last is not None and isinstance(last.error, OptimusError):
                    refusals.append(last.error)
                line.greeting = _Task(partial(line.greet, identity))
        return refusals
