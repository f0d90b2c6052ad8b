"""The process groups of one device mesh."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import lru_cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from optimus_lightning import internals
from optimus_lightning.distributed import collectives
from optimus_lightning.distributed.collectives import Communicator
from optimus_lightning.distributed.network import find_interface, gloo_settings
from optimus_lightning.schedule.placement import Placement

# Groups hold sockets and threads until the process ends, so every fit, validate and test shares them.
_made: dict[tuple[Any, ...], ProcessGroup] = {}
_retired: list[ProcessGroup] = []
_ids: set[int] = set()
_UNUSED_TAG = 1 << 20
_HEAD_START, _SEVERING = timedelta(minutes=1), 5.0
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
                stack.enter_context(gloo_settings(_interface(world), len(ranks)))
                # With a device bound to the world, as Lightning does on CUDA, torch splits new groups off the world's
                # communicator on the ranks outside them, which only NCCL can do.
                stack.callback(setattr, world, "bound_device_id", world.bound_device_id)
                world.bound_device_id = None
            made: Any = dist.new_group(list(ranks), timeout=timeout_for(backend, timeout), backend=backend)
            _made[key] = made
            _ids.add(id(_made[key]))
    return _made[key]


def timeout_for(backend: str, timeout: timedelta | None) -> timedelta | None:
    """At its own timeout, NCCL's watchdog kills the process. The hosts' waits end first, and name the cause."""
    return timeout if timeout is None or backend == "gloo" else timeout + _HEAD_START


@lru_cache(maxsize=1)
def _interface(world: ProcessGroup) -> str | None:
    return None if collectives.is_gloo(world) else find_interface()


def sever_all() -> bool:
    """Close this rank's connections, so that whoever waits on one, here or on another rank, gets an error.

    Closing may itself block, so threads do it. Return whether they have finished in time.
    """
    groups = [group for group in (*_made.values(), *_retired, dist.group.WORLD) if isinstance(group, ProcessGroup)]
    jobs = [partial(_close, group) for group in groups if collectives.is_gloo(group)]
    jobs.append(partial(_abort, [group for group in reversed(groups) if not collectives.is_gloo(group)]))
    threads, deadline = [threading.Thread(target=job, daemon=True) for job in jobs], time.monotonic() + _SEVERING
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))
    return not any(thread.is_alive() for thread in threads)


def _close(group: ProcessGroup) -> None:
    """gloo has no abort, but a receive that times out closes all the connections of its group."""
    for peer in ((group.rank() + distance) % group.size() for distance in range(1, group.size())):
        try:
            group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        except RuntimeError as error:
            if "imed out" in str(error):
                return


def _abort(groups: list[ProcessGroup]) -> None:
    """One by one, an abort could wait for a kernel that another group holds up."""
    with suppress(RuntimeError), internals.one_nccl_group(groups[0]) if groups else nullcontext():
        for group in groups:
            group.abort()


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


def make_mesh(placement: Placement) -> DeviceMesh:
    """The ranks by balance group, replica within it, stage and tensor-parallel rank.

    It makes no groups itself, because ``group_of`` shares them between runs and can break them off after a fault.
    """
    grid, replicas = placement.grid, placement.balance_replicas
    ranks = torch.arange(grid.dp * grid.replica_size).view(-1, replicas, grid.pp, grid.tp)
    without_groups: dict[str, Any] = {internals.init_backend.name: False}
    return DeviceMesh("cpu", ranks, mesh_dim_names=("balance", "replica", "pp", "tp"), **without_groups)


Sharing = tuple[frozenset[int], int]  # the stages that hold a weight, and its ``tp_size``


class Groups:
    """This rank's groups. Tensors travel on the Trainer's backend, and metadata on gloo, in the ``host_`` groups.

    Attributes:
        replica_ranks: The ranks of its replica, which make up ``pipeline``. It is number ``replica_rank`` of them.
        balance_ranks: The ranks of the replicas that share microbatches. It is number ``balance_rank`` of them.
        host_across_groups: The ranks that have its place in the other balance groups.
        tp_groups: For each module that is split, the ranks that this one splits it with.
        dp_groups: For each kind of weight that this rank holds, the ranks that have the same values, if any others do.
    """

    def __init__(self, placement: Placement, sharings: Iterable[Sharing], timeout: timedelta | None) -> None:
        rank, backend, mesh = dist.get_rank(), str(dist.get_backend()), make_mesh(placement)
        self.grid, ranks = placement.grid, mesh.mesh
        _, _, self.stage, self.tp_rank = mesh.get_coordinate() or ()
        replicas, balanced = ranks.flatten(0, 1).flatten(1), ranks.flatten(1)
        self.replica, self.replica_rank = divmod(rank, replicas.shape[1])
        self.balance_rank = rank % balanced.shape[1]
        self.replica_ranks = replicas[self.replica].tolist()
        self.balance_ranks = balanced[rank // balanced.shape[1]].tolist()

        def own(rows: torch.Tensor, backend: str, purpose: str = "") -> Any:
            """Make a group of each row, and return the one that has this rank."""
            made = {row: group_of(row, backend, timeout, purpose) for row in map(tuple, rows.tolist())}
            return next((group for row, group in made.items() if rank in row), None)

        self.host_world = host_world(timeout)
        self.host_balance_group, self.balance_group = own(balanced, "gloo"), own(balanced, backend)
        self.host_across_groups = own(balanced.T, "gloo")
        self.pipeline = own(replicas, backend)
        # Collectives that are in flight together need groups of their own, or NCCL would run them one after another.
        self.tp_groups: dict[str, Communicator] = {}
        for index, (name, tp_size) in enumerate(placement.tp_sizes.items()):
            self.tp_groups[name] = Communicator(own(ranks.view(-1, tp_size), backend, f"tp {index}"), tp_size)
        self.dp_groups: dict[Sharing, Communicator] = {}
        for stages, tp_size in sorted(set(sharings), key=lambda sharing: (sorted(sharing[0]), sharing[1])):
            copies = ranks[:, :, sorted(stages)].reshape(-1, tp_size).T
            if copies.shape[1] > 1 and (group := own(copies, backend, "dp")) is not None:
                self.dp_groups[stages, tp_size] = Communicator(group, self.grid.tp // tp_size)

    def warm_up(self, size: int, device: torch.device) -> None:
        """NCCL connects a group in its first collectives of each size, and blocks the host while it does."""
        for communicator in (*self.tp_groups.values(), *self.dp_groups.values()):
            communicator.warm_up(size, device)
