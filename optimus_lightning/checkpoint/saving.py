"""Saves a checkpoint whose tensors are spread over the ranks."""

import io
import os
import pickle
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, gather_object

from optimus_lightning.checkpoint import folder, shards
from optimus_lightning.checkpoint.folder import Draft, Location, describe, takes_a_file, write_file
from optimus_lightning.checkpoint.tensors import Piece, map_tensors
from optimus_lightning.distributed.consensus import gather_objects, together
from optimus_lightning.distributed.host import HOST, spare_bytes
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.parts import Part, assemble, fragment_of, standing_for
from optimus_lightning.model.watched import RemoteParameter

OURS = "optimus"  # in a checkpoint: what this strategy adds
RANKS = "optimus_ranks"  # in a checkpoint: what differs between ranks, by rank
PORTABLE = "optimus_export_1"  # in a single file: what an export needs, with its version
PROCESSOR = "processor/"  # in a folder: the prefix of the processor's files
_LARGEST_FILE = 64 << 30  # more than any model has that trains under DDP on a device of 80 GB
_TAG = 7

Writer = Callable[[dict[str, Any]], None]
Join = Callable[[Mapping[Any, tuple[Part, Tensor]], ProcessGroup], dict[Any, Tensor]]  # in_fragments, or collect


class Save:
    """All ranks build one together and then call ``write``, which another thread may do after ``detach``.

    Args:
        checkpoint: Weights that this rank lacks are meta, and optimizer states that it lacks are left out. A tensor
            of which it has a fragment is meta too, and stands for that.
            Everything else is taken from rank 0, as is the path.
        own: What this rank alone knows.
        processor: Its files, by name.
        unshared: Keys of ``state_dict`` whose values may differ between ranks. The first one that has any writes it.
        sharded: Whether to write a folder or a single file. By default, a file if rank 0's host has the memory.
        writer: Writes a single file in another way, as a plugin does.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        checkpoint: Mapping[str, Any],
        own: Any,
        processor: Mapping[str, bytes],
        unshared: Collection[str],
        group: ProcessGroup,
        sharded: bool | None,
        writer: Writer | None,
    ) -> None:
        self._meta_checkpoint: dict[str, Any] = {}
        self._path, self._first, self._writer = path, group.rank() == 0, writer
        tensors: dict[Piece, Tensor] = {}

        def take(key: str, tensor: Tensor) -> Tensor:
            remote = isinstance(tensor, RemoteParameter)
            part, own = (None, tensor) if remote else fragment_of(tensor) or (None, tensor.detach())
            if tensor.numel():
                tensors[Piece(key, part)] = own
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

        with self._together(group):
            meta_checkpoint = map_tensors(checkpoint, take)
            states = [optimizer.get("state", {}) for optimizer in meta_checkpoint.get("optimizer_states", ())]
            held = {key: tensor.nbytes for key, tensor in tensors.items() if not tensor.is_meta}
            report = pickle.dumps((states, own))
            memory_budget = min(_LARGEST_FILE, spare_bytes(HOST))
            fits_a_file = self._first and sharded is not True and takes_a_file(path)
        offer = held, memory_budget, fits_a_file, {piece.key for piece in tensors} if self._first else ()
        helds, budgets, files, (wanted, *_) = zip(*gather_objects(offer, group), strict=True)
        # A hook may have dropped weights on rank 0 alone. Only optimizer states are joined from all ranks.
        wanted |= {key for one in helds for key, _ in one if key.startswith("optimizer_states/")}
        wholes = {piece.key for one in helds for piece in one if piece.part is None}
        pieces = {p for one in helds for p in one if p.key in wanted and (p.part is None or p.key not in wholes)}
        helds = tuple({piece: size for piece, size in one.items() if piece in pieces} for one in helds)
        size = sum({key: count for sizes in helds for key, count in sizes.items()}.values())
        self.sharded = writer is None and not (files[0] and (sharded is False or size <= budgets[0]))
        self._writers = _choose_writers(helds, {Piece(f"state_dict/{k}") for k in unshared} if self.sharded else pieces)
        self._tensors = {key: tensors[key] for key in held if self._writers.get(key) == group.rank()}
        reports = _gather(report, group)
        with self._together(group):
            if self._first:
                if lacking := sorted(wanted - {piece.key for piece in pieces}):
                    raise OptimusError(f"no rank holds {lacking[0]}")
                self._meta_checkpoint = _joined(meta_checkpoint, [pickle.loads(report) for report in reports])
                self._files = {PROCESSOR + name: content for name, content in processor.items()}
                if self.sharded:
                    self._files[folder.TRAINER] = _serialised(self._meta_checkpoint)
                else:
                    self._meta_checkpoint[folder.FORMAT_KEY] = folder.FILE_FORMAT
                    self._meta_checkpoint |= {PORTABLE: {"processor": dict(processor)}} if processor else {}

    def detach(self, group: ProcessGroup) -> None:
        """Copy this rank's share to the host, so that training can go on."""
        with self._together(group):
            self._tensors = {key: tensor.to("cpu", copy=True) for key, tensor in self._tensors.items()}
            if self._first and not self.sharded:
                self._meta_checkpoint = deepcopy(self._meta_checkpoint)

    def write(self, group: ProcessGroup) -> None:
        try:
            (self._write_folder if self.sharded else self._write_file)(group)
        finally:
            self._tensors, self._meta_checkpoint = {}, {}

    def _write_file(self, group: ProcessGroup) -> None:
        tensors, metas = self._tensors, dict[str, Tensor]()
        with self._together(group):
            if self._first:
                map_tensors(self._meta_checkpoint, metas.setdefault)
                for key, part in self._writers.keys() - tensors.keys():
                    shape = metas[key].shape if part is None else part.own_shape
                    tensors[Piece(key, part)] = torch.empty(shape, dtype=metas[key].dtype, device=HOST)
        for piece, rank in self._writers.items():
            if rank and self._first:
                group.recv([tensors[piece].view(-1).view(torch.uint8)], rank, _TAG).wait()
            elif rank and rank == group.rank():
                group.send([tensors[piece].cpu().reshape(-1).view(torch.uint8)], 0, _TAG).wait()
        parts = _parts(self._writers)

        def whole(key: str, meta: Tensor) -> Tensor:
            if key in parts:
                return assemble([(part, tensors.pop(Piece(key, part)).cpu()) for part in parts[key]])
            return _compact(tensors[Piece(key)]) if meta.numel() else torch.empty_like(meta, device=HOST)

        with self._together(group):
            if self._first:
                checkpoint = map_tensors(self._meta_checkpoint, whole)
                self._writer(checkpoint) if self._writer else write_file(self._path, partial(torch.save, checkpoint))

    def _write_folder(self, group: ProcessGroup) -> None:
        draft = None
        try:
            with self._together(group):
                draft = Draft(self._path) if self._first else None
            url = gather_objects(draft and draft.shards.url, group)[0]
            with self._together(group):
                named = {str(piece): tensor for piece, tensor in self._tensors.items()}
                written = shards.write(named, Location(url), group.rank())
            parts = _gather(written, group)
            with self._together(group):
                if draft is not None:
                    sizes = {name: size for part in parts for name, size in part.sizes.items()}
                    sums = {key: checksum for part in parts for key, checksum in part.checksums.items()}
                    files = self._files | {shards.INDEX: shards.write_index(parts, draft.shards)}
                    draft.commit(files, sizes, sums, _parts(self._writers))
        except BaseException:
            if draft is not None:
                draft.abandon()
            raise

    @contextmanager
    def _together(self, group: ProcessGroup) -> Iterator[None]:
        with together(group):
            try:
                yield
            except Exception as error:
                cause = str(error) if isinstance(error, OptimusError) else describe(error)
                raise OptimusError(f"Cannot save {self._path}: {cause}. Earlier checkpoints are unharmed.") from error


