"""The keys that say where a packed batch's documents lie, and that do not simply have one entry for each row."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from optimus_lightning.model.items import Fields
from optimus_lightning.plan.errors import OptimusError

BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "cu_seqlens")
MARKERS = (*BOUNDARIES, "seq_idx")
_POSITIONS, _MASK = "position_ids", "attention_mask"


def is_packed(batch: Fields) -> bool:
    """Whether a row may hold several of the loader's samples."""
    mask = batch.get(_MASK)
    if isinstance(mask, Tensor) and mask.ndim > 2:
        return True
    return any(batch.get(key) is not None for key in MARKERS) or (mask is None and batch.get(_POSITIONS) is not None)


def unsplittable(cause: str, fix: str) -> OptimusError:
    return OptimusError(
        f"The packed batch cannot be split into microbatches: {cause}. {fix}, give Layout(split=), or set "
        "microbatch_size= to the batch's number of rows."
    )


def split_documents(batch: Fields, rows: int, bounds: Sequence[tuple[int, int]]) -> dict[str, list[Any]]:
    """For each such key, its value in each range of rows. Maximum lengths remain upper bounds, so they stay."""
    if type(batch.get(_MASK)).__name__ == "BlockMask":
        raise unsplittable(f"batch[{_MASK!r}] is a BlockMask", "Build it in the step from a tensor of document numbers")
    tokens = next((batch[key] for key in ("input_ids", "labels") if isinstance(batch.get(key), Tensor)), None)
    length = tokens.shape[1] if tokens is not None and tokens.ndim > 1 else None
    parts: dict[str, list[Any]] = {}
    for key in BOUNDARIES:
        if isinstance(batch.get(key), Tensor) and batch[key].ndim == 1:
            parts[key] = _boundaries(batch, key, rows, length, bounds)
    if _is_broadcast(batch.get(_MASK)):
        parts[_MASK] = [batch[_MASK]] * len(bounds)
    positions = batch.get(_POSITIONS)
    if isinstance(positions, Tensor) and positions.shape[-1:] == (length,):
        if positions.shape[-2:-1] in ((), (1,)) and (positions.ndim < 3 or len(positions) != rows):
            parts[_POSITIONS] = [positions] * len(bounds)
        elif positions.ndim == 3 and positions.shape[1] == rows:
            if len(positions) == rows:
                cause = f"either of the first two axes of batch[{_POSITIONS!r}], {tuple(positions.shape)}, may be rows"
                raise unsplittable(cause, "Use another number of rows")
            parts[_POSITIONS] = [positions[:, low:high] for low, high in bounds]
    return parts


def _is_broadcast(mask: Any) -> bool:
    """Whether all rows share one mask, or one for each kind of layer."""
    masks = list(mask.values()) if isinstance(mask, Mapping) else [mask]
    return all(isinstance(one, Tensor) and one.ndim == 4 and len(one) == 1 for one in masks)


def _boundaries(
    batch: Fields, key: str, rows: int, length: int | None, bounds: Sequence[tuple[int, int]]
) -> list[Tensor]:
    """Cumulative lengths run through all rows, over every position or over those that are not padding."""
    ends, mask = batch[key].tolist(), batch.get(_MASK)
    lengths = [length or 0] * rows
    if ends[-1:] != [sum(lengths)] and isinstance(mask, Tensor) and mask.shape == (rows, length):
        lengths = torch.count_nonzero(mask, dim=1).tolist()
    starts = [0, *accumulate(lengths)]
    if ends != sorted(ends) or ends[-1:] != starts[-1:] or not set(starts) <= set(ends):
        cause = f"batch[{key!r}] is {ends!r:.80}, but the rows of input_ids begin and end at {starts!r:.80}"
        raise unsplittable(cause, "Count through all rows from 0, and end a document at the end of each row")
    spans = ((starts[low], starts[high]) for low, high in bounds)
    return [batch[key][bisect_right(ends, start) - 1 : bisect_left(ends, stop) + 1] - start for start, stop in spans]
