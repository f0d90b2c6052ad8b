"""Opens a data set as a sequence of samples: finds its files, and tells their formats from their content."""

import bisect
import glob
import math
import os
import re
from array import array
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise, starmap
from pathlib import Path
from typing import Any, Literal, overload

from braceexpand import braceexpand

from optimus_lightning.data import limits
from optimus_lightning.data.faults import naming
from optimus_lightning.data.fields import checked_columns
from optimus_lightning.data.rows import parse_row
from optimus_lightning.data.sample import Sample
from optimus_lightning.data.settings import check_choice
from optimus_lightning.data.shards import Groups, caption_suffixes, open_pairs, shard_groups
from optimus_lightning.data.tables import Table, arrow_batches, plain_row, remote_files, unpacked
from optimus_lightning.data.text_files import encoding_of, open_text
from optimus_lightning.errors import OptimusError
from optimus_lightning.report.sweep_table import one_line

_CHECKED_ON_OPENING, _PROBED_FOR_ROOT = 10_000, 32  # rows
_TEXT, _ARROW = (".jsonl", ".ndjson", ".csv", ".tsv"), (".parquet", ".arrow", ".feather")
_COMPRESSED = re.compile(r"\.(gz|bz2|xz|zst)$")
_SHARD = re.compile(r"\d+-of-\d+.*|\d{4,}(?=\.parquet$)|(?<=^part-)\d+.*")  # how the files of one table differ
_NO_TABLE = re.compile(r"(classes|config|stats|dataset_(infos?|dict)|cache-\w+)\.")  # beside a folder's table
_HUB_NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*(:[\w.-]*(:.+)?)?")  # with a subset and a split
_REFUSED = {  # by the first bytes
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "is a spreadsheet or a zip archive. Save it as CSV UTF-8, or unpack it",
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF|fLaC|OggS": "is a picture or a clip. Name its folder or a caption table",
    rb"version https://git-lfs": "is a Git LFS pointer. Fetch the file with `git lfs pull`",
}


class Given:
    """Rows that are already open: a list, or a data set of ``datasets``, whose media are left undecoded."""

    def __init__(self, name: str, rows: Any) -> None:
        if not (hasattr(rows, "__len__") and hasattr(rows, "__getitem__")) or hasattr(rows, "keys"):
            kinds = "a path, a list of rows or one split of a `datasets` object that is not streamed"
            raise OptimusError(f"A source is {kinds}, not {type(rows).__name__}.")
        self._is_arrow = hasattr(rows, "with_format") and rows.format["type"] is None
        self.name, self._rows = name, rows.with_format("arrow", rows.format["columns"]) if self._is_arrow else rows

    def __len__(self) -> int:
        return len(self._rows)

    def origin(self, index: int) -> str:
        return f"{self.name}, index {index}"

    def read(self, index: int) -> Any:
        return plain_row(self._rows[index], 0) if self._is_arrow else self._rows[index]


Rows = Table | Given


@dataclass
class Reading:
    """The options of ``read_manifest`` that say how a row is read."""

    media_root: Any = None
    allow_urls: bool = False
    encoding: str | None = None
    columns: Any = None

    def __post_init__(self) -> None:
        if (root := self.media_root) is not None:
            if not isinstance(root, str | os.PathLike) or not os.path.isdir(root := os.path.expanduser(root)):
                raise OptimusError(f"media_root must be a folder, not {root!r:.200}.")
            self.media_root = Path(root).absolute()
        if not isinstance(self.allow_urls, bool):
            raise OptimusError(f"allow_urls must be true or false, not {self.allow_urls!r:.200}.")
        with naming(f"encoding must name an encoding, such as cp1252, not {self.encoding!r:.200}"):
            "a".encode("utf-8" if self.encoding is None else self.encoding)
        self.columns = checked_columns(self.columns)


