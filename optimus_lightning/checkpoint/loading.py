"""Opens a checkpoint of either format, in one process, and reads the tensors that it asks for."""

import io
import os
import pickle
import re
import zipfile
from collections.abc import Mapping
from typing import IO, Any

import torch
from torch import Tensor

from optimus_lightning.checkpoint import folder as formats
from optimus_lightning.checkpoint import shards
from optimus_lightning.checkpoint.folder import Folder, Location, check_format, describe, unreadable
from optimus_lightning.checkpoint.tensors import map_tensors
from optimus_lightning.errors import OptimusError


class Saved:
    """A checkpoint that is open for reading.

    Args:
        weights_only: As in ``torch.load``.
        verify: Whether to check a single file's checksums, which reads all of it. One rank's check is enough.

    Attributes:
        checkpoint: A Lightning checkpoint. A folder's has meta tensors, until ``fetch`` fills it.
    """

    def __init__(self, path: str | os.PathLike[str], weights_only: bool = True, verify: bool = True) -> None:
        location = self.location = Location(path)
        self._folder: Folder | None = None
        self._keys: dict[int, tuple[str, Tensor]] = {}
        if not location.fs.exists(location.root):
            raise unreadable(path, "there is no such file or folder")
        if location.fs.isfile(location.root):
            self.checkpoint = _load_file(location, weights_only, verify)
        else:
            self._folder = Folder(location)
            self._reader = shards.Reader(self._folder)
            stream = io.BytesIO(self._folder.read(formats.TRAINER))
            self.checkpoint = _unpickle(stream, self._folder.shards / formats.TRAINER, weights_only)
            map_tensors(self.checkpoint, lambda key, tensor: self._keys.setdefault(id(tensor), (key, tensor))[1])

    def fetch(self, part: Mapping[str, Any]) -> dict[str, Any]:
        """``part`` is the checkpoint, with any of its tensors left out or renamed. The result has them on the CPU."""
        return map_tensors(part, self.read)

    def read(self, name: str, tensor: Tensor) -> Tensor:
        """One of the checkpoint's tensors, with its values."""
        if not tensor.is_meta:
            return tensor
        if id(tensor) not in self._keys:
            raise unreadable(
                self.location,
                f"{name} has no values. on_load_checkpoint may rename or drop the tensors of a sharded checkpoint, "
                "but not compute new ones from them: for that, export it with format=lightning first",
            )
        value = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        if value.numel():
            self._reader.fill(self._keys[id(tensor)][0], value)
        return value

    def files(self, prefix: str) -> dict[str, bytes]:
        """The files that were saved with it under this prefix."""
        if (folder := self._folder) is None:
            return {}
        return {name.removeprefix(prefix): folder.read(name) for name in folder.files if name.startswith(prefix)}


def _load_file(location: Location, weights_only: bool, verify: bool) -> dict[str, Any]:
    with location.fs.open(location.root, "rb") as file:
        is_archive = file.read(4) == b"PK\x03\x04"
        if is_archive and verify:
            _verify_archive(file, location)
        file.seek(0)
        # A mapped file is read only where this rank's tensors lie.
        checkpoint = _unpickle(location.root if is_archive and location.local else file, location, weights_only)
    check_format(checkpoint.get(formats.FORMAT_KEY, formats.FILE_FORMAT), (formats.FILE_FORMAT,), location)
    return checkpoint


def _verify_archive(file: IO[bytes], location: Location) -> None:
    try:
        with zipfile.ZipFile(file) as archive:
            for entry in archive.infolist():
                if entry.CRC:  # torch can be told to write none
                    with archive.open(entry) as content:
                        while content.read(1 << 24):
                            pass
    except Exception as error:
        raise unreadable(location, f"it is damaged or cut short ({describe(error)})") from error


def _unpickle(source: str | IO[bytes], file: Location, weights_only: bool) -> dict[str, Any]:
    try:
        checkpoint = torch.load(source, "cpu", weights_only=weights_only, mmap=isinstance(source, str))
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and (kind := re.search(r"GLOBAL (\S+)", str(error))):
            raise OptimusError(
                f"Cannot load {file}: it holds a {kind[1]}, and reading one may run code. If you trust the checkpoint, "
                "pass weights_only=False, or allow the class with torch.serialization.add_safe_globals."
            ) from error
        # torch's own text advises weights_only=False, which cannot help here.
        cause = error.__context__ if isinstance(error, pickle.UnpicklingError) and error.__context__ else error
        raise unreadable(file, f"it is damaged, or no checkpoint ({describe(cause):.200})") from error
    if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get("state_dict"), Mapping):
        raise unreadable(file, "it has no state_dict, so it is no Lightning checkpoint")
    return checkpoint
