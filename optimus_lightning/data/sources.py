"""Tells sources apart, splits their rows for validation, and draws them by weight."""

import hashlib
import json
import os
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from optimus_lightning.data.manifest import Manifest
from optimus_lightning.errors import OptimusError

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 256
_PROBED_ROWS, _HASHED_BYTES = 64, 2**30


def fingerprint(manifest: Manifest, name: str, rows: range) -> str:
    """What tells a source from others, wherever it lies: its length, a file's first GiB, and some rows' text."""
    checksum, texts = 0, list[Any]()
    if os.path.isfile(path := os.path.expanduser(name)):
        with open(path, "rb") as file:
            while file.tell() < _HASHED_BYTES and (block := file.read(2**22)):
                checksum = zlib.crc32(block, checksum)
    for row in rows[:: -(-len(rows) // _PROBED_ROWS)]:
        try:
            texts.append(manifest[row].messages)
        except OptimusError:
            texts.append(None)
    return f"{len(rows)} rows with digest {digest([checksum, texts])}"


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]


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
