"""Opens a data set as a sequence of samples."""

import csv
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from optimus_lightning.data.rows import parse_row
from optimus_lightning.data.sample import Sample
from optimus_lightning.plan.errors import OptimusError

_CHECKED_ON_OPENING = 10_000  # rows


class Manifest(Sequence[Sample]):
    """``skipped`` has the message of each row that ``bad_rows="skip"`` left out."""

    def __init__(self, file: Path, rows: list[Any], root: Path, allow_urls: bool) -> None:
        self._file, self._rows, self._root, self._allow_urls = file, list(enumerate(rows, 1)), root, allow_urls
        self.skipped: list[str] = []

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        number, row = self._rows[index]
        return parse_row(row, self._root, f"{self._file}, row {number}", allow_urls=self._allow_urls)


def read_manifest(
    path: str | Path,
    *,
    media_root: str | Path | None = None,
    allow_urls: bool = False,
    encoding: str | None = None,
    bad_rows: Literal["raise", "skip", "defer"] = "raise",
) -> Manifest:
    """Indexing a bad row raises an error that names the file and the row.

    ``bad_rows="raise"`` also parses the first 10,000 rows on opening, ``"skip"`` parses all and leaves the bad ones
    out, and ``"defer"`` parses none: use it to handle each row's error yourself. ``encoding`` is for files that are
    not in a Unicode encoding, such as ``cp1252``.
    """
    file = Path(path).absolute()
    text = file.read_text(encoding or "utf-8-sig")
    if text.lstrip().startswith("{"):
        rows = [json.loads(line) for line in text.split("\n") if line.strip()]
    else:
        rows = json.loads(text) if text.lstrip().startswith("[") else list(csv.DictReader(text.splitlines(True)))
    manifest = Manifest(file, rows, Path(media_root or file.parent), allow_urls)
    for index in reversed(range(min(len(rows), _CHECKED_ON_OPENING) if bad_rows == "raise" else len(rows))):
        try:
            manifest[index]
        except OptimusError as error:
            if bad_rows == "raise":
                raise
            if bad_rows == "skip":
                manifest.skipped.insert(0, str(error))
                del manifest._rows[index]
    return manifest
