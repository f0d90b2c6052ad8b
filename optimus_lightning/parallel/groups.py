"""The process groups of one grid."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from optimus_lightning.parallel.collectives import Team
from optimus_lightning.plan.placement import Placement

# Groups hold sockets and threads until the process ends, so every fit, validate and test shares them.
_made: dict[tuple[Any, ...], ProcessGroup] = {}
_retired: list[ProcessGroup] = []
_ids: set[int] = set()
_UNUSED_TAG = 1 << 20
# Every function of torch.distributed ends in one of these methods, however it was imported.
_KINDS = ("gather", "reduce", "scatter", "broadcast", "barrier", "alltoall", "all_to_all", "send", "recv")
_COLLECTIVES = {name: method for name, method in vars(ProcessGroup).items() if any(kind in name for kind in _KINDS)}


def group_of(ranks: tuple[int, ...], backend: str, timeout: timedelta | None, purpose: str = "") -> ProcessGroup:
    """Every rank must ask for every group, in the same order."""
    world = dist.group.WORLD
    assert world is not None
    if _made and next(iter(_made))[0] is not world:
        _made.clear()
        _ids.clear()
    key = (world, ranks, backend, timeout, purpose)
    if key not in _made:
        with ExitStack() as stack:
            if backend == "gloo":
                stack.enter_context(_polite_threads())
                # With a device bound to the world, as Lightning does on CUDA, torch splits new groups off the world's
                # communicator on the ranks outside them, which only NCCL can do.
                stack.callback(setattr, world, "bound_device_id", world.bound_device_id)
                world.bound_device_id = None
            _made[key] = dist.new_group(list(ranks), timeout=timeout, backend=backend)
            _ids.add(id(_made[key]))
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
    for group in [*_made.values(), *_retired, dist.group.WORLD]:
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


def retire_all() -> None:
    """After a step that broke off, the groups may hold its messages. A later fit gets new ones."""
    _retired.extend(_made.values())
    _made.clear()


def is_ours(group: ProcessGroup) -> bool:
    """Whether the strategy made a group for its own traffic."""
    return id(group) in _ids


@contextmanager
def before_collectives(notify: Callable[[ProcessGroup, str], None]) -> Iterator[None]:
    """Call ``notify`` with the group and the name of each collective or transfer that is about to start."""

    def announced(name: str, method: Any) -> Any:
        def call(group: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            notify(group, name.strip("_"))
            return method(group, *args, **kwargs)

        return call

    for name, method in _COLLECTIVES.items():
        setattr(ProcessGroup, name, announced(name, method))
    try:
        yield
    finally:
        for name, method in _COLLECTIVES.items():
            setattr(ProcessGroup, name, method)


def host_world(timeout: timedelta | None) -> ProcessGroup:
    """All ranks, for small messages between hosts that must not wait for a device."""
    return group_of(tuple(range(dist.get_world_size())), "gloo", timeout)


Sharing = tuple[frozenset[int], int]  # the stages that hold a weight, and the number of lanes that it is split over


class Groups:
    """Tensors travel on the Trainer's backend. Metadata travels on gloo, in the ``host_`` groups.

    Attributes:
        peers: The ranks of this rank's replica, by seat. They make up the ``pipeline`` group.
        mates: The ranks of its pod, which make up the ``pod`` groups. It is number ``mate`` among them.
        host_pods: The ranks that have its place in the other pods.
        lanes: For each module that is split, the ranks that this one splits it with.
        sharers: For each kind of weight that this rank holds, the ranks that have the same values, if any others do.
    """

    def __init__(self, placement: Placement, sharings: Iterable[Sharing], timeout: timedelta | None) -> None:
        rank, backend, grid = dist.get_rank(), str(dist.get_backend()), placement.grid
        self.grid, self.stage, self.lane, self.replica = grid, grid.stage(rank), grid.lane(rank), grid.replica(rank)
        self.peers, self.seat, world = grid.pipeline(self.replica), rank % grid.seats, range(grid.seats * grid.dp)

        def own(sets: Iterable[Iterable[int]], backend: str, purpose: str = "") -> Any:
            made = {ranks: group_of(ranks, backend, timeout, purpose) for ranks in map(tuple, sets)}
            return next((group for ranks, group in made.items() if rank in ranks), None)

        self.host_world = host_world(timeout)
        size = grid.seats * placement.pod
        pods = [world[first : first + size] for first in world[::size]]
        self.mates, self.mate = pods[rank // size], rank % size
        self.host_pod, self.pod = own(pods, "gloo"), own(pods, backend)
        self.host_pods = own((world[mate::size] for mate in range(size)), "gloo")
        self.pipeline = own(map(grid.pipeline, range(grid.dp)), backend)
        # Collectives that are in flight together need groups of their own, or NCCL would run them one after another.
        self.lanes = {
            name: Team(own((world[first : first + width] for first in world[::width]), backend, f"tp {index}"), width)
            for index, (name, width) in enumerate(placement.widths.items())
        }
        self.sharers: dict[Sharing, Team] = {}
        for stages, width in sorted(set(sharings), key=lambda sharing: (sorted(sharing[0]), sharing[1])):
            sets = [grid.ranks(stages, range(lane, grid.tp, width)) for lane in range(width)]
            if len(sets[0]) > 1 and (group := own(sets, backend, "dp")) is not None:
                self.sharers[stages, width] = Team(group, grid.tp // width)
