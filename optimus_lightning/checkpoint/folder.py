"""A checkpoint's folder, and the order of writes that keeps it whole.

    last.ckpt/manifest.json     the format, the name of the shards folder, sizes, checksums and fragments
    last.ckpt/shards-1a2b3c4d/  everything else

Every save fills a new shards folder, and takes effect when its manifest replaces the previous one.
"""

import json
import os
import posixpath
import re
import uuid
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import IO, Any

from fsspec.core import url_to_fs

from optimus_lightning.errors import OptimusError
from optimus_lightning.model.parts import Part, Split

FORMAT_KEY = "optimus_format"
FILE_FORMAT, FORMAT = 1, 3
_FOLDER_FORMATS = (2, FORMAT)  # in the earlier one, every tensor is whole
MANIFEST, TRAINER = "manifest.json", "trainer.pt"
_SHARDS = re.compile(r"shards-[0-9a-f]{8}")

Parts = Mapping[str, list[Part]]  # for each tensor that is stored in fragments


def unreadable(file: object, cause: str) -> OptimusError:
    return OptimusError(f"Cannot load {file}: {cause}. Nothing was loaded.")


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".rstrip(".")


def check_format(found: object, expected: tuple[int, ...], path: object) -> None:
    if isinstance(found, int) and found > FORMAT:
        raise OptimusError(
            f"{path} has checkpoint format {found}, but this release reads formats up to {FORMAT}. "
            "Upgrade optimus-lightning."
        )
    if found not in expected:
        raise unreadable(path, f"it is damaged (its {FORMAT_KEY} is {found!r} instead of {expected[-1]})")


class Location:
    """A path on any fsspec file system."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.fs, root = url_to_fs(os.fspath(path))
        self.root: str = root.rstrip("/")
        self.local = "file" in (self.fs.protocol if isinstance(self.fs.protocol, tuple) else (self.fs.protocol,))
        self.url = self.root if self.local else os.fspath(path).rstrip("/")
        self.fs.invalidate_cache()  # other processes write here too

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.url}/{name}")

    def __str__(self) -> str:
        return self.url

    def hidden(self) -> "Location":
        """A neighbour under a name that no search for checkpoints matches."""
        parent, name = posixpath.split(self.url)
        return Location(f"{parent}/.{name}.partial")

    def is_link(self) -> bool:
        return self.local and os.path.islink(self.root)

    def write(self, data: bytes) -> None:
        self.fs.makedirs(posixpath.dirname(self.root), exist_ok=True)
        with self.fs.open(self.root, "wb") as file:
            file.write(data)
        self.flush()

    def flush(self) -> None:
        """Make a local file or folder outlast a power cut."""
        if self.local and os.name == "posix":
            descriptor = os.open(self.root, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def move(self, target: "Location") -> None:
        if self.local:
            os.replace(self.root, target.root)
            with suppress(OSError):  # some network file systems cannot flush a folder
                Location(posixpath.dirname(target.root)).flush()
        else:
            self.fs.mv(self.root, target.root)

    def replace(self, target: "Location") -> None:
        """Take the place of a local file or folder."""
        # No rename replaces a folder, or a file with one. In between, it has a name that ckpt_path="last" finds.
        stem, suffix = posixpath.splitext(target.root)
        aside = Location(f"{stem}-{uuid.uuid4().hex[:8]}-is-replaced{suffix}")
        if os.path.lexists(target.root) and (os.path.isdir(self.root) or os.path.isdir(target.root)):
            target.move(aside)
        self.move(target)
        aside.delete()

    def delete(self) -> None:
        if self.is_link():
            os.remove(self.root)
        elif self.fs.exists(self.root):
            self.fs.rm(self.root, recursive=True)


def remove(path: str | os.PathLike[str]) -> None:
    """Delete a checkpoint, so that it is never seen in part."""
    location = Location(path)
    if not location.local:
        if location.fs.isdir(location.root):
            (location / MANIFEST).delete()
        location.delete()
    elif os.path.lexists(location.root):
        location.hidden().delete()
        location.move(location.hidden())
        location.hidden().delete()


def takes_a_file(path: str | os.PathLike[str]) -> bool:
    """Whether a file can safely replace what is there. Of folders, that is only a local checkpoint."""
    target = Location(path)
    is_folder = target.fs.isdir(target.root) and not target.is_link()
    return not is_folder or (target.local and os.path.isfile((target / MANIFEST).root))


def write_file(path: str | os.PathLike[str], dump: Callable[[IO[bytes]], None]) -> None:
    """The path holds the previous checkpoint until the new one is complete."""
    target = Location(path)
    draft = target.hidden()
    target.fs.makedirs(posixpath.dirname(target.root), exist_ok=True)
    try:
        draft.delete()
        with draft.fs.open(draft.root, "wb") as file:
            dump(file)
        draft.flush()
        draft.replace(target) if target.local else draft.move(target)
    except BaseException as error:
        with suppress(OSError):
            draft.delete()
        # torch.save reports a full disk as an "unexpected pos".
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None


class Draft:
    """A save under way. One rank opens it, all ranks write into ``shards``, and the first one commits it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        target = self._target = Location(path)
        is_folder = target.fs.isdir(target.root) and not target.is_link()
        # Lightning takes whatever is named last.ckpt, so a new local checkpoint gets its name once it is complete.
        self._folder = target if is_folder or not target.local else target.hidden()
        if self._folder is not target:
            self._folder.delete()
        elif not is_folder and target.fs.exists(target.root):
            raise OptimusError("it is a file, which this file system cannot safely replace with a folder")
        self._name = f"shards-{uuid.uuid4().hex[:8]}"
        self.shards = self._folder / self._name
        self._committed = False

    def commit(
        self, files: Mapping[str, bytes], sizes: Mapping[str, int], tensors: Mapping[str, int], parts: Parts
    ) -> None:
        """Add ``files`` to the shards, which must have these ``sizes``, and list them with the tensors' checksums."""
        listed = {name: {"bytes": size} for name, size in sizes.items()}
        for name, size in sizes.items():
            shard = self.shards / name
            if not shard.fs.exists(shard.root) or shard.fs.size(shard.root) != size:
                raise OptimusError(f"rank 0 does not see all of {shard}. Save to storage that all ranks share")
        for name, data in files.items():
            (self.shards / name).write(data)
            listed[name] = {"bytes": len(data), "crc32": zlib.crc32(data)}
        manifest = {FORMAT_KEY: FORMAT, "shards": self._name, "files": listed, "tensors": tensors, "parts": parts}
        written = self.shards / MANIFEST
        written.write(json.dumps(manifest).encode())
        with suppress(OSError):
            self.shards.flush()
        self._committed = True  # a move that reports an error may have happened all the same
        written.move(self._folder / MANIFEST)
        if self._folder is not self._target:
            self._folder.replace(self._target)
        with suppress(OSError):  # the next save tries again
            for name in map(posixpath.basename, self._target.fs.ls(self._target.root, detail=False)):
                if _SHARDS.fullmatch(name) and name != self._name:
                    (self._target / name).delete()

    def abandon(self) -> None:
        if not self._committed:
            with suppress(OSError):
                (self.shards if self._folder is self._target else self._folder).delete()


