"""Opens a data set as a sequence of samples: finds its files, and tells their formats from their content."""

import bisect
import glob
import math
import os
import re
from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal, overload

from braceexpand import braceexpand

from optimus_lightning.data import limits
from optimus_lightning.data.csv_files import open_csv
from optimus_lightning.data.json_files import open_json
from optimus_lightning.data.locations import cause, open_file
from optimus_lightning.data.rows import parse_row
from optimus_lightning.data.sample import Sample
from optimus_lightning.data.shards import open_pairs, open_shard
from optimus_lightning.data.text_files import Rows, encoding_of
from optimus_lightning.errors import OptimusError
from optimus_lightning.report.sweep_table import one_line

_CHECKED_ON_OPENING = 10_000  # rows
_TABLES = (".jsonl", ".ndjson", ".csv", ".tsv")
_REFUSED = {  # by the first bytes
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "is compressed, so its rows cannot be read singly. Unpack it",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "is a spreadsheet or a zip archive. Save it as CSV UTF-8, or unpack it",
    rb"PAR1|ARROW1|\xff{4}": "is Parquet or Arrow. Load it with Hugging Face datasets, or save it as JSON Lines",
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF|fLaC|OggS": "is a picture or a clip. Name its folder or a caption table",
    rb"version https://git-lfs": "is a Git LFS pointer. Fetch the file with `git lfs pull`",
}


class Manifest(Sequence[Sample]):
    """Samples that are read when indexed. ``skipped`` has a message for each row that ``bad_rows="skip"`` left out."""

    def __init__(self, files: Sequence[Rows], media_root: Path | None, allow_urls: bool) -> None:
        self._files, self._media_root, self._allow_urls = files, media_root, allow_urls
        self._starts = [0, *accumulate(map(len, files))]
        self._kept: Sequence[int] = range(self._starts[-1])
        self.skipped: list[str] = []

    def __len__(self) -> int:
        return len(self._kept)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> list[Sample]: ...
    def __getitem__(self, index: int | slice) -> Sample | list[Sample]:
        if isinstance(index, slice):
            return [self._read(position) for position in self._kept[index]]
        return self._read(self._kept[index])

    def _read(self, position: int) -> Sample:
        which = bisect.bisect_right(self._starts, position) - 1
        rows, index = self._files[which], position - self._starts[which]
        origin = one_line(rows.origin(index))
        try:
            row = rows.read(index)
        except (OSError, ValueError) as error:
            raise OptimusError(one_line(f"{origin}: {cause(error)}")) from None
        return parse_row(row, self._media_root or rows.root, origin, allow_urls=self._allow_urls)

    def _skip_bad_rows(self) -> None:
        kept = array("q")
        for position in self._kept:
            try:
                sample = self._read(position)
                for source in (*sample.images, *sample.audios):
                    if isinstance(source, Path) and not os.path.isfile(source):
                        raise OptimusError(one_line(f"{sample.origin}: There is no file {source}."))
                kept.append(position)
            except OptimusError as error:
                self.skipped.append(str(error))
        if not kept:
            raise OptimusError(f"Every row is bad. The first is {self.skipped[0]}")
        self._kept = kept


def read_manifest(
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    media_root: str | os.PathLike[str] | None = None,
    allow_urls: bool = False,
    encoding: str | None = None,
    bad_rows: Literal["raise", "skip", "defer"] = "raise",
) -> Manifest:
    """The samples of a file, a folder, a glob, a brace pattern, or a list of those. It decodes no media.

    The result can be pickled and forked. Indexing a bad row raises an error that names the file and the row.

    Args:
        media_root: Where relative media paths start. By default, in the folder of the file that names them.
        allow_urls: Whether a row may name media by an HTTP URL, which ``load_image`` and ``load_audio`` then fetch.
        encoding: That of files that are not Unicode, such as ``cp1252``.
        bad_rows: ``"raise"`` parses the first 10,000 rows on opening, for an early error. ``"skip"`` parses all,
            and leaves out those that are bad or name a missing file. ``"defer"`` parses none.
    """
    names = [path] if isinstance(path, str | os.PathLike) else path
    try:
        _check_options(names, media_root, allow_urls, encoding, bad_rows)
        files = [rows for name in names for rows in _open_rows(os.fspath(name), encoding)]
        if not any(map(len, files)):
            raise OptimusError(f"{', '.join(map(str, names))} has no rows.")
    except OptimusError as error:
        raise OptimusError(one_line(str(error))) from None
    root = None if media_root is None else Path(os.path.expanduser(media_root)).absolute()
    manifest = Manifest(files, root, allow_urls)
    if bad_rows == "skip":
        manifest._skip_bad_rows()
    elif bad_rows == "raise":
        for index in range(min(len(manifest), _CHECKED_ON_OPENING)):
            manifest[index]
    return manifest


def _check_options(names: Any, media_root: Any, allow_urls: Any, encoding: Any, bad_rows: Any) -> None:
    if not isinstance(names, Sequence) or not names or not all(isinstance(each, str | os.PathLike) for each in names):
        raise OptimusError(f"path must be a path or a list of paths, not {names!r:.200}.")
    if not isinstance(media_root, str | os.PathLike | None):
        raise OptimusError(f"media_root must be a path, not {media_root!r:.200}.")
    if media_root is not None and not os.path.isdir(os.path.expanduser(media_root) or "."):
        raise OptimusError(f"media_root must be a folder, but {os.path.abspath(media_root)} is not.")
    if not isinstance(allow_urls, bool):
        raise OptimusError(f"allow_urls must be true or false, not {allow_urls!r:.200}.")
    if bad_rows not in ("raise", "skip", "defer"):
        raise OptimusError(f"bad_rows must be raise, skip or defer, not {bad_rows!r:.200}.")
    try:
        "a".encode("utf-8" if encoding is None else encoding)
    except (LookupError, TypeError, ValueError):
        raise OptimusError(f"encoding must name a text encoding, such as cp1252, not {encoding!r:.200}.") from None


def _open_rows(name: str, encoding: str | None) -> Iterator[Rows]:
    """The rows of each file that a file name, a folder, a glob or a brace pattern stands for."""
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
