"""Samples that are files with one name: WebDataset's tar shards, and folders with a caption beside each picture."""

import json
import os
import re
import tarfile
from array import array
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from optimus_lightning.data import limits
from optimus_lightning.data.fields import CAPTIONS, CHATS, LINKS, MEDIA, REPLIES, field_name
from optimus_lightning.data.locations import SUFFIXES, Member, cause, open_file
from optimus_lightning.data.tables import stamp
from optimus_lightning.data.text_files import encoding_of
from optimus_lightning.data.values import BLANK, blank, parse_json
from optimus_lightning.errors import OptimusError

_MEDIA_SUFFIXES = sum(SUFFIXES.values(), ())
_TEXT_SUFFIXES = (".txt", ".json")
_LINKS = LINKS | {"path", "url", "frames"}
_HIDDEN = re.compile(r"(^|/)(\.(?!\.?/)|__MACOSX/|__\w+__($|/))")
_ABOUT_THE_FOLDER = re.compile(
    r"(read_?me|licen[cs]e|copying|copyright|notice|citation|credits|attribution|authors|changelog|notes?|todo"
    r"|requirements|classes|labels|sources|urls|info|config|stats|dataset_infos?)(?![a-z]|[ _-]?\d+$)",
    re.IGNORECASE,
)

_Entry = tuple[str, int, int]  # a file's name and, in a shard, its offset and size


class Groups:
    """The samples of a shard or a folder, each of which is a group of files with one name."""

    def __init__(self, name: str, path: Path, groups: Iterable[list[_Entry]], encoding: str | None) -> None:
        self.name, self.path, self._encoding = name, path, encoding
        self._stamp = None if path.is_dir() else stamp(path)
        self._index, self._ends = bytearray(), array("q", [0])  # far smaller than lists
        for group in groups:
            self._index += json.dumps(sorted(group, key=_natural), separators=(",", ":")).encode()
            self._ends.append(len(self._index))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def origin(self, index: int) -> str:
        return f"{self.name}, row {index + 1} ({self._entries(index)[0][0]:.200})"

    def read(self, index: int) -> dict[str, Any]:
        if self._stamp is not None and stamp(self.path) != self._stamp:
            raise OptimusError("The file has changed since it was opened.")
        files = {
            name: self.path / name if self._stamp is None else Member(self.path, name, offset, size)
            for name, offset, size in self._entries(index)
        }
        described, caption = (self._text(_ending(files, (suffix,))) for suffix in (".json", ".txt"))
        if described is None and caption is None:
            raise OptimusError("It has no .txt or .json file of the same name.")
        if not _ending(files, _MEDIA_SUFFIXES) and (described is None or self._stamp is None):
            raise OptimusError("It has no picture or clip of the same name in a known format. Add one, or remove it.")
        value = {} if described is None else parse_json(described)
        if not isinstance(value, dict):
            value = {"messages" if isinstance(value, list) else "text": value}
        # The JSON may name the files in full, without their folder, or by what follows the sample's name.
        names = {each: file for name, file in files.items() for each in _aliases(name)}
        row = {field_name(key): each for key, each in _linked(value, names).items()}
        if caption is not None and any(not blank(row.get(key)) for key in (*CHATS, *REPLIES)):
            row["txt"] = caption  # The JSON has its own answer, so this is listed as unused.
        elif caption is not None:
            row = {f"{key}_in_json" if key in CAPTIONS else key: each for key, each in row.items()} | {"text": caption}
        for kind, keys in MEDIA.items():
            own = [] if kind == "image" and isinstance(row.get("frames"), list) else _ending(files, SUFFIXES[kind])
            listed = next((row[key] for key in keys if row.get(key)), None)
            if own and not (isinstance(listed, list) and all(each in own for each in listed)):
                row = {key: each for key, each in row.items() if key not in keys} | {keys[0]: own}
        return row

    def _entries(self, index: int) -> list[_Entry]:
        return json.loads(self._index[self._ends[index] : self._ends[index + 1]])

    def _text(self, files: list[Path | Member]) -> str | None:
        if not files:
            return None
        if len(files) > 1:
            raise OptimusError(f"Both {files[0].name} and {files[1].name} describe it: a name ends at its first dot.")
        file = files[0]
        if (file.size if isinstance(file, Member) else file.stat().st_size) > limits.ROW_CHARACTERS:
            raise OptimusError(f"{file.name} is longer than the limit of {limits.ROW_CHARACTERS:,} bytes.")
        data = file.read_bytes()
        return data.decode(encoding_of(data, self._encoding)).strip(BLANK)


