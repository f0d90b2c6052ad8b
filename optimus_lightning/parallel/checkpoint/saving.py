"""Saves a checkpoint whose tensors are spread over the ranks."""

import io
import os
import pickle
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, gather_object

from optimus_lightning.model.parts import Part, assemble
from optimus_lightning.parallel.checkpoint import shards
from optimus_lightning.parallel.checkpoint.folder import TRAINER, Draft, Location, describe
from optimus_lightning.parallel.checkpoint.skeleton import map_tensors
from optimus_lightning.parallel.consensus import gather_objects, together
from optimus_lightning.plan.errors import OptimusError

RANKS = "optimus_ranks"  # in a checkpoint: what differs between ranks, by rank
_TAG = 7


class Save:
    """All ranks build one together and then call ``write``, which another thread may do after ``detach``.

    Args:
        checkpoint: Weights that this rank lacks are meta, and optimizer states that it lacks are left out.
            Everything else is taken from rank 0, as is the path.
        own: What this rank alone knows.
        files: More files to store, by name.
        unshared: Keys of ``state_dict`` whose values may differ between ranks. The first one that has any writes it.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        checkpoint: Mapping[str, Any],
        own: Any,
        files: Mapping[str, bytes],
        unshared: Collection[str],
        group: ProcessGroup,
    ) -> None:
        self._path, self._first, self._files = path, group.rank() == 0, dict(files)
        tensors: dict[str, Tensor] = {}

        def take(key: str, tensor: Tensor) -> Tensor:
            if tensor.numel():
                tensors[key] = tensor.detach()
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

        with self._together(group):
            skeleton = map_tensors(checkpoint, take)
            states = [optimizer["state"] for optimizer in skeleton.get("optimizer_states", ())]
            held = {key: tensor.nbytes for key, tensor in tensors.items() if not tensor.is_meta}
            report = pickle.dumps((states, own))
        writers = _choose_writers(gather_objects(held, group), {f"state_dict/{key}" for key in unshared})
        self._tensors = {key: tensors[key] for key in held if writers[key] == group.rank()}
        reports = _gather(report, group)
        with self._together(group):
            if self._first:
                if lacking := [key for key in tensors if key not in writers]:
                    raise OptimusError(f"no rank holds {lacking[0]}")
                self._files[TRAINER] = _serialise(skeleton, [pickle.loads(report) for report in reports])

    def detach(self, group: ProcessGroup) -> None:
        """Copy this rank's share to the host, so that training can go on."""
        with self._together(group):
            self._tensors = {key: tensor.to("cpu", copy=True) for key, tensor in self._tensors.items()}

    def write(self, group: ProcessGroup) -> None:
        draft = None
        try:
            with self._together(group):
                draft = Draft(self._path) if self._first else None
            url = gather_objects(draft and draft.shards.url, group)[0]
            with self._together(group):
                written = shards.write(self._tensors, Location(url), group.rank())
            parts = _gather(written, group)
            with self._together(group):
                if draft is not None:
                    draft.commit(
                        self._files | {shards.INDEX: shards.write_index(parts, draft.shards)},
                        {name: size for part in parts for name, size in part.sizes.items()},
                        {key: checksum for part in parts for key, checksum in part.checksums.items()},
                    )
        except BaseException:
            if draft is not None:
                draft.abandon()
            raise
        finally:
            self._tensors = {}

    @contextmanager
    def _together(self, group: ProcessGroup) -> Iterator[None]:
        with together(group):
            try:
                yield
            except Exception as error:
                cause = str(error) if isinstance(error, OptimusError) else describe(error)
                raise OptimusError(f"Cannot save {self._path}: {cause}. Earlier checkpoints are unharmed.") from error


def collect(held: Mapping[Any, tuple[Part, Tensor]], group: ProcessGroup) -> dict[Any, Tensor]:
    """Put each split or sharded tensor together on one of its holders, so that no checkpoint depends on the plan.

    For each key, the whole tensor on the CPU if this rank is to write it, and else a meta tensor of its shape.
    """
    rank, holders = group.rank(), dict[Any, dict[Part, list[int]]]()
    for other, parts in enumerate(gather_objects({key: part for key, (part, _) in held.items()}, group)):
        for key, part in parts.items():
            holders.setdefault(key, {}).setdefault(part, []).append(other)
    load, collected = [0] * group.size(), {}
    for key, parts in holders.items():
        writer = min((other for others in parts.values() for other in others), key=load.__getitem__)
        load[writer] += torch.Size(next(iter(parts)).shape).numel()
        if key not in held:
            continue
        own, tensor = held[key]
        pieces = []
        for part, others in parts.items():
            if writer == rank:
                size = torch.Size(part.own_shape).numel()
                piece = tensor.detach().cpu() if part == own else torch.empty(size, dtype=tensor.dtype, device="cpu")
                if part != own:
                    group.recv([piece.view(torch.uint8)], others[0], _TAG).wait()
                pieces.append((part, piece))
            elif rank == others[0] and writer not in others:
                group.send([tensor.detach().cpu().reshape(-1).view(torch.uint8)], writer, _TAG).wait()
        collected[key] = assemble(pieces) if pieces else torch.empty(own.shape, dtype=tensor.dtype, device="meta")
    return collected


def _gather(value: Any, group: ProcessGroup) -> list[Any]:
    """Every rank's value on rank 0, and none on the others."""
    values = [None] * group.size() if group.rank() == 0 else None
    gather_object(value, values, dst=0, group=group)
    return values or []


def _choose_writers(held: list[dict[str, int]], unshared: set[str]) -> dict[str, int]:
    """One of each tensor's holders, so that replicas share the writing evenly."""
    holders: dict[str, list[int]] = {}
    for rank, sizes in enumerate(held):
        for key in sizes:
            holders.setdefault(key, []).append(rank)
    load, writers = [0] * len(held), {}
    for key, ranks in sorted(holders.items(), key=lambda item: len(item[1])):
        rank = writers[key] = ranks[0] if key in unshared else min(ranks, key=load.__getitem__)
        load[rank] += held[rank][key]
    return writers


def _serialise(skeleton: dict[str, Any], reports: list[tuple[list[dict[Any, Any]], Any]]) -> bytes:
    for states, _ in reports:
        for optimizer, state in zip(skeleton.get("optimizer_states", ()), states, strict=False):
            optimizer["state"] = state | optimizer["state"]
    buffer = io.BytesIO()
    torch.save(skeleton | {RANKS: [own for _, own in reports]}, buffer)
    return buffer.getvalue()
