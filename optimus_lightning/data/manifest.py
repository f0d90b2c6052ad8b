"""Opens a data set as a sequence of samples."""

import bisect
import operator
import os
from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal, overload

from optimus_lightning.data.formats import open_rows
from optimus_lightning.data.locations import cause
from optimus_lightning.data.rows import parse_row
from optimus_lightning.data.sample import Sample
from optimus_lightning.data.text_files import Rows
from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.report.sweep_table import one_line

_CHECKED_ON_OPENING = 10_000  # rows


class Manifest(Sequence[Sample]):
    """Reads a row when it is indexed. ``skipped`` has the message of each row that ``bad_rows="skip"`` left out."""

    def __init__(self, files: Sequence[Rows], media_root: Path | None, allow_urls: bool) -> None:
        self._files, self._media_root, self._allow_urls = files, media_root, allow_urls
        self._starts = [0, *accumulate(map(len, files))]
        self._kept: Sequence[int] = range(self._starts[-1])
        self.skipped: list[str] = []

    def __len__(self) -> int:
        return len(self._kept)

    def __iter__(self) -> Iterator[Sample]:
        return map(self._read, self._kept)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> list[Sample]: ...
    def __getitem__(self, index: int | slice) -> Sample | list[Sample]:
        if isinstance(index, slice):
            return [self._read(position) for position in self._kept[index]]
        return self._read(self._kept[operator.index(index)])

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
        files = [rows for name in names for rows in open_rows(os.fspath(name), encoding)]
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
