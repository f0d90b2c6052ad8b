"""Samples that are files with one name: WebDataset's tar shards, and folders with a caption beside each picture."""

import json
import os
import re
import tarfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from optimus_lightning.data import limits
from optimus_lightning.data.faults import cause
from optimus_lightning.data.fields import CAPTIONS, CHATS, FIELDS, LINKS, MEDIA, REPLIES, field_name
from optimus_lightning.data.locations import SUFFIXES, Member, open_file
from optimus_lightning.data.tables import Table, stamp, text_batches
from optimus_lightning.data.text_files import encoding_of
from optimus_lightning.data.values import BLANK, blank, parse_json
from optimus_lightning.errors import OptimusError
from optimus_lightning.report.sweep_table import one_line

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


class Groups(Table):
    """The samples of a shard or a folder, each of which is a group of files with one name. The files stay in place."""

    def __init__(self, name: str, key: Any, path: Path, groups: Iterable[list[_Entry]], reading: Any) -> None:
        known = (group for group in groups if _stems((name for name, _, _ in group), _MEDIA_SUFFIXES + _TEXT_SUFFIXES))
        ordered = enumerate((sorted(group, key=_natural) for group in known), 1)
        texts = ((one_line(f"{number} ({entries[0][0]:.200})"), json.dumps(entries)) for number, entries in ordered)
        super().__init__(name, key, text_batches(texts), partial(_row, path, path.is_file() and stamp(path), reading))


def _row(path: Path, opened: Any, reading: Any, entries: str) -> dict[str, Any]:
    """The fields of a group of files. ``opened`` is the stamp of their shard, or false for a folder."""
    if opened and stamp(path) != opened:
        raise OptimusError("The file has changed since it was opened.")
    files = {name: Member(path, name, *place) if opened else path / name for name, *place in json.loads(entries)}
    described, caption = (_text(_ending(files, (suffix,)), reading.encoding) for suffix in (".json", ".txt"))
    if described is None and caption is None:
        raise OptimusError("It has no .txt or .json file of the same name.")
    if not _ending(files, _MEDIA_SUFFIXES) and (described is None or not opened):
        raise OptimusError("It has no picture or clip of the same name in a known format. Add one, or remove it.")
    value = {} if described is None else parse_json(described)
    if not isinstance(value, dict):
        value = {"messages" if isinstance(value, list) else "text": value}
    # The JSON may name the files in full, without their folder, or by what follows the sample's name.
    names = {each: file for name, file in files.items() for each in _aliases(name)}
    links = _LINKS | {name for name, role in reading.columns.items() if role in _LINKS}
    row = {field_name(key): each for key, each in _linked(value, names, links).items()}
    for name, file in files.items():  # Any other file is a field with the name of its suffix.
        if not name.lower().endswith(_MEDIA_SUFFIXES + _TEXT_SUFFIXES) and file not in row.values():
            key = field_name(name.rpartition(".")[2])
            row[key] = _text([file], reading.encoding) if reading.columns.get(key, key) in FIELDS - _LINKS else file

    def among(roles: Collection[str]) -> list[str]:
        return [key for key in row if reading.columns.get(key, key) in roles]

    if caption is not None and any(not blank(row[key]) for key in among((*CHATS, *REPLIES))):
        row["txt"] = caption  # The JSON has its own answer, so this is listed as unused.
    elif caption is not None:
        row = {f"{key}_in_json" if key in CAPTIONS else key: each for key, each in row.items()} | {"text": caption}
    for kind, roles in MEDIA.items():
        own = [] if kind == "image" and isinstance(row.get("frames"), list) else _ending(files, SUFFIXES[kind])
        given = [row[key] for key in among(roles) if not blank(row[key])]
        listed = given[0] if given and isinstance(given[0], list) else given * (len(given) > 1)
        if own and not (listed and all(each in own for each in listed)):
            row = {key: each for key, each in row.items() if key not in among(roles)} | {roles[0]: own}
    return row