def _part(fields: list[Any]) -> Part:
    shape, split, tp_rank, tp_size, span = fields
    return Part(tuple(shape), split and Split(*split), tp_rank, tp_size, span and tuple(span))


class Folder:
    """A committed checkpoint, all of whose files are there in full."""

    def __init__(self, location: Location) -> None:
        file = location / MANIFEST
        if not file.fs.exists(file.root):
            raise unreadable(location, f"it has no {MANIFEST}, so its save did not finish, or it is no checkpoint")
        try:
            manifest = json.loads(file.fs.cat_file(file.root))
            check_format(manifest[FORMAT_KEY], _FOLDER_FORMATS, location)
            if not _SHARDS.fullmatch(str(manifest["shards"])):
                raise ValueError(f"{manifest['shards']!r} is not the name of a shards folder")
            self.shards = location / manifest["shards"]
            self.tensors: dict[str, int] = dict(manifest["tensors"])
            self.parts: Parts = {key: list(map(_part, own)) for key, own in dict(manifest.get("parts", {})).items()}
            self.files: dict[str, Any] = dict(manifest["files"])
            sizes = {name: entry["bytes"] for name, entry in self.files.items()}
        except OptimusError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise unreadable(file, f"it is damaged ({describe(error)})") from error
        found = self.shards.fs.find(self.shards.root, detail=True)
        for name, size in sizes.items():
            if (entry := found.get(f"{self.shards.root}/{name}")) is None:
                raise unreadable(self.shards / name, "it is missing")
            if entry["size"] != size:
                raise unreadable(self.shards / name, f"it has {entry['size']} bytes instead of {size}")

    def read(self, name: str) -> bytes:
        file = self.shards / name
        data = file.fs.cat_file(file.root)
        if zlib.crc32(data) != self.files.get(name, {}).get("crc32"):
            raise unreadable(file, f"it is damaged (its checksum differs from the one in {MANIFEST})")
        return data
