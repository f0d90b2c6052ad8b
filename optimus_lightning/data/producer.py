"""Makes batches for trainers on other nodes. It keeps no place in the data: each order says which batch it wants."""

import json
import multiprocessing
import signal
import socket
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import torch
import zmq
from zmq.auth.thread import ThreadAuthenticator

from optimus_lightning.data import wire
from optimus_lightning.data.batches import Batches, Order
from optimus_lightning.data.sources import digest
from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.plan import check_count

_LONGEST_REQUEST = 2**16  # bytes


class Producer:
    """Listens on ``address`` for trainers that have the key, which it makes if ``key_file`` does not exist."""

    def __init__(self, batches: Batches, identity: dict[str, Any], address: str, workers: int, key_file: Any) -> None:
        check_count("workers", workers)
        (host, port), (self._public, secret) = wire.address_of(address), wire.key_pair(key_file, create=True)
        self._settings = json.dumps({"settings": wire.VERSION | identity}).encode()
        self._workers: dict[Connection, Any] = {}
        for _ in range(workers):  # They are forked before ZeroMQ starts its threads.
            ours, theirs = multiprocessing.Pipe()
            arguments = theirs, [ours, *self._workers], batches, digest(identity)
            self._workers[ours] = multiprocessing.get_context("fork").Process(target=_work, args=arguments, daemon=True)
            self._workers[ours].start()
            theirs.close()
        self._context = zmq.Context()
        self._guard = ThreadAuthenticator(self._context)
        self._guard.start()
        self._guard.configure_curve_callback("*", self)
        self._socket = listener = self._context.socket(zmq.ROUTER)
        listener.curve_secretkey, listener.curve_server, listener.maxmsgsize = secret, True, _LONGEST_REQUEST
        listener.sndhwm = 0  # A trainer's prefetch bounds what waits for it. A limit here would drop batches.
        try:
            host = str(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][4][0])
            listener.ipv6 = ":" in host
            listener.bind(f"tcp://{f'[{host}]' if ':' in host else host}:{port or '*'}")
        except (OSError, zmq.ZMQError) as error:
            self.close()
            raise OptimusError(f"Cannot listen on {address}: {error.strerror}. Choose another address.") from error
        self.address = listener.get_string(zmq.LAST_ENDPOINT).removeprefix("tcp://")

    def callback(self, domain: str, key: bytes) -> bool:
        """Whether to admit a client that has proved this public key. The authenticator calls it by this name."""
        return key == self._public

    def serve(self) -> None:
        """Serve until a worker dies. The whole producer then ends, so that trainers turn to the others at once."""
        waiting: deque[list[bytes]] = deque()
        busy: dict[Connection, bytes] = {}  # with the trainer that each works for
        try:
            while True:
                ready, _, _ = zmq.select([self._socket, *(pipe.fileno() for pipe in self._workers)], [], [])
                if self._socket in ready:
                    trainer, request, *_ = self._socket.recv_multipart()
                    if request == b"settings":
                        self._socket.send_multipart([trainer, self._settings, b""])
                    else:
                        waiting.append([trainer, request])
                for pipe in self._workers:
                    if pipe.fileno() in ready:
                        answer = pipe.recv()
                        self._socket.send_multipart([busy.pop(pipe), *answer], copy=False)
                    if waiting and pipe not in busy:
                        busy[pipe], request = waiting.popleft()
                        pipe.send_bytes(request)
        except (EOFError, OSError):
            raise OptimusError("A worker has died, perhaps for lack of memory. Start with fewer workers.") from None
        finally:
            self.close()

    def close(self) -> None:
        for worker in self._workers.values():
            worker.kill()
            worker.join()
        self._guard.stop()
        self._context.destroy(linger=0)


def _work(pipe: Connection, parents: list[Connection], batches: Batches, identity: str) -> None:
    """A worker's loop, which answers orders until the producer ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    for end in parents:  # or it would not notice that end
        end.close()
    with suppress(EOFError, OSError):
        while True:
            request, data = pipe.recv_bytes(), b""
            try:
                if (asked := json.loads(request))["identity"] != identity:
                    raise OptimusError("its data settings differ")
                header, data = wire.encode(batches[Order(*asked["order"])])
                header["order"] = asked["order"]
            except Exception as error:  # If the fault is not this node's, the trainer meets it when it makes the batch.
                header = {"refusal": f"{type(error).__name__}: {error}"}
            pipe.send([json.dumps(header).encode(), data])
