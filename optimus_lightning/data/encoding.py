"""Turns one sample into the model's inputs, within a length limit."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optimus_lightning.data.media import load_audio, load_image
from optimus_lightning.data.sample import Sample
from optimus_lightning.data.sizes import naming
from optimus_lightning.data.templates import Template
from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.runtime.loss import IGNORED_LABEL

_TYPES = ("token_type_ids", "mm_token_type_ids")


class Encoded(NamedTuple):
    """A sample as the model takes it.

    Attributes:
        tokens: ``input_ids``, ``labels`` and any token types, each in one dimension.
        media: The processor's other outputs for each item, in order.
        cut: Whether the sample was too long, and so lost its end or that of a clip.
    """

    tokens: dict[str, Tensor]
    media: list[dict[str, Tensor]]
    cut: bool = False

    @property
    def length(self) -> int:
        return len(self.tokens["input_ids"])


class SampleEncoder:
    """The processor gets one item at a time, so an item's tokens and its features are kept or dropped together."""

    def __init__(self, processor: Any, template: Template, max_length: int | None) -> None:
        self._processor, self._template, self._max_length = processor, template, max_length or float("inf")
        self._types = [key for key in processor(text="a", return_tensors="pt") if key in _TYPES]

    def __call__(self, sample: Sample) -> Encoded:
        """It ends with its last supervised token that fits, and is empty if none does."""
        with naming(sample):
            sources = {"image": iter(sample.images), "audio": iter(sample.audios)}
            columns: dict[str, list[int]] = {key: [] for key in ("input_ids", "labels", *self._types)}
            media: list[dict[str, Tensor]] = []
            length, items, cut = 0, 0, False
            for token, learnt in zip(*self._template.tokenise(sample), strict=True):
                new = {"input_ids": [token], "labels": [token if learnt and columns["labels"] else IGNORED_LABEL]}
                if kind := self._template.kind_of(token):
                    new, features, clipped = self._item(kind, sources[kind])
                    media.append(features)
                    cut |= clipped
                if len(columns["input_ids"]) + len(new["input_ids"]) > self._max_length:
                    cut = True
                    break
                for key, column in columns.items():
                    column += new.get(key) or [IGNORED_LABEL if key == "labels" else 0] * len(new["input_ids"])
                if columns["labels"][-1] != IGNORED_LABEL:
                    length, items = len(columns["labels"]), len(media)
        tokens = {key: torch.tensor(column[:length], dtype=torch.long) for key, column in columns.items()}
        return Encoded(tokens, media[:items], cut)

    def blank(self) -> Encoded:
        """Two tokens that teach nothing, for a rank that has no sample in a step."""
        values = {"input_ids": self._processor.tokenizer.eos_token_id, "labels": IGNORED_LABEL}
        return Encoded({key: torch.full((2,), values.get(key, 0)) for key in (*values, *self._types)}, [])

    def _item(self, kind: str, sources: Iterator[Any]) -> tuple[dict[str, list[int]], dict[str, Tensor], bool]:
        """Its tokens, its features, and whether it is a clip that outlasts the encoder's window."""
        inputs: dict[str, Any]
        if kind == "image":
            inputs, clipped = {"images": [load_image(next(sources))]}, False
        else:
            extractor = self._processor.feature_extractor
            clip = load_audio(next(sources), extractor.sampling_rate)
            inputs = {"audio": [clip], "sampling_rate": extractor.sampling_rate}
            clipped = len(clip) > getattr(extractor, "n_samples", len(clip))
        text = self._template.placeholders[kind]
        features = dict(self._processor(text=text, add_special_tokens=False, return_tensors="pt", **inputs))
        features.pop("attention_mask", None)
        if "pixel_attention_mask" in features:  # As int64, it is two thirds the size of the pixels.
            features["pixel_attention_mask"] = features["pixel_attention_mask"].bool()
        tokens = {key: features.pop(key)[0].tolist() for key in ("input_ids", *_TYPES) if key in features}
        if kind == "audio" and len(tokens["input_ids"]) < 2:  # Qwen2-Audio takes a lone token for a placeholder.
            raise OptimusError("One of its clips is too short for the model.")
        return tokens, features, clipped
