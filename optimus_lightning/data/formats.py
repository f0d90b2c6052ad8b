"""Finds the files that a path stands for, and tells their formats from their content."""

import glob
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from braceexpand import braceexpand

from optimus_lightning.data import limits
from optimus_lightning.data.csv_files import open_csv
from optimus_lightning.data.json_files import open_json
from optimus_lightning.data.locations import cause, open_file
from optimus_lightning.data.shards import open_pairs, open_shard
from optimus_lightning.data.text_files import Rows, encoding_of
from optimus_lightning.plan.errors import OptimusError

_TABLES = (".jsonl", ".ndjson", ".csv", ".tsv")
_REFUSED = {  # by the first bytes
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "is compressed, so its rows cannot be read singly. Unpack it",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "is a spreadsheet or a zip archive. Save it as CSV UTF-8, or unpack it",
    rb"PAR1|ARROW1|\xff{4}": "is Parquet or Arrow. Load it with Hugging Face datasets, or save it as JSON Lines",
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF|fLaC|OggS": "is a picture or a clip. Name its folder or a caption table",
    rb"version https://git-lfs": "is a Git LFS pointer. Fetch the file with `git lfs pull`",
}


def open_rows(name: str, encoding: str | None) -> Iterator[Rows]:
    """``name`` is a file, a folder, a glob or a brace pattern."""
    for path in _expand(os.path.expanduser(name)):
        try:
            yield from _open_folder(path, encoding) if path.is_dir() else [_open_file(path, encoding)]
        except OSError as error:
            raise OptimusError(f"{error.filename or path} cannot be read: {cause(error)}") from None


def _expand(name: str) -> Iterator[Path]:
    if re.match(r"\w{2,}://", name):
        raise OptimusError(f"{name} is a URL. Download the data set, and name its file or folder.")
    if not name or "\0" in name:
        raise OptimusError(f"{name!r} is not a path.")
    for pattern in [name] if os.path.lexists(name) else _braces(name):
        if os.path.lexists(pattern) or not glob.has_magic(pattern):
            yield Path(pattern).absolute()
        elif matches := sorted(glob.glob(pattern, recursive=True)):
            yield from (Path(match).absolute() for match in matches)
        else:
            raise OptimusError(f"No file matches {Path(pattern).absolute()}.")


def _braces(name: str) -> list[str]:
    try:
        ranges = (abs(int(last) - int(first)) + 1 for first, last in re.findall(r"\{(-?\d+)\.\.(-?\d+)", name))
        letters = 52 ** len(re.findall(r"\{[A-Za-z]\.\.", name))
        choices = (each.count(",") + 1 for each in re.split("[{}]", name))
        if math.prod(ranges) * math.prod(choices) * letters > limits.PATTERN_NAMES:
            raise ValueError(f"It stands for more than the limit of {limits.PATTERN_NAMES:,} names")
        return list(braceexpand(name, escape=False))
    except (ValueError, RecursionError) as error:
        raise OptimusError(f"{name} is neither a file nor a usable brace pattern: {cause(error)}") from None


def _open_file(path: Path, given: str | None) -> Rows:
    with open_file(path) as file:
        head = file.read(512)
    if head[257:263] in (b"ustar\0", b"ustar ") or head == bytes(512):
        return open_shard(path, given)
    for start, advice in _REFUSED.items():
        if re.match(start, head):
            raise OptimusError(f"{path} {advice}.")
    encoding = encoding_of(head, given)
    try:
        rows = open_json(path, encoding)
        return open_csv(path, encoding) if rows is None else rows
    except UnicodeError as error:
        reason = getattr(error, "reason", error)
        raise OptimusError(f"{path} is not {encoding.upper()} text, or is cut short: {reason}.") from None


def _open_folder(folder: Path, encoding: str | None) -> list[Rows]:
    names = sorted(entry.name for entry in os.scandir(folder) if not entry.name.startswith((".", "~$")))

    def ending(*suffixes: str) -> list[Path]:
        return [folder / name for name in names if name.lower().endswith(suffixes)]

    found = [path for path in ending(*_TABLES, ".json") if path.stem.lower() == "metadata"]
    if (shards := ending(".tar")) and all(path.suffix == ".json" for path in found):
        return [_open_file(path, encoding) for path in shards]
    if not (found := found or ending(*_TABLES)) and (pairs := open_pairs(folder, encoding)) is not None:
        return [pairs]
    # Subfolders are usually splits, which must not be mixed unasked.
    found = found or ending(".json") or [path for path in sorted(folder.glob("*/metadata.*")) if path.suffix in _TABLES]
    if len(found) > 1:
        listed = ", ".join(str(path.relative_to(folder)) for path in found[:10])
        raise OptimusError(f"{folder} has several files that may list samples: {listed}. Name one, or use a glob.")
    if not found:
        raise OptimusError(
            f"{folder} has no samples. It needs a metadata.jsonl or a CSV file with file_name and text, "
            "a .txt beside each picture, or .tar shards."
        )
    return [_open_file(found[0], encoding)]
