"""For ``architectures.py``: ragged batches for any tiny model, in the first layout of media that it accepts."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from tiny_models import VOCABULARY, WIDTH, WORDS
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Fields = dict[str, Any]
Rows = list[list[int]]  # for each row, the kind of each of its items: 0 or 1, which differ in size where they can
Layout = Callable[[Any, Rows], Fields]
GRIDS = ((4, 4), (8, 4))  # in patches
_MISFITS = (ValueError, RuntimeError, IndexError, AssertionError, AttributeError)


def find(config: Any, *names: str, default: Any = None) -> Any:
    """A setting of the towers' configs, or of the model's own."""
    inner = [value for key, value in vars(config).items() if hasattr(value, "to_dict") and "text" not in key]
    inner.sort(key=lambda one: "audio" in type(one).__name__.lower())
    owners = (config, *inner, *(value for one in inner for value in vars(one).values() if hasattr(value, "to_dict")))
    value = next((v for name in names for owner in owners if (v := getattr(owner, name, None)) is not None), default)
    return value[0] if isinstance(value, list | tuple) else value


def _items(rows: Rows) -> list[int]:
    return [kind for row in rows for kind in row]


def _images(config: Any, *counts: int) -> Tensor:
    side = find(config, "image_size", "resolution", default=4 * find(config, "patch_size", default=14))
    return torch.randn(*counts, 3, side, side)


def flat(config: Any, rows: Rows) -> Fields:
    return {"pixel_values": _images(config, len(_items(rows)))}


def with_sizes(config: Any, rows: Rows) -> Fields:
    pixels = _images(config, len(_items(rows)))
    return {"pixel_values": pixels, "image_sizes": torch.tensor([pixels.shape[2:]] * len(pixels))}


def by_sample(config: Any, rows: Rows) -> Fields:
    return {"pixel_values": pad_sequence([_images(config, len(row)) for row in rows], batch_first=True)}


def tiled(config: Any, rows: Rows) -> Fields:
    side = (pixels := _images(config, len(_items(rows)), 3)).shape[-1]
    config.image_grid_pinpoints = [[side, 2 * side], [2 * side, side]]
    sizes = torch.tensor([config.image_grid_pinpoints[kind] for kind in _items(rows)])
    return {"pixel_values": pixels, "image_sizes": sizes}


def _grid(rows: Rows, frames: int = 1) -> Tensor:
    return torch.tensor([(frames, *GRIDS[kind]) for kind in _items(rows)])


def patches(config: Any, rows: Rows, shape: str = "flat") -> Fields:
    grid, patch = _grid(rows), find(config, "patch_size", default=14)
    time = find(config, "temporal_patch_size", "patch_temporal", default=1)
    shapes = {"flat": (3 * time * patch**2,), "still": (3 * patch**2,), "square": (3, patch, patch)}
    shapes["merged"] = (2 * patch, 2 * patch, 3)
    merges = torch.full((len(grid),), 2)
    pixels = torch.randn(int(grid.prod(1).sum()), *shapes[shape])
    return {"pixel_values": pixels, "image_grid_thw": grid, "image_grid_hw": grid[:, 1:], "image_merge_sizes": merges}


def side_by_side(config: Any, rows: Rows) -> Fields:
    sizes, patch = _grid(rows)[:, 1:].int(), find(config, "patch_size")
    return {"pixel_values": torch.randn(1, 3, patch, patch * int(sizes.prod(1).sum())), "target_sizes": sizes}


def padded_patches(config: Any, rows: Rows) -> Fields:
    sizes, patch = _grid(rows)[:, 1:], find(config, "model_patch_size", "patch_size")
    places = [torch.cartesian_prod(*map(torch.arange, size)).flip(-1) for size in sizes.tolist()]
    places = pad_sequence([*places, torch.zeros(32, 2, dtype=torch.long)], True, -1)[:-1]
    fields = {
        "image_position_ids": places,
        "spatial_shapes": sizes,
        "pixel_attention_mask": (places[..., 0] >= 0).int(),
    }
    return fields | {"pixel_values": torch.rand(*places.shape[:2], 3 * patch**2)}


def spectrograms(config: Any, rows: Rows, time_last: bool = True, masked: bool = True, stacked: int = 1) -> Fields:
    bins = stacked * find(config, "num_mel_bins", "input_dim", "input_size", "feature_size", default=80)
    frames = 2 * find(config, "max_source_positions", default=32) if time_last else 48
    features, mask = torch.randn(len(_items(rows)), bins, frames), torch.ones(len(_items(rows)), frames).long()
    masks = dict.fromkeys(("feature_attention_mask", "input_features_mask") if masked else (), mask)
    return {"input_features": features if time_last else features.mT.contiguous()} | masks


def crops(config: Any, rows: Rows) -> Fields:
    """Molmo's: one or two crops of 2 x 2 patches an image, each pooled to a token."""
    counts, size = torch.tensor([1 + kind for kind in _items(rows)]), 3 * find(config, "patch_size") ** 2
    pooling = torch.cat([torch.arange(4 * count).view(-1, 4) for count in counts.tolist()])
    grids = torch.stack([counts, counts**0, 0 * counts, 0 * counts], 1)
    places = torch.zeros(len(pooling), 4, 3, dtype=torch.long)
    fields = {"image_token_pooling": pooling, "image_grids": grids, "image_num_crops": counts}
    return fields | {"pixel_values": torch.randn(len(pooling), 4, size), "image_position_ids": places}


