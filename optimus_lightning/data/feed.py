"""A rank's side of ``optimus preprocess``: orders its batches ahead, and orders again whatever does not come.

Only ZeroMQ's thread touches the network, so the rank itself waits no longer than the timeout.
"""

import json
import time
import warnings
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import zmq
from zmq.utils.monitor import recv_monitor_message

from optimus_lightning.data import wire
from optimus_lightning.data.batches import Batches, Made, Order
from optimus_lightning.data.settings import is_number
from optimus_lightning.data.sources import digest
from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.plan import check_count
from optimus_lightning.report.sweep_table import one_line

_LATECOMERS = 2.0  # seconds that the other producers get, once one has answered
_POLL = 0.05  # seconds
_REFUSED = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH


class _Line:
    """A connection to a producer. ZeroMQ dials until it answers. It is ``up`` once their settings agree."""

    def __init__(self, address: str, keys: tuple[bytes, bytes]) -> None:
        self.address, self.up = address, False
        self.ordered: dict[Order, Any] = {}  # with the answer, once it has come
        line: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        line.curve_serverkey, line.curve_publickey, line.curve_secretkey = keys[0], *keys
        line.linger, line.sndhwm, line.ipv6 = 0, 0, address.startswith("[")
        self.socket, self._monitor = line, line.get_monitor_socket(zmq.EVENT_DISCONNECTED | _REFUSED)
        try:
            line.connect(f"tcp://{address}")
        except zmq.ZMQError as error:
            self.close()
            raise OptimusError(f"{address!r} is not a producer's address: {error.strerror}.") from None
        self.send(b"settings")

    def send(self, request: bytes) -> None:
        with suppress(zmq.Again):  # The connection has just failed, which the next `read` reports.
            self.socket.send(request, zmq.NOBLOCK)

    def read(self, identity: dict[str, Any]) -> None:
        """Take what has come. A producer that does not match raises an OptimusError, and a lost one ConnectionError."""
        if self._monitor.poll(0):
            if recv_monitor_message(self._monitor)["event"] & _REFUSED:
                cause = f"What listens at {self.address} is no producer with this trainer's key."
                raise OptimusError(f"{cause} Copy the producer's key file to this node, or set data.producer_key.")
            raise ConnectionError("the connection has ended")
        while self.socket.poll(0):
            first, data = self.socket.recv_multipart(copy=False)
            if "refusal" in (header := json.loads(first.bytes)):
                raise ConnectionError(header["refusal"])
            for key, value in (wire.VERSION | identity).items() if "settings" in header else ():
                if (theirs := header["settings"].get(key)) != value:
                    cause = f"The producer at {self.address} has {key}={theirs}, but this trainer has {key}={value}."
                    raise OptimusError(
                        one_line(f"{cause} Start both with the same model.name, seed and data settings.")
                    )
            self.up = True
            if "order" in header and (order := Order(*header["order"])) in self.ordered:
                self.ordered[order] = header, data.buffer

    def close(self) -> None:
        self.socket.disable_monitor()
        self._monitor.close()
        self.socket.close()


class Feed:
    def __init__(self, producers: str | Sequence[str], key_file: Any, prefetch: int, timeout: float) -> None:
        check_count("prefetch", prefetch)
        if not (is_number(timeout) and timeout):
            raise OptimusError(f"producer_timeout must be a positive number of seconds, not {timeout!r}.")
        self._addresses = list(map(str, producers if isinstance(producers, list | tuple) else [producers]))
        for address in self._addresses:
            wire.address_of(address)
        self._key_file, self._prefetch, self._timeout = key_file, prefetch, timeout
        self._lines: list[_Line] = []

    def meet(self, identity: dict[str, Any]) -> None:
        """Wait for a producer to answer. One whose key or settings differ is an error."""
        self.close()
        self._keys, deadline = wire.key_pair(self._key_file), time.monotonic() + self._timeout
        self._lines = [_Line(address, self._keys) for address in self._addresses]
        while (silent := [line.address for line in self._lines if not line.up]) and time.monotonic() < deadline:
            if refusals := self._listen(identity, _POLL):
                self.close()
                raise refusals[0]
            if any(line.up for line in self._lines):
                deadline = min(deadline, time.monotonic() + _LATECOMERS)
        if len(silent) == len(self._lines):
            self.close()
            raise OptimusError(
                f"No producer answered at {', '.join(silent)} within producer_timeout={self._timeout} seconds. Start "
                "`optimus preprocess` there with an address= that this node can reach, or leave producers out."
            )
        if silent:
            warnings.warn(f"No producer answers at {', '.join(silent)} yet. The others start.", stacklevel=1)

    def supply(self, identity: dict[str, Any], local: Batches, orders: Iterable[Order]) -> Generator[Made, None, None]:
        """The ordered batches, fetched ahead from the producers. While none is up, ``local`` makes them."""
        if not self._lines:
            self.meet(identity)
        orders, name, queue, since = iter(orders), digest(identity), deque[Order](), time.monotonic()
        for line in self._lines:
            line.ordered.clear()
        while True:
            queue.extend(islice(orders, max(self._prefetch, queue[0].accumulate if queue else 0) + 1 - len(queue)))
            if not queue:
                return
            for refusal in self._listen(identity, 0):
                warnings.warn(str(refusal), stacklevel=1)
            up = [line for line in self._lines if line.up]
            for order in (order for order in queue if up and not any(order in line.ordered for line in up)):
                line = up[(order.number + order.rank) % len(up)]
                line.send(json.dumps({"identity": name, "order": order}).encode())
                line.ordered[order] = None
            maker = next((line for line in up if queue[0] in line.ordered), None)
            if maker is None or maker.ordered[queue[0]] is not None:
                yield local[queue.popleft()] if maker is None else wire.decode(*maker.ordered.pop(queue.popleft()))
                since = time.monotonic()
            elif time.monotonic() < since + self._timeout:
                maker.socket.poll(int(1000 * _POLL))
            else:
                self._redial(maker, "a batch did not come in time")
                since = time.monotonic()

    def close(self) -> None:
        while self._lines:
            self._lines.pop().close()

    def _listen(self, identity: dict[str, Any], seconds: float) -> list[OptimusError]:
        """Read all lines, and return the refusals."""
        zmq.select([line.socket for line in self._lines], [], [], seconds)
        refusals = []
        for line in list(self._lines):
            try:
                line.read(identity)
            except (ConnectionError, OptimusError) as error:
                refusals += [error] if isinstance(error, OptimusError) else []
                self._redial(line, str(error))
        return refusals

    def _redial(self, line: _Line, reason: str) -> None:
        line.close()
        self._lines[self._lines.index(line)] = _Line(line.address, self._keys)
        if line.up:
            others = "the other producers" if any(each.up for each in self._lines) else "this rank itself"
            lost = f"Lost the producer at {line.address} ({reason:.200})."
            warnings.warn(one_line(f"{lost} Until it is back, {others} will do its work."), stacklevel=1)
