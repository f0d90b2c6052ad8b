"""The process groups of one grid."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from optimus_lightning.plan.grid import Grid

# Groups hold sockets and threads until the process ends, so every fit, validate and test shares them.
_made: dict[tuple[Any, ...], ProcessGroup] = {}
_UNUSED_TAG = 1 << 20


def group_of(ranks: tuple[int, ...], backend: str, timeout: timedelta | None) -> ProcessGroup:
    """Every rank must ask for every group, in the same order."""
    world = dist.group.WORLD
    assert world is not None
    if _made and next(iter(_made))[0] is not world:
        _made.clear()
    key = (world, ranks, backend, timeout)
    if key not in _made:
        with ExitStack() as stack:
            if backend == "gloo":
                stack.enter_context(_polite_threads())
                # With a device bound to the world, as Lightning does on CUDA, torch splits new groups off the world's
                # communicator on the ranks outside them, which only NCCL can do.
                stack.callback(setattr, world, "bound_device_id", world.bound_device_id)
                world.bound_device_id = None
            _made[key] = dist.new_group(list(ranks), timeout=timeout, backend=backend)
    return _made[key]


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


def sever_all() -> None:
    """Close this rank's connections, so that whoever waits on one, here or on another rank, gets an error."""
    for group in [*_made.values(), dist.group.WORLD]:
        if not isinstance(group, ProcessGroup):  # this rank is no member
            continue
        if dist.get_backend(group) != "gloo":
            with suppress(RuntimeError):
                group.abort()
            continue
        # gloo has no abort, but a receive that times out closes all the connections of its group.
        for peer in set(range(group.size())) - {group.rank()}:
            with suppress(RuntimeError):
                group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def host_world(timeout: timedelta | None) -> ProcessGroup:
    """All ranks, for small messages between hosts that must not wait for a device."""
    return group_of(tuple(range(dist.get_world_size())), "gloo", timeout)


class Groups:
    """Tensors travel on the Trainer's backend. Metadata travels on gloo, in the ``host_`` groups.

    Attributes:
        holders: For each set of stages that share parameters, their ranks in all replicas, if this rank is one.
    """

    def __init__(self, grid: Grid, holders: Iterable[frozenset[int]], timeout: timedelta | None) -> None:
        rank, backend = dist.get_rank(), str(dist.get_backend())
        self.grid, self.stage, self.replica = grid, grid.stage(rank), grid.replica(rank)
        self.peers = grid.pipeline(self.replica)
        self.host_world = host_world(timeout)
        self.host_pipeline = [group_of(grid.pipeline(r), "gloo", timeout) for r in range(grid.dp)][self.replica]
        self.host_replicas = [group_of(grid.ranks([s]), "gloo", timeout) for s in range(grid.pp)][self.stage]
        self.pipeline = [group_of(grid.pipeline(r), backend, timeout) for r in range(grid.dp)][self.replica]
        self.holders: dict[frozenset[int], ProcessGroup] = {}
        for stages in sorted(set(holders), key=sorted):
            if len(stages) * grid.dp > 1:
                group = group_of(grid.ranks(stages), backend, timeout)
                if self.stage in stages:
                    self.holders[stages] = group
