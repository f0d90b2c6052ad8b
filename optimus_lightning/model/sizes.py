"""A batch's sizes, guessed from its tensors without running the step. They steer schedules and plans, never results."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optimus_lightning.model.dividing import divisions
from optimus_lightning.model.spec import ModelSpec
from optimus_lightning.model.trees import Arguments, children, leaves
from optimus_lightning.planner.mix import Size

_TOKEN_KEYS = ("input_ids", "labels", "attention_mask")
_IMAGE_GRIDS = ("image_grid_thw", "image_sizes", "target_sizes")
VIDEOS = ".videos"  # after an encoder's name: its items in a call of their own, which are frames where those divide
# The keys under which Hugging Face processors return what each kind of encoder gets.
_MEDIA_KEYS = {
    "vision": ("pixel_values", "pixel_values_images", "pixel_attention_mask", *_IMAGE_GRIDS),
    "vision" + VIDEOS: ("pixel_values_videos", "video_grid_thw", "target_sizes_videos"),
    "audio": ("input_features", "input_values", "audio_values"),
}


class Guess(NamedTuple):
    """The sizes of one batch, and the ``shapes`` of all its tensors."""

    columns: int
    lengths: Sequence[int]  # each row's tokens without its padding
    items: dict[str, Sequence[float]]  # each item's tokens, for the encoders and generators whose inputs are known
    shapes: tuple[torch.Size, ...] = ()

    @classmethod
    def of(cls, batch: Any, spec: ModelSpec | None = None) -> "Guess":
        fields = children(batch) or {}
        tensors = [leaf for leaf in leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim]
        named = (fields[key] for key in _TOKEN_KEYS if isinstance(fields.get(key), Tensor) and fields[key].ndim)
        tokens = next(named, next((t for t in tensors if t.ndim == 2 and not t.is_floating_point()), None))
        if tokens is None:
            sequences = (part for part in (*tensors, *fields.values()) if isinstance(part, Tensor | list | tuple))
            rows, columns = max(1, len(next(sequences, ()))), 1
        else:
            rows, columns = (max(1, len(tokens)), max(1, tokens.shape[-1])) if tokens.ndim > 1 else (1, len(tokens))
        mask = fields.get("attention_mask")
        plain = isinstance(mask, Tensor) and mask.shape == (rows, columns)
        lengths = torch.count_nonzero(mask, dim=1).tolist() if plain else [columns] * rows  # type: ignore[arg-type]
        items = {name: _items(fields, spec, name) for name in (*spec.encoders, *spec.generators)} if spec else {}
        known = {name: sizes for name, sizes in items.items() if sizes is not None}
        if spec and "vision" in known and (frames := _items(fields, spec, "vision", VIDEOS)):
            known["vision" + VIDEOS] = frames
        return cls(columns, lengths, known, tuple(tensor.shape for tensor in tensors))

    @classmethod
    def of_sizes(cls, rows: Sequence[Size], spec: ModelSpec) -> "Guess":
        """For a batch that is not loaded yet."""
        items: dict[str, Sequence[float]] = {}
        for name in spec.encoders:
            items[name] = [r.encoder_tokens(name) / r.items[name] for r in rows for _ in range(r.items.get(name, 0))]
        return cls(max(row.tokens for row in rows), [row.tokens for row in rows], items)


def _items(fields: dict[Any, Any], spec: ModelSpec, name: str, kind: str = "") -> Sequence[float] | None:
    part = spec.parts[name]
    assert part.listing is not None
    usual = _MEDIA_KEYS.get(name + kind, ()) if spec.talkers and "input_ids" in fields else ()
    keys = usual if kind else part.listing.inputs or usual
    if not keys:
        return None
    inputs = {str(key): fields[key] for key in keys if isinstance(fields.get(key), Tensor) and fields[key].numel()}
    return divisions(Arguments((), inputs), part.elements_per_token)[0].sizes if inputs else ()


def sizes_in(batch: Any, spec: ModelSpec) -> Iterator[Size]:
    """Each row's size. An encoder whose inputs are not known counts as getting one item, as long as the row."""
    guess, fields = Guess.of(batch, spec), children(batch) or {}
    rows = len(guess.lengths)
    by_row = {name: _by_row(sizes, _shares(fields, spec, name, rows)) for name, sizes in guess.items.items()}
    for row, length in enumerate(guess.lengths):
        own = {name: by_row[name][row] if name in by_row else [length] for name in (*spec.encoders, *spec.generators)}
        if frames := by_row.get("vision" + VIDEOS):
            own["vision"] = [*own["vision"], *frames[row]]
        own = {name: sizes for name, sizes in own.items() if sizes}
        each = {name: sum(sizes) / len(sizes) for name, sizes in own.items()}
        yield Size(max(1, length), {name: len(sizes) for name, sizes in own.items()}, each)


def _shares(fields: dict[Any, Any], spec: ModelSpec, name: str, rows: int) -> list[float]:
    """How much of an encoder's input belongs to each row: by ``counts``, or by the tokens that stand for media."""
    listing = None if name.endswith(VIDEOS) else spec.parts[name].listing
    if listing is not None and listing.counts in fields:
        return torch.as_tensor(fields[listing.counts]).tolist()
    config = spec.talkers[-1].config if spec.talkers else None
    token = getattr(config, f"{'video' if listing is None else 'audio' if name == 'audio' else 'image'}_token_id", None)
    if token is None or "input_ids" not in fields:
        return [1.0] * rows
    return (fields["input_ids"] == token).reshape(rows, -1).sum(dim=1).tolist()


def _by_row(sizes: Sequence[float], shares: list[float]) -> list[list[float]]:
    ends, found = list(accumulate(shares)), [list[float]() for _ in shares]
    for size, end in zip(sizes, accumulate(sizes), strict=True):
        found[min(len(ends) - 1, bisect_right(ends, (end - size / 2) / sum(sizes) * ends[-1]))].append(size)
    return found