def crops_of_phi(config: Any, rows: Rows) -> Fields:
    """A view of the whole image, and one crop."""
    side = (pixels := _images(config, len(_items(rows)), 2)).shape[-1]
    mask = torch.ones(*pixels.shape[:2], *[side // _patch(config)] * 2)
    return {
        "image_pixel_values": pixels,
        "image_sizes": torch.full((len(pixels), 2), side),
        "image_attention_mask": mask,
    }


def attended(config: Any, rows: Rows) -> Fields:
    """Mllama's: two tiles an image."""
    real = pad_sequence([torch.ones(len(row), dtype=torch.long) for row in rows], batch_first=True)
    pixels = _images(config, *real.shape, 2) * real[..., None, None, None, None]
    return {"pixel_values": pixels, "aspect_ratio_ids": 2 * real, "aspect_ratio_mask": torch.stack([real**0, real], -1)}


def _each(key: str, shape: Callable[[Any], tuple[int, ...]]) -> Layout:
    return lambda config, rows: {key: torch.rand(len(_items(rows)), *shape(config))}


def _patch(config: Any) -> int:
    return find(config, "patch_size")


def _variant(layout: Any, **options: Any) -> Layout:
    return lambda config, rows: layout(config, rows, **options)


def _both(*layouts: Layout) -> Layout:
    return lambda config, rows: {key: value for layout in layouts for key, value in layout(config, rows).items()}


def _words(prefix: str) -> Layout:
    def layout(config: Any, rows: Rows) -> Fields:
        ids = torch.randint(WORDS.start, WORDS.stop, (len(_items(rows)), 5))
        return {f"{prefix}_input_ids": ids, f"{prefix}_attention_mask": torch.ones_like(ids)}

    return layout


def _tiles_mask(config: Any, rows: Rows) -> Fields:
    return {"pixel_attention_mask": pad_sequence([torch.ones(len(row), dtype=torch.bool) for row in rows], True)}


# Each with the argument by which a model's forward shows that it may take it.
LAYOUTS: list[tuple[str, Layout]] = [
    ("image_token_pooling", crops),
    ("image_pixel_values", crops_of_phi),
    ("aspect_ratio_ids", attended),
    ("image_grid_hw", _variant(patches, shape="still")),
    *(("image_grid_thw", _variant(patches, shape=shape)) for shape in ("flat", "still", "square", "merged")),
    ("target_sizes", side_by_side),
    ("image_position_ids", padded_patches),
    ("spatial_shapes", padded_patches),
    ("pixel_attention_mask", by_sample),
    ("pixel_attention_mask", _both(by_sample, _tiles_mask)),
    ("image_attention_mask", by_sample),
    ("high_res_pixel_values", _both(flat, _each("high_res_pixel_values", lambda _: (3, 64, 64)))),
    ("qformer_input_ids", _both(flat, _words("qformer"))),
    ("qformer_input_ids", _both(_each("pixel_values", lambda _: (4, 3, 56, 56)), _words("qformer"))),
    ("protein_input_ids", _words("protein")),
    ("flattened_patches", _each("flattened_patches", lambda _: (6, 770))),
    ("image_patches", _each("pixel_values", lambda config: (4, 3 * _patch(config) ** 2))),
    ("audio_input_ids", _each("pixel_values", lambda config: (2, _patch(config), _patch(config), 3))),
    ("pixel_values", flat),
    ("image_sizes", with_sizes),
    ("image_sizes", tiled),
    ("pixel_values", lambda config, rows: {"pixel_values": _images(config, len(_items(rows)), 1)}),
    ("input_features", spectrograms),
    ("input_features", _variant(spectrograms, time_last=False)),
    ("input_features", _variant(spectrograms, time_last=False, masked=False)),
    ("input_features", _variant(spectrograms, time_last=False, stacked=7)),
    ("input_values", _each("input_values", lambda _: (6400,))),
    ("input_values", _each("input_values", lambda _: (1, 6400))),
]


def _codes(config: Any, batch: Fields) -> Fields:
    codes = torch.randint(config.codebook_vocab_size, (*batch["input_ids"].shape, config.num_codebooks))
    return {"input_ids": torch.cat([batch["input_ids"][..., None], codes], -1)}


def _stream(config: Any, batch: Fields) -> Fields:
    rows, tokens = batch["input_ids"].shape
    return {"input_features": torch.randn(rows, find(config, "num_mel_bins"), tokens * config.audio_length_per_tok)}


# Audio that runs beside the text, token for token.
ADJUSTED = {"kyutai_speech_to_text": _codes, "voxtral_realtime": _stream}


class Batches:
    """Makes a model's batches. ``media`` says what they hold beside text."""

    def __init__(self, model: Any) -> None:
        self._model, self._config = model, model.config
        self._accepted = inspect.signature(model.forward).parameters
        self._layout: Layout | None = None
        self._tokens, self.media, self.errors = [0, 0], "text", []
        for layout in self._layouts():
            self._layout, self._one_each = layout, False
            self.media = (
                "audio" if {"input_features", "input_values"} & layout(self._config, [[0]]).keys() else "images"
            )
            try:
                self._tokens = [self._count_tokens(kind) for kind in (0, 1)]
                self._try_ragged()
                return
            except Exception as error:
                self.errors.append(error)
        self._layout, self._one_each = None, False
        self.media = "audio" if self._config.model_type in ADJUSTED else "text"

    def _try_ragged(self) -> None:
        """Some models take exactly one item in each row."""
        with torch.no_grad():
            try:
                self._model(**self([[0], [], [1, 0], [1, 1]]))
                self._model(**self([[]]))
            except (*_MISFITS, TypeError):
                self._one_each = True
                self._model(**self([[0], [1]]))

    def _layouts(self) -> Iterator[Layout]:
        return (layout for key, layout in LAYOUTS if key in self._accepted)

    def _count_tokens(self, kind: int) -> int:
        """How many tokens an item takes. Most models say so when they get another number."""
        self._tokens = [1, 1]
        try:
            with torch.no_grad():
                self._model(**self([[kind]]))
            return 1
        except _MISFITS as error:
            said = re.search(r"features:? (\d+)", str(error))
            counts = (int(said[1]), max(1, int(said[1]) // WIDTH)) if said else ()
            for self._tokens[kind] in (*counts, 4, 8, 16, 32, 2, 12, 17, 64):
                with suppress(*_MISFITS), torch.no_grad():
                    self._model(**self([[kind]]))
                    return self._tokens[kind]
            raise

    def __call__(self, rows: Rows) -> Fields:
        rows = [row[:1] or [0] for row in rows] if self._one_each else rows
        kind = "audio" if self.media == "audio" else "image"
        token = find(
            self._config,
            f"{kind}_token_id",
            f"{kind}_token_index",
            f"{kind}_patch_id",
            "video_token_index",
            default=VOCABULARY - 1,
        )
        start = find(self._config, f"{kind}_start_token_id", "vision_start_token_id", default=3)
        end, texts = find(self._config, f"{kind}_end_token_id", default=3), []
        for number, row in enumerate(rows):
            spans = [[start, *[token] * self._tokens[item], end] for item in row if self._layout]
            words = torch.randint(WORDS.start, WORDS.stop, (4 + 5 * number,)).tolist()
            texts.append(torch.tensor([1, *(one for span in spans for one in span), *words]))
        ids = pad_sequence(texts, batch_first=True)
        marks = ("mm_token_type_ids", "moe_mm_token_type_ids", "token_type_ids", "image_embeds_position_mask")
        fields = dict.fromkeys(marks, (ids == token).long() * (kind == "image"))
        if most := max(map(len, rows)):  # for layers that attend to the images, the one that each token follows
            seen = ((ids == token).cumsum(1)[..., None] == 1 + torch.arange(most)).long()
            fields |= {"image_attention_mask": seen, "cross_attention_mask": torch.stack([seen, seen], -1)}
        fields |= self._layout(self._config, rows) if self._layout and _items(rows) else {}
        labels = ids.masked_fill((ids < WORDS.start) | (ids >= WORDS.stop), -100)
        batch = {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}
        batch |= {key: value for key, value in fields.items() if key in self._accepted}
        return batch | ADJUSTED.get(self._config.model_type, lambda *_: {})(self._config, batch)
