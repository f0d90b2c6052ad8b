"""Gives gloo NCCL's rules at their strictest, so that the code takes its NCCL branch on the CPU.

Transfers have no tags, and are matched by order alone. Every transfer and collective blocks the host until its peers
have called too, as NCCL's do on a communicator's first use, and again whenever a kernel loads or the allocator waits.
That also puts each communicator's operations into one queue. It shows no races between streams.
"""

from contextlib import contextmanager
from unittest import mock

from optimus_lightning.distributed import collectives, groups
from optimus_lightning.distributed.collectives import Communicator
from optimus_lightning.distributed.transport import Transport

_TAG = 99


class _Done:
    def wait(self):
        pass


class _Blocking:
    def __init__(self, group):
        self._group = group

    def send(self, tensors, peer, tag):
        self._group.send(tensors, peer, _TAG).wait()
        return _Done()

    def recv(self, tensors, peer, tag):
        self._group.recv(tensors, peer, _TAG).wait()
        return _Done()


@contextmanager
def nccl_rules():
    """Gives a list of each collective's communicator and bytes."""
    made, build = [], Transport.__init__

    def block(communicator, work, size):
        made.append((communicator, size))
        work.wait()
        return _Done()

    def transport(self, *args):
        build(self, *args)
        assert self._direct
        self._group = _Blocking(self._group)

    with (
        mock.patch.object(collectives, "is_gloo", lambda group: False),
        mock.patch.object(groups, "_interface", lambda world: None),
        mock.patch.object(Communicator, "link", block),
        mock.patch.object(Transport, "__init__", transport),
    ):
        yield made