def _text(files: list[Path | Member], encoding: str | None) -> str | None:
    if not files:
        return None
    if len(files) > 1:
        raise OptimusError(f"Both {files[0].name} and {files[1].name} describe it: a name ends at its first dot.")
    file = files[0]
    if (file.size if isinstance(file, Member) else file.stat().st_size) > limits.ROW_CHARACTERS:
        raise OptimusError(f"{file.name} is longer than the limit of {limits.ROW_CHARACTERS:,} bytes.")
    data = file.read_bytes()
    return data.decode(encoding_of(data, encoding)).strip(BLANK)


def shard_groups(path: Path) -> Iterator[list[_Entry]]:
    """A tar shard's samples, by its headers. Their files share a name up to its first dot, and may lie apart."""
    latest: dict[tuple[str, str], dict[str, _Entry]] = {}
    found: list[dict[str, _Entry]] = []
    try:
        with open_file(path) as file, tarfile.open(None, "r:", file) as shard:
            for member in iter(shard.next, None):
                shard.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
                if shard.offset <= member.offset or member.size < 0:
                    raise ValueError("A header has a negative size")
                if member.isfile() and not _HIDDEN.search(member.name):
                    folder, _, name = member.name.rpartition("/")
                    if (key := (folder, name.partition(".")[0])) not in latest or name in latest[key]:
                        latest[key] = {}
                        found.append(latest[key])
                    latest[key][name] = member.name, member.offset_data, member.size
            file.seek(shard.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile takes a bad header for the end.
                raise ValueError("It does not end as a tar file does")
    except Exception as error:  # tarfile raises errors of many kinds on damaged headers.
        raise ValueError(f"The shard is damaged or cut short at row {max(len(found), 1)}: {cause(error)}") from None
    yield from (list(group.values()) for group in found)


def caption_suffixes(names: Collection[str]) -> tuple[str, ...]:
    """Those of the text files that have the name of a picture or a clip."""
    with_media = _stems(names, _MEDIA_SUFFIXES)
    return tuple(each for each in _TEXT_SUFFIXES if with_media & _stems(names, (each,)))


def open_pairs(folder: Path, reading: Any) -> Table:
    """A folder's media with the text files of their names. A lone caption is a bad row."""
    names = sorted(entry.name for entry in os.scandir(folder) if entry.is_file() and not _HIDDEN.search(entry.name))
    captioned = {stem for stem in _stems(names, caption_suffixes(names)) if not _ABOUT_THE_FOLDER.match(stem)}
    groups: dict[str, list[_Entry]] = {stem: [] for stem in sorted(captioned | _stems(names, _MEDIA_SUFFIXES))}
    for name in names:
        groups.get(name.rpartition(".")[0], []).append((name, 0, 0))
    return Groups(str(folder), groups, folder, groups.values(), reading)


def _stems(names: Iterable[str], suffixes: tuple[str, ...]) -> set[str]:
    return {name.rpartition(".")[0] for name in names if name.lower().endswith(suffixes)}


def _ending(files: Mapping[str, Path | Member], suffixes: tuple[str, ...]) -> list[Path | Member]:
    return [file for name, file in files.items() if name.lower().endswith(suffixes)]


def _natural(entry: _Entry) -> str:
    """A sort key that puts ``a.2.jpg`` before ``a.10.jpg``."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), entry[0])


def _aliases(name: str) -> tuple[str, str, str]:
    short = name.rpartition("/")[2]
    return name, short, short.partition(".")[2]


def _linked(value: Any, files: Mapping[str, Path | Member], links: Collection[str], is_link: bool = False) -> Any:
    if isinstance(value, dict):
        return {key: _linked(each, files, links, field_name(key) in links) for key, each in value.items()}
    if isinstance(value, list):
        return [_linked(each, files, links, is_link) for each in value]
    return files.get(value, value) if is_link and isinstance(value, str) else value
