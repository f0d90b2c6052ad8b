"""Named tensors in ``torch.distributed.checkpoint``'s files, with checksums, and read without running any code."""

import io
import pickle
import zlib
from collections import Counter
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.storage import WriteResult

from optimus_lightning import internals
from optimus_lightning.checkpoint.folder import MANIFEST, Folder, Location, describe, unreadable
from optimus_lightning.checkpoint.tensors import Piece
from optimus_lightning.model.parts import assemble

INDEX = ".metadata"


class Written(NamedTuple):
    """What one rank wrote, with the sizes of its files and the checksums of its tensors."""

    plan: dcp.SavePlan
    results: list[WriteResult]
    sizes: dict[str, int]
    checksums: dict[str, int]


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data)


class _Planner(dcp.DefaultSavePlanner):
    def __init__(self) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.checksums: dict[str, int] = {}

    def transform_object(self, write_item: dcp.WriteItem, object: Any) -> Any:
        tensor = object.cpu().contiguous()
        self.checksums[write_item.index.fqn] = _checksum(tensor)
        return tensor


class _Writer(internals.FsspecWriter):
    def __init__(self, shards: Location) -> None:
        # Its own sync_files would flush every disk of the machine for a remote path.
        super().__init__(shards.url, sync_files=False, per_thread_copy_ahead=0)

    def storage_meta(self) -> None:
        """torch would record the folder's path, which changes when the save is committed."""


def write(tensors: dict[str, Tensor], shards: Location, rank: int) -> Written:
    """One rank's half of ``dcp.save``, for tensors that no other rank writes. It makes no collective call."""
    writer, planner = _Writer(shards), _Planner()
    planner.set_up_planner(tensors)
    writer.set_up_storage_writer(False, rank=rank, use_collectives=False)
    plan = planner.finish_plan(writer.prepare_local_plan(planner.create_local_plan()))
    try:
        results = writer.write_data(plan, planner).wait()
    except RuntimeError as error:
        # torch.save reports a full disk as an "unexpected pos".
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None
    sizes: Counter[str] = Counter()
    for result in results:
        sizes[result.storage_data.relative_path] += result.size_in_bytes
    for name in sizes:
        (shards / name).flush()
    return Written(plan, results, sizes, planner.checksums)


def write_index(parts: list[Written], shards: Location) -> bytes:
    """The coordinator's half of ``dcp.save``."""
    _, index = _Planner().create_global_plan([part.plan for part in parts])
    _Writer(shards).finish(index, [part.results for part in parts])
    file = shards / INDEX
    return file.fs.cat_file(file.root)


class _IndexUnpickler(pickle.Unpickler):
    """``weights_only=True`` for the index, which torch itself would read with plain pickle."""

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", dcp.metadata.__name__, internals.StorageInfo.__module__, "torch.serialization"):
            found = vars(__import__(module, fromlist=[name])).get(name)
            is_record = isinstance(found, type) and found.__module__ == dcp.metadata.__name__
            if is_record or isinstance(found, torch.dtype) or any(found is kind for kind in _INDEX_PARTS):
                return found
        raise pickle.UnpicklingError(f"{module}.{name} is no part of an index")


_INDEX_PARTS = (internals.StorageInfo, torch.Size, internals.get_layout)


class Reader:
    """Reads one tensor at a time, in this process alone. Each is a range of its file, as ``torch.save`` wrote it."""

    def __init__(self, folder: Folder) -> None:
        self._folder, data = folder, folder.read(INDEX)
        try:
            index = _IndexUnpickler(io.BytesIO(data)).load()
        except Exception as error:
            raise unreadable(folder.shards / INDEX, describe(error)) from error
        self._places: dict[str, internals.StorageInfo] = {item.fqn: place for item, place in index.storage_data.items()}

    def fill(self, key: str, tensor: Tensor) -> None:
        if key not in self._folder.parts:
            return self._fill(key, tensor)
        fragments = []
        try:
            for part in self._folder.parts[key]:
                fragments.append((part, torch.empty(part.own_shape, dtype=tensor.dtype, device="cpu")))
                self._fill(str(Piece(key, part)), fragments[-1][1])
            tensor.copy_(assemble(fragments).view(tensor.shape))
        except (RuntimeError, IndexError, TypeError, ZeroDivisionError):
            raise unreadable(self._folder.shards, f"the fragments that {MANIFEST} lists do not make {key}") from None

    def _fill(self, key: str, tensor: Tensor) -> None:
        if (place := self._places.get(key)) is None:
            raise unreadable(self._folder.shards / INDEX, f"it does not list {key}")
        file, start, end = self._folder.shards / place.relative_path, place.offset, place.offset + place.length
        try:
            tensor.copy_(torch.load(io.BytesIO(file.fs.cat_file(file.root, start, end)), weights_only=True))
        except Exception as error:
            raise unreadable(file, f"it is damaged ({describe(error):.200})") from None
        if _checksum(tensor) != self._folder.tensors.get(key):
            raise unreadable(file, f"it is damaged (the checksum of {key} differs from the one in {MANIFEST})")