class Manifest(Sequence[Sample]):
    """Samples that are read when indexed. ``skipped`` has a message for each row that ``bad_rows="skip"`` left out.

    Each source has one of ``names``, and one of ``spans`` with the numbers of its rows, bad ones included.
    """

    def __init__(self, sources: Sequence[Any], reading: Reading) -> None:
        self.names = [str(s if isinstance(s, str | os.PathLike) else f"Data set {n}") for n, s in enumerate(sources, 1)]
        opened = [_open(source, name, reading) for source, name in zip(sources, self.names, strict=True)]
        self.reading, self._files, self.skipped = reading, list(chain.from_iterable(opened)), list[str]()
        self.spans = list(starmap(range, pairwise([0, *accumulate(sum(map(len, files)) for files in opened)])))
        self._starts = [0, *accumulate(map(len, self._files))]
        self._kept: Sequence[int] = range(self._starts[-1])
        self._roots = [reading.media_root or self._root(rows) for rows in self._files]

    def __len__(self) -> int:
        return len(self._kept)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> list[Sample]: ...
    def __getitem__(self, index: int | slice) -> Sample | list[Sample]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        which = bisect.bisect_right(self._starts, position := self._kept[index]) - 1
        return self._read(self._files[which], position - self._starts[which], self._roots[which])

    def _read(self, rows: Rows, index: int, root: Path) -> Sample:
        with naming(origin := one_line(rows.origin(index))):
            if isinstance(row := rows.read(index), Sample):
                return row
        return parse_row(row, root, origin, allow_urls=self.reading.allow_urls, columns=self.reading.columns)

    def _root(self, rows: Rows) -> Path:
        """Where a file's relative paths start: in its folder, or in the working folder if its media are only there."""
        if isinstance(rows, Given) or "://" in rows.name:
            return Path.cwd()
        own = Path(rows.name) if os.path.isdir(rows.name) else Path(rows.name).parent
        for root in () if isinstance(rows, Groups) else (own, Path.cwd()):
            for index in range(0, len(rows), len(rows) // _PROBED_FOR_ROOT + 1):
                with suppress(OptimusError):
                    if any(f.is_relative_to(root) and os.path.isfile(f) for f in _files(self._read(rows, index, root))):
                        return root
        return own

    def _skip_bad_rows(self) -> None:
        kept = array("q")
        for position in self._kept:
            try:
                check_files(self[position])
                kept.append(position)
            except OptimusError as error:
                self.skipped.append(str(error))
        if not kept:
            raise OptimusError(f"Every row is bad. The first is {self.skipped[0]}")
        self._kept = kept


def _files(sample: Sample) -> list[Path]:
    frames = (frame for video in sample.videos if isinstance(video, list) for frame in video)
    return [each for each in (*sample.images, *sample.audios, *sample.videos, *frames) if isinstance(each, Path)]


def check_files(sample: Sample) -> Sample:
    for file in _files(sample):
        if not os.path.isfile(file):
            raise OptimusError(one_line(f"{sample.origin}: There is no file {file}. Mend the row, or set media_root."))
    return sample


def read_manifest(
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    media_root: str | os.PathLike[str] | None = None,
    allow_urls: bool = False,
    encoding: str | None = None,
    columns: Mapping[str, str] | str | None = None,
    bad_rows: Literal["raise", "skip", "defer"] = "raise",
) -> Manifest:
    """The samples of a file, a folder, a pattern, an fsspec URL, a Hub data set, or a list of those.

    It decodes no media, and can be pickled and forked. Indexing a bad row raises an error with the file and the row.

    Args:
        media_root: Where relative media paths start. By default, in the folder of the file that names them, or in the
            working folder if the media are only there.
        allow_urls: Whether a row may name media by an HTTP URL, which is fetched when the media are loaded.
        encoding: That of files that are not Unicode, such as ``cp1252``.
        columns: What your own fields hold, such as ``{"picture": "image", "notes": "ignore"}``.
        bad_rows: ``"raise"`` parses the first 10,000 rows on opening, for an early error. ``"skip"`` parses all,
            and leaves out those that are bad or name a missing file. ``"defer"`` parses none.
    """
    names = [path] if isinstance(path, str | os.PathLike) else path
    if not isinstance(names, Sequence) or not names or not all(isinstance(each, str | os.PathLike) for each in names):
        raise OptimusError(f"path must be a path or a list of paths, not {names!r:.200}.")
    check_choice("bad_rows", bad_rows, "raise", "skip", "defer")
    if not (manifest := Manifest(names, Reading(media_root, allow_urls, encoding, columns))):
        raise OptimusError(one_line(f"{', '.join(manifest.names)} has no rows."))
    if bad_rows == "skip":
        manifest._skip_bad_rows()
    for index in range(min(len(manifest), _CHECKED_ON_OPENING) if bad_rows == "raise" else 0):
        manifest[index]
    return manifest


def listed(sources: Any) -> list[Any]:
    """The argument as a list of sources. A list of rows is one source."""
    is_many = isinstance(sources, list | tuple) and sources and not hasattr(sources[0], "keys")
    return list(sources) if is_many else [sources]


def _open(source: Any, name: str, reading: Reading) -> list[Rows]:
    """The rows of each file that a source stands for."""
    if not isinstance(source, str | os.PathLike):
        return [Given(name, source)]
    if not name or "\0" in name:
        raise OptimusError(f"{name!r} is not a path.")
    hub = _HUB_NAME.fullmatch(name := os.path.expanduser(source))
    if hub and not os.path.lexists(hub[1]) and not _is(name, *_TEXT, *_ARROW, ".json", ".tar"):
        import datasets

        repository, subset, split = (*name.split(":", 2), "", "")[:3]
        with naming(f"There is no file or folder {name}, and the Hub's data set of that name cannot be read"):
            return [Given(name, datasets.load_dataset(repository, subset or None, split=split or "train"))]
    with naming(f"{name.partition('?')[0]} cannot be read"):
        found = [each for pattern in ([name] if os.path.lexists(name) else _braces(name)) for each in _matches(pattern)]
    return [_open_file(shown, path, reading) for shown, path in found]


def _matches(pattern: str) -> Iterable[tuple[str, Path]]:
    """The name and the local path of each file or folder."""
    if "://" in pattern:
        return remote_files(pattern)
    is_plain = os.path.lexists(pattern) or not glob.has_magic(pattern)
    if not (matches := [pattern] if is_plain else sorted(glob.glob(pattern, recursive=True))):
        raise OSError(f"No file matches {Path(pattern).absolute()}")
    paths = (Path(match).absolute() for match in matches)
    return [(str(file), file) for path in paths for file in (_in_folder(path) if path.is_dir() else [path])]


def _braces(name: str) -> list[str]:
    ranges = (abs(int(last) - int(first)) + 1 for first, last in re.findall(r"\{(-?\d+)\.\.(-?\d+)", name))
    letters = 52 ** len(re.findall(r"\{[A-Za-z]\.\.", name))
    choices = (each.count(",") + 1 for each in re.split("[{}]", name))
    if math.prod(ranges) * math.prod(choices) * letters > limits.PATTERN_NAMES:
        raise ValueError(f"It stands for more than the limit of {limits.PATTERN_NAMES:,} names")
    return list(braceexpand(name, escape=False))


def _is(name: object, *suffixes: str) -> bool:
    return _COMPRESSED.sub("", str(name).lower().replace(".tgz", ".tar")).endswith(suffixes)


def _open_file(name: str, path: Path, reading: Reading) -> Table:
    with naming(f"{name} cannot be read"):
        if path.is_dir():
            return open_pairs(path, reading)
        path, key, head = unpacked(path)
        if head[257:263] in (b"ustar\0", b"ustar ") or head.startswith(bytes(512)):
            return Groups(name, key, path, shard_groups(path), reading)
        if head.startswith((b"PAR1", b"ARROW1", b"\xff" * 4)):
            return Table(name, key, arrow_batches(path, head))
        for start, advice in _REFUSED.items():
            if re.match(start, head):
                raise ValueError(f"It {advice}")
        return open_text(name, key, path, encoding_of(head, reading.encoding), reading.columns)


def _in_folder(folder: Path) -> list[Path]:
    """The files that list a folder's samples, or the folder itself if it has captions beside its media."""
    names = sorted(entry.name for entry in os.scandir(folder) if not entry.name.startswith((".", "~$")))

    def ending(*suffixes: str) -> list[Path]:
        return [folder / name for name in names if _is(name, *suffixes) and not _NO_TABLE.match(name)]

    found = [path for path in ending(*_TEXT, *_ARROW, ".json") if path.name.lower().startswith("metadata.")]
    if (shards := ending(".tar")) and all(path.suffix == ".json" for path in found):
        return shards
    found = found or ending(*_TEXT) or [folder] * bool(caption_suffixes(names))
    # Subfolders are usually splits, which must not be mixed unasked. A Hub repository keeps its shards in data/.
    found = found or ending(*_ARROW) or ending(".json") or sorted(folder.glob("data/*.parquet"))
    found = found or [path for path in sorted(folder.glob("*/metadata.*")) if _is(path, *_TEXT, *_ARROW)]
    found = found or sorted(folder.glob("*/data*.arrow"))
    if len({path.parent / _SHARD.sub("", path.name) for path in found}) > 1:
        several = ", ".join(str(path.relative_to(folder)) for path in found[:10])
        raise OptimusError(f"It has several files that may list samples: {several}. Name one, or use a glob.")
    if not found:
        needs = "a table such as metadata.jsonl with file_name and text, a .txt beside each picture, or .tar shards"
        raise OptimusError(f"It has no samples. It needs {needs}.")
    return found
