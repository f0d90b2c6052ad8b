"""Makes batches for trainers on other nodes. It keeps no place in the data: each order says which batch it wants."""

import json
import multiprocessing
import signal
import socket
import time
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import wait
from typing import Any

import torch
import torch.distributed as dist

from optimus_lightning.data import wire
from optimus_lightning.data.batches import Batches, Order
from optimus_lightning.data.sources import digest
from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.plan import check_count

_PATIENCE = 10.0  # seconds for which a batch waits for a trainer that does not read it
_IDLE = timedelta(days=7)


class Producer:
    """Hosts a store on ``address``, which its workers and the trainers meet at.

    A worker takes the next order only once its batch has been read, so at most ``workers`` batches are held here.
    """

    def __init__(self, batches: Batches, identity: dict[str, Any], address: str, workers: int) -> None:
        check_count("workers", workers)
        host, port = wire.address_of(address)
        try:
            # Left to itself, a store listens on every interface, whatever host it is given.
            family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
            listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            raise OptimusError(f"Cannot listen on {address}: {error.strerror}. Choose another address.") from error
        bound, port = listener.getsockname()[:2]
        self.address = f"[{bound}]:{port}" if ":" in bound else f"{bound}:{port}"
        near = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound, bound)
        # They are forked before the store starts its threads, and share the rows' index with this process.
        context, arguments = multiprocessing.get_context("fork"), (listener, near, batches, digest(identity))
        self._workers = [context.Process(target=_work, args=arguments, daemon=True) for _ in range(workers)]
        for worker in self._workers:
            worker.start()
        handle = listener.detach()
        self._store: Any = dist.TCPStore(near, port, is_master=True, wait_for_workers=False, master_listen_fd=handle)
        self._store.set(wire.SETTINGS, json.dumps(wire.VERSION | identity))

    def serve(self) -> None:
        """Serve until a worker dies. The whole producer then ends, so that trainers turn to the others at once."""
        try:
            wait([worker.sentinel for worker in self._workers])
        finally:
            self.close()
        raise OptimusError("A worker has died, perhaps for lack of memory. Start again with fewer workers.")

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
            worker.join()
        self._store = None


def _work(listener: socket.socket, host: str, batches: Batches, identity: str) -> None:
    """A worker's loop, which answers orders until the store ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    port = listener.getsockname()[1]
    listener.close()
    store = dist.TCPStore(host, port, timeout=timedelta(seconds=60))
    store.set_timeout(_IDLE)
    with suppress(dist.DistNetworkError):
        while True:
            # A week without orders, or something that is no order.
            with suppress(dist.DistStoreError, ValueError, LookupError, TypeError):
                request = json.loads(store.queue_pop(wire.ORDERS))
                if store.check([f"wanted/{request['name']}"]):
                    _hand_over(store, request["name"], *_answer(batches, request, identity))


def _answer(batches: Batches, request: dict[str, Any], identity: str) -> tuple[str, list[bytes]]:
    if request["identity"] != identity:
        return json.dumps({"refusal": "its data settings differ"}), []
    try:
        return wire.encode(batches[Order(*request["order"])])
    except Exception as error:  # If the fault is not this node's, the trainer meets it when it makes the batch itself.
        return json.dumps({"refusal": f"{type(error).__name__}: {error}"}), []


def _hand_over(store: dist.Store, name: str, header: str, parts: list[bytes]) -> None:
    wanted, answer = f"wanted/{name}", f"answer/{name}"
    keys = [f"{answer}/{number}" for number in range(len(parts))]
    for key, part in zip(keys, parts, strict=True):
        store.set(key, part)  # type: ignore[arg-type]
    store.set(answer, header)
    read, deadline = 1, time.monotonic() + _PATIENCE
    while (progress := store.add(wanted, 0)) and time.monotonic() < deadline:
        if progress != read:
            read, deadline = progress, time.monotonic() + _PATIENCE
        time.sleep(wire.POLL)
    for key in (wanted, answer, *keys):
        store.delete_key(key)