def open_shard(shown: str, path: Path, encoding: str | None) -> Groups:
    """Index a tar shard by its headers. A sample's files share their name up to the first dot, and may lie apart."""
    latest: dict[str, dict[str, _Entry]] = {}
    found: list[dict[str, _Entry]] = []
    try:
        with open_file(path) as file, tarfile.open(fileobj=file, mode="r:") as shard:
            while (member := shard.next()) is not None:
                shard.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
                if shard.offset <= member.offset or member.size < 0:
                    raise ValueError("A header has a negative size")
                if member.isfile() and _wanted(member.name):
                    folder, _, name = member.name.rpartition("/")
                    key = f"{folder}/{name.partition('.')[0]}"
                    if key not in latest or name in latest[key]:
                        latest[key] = {}
                        found.append(latest[key])
                    latest[key][name] = (member.name, member.offset_data, member.size)
            file.seek(shard.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile takes a bad header for the end.
                raise ValueError("It does not end as a tar file does")
    except Exception as error:  # tarfile raises errors of many kinds on damaged headers.
        where = f"{shown}, row {max(len(found), 1)}"
        raise OptimusError(f"{where}: The shard is damaged or cut short here: {cause(error)}") from None
    return Groups(shown, path, (list(group.values()) for group in found), encoding)


def open_pairs(folder: Path, encoding: str | None) -> Groups | None:
    """A folder's media with the text files of their names, or None if none has one. A lone caption is a bad row."""
    groups: dict[str, list[_Entry]] = {}
    for entry in os.scandir(folder):
        if _wanted(entry.name) and entry.is_file():
            groups.setdefault(entry.name.rpartition(".")[0], []).append((entry.name, 0, 0))
    with_media = {name for name, group in groups.items() if _has(group, _MEDIA_SUFFIXES)}
    captions = tuple(each for each in _TEXT_SUFFIXES if any(_has(groups[name], (each,)) for name in with_media))
    if not captions:
        return None
    captioned = {name for name in groups if _has(groups[name], captions) and not _ABOUT_THE_FOLDER.match(name)}
    kept = (group for name, group in sorted(groups.items()) if name in with_media or name in captioned)
    return Groups(str(folder), folder, kept, encoding)


def _wanted(name: str) -> bool:
    return name.lower().endswith(_MEDIA_SUFFIXES + _TEXT_SUFFIXES) and not _HIDDEN.search(name)


def _has(group: list[_Entry], suffixes: tuple[str, ...]) -> bool:
    return any(name.lower().endswith(suffixes) for name, _, _ in group)


def _ending(files: Mapping[str, Path | Member], suffixes: tuple[str, ...]) -> list[Path | Member]:
    return [file for name, file in files.items() if name.lower().endswith(suffixes)]


def _natural(entry: _Entry) -> str:
    """A sort key that puts ``a.2.jpg`` before ``a.10.jpg``."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), entry[0])


def _aliases(name: str) -> tuple[str, str, str]:
    short = name.rpartition("/")[2]
    return name, short, short.partition(".")[2]


def _linked(value: Any, files: Mapping[str, Path | Member], is_link: bool = False) -> Any:
    if isinstance(value, dict):
        return {key: _linked(each, files, field_name(key) in _LINKS) for key, each in value.items()}
    if isinstance(value, list):
        return [_linked(each, files, is_link) for each in value]
    return files.get(value, value) if is_link and isinstance(value, str) else value