def in_fragments(held: Mapping[Any, tuple[Part, Tensor]], group: ProcessGroup) -> dict[Any, Tensor]:
    """Leave each split or sharded tensor where it is, so that every rank writes its own fragment."""
    return {key: standing_for(*fragment) for key, fragment in held.items()}


def collect(held: Mapping[Any, tuple[Part, Tensor]], group: ProcessGroup) -> dict[Any, Tensor]:
    """Put each split or sharded tensor together on one of its holders, for a hook that may edit the checkpoint.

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
        fragments = []
        for part, others in parts.items():
            if writer == rank:
                size = torch.Size(part.own_shape).numel()
                fragment = tensor.detach().cpu() if part == own else torch.empty(size, dtype=tensor.dtype, device="cpu")
                if part != own:
                    group.recv([fragment.view(torch.uint8)], others[0], _TAG).wait()
                fragments.append((part, fragment))
            elif rank == others[0] and writer not in others:
                group.send([tensor.detach().cpu().reshape(-1).view(torch.uint8)], writer, _TAG).wait()
        collected[key] = assemble(fragments) if fragments else torch.empty(own.shape, dtype=tensor.dtype, device="meta")
    return collected


def _gather(value: Any, group: ProcessGroup) -> list[Any]:
    """Every rank's value on rank 0, and none on the others."""
    values = [None] * group.size() if group.rank() == 0 else None
    gather_object(value, values, dst=0, group=group)
    return values or []


def _choose_writers(held: Sequence[dict[Piece, int]], unshared: Collection[Piece]) -> dict[Piece, int]:
    """One of each tensor's holders, so that replicas share the writing evenly."""
    holders: dict[Piece, list[int]] = {}
    for rank, sizes in enumerate(held):
        for key in sizes:
            holders.setdefault(key, []).append(rank)
    load, writers = [0] * len(held), {}
    for key, ranks in sorted(holders.items(), key=lambda item: len(item[1])):
        rank = writers[key] = ranks[0] if key in unshared else min(ranks, key=load.__getitem__)
        load[rank] += held[rank][key]
    return writers


def _parts(pieces: Iterable[Piece]) -> dict[str, list[Part]]:
    parts: dict[str, list[Part]] = {}
    for key, part in pieces:
        if part is not None:
            parts.setdefault(key, []).append(part)
    return parts


def _compact(tensor: Tensor) -> Tensor:
    """torch saves a view's whole memory, which may be a bucket of many weights."""
    return tensor.to(HOST, copy=tensor.untyped_storage().nbytes() > tensor.nbytes)


def _joined(meta_checkpoint: dict[str, Any], reports: list[tuple[list[dict[Any, Any]], Any]]) -> dict[str, Any]:
    for states, _ in reports:
        for optimizer, state in zip(meta_checkpoint.get("optimizer_states", ()), states, strict=False):
            optimizer["state"] = state | optimizer["state"]
    return meta_checkpoint | {RANKS: [own for _, own in reports]}


def _serialised(meta_checkpoint: dict[str, Any]) -> bytes:
    torch.save(meta_checkpoint, buffer := io.BytesIO())
    return buffer.getvalue()
