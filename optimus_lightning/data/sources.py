"""Several data sets as one list of rows, split for validation and drawn by weight."""

import hashlib
import json
import os
import zlib
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from optimus_lightning.data.manifest import Given, Manifest, Reading, read_manifest
from optimus_lightning.data.sample import Sample
from optimus_lightning.errors import OptimusError

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 256
_PROBED_ROWS, _HASHED_BYTES = 64, 2**30


def listed(sources: Any) -> list[Any]:
    """The argument as a list of sources. A list of rows is one source."""
    is_many = isinstance(sources, list | tuple) and sources and not hasattr(sources[0], "keys")
    return list(sources) if is_many else [sources]


class Sources:
    """Several data sets, with their rows numbered through all of them. A bad row raises when it is read."""

    def __init__(self, sources: Sequence[Any], reading: Reading) -> None:
        self._paths = [source if isinstance(source, str | os.PathLike) else None for source in sources]
        self.names = [str(path or f"Data set {number}") for number, path in enumerate(self._paths, 1)]
        self.manifests = [_opened(source, name, reading) for source, name in zip(sources, self.names, strict=True)]
        self.columns = reading.columns
        self._starts = [0, *accumulate(map(len, self.manifests))]

    def rows(self, source: int) -> np.ndarray:
        return np.arange(self._starts[source], self._starts[source + 1])

    def __getitem__(self, row: int) -> Sample:
        number = bisect_right(self._starts, row) - 1
        return self.manifests[number][row - self._starts[number]]

    def describe(self) -> list[str]:
        """Each source's fingerprint, wherever it lies: its length, a file's first GiB, and some rows' text."""
        found = []
        for number, path in enumerate(self._paths):
            checksum, rows = 0, self.rows(number)
            if path is not None and os.path.isfile(path := os.path.expanduser(path)):
                with open(path, "rb") as file:
                    while file.tell() < _HASHED_BYTES and (block := file.read(2**22)):
                        checksum = zlib.crc32(block, checksum)
            texts = [self._text(int(row)) for row in rows[:: -(-len(rows) // _PROBED_ROWS)]]
            found.append(f"{len(rows)} rows with digest {digest([checksum, texts])}")
        return found

    def _text(self, row: int) -> Any:
        try:
            return self[row].messages
        except OptimusError:
            return None


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]


def _opened(source: Any, name: str, reading: Reading) -> Manifest:
    if isinstance(source, str | os.PathLike):
        return read_manifest(source, bad_rows="defer", **vars(reading))
    if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")) or hasattr(source, "keys"):
        kinds = "a path, a list of rows or one split of a `datasets` object that is not streamed"
        raise OptimusError(f"A source is {kinds}, not {type(source).__name__}.")
    if not len(source):
        raise OptimusError(f"{name} has no rows.")
    return Manifest([Given(name, source)], reading)


def hold_out(pools: Sequence[np.ndarray], size: float | None) -> tuple[list[np.ndarray], np.ndarray]:
    """Each source's training rows, and the validation rows. They are the same under every seed.

    ``size`` is a count or a share. Each source gives its part of it, and keeps at least one row.
    """
    total = sum(map(len, pools))
    if size is None:
        count = min(max(1, round(_HELD_OUT_SHARE * total)), _MOST_HELD_OUT, total - len(pools))
    else:
        count = int(size) if size >= 1 or not size else max(1, round(size * total))
    if count > total - len(pools):
        raise OptimusError(f"val_size={size} leaves too few of the {total} rows to train on. Lower it.")
    counts = _divide(count, [len(pool) - 1 for pool in pools]) if count else [0] * len(pools)
    held = [np.random.default_rng(0).choice(len(p), n, replace=False) for p, n in zip(pools, counts, strict=True)]
    pairs = list(zip(pools, held, strict=True))
    return [np.delete(pool, own) for pool, own in pairs], np.sort(np.concatenate([pool[own] for pool, own in pairs]))


def draw_epoch(pools: Sequence[np.ndarray], weights: Sequence[float] | None, seed: int, epoch: int) -> np.ndarray:
    """As many rows as the pools have, shuffled, of which each pool gives its weight's share.

    A pool is read in shuffled passes that run on from one epoch to the next, so all its rows are used equally often.
    """
    sizes, drawn = [len(pool) for pool in pools], []
    for number, (pool, count) in enumerate(zip(pools, _divide(sum(sizes), weights or sizes), strict=True)):
        first, skip = divmod(epoch * count, len(pool))
        passes = range(first, first + (skip + count) // len(pool) + bool((skip + count) % len(pool)))
        shuffled = [np.random.default_rng([seed, 1, number, each]).permutation(pool) for each in passes]
        drawn.append(np.concatenate([pool[:0], *shuffled])[skip : skip + count])
    return np.random.default_rng([seed, 2, epoch]).permutation(np.concatenate(drawn))


def _divide(total: int, weights: Sequence[float]) -> list[int]:
    sums = np.cumsum([0, *weights])
    return np.diff(np.floor(total * sums / sums[-1] + 0.5)).astype(int).tolist()
