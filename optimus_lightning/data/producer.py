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
from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.plan import check_count

_LONGEST_REQUEST = 2**20  # bytes


class Producer:
    """Listens on ``address`` for trainers that have the key, which it makes if ``key_file`` does not exist."""

    def __init__(self, batches: Batches, identity: dict[str, Any], address: str, workers: int, key_file: Any) -> None:
        check_count("workers", workers)
        (host, port), (self._public, secret) = wire.address_of(address), wire.key_pair(key_file, create=True)
        self._workers: dict[Connection, Any] = {}
        for _ in range(workers):  # They are forked before ZeroMQ starts its threads.
            ours, theirs = multiprocessing.Pipe()
            arguments = theirs, [ours, *self._workers], batches, wire.VERSION | identity
            self._workers[ours] = multiprocessing.get_context("fork").Process(target=_work, args=arguments, daemon=True)
            self._workers[ours].start()
            theirs.close()
        self._context = zmq.Context()
        self._guard = ThreadAuthenticator(self._context)
        self._guard.start()
        self._guard.configure_curve_callback("*", self)
        self._socket = listener = self._context.socket(zmq.ROUTER)
        listener.curve_secretkey, listener.curve_server, listener.maxmsgsize = secret, True, _LONGEST_REQUEST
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
        waiting, idle = deque[list[bytes]](), list(self._workers)
        pipes = {pipe.fileno(): pipe for pipe in self._workers}
        try:
            while True:
                for ready in zmq.select([*pipes, self._socket], [], [])[0]:
                    if ready is self._socket:
                        waiting.append(self._socket.recv_multipart())
                    else:
                        self._socket.send_multipart(pipes[ready].recv(), copy=False)
                        idle.append(pipes[ready])
                while waiting and idle:
                    idle.pop().send(waiting.popleft())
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


def _work(pipe: Connection, parents: list[Connection], batches: Batches, identity: dict[str, Any]) -> None:
    """A worker's loop, which answers requests until the producer ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    for end in parents:  # or it would not notice that end
        end.close()
    with suppress(EOFError, OSError):
        while True:
            trainer, request, *_ = pipe.recv()
            pipe.send([trainer, *_answer(request, batches, identity)])


def _answer(request: bytes, batches: Batches, identity: dict[str, Any]) -> list[bytes]:
    try:
        theirs, order = json.loads(request)
        if key := next((key for key in identity if identity[key] != theirs.get(key)), None):
            return [wire.DIFFERS, f"has {key}={identity[key]}, but this trainer has {key}={theirs.get(key)}".encode()]
        return [wire.DONE, *(wire.encode(batches[Order(*order)]) if order else ())]
    except Exception as error:  # If the fault is not this node's, the trainer meets it when it makes the batch.
        return [wire.FAILED, repr(error).encode()]
