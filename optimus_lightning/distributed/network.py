"""How the host-side gloo groups connect, so that they work wherever the Trainer's own backend does."""

import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import psutil
import torch.distributed as dist

_FULL_MESH = 64  # ranks, above which a group connects only the pairs that talk


def find_interface() -> str | None:
    """The interface that reaches ``MASTER_ADDR``. All ranks call it, and talk over the Trainer's backend.

    gloo's own choice is the one that has the host's name, which other nodes often cannot reach. On the master's node,
    its name may stand for the loopback, so the address that another node has for it counts.
    """
    own = None
    with suppress(KeyError, OSError):
        own = str(socket.getaddrinfo(os.environ["MASTER_ADDR"], None, type=socket.SOCK_DGRAM)[0][4][0])
    dist.all_gather_object(found := [own] * dist.get_world_size(), own)
    addresses = sorted(filter(None, [own, *found]), key=lambda address: ipaddress.ip_address(address).is_loopback)
    return interface_towards(addresses[0]) if addresses else None


def interface_towards(address: str) -> str | None:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # which asks the routing table, and sends nothing
        local = probe.getsockname()[0]
        return next((name for name, own in psutil.net_if_addrs().items() if local in (a.address for a in own)), None)
    return None


@contextmanager
def gloo_settings(interface: str | None, ranks: int) -> Iterator[None]:
    """For making one group. What the user's environment says goes first."""
    wanted = {"GLOO_SOCKET_IFNAME": interface, "TORCH_GLOO_LAZY_INIT": "1" if ranks > _FULL_MESH else None}
    with ExitStack() as stack:
        for name, value in wanted.items():
            if value is not None and name not in os.environ:
                os.environ[name] = value
                stack.callback(os.environ.pop, name)
        stack.enter_context(_polite_threads())
        yield


@contextmanager
def _polite_threads() -> Iterator[None]:
    """Threads started in here do not preempt others when they wake.

    gloo's I/O thread spins while the thread that posts a transfer holds the connection's lock. If it has taken that
    thread's core, it spins for a whole time slice, which adds milliseconds to a message when all cores compute.
    """
    with ExitStack() as stack:
        with suppress(AttributeError, OSError):  # not Linux, or not allowed
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
