"""A rank's side of ``optimus preprocess``: orders its batches ahead, each on a connection of its own."""

import errno
import time
import warnings
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Any

import zmq
from zmq.utils.monitor import recv_monitor_message

from optimus_lightning.data import wire
from optimus_lightning.data.batches import Batches, Made, Order
from optimus_lightning.data.settings import check_positive
from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.plan import check_count
from optimus_lightning.report.sweep_table import one_line

_HANDSHAKE = 5_000  # milliseconds. A producer shakes hands at once, however busy its workers are.
_MOST_CONNECTIONS = 64  # Each takes four file descriptors.
_REST = 10  # A lost producer is passed over for this many times the wait that it has caused.
_REFUSED = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH


class Feed:
    """A trainer's producers. They must share ``identity``, which is all that decides the batches."""

    def __init__(self, producers: Any, key_file: Any, prefetch: int, timeout: float, identity: dict[str, Any]) -> None:
        check_count("prefetch", prefetch)
        check_positive("producer_timeout", timeout)
        self._addresses = list(map(str, producers if isinstance(producers, list | tuple) else [producers]))
        for address in self._addresses:
            wire.address_of(address)
        self._key_file, self._prefetch, self._timeout, self._identity = key_file, prefetch, timeout, identity
        self._keys: tuple[bytes, ...] = ()
        self._lost: dict[str, float] = {}  # with the time to try it again
        self._heard = dict.fromkeys(self._addresses, 0.0)  # when each last answered

    def meet(self) -> None:
        """Wait for a producer to answer. One whose key or settings differ is an error."""
        self._keys, deadline = wire.key_pair(self._key_file), time.monotonic() + self._timeout
        silent = list(self._addresses)
        while len(silent) == len(self._addresses):
            if time.monotonic() > deadline:
                raise OptimusError(
                    f"No producer answered at {', '.join(silent)} within producer_timeout={self._timeout} seconds. "
                    "Start `optimus preprocess` there with an address= that this node can reach, or leave them out."
                )
            for address in self._addresses:
                with zmq.Context() as context, suppress(ConnectionError):
                    self._ask(context, address, None)
                    silent.remove(address)
            time.sleep(0.1)
        if silent:
            warnings.warn(f"No producer answers at {', '.join(silent)} yet. The others start.", stacklevel=1)

    def supply(self, local: Batches, orders: Iterable[Order], ready: int) -> Generator[Made, None, None]:
        """The ordered batches, with at least ``ready`` more on order. ``local`` makes those that no producer does."""
        if not self._keys:
            self.meet()
        context, threads = zmq.Context(), ThreadPoolExecutor(min(self._prefetch, _MOST_CONNECTIONS))
        placed = ((order, threads.submit(self._fetch, context, order)) for order in orders)
        try:
            queue = deque(islice(placed, max(self._prefetch, ready)))
            while queue:
                order, fetched = queue.popleft()
                queue.extend(islice(placed, 1))
                yield fetched.result() or local[order]
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            context.term()  # which ends the threads' waits

    def _fetch(self, context: zmq.Context, order: Order) -> Made | None:
        first = (order.number + order.rank) % len(self._addresses)
        for address in self._addresses[first:] + self._addresses[:first]:
            if (began := time.monotonic()) < self._lost.get(address, 0):
                continue
            try:
                made = wire.decode(*self._ask(context, address, order))
                self._lost.pop(address, None)
                return made
            except (ConnectionError, OptimusError) as error:
                known, now = address in self._lost, time.monotonic()
                self._lost[address] = now + _REST * (now - max(began, self._heard[address]))
                if not known:
                    lost = f"Lost the producer at {address}. Until it is back, the others or this rank do its work."
                    warnings.warn(one_line(f"{lost} {error!s:.400}"), stacklevel=1)
        return None

    def _ask(self, context: zmq.Context, address: str, order: Order | None) -> list[bytes]:
        """The answer's body. A producer that does not match raises an OptimusError, and a lost one ConnectionError."""
        events = _REFUSED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
        with context.socket(zmq.DEALER) as line, line.get_monitor_socket(events) as monitor:
            line.curve_serverkey, line.curve_publickey, line.curve_secretkey = self._keys[0], *self._keys
            line.connect_timeout = line.handshake_ivl = _HANDSHAKE
            line.linger, line.sndtimeo, line.ipv6 = 0, 0, address.startswith("[")
            line.connect(f"tcp://{address}")
            with suppress(zmq.Again):  # The connection has already failed, which the monitor reports.
                line.send_json([wire.VERSION | self._identity, order])
            began, ready = time.monotonic(), list[Any]()
            # An order may wait its turn for any time, as long as the producer delivers others.
            while not ready and (left := max(began, self._heard[address]) + self._timeout - time.monotonic()) > 0:
                ready = zmq.select([line, monitor], [], [], left)[0]
            line.disable_monitor()
            if line not in ready:
                # Later, a failed handshake is that of a producer that has died. EAGAIN is that of a frozen one.
                event = recv_monitor_message(monitor) if ready and order is None else None
                if event and event["event"] & _REFUSED and event["value"] != errno.EAGAIN:
                    cause = f"What listens at {address} is no producer with this trainer's key."
                    raise OptimusError(f"{cause} Copy the producer's key file to this node, or set data.producer_key.")
                raise ConnectionError("The connection has failed." if ready else "It did not answer in time.")
            status, *body = line.recv_multipart()
        self._heard[address] = time.monotonic()
        if status == wire.DIFFERS:
            advice = "Start both with the same model.name, seed and data settings."
            raise OptimusError(one_line(f"The producer at {address} {body[0].decode()}. {advice}"))
        if status != wire.DONE:
            raise ConnectionError(body[0].decode())
        return body
