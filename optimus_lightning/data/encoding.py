"""Turns one sample into the model's inputs, within a length limit, and lays those out as a batch, padded or packed."""

import heapq
from collections.abc import Sequence
from itertools import accumulate
from math import ceil, inf
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from optimus_lightning.data.boxes import with_boxes
from optimus_lightning.data.faults import naming
from optimus_lightning.data.media import load_audio, load_image
from optimus_lightning.data.processors import is_gridded, padded_size
from optimus_lightning.data.sample import Sample
from optimus_lightning.data.sizes import Sizer
from optimus_lightning.data.video import load_video, video_metadata
from optimus_lightning.errors import OptimusError
from optimus_lightning.runtime.loss import IGNORED_LABEL

# The processors of models that are known to keep a row's documents apart by their positions.
PACKABLE = ("Idefics3", "SmolVLM", "Llava", "Qwen2VL", "Qwen2_5_VL", "Qwen3VL", "Qwen2Audio")
_TYPES = ("token_type_ids", "mm_token_type_ids")
_AS_GIVEN = {"do_sample_frames": False, "input_data_format": "channels_first"}  # for a video's frames


class Encoded(NamedTuple):
    """A sample as the model takes it.

    Attributes:
        tokens: ``input_ids``, ``labels`` and any token types, each in one dimension.
        media: The processor's other outputs for each item, in order.
        cut: Whether the sample was too long, or had a clip that was, and so lost its end.
    """

    tokens: dict[str, Tensor]
    media: list[dict[str, Tensor]]
    cut: bool = False

    @property
    def length(self) -> int:
        return len(self.tokens["input_ids"])


class SampleEncoder:
    """Encodes samples. Items are processed singly, so their tokens and features are kept or dropped together."""

    def __init__(self, sizer: Sizer) -> None:
        self.sizer, self._processor, self._settings = sizer, (processor := sizer.processor), sizer.settings
        self._types = [key for key in processor(text="a", return_tensors="pt") if key in _TYPES]

    def __call__(self, sample: Sample) -> Encoded:
        """The sample up to its last supervised token that fits, or an empty one if it is to be left out."""
        with naming(sample.origin, ValueError):
            found = self.sizer.template.tokenise(with_boxes(sample, self._processor, self._settings.boxes))
            sources, places = {kind: iter(media) for kind, media in sample.media.items()}, iter(found.items)
            columns: dict[str, list[int]] = {key: [] for key in ("input_ids", "labels", *self._types)}
            media: list[dict[str, Tensor]] = []
            length, items, cut = 0, 0, False
            for token, learnt in zip(found.ids, found.supervised, strict=True):
                new = {"input_ids": [token], "labels": [token if learnt and columns["labels"] else IGNORED_LABEL]}
                if token in self.sizer.template.placeholders:
                    kind, text = next(places)
                    new, features, cut = self._item(kind, text, next(sources[kind]))
                    media.append(features)
                if cut := cut or len(columns["input_ids"]) + len(new["input_ids"]) > (self._settings.max_length or inf):
                    break
                for key, column in columns.items():
                    column += new.get(key) or [IGNORED_LABEL if key == "labels" else 0] * len(new["input_ids"])
                if columns["labels"][-1] != IGNORED_LABEL:
                    length, items = len(columns["labels"]), len(media)
        if cut and self._settings.too_long == "skip":
            length = 0
        tokens = {key: torch.tensor(column[:length], dtype=torch.long) for key, column in columns.items()}
        return Encoded(tokens, media[:items], cut)

    def blank(self) -> Encoded:
        """Two tokens that teach nothing, for a rank that has no sample in a step."""
        values = {"input_ids": self._processor.tokenizer.eos_token_id, "labels": IGNORED_LABEL}
        return Encoded({key: torch.full((2,), values.get(key, 0)) for key in (*values, *self._types)}, [])

    def _item(self, kind: str, text: str, source: Any) -> tuple[dict[str, list[int]], dict[str, Tensor], bool]:
        """An item's tokens and features, and whether it is a clip that outlasts the audio encoder's window."""
        inputs: dict[str, Any]
        clipped, sampling = False, (self._settings.video_fps, self._settings.video_frames)
        if kind == "image":
            image = load_image(source)
            inputs = {"images": [Image.new("RGB", padded_size(self._processor, image.size), "white")]}
            inputs["images"][0].paste(image)
        elif kind == "audio":
            clip = load_audio(source, rate := self._processor.feature_extractor.sampling_rate)
            inputs, clipped = {"audio": [clip], "sampling_rate": rate}, self.sizer.outlasts(len(clip) / rate)
        elif self._settings.packing and is_gridded(self._processor):
            raise OptimusError("This model's videos cannot be packed. Set data.packing=false.")
        else:
            frames = np.array(load_video(source, *sampling)).transpose(0, 3, 1, 2)
            inputs = {"videos": [frames], "video_metadata": [video_metadata(source, *sampling)], **_AS_GIVEN}
        features = dict(self._processor(text=text, add_special_tokens=False, return_tensors="pt", **inputs))
        features.pop("attention_mask", None)
        if "pixel_attention_mask" in features:  # As int64, it is two thirds the size of the pixels.
            features["pixel_attention_mask"] = features["pixel_attention_mask"].bool()
        tokens = {key: features.pop(key)[0].tolist() for key in ("input_ids", *_TYPES) if key in features}
        if kind == "audio" and len(tokens["input_ids"]) < 2:  # Qwen2-Audio takes a lone token for a placeholder.
            raise OptimusError("One of its clips is too short for the model.")
        return tokens, features, clipped


def prompt_of(sample: Encoded) -> tuple[Encoded, Tensor]:
    """The sample up to its last answer, and that answer's tokens."""
    start = int((sample.tokens["labels"] == IGNORED_LABEL).nonzero()[-1]) + 1
    prompt = {key: values[:start] for key, values in sample.tokens.items()}
    return Encoded(prompt, sample.media), sample.tokens["input_ids"][start:]


def padded(samples: Sequence[Encoded], processor: Any) -> dict[str, Any]:
    """A batch with a row for each sample. The mask comes from lengths, as the padding token may also end a turn."""
    rows = {key: [sample.tokens[key] for sample in samples] for key in samples[0].tokens}
    batch = {key: pad_sequence(values, True, _padding(key, processor)) for key, values in rows.items()}
    batch["attention_mask"] = pad_sequence([torch.ones(sample.length, dtype=torch.long) for sample in samples], True)
    return batch | _media([[sample] for sample in samples])


def packed(samples: Sequence[Encoded], processor: Any, max_length: int) -> dict[str, Any]:
    """A batch whose samples share rows. What is left of a row becomes a document without labels."""
    rows = [[samples[index] for index in row] for row in fill_rows([sample.length for sample in samples], max_length)]
    width = max(sum(sample.length for sample in row) for row in rows)
    for row in rows:
        if rest := width - sum(sample.length for sample in row):
            row.append(Encoded({key: torch.full((rest,), _padding(key, processor)) for key in row[0].tokens}, []))
    documents = [sample for row in rows for sample in row]
    batch = {key: torch.cat([one.tokens[key] for one in documents]).view(-1, width) for key in samples[0].tokens}
    positions = torch.cat([_positions(document, processor) for document in documents], dim=-1)
    lengths = [document.length for document in documents]
    for side in "qk":  # for FlashAttention
        batch[f"cu_seq_lens_{side}"] = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    # With a cache, Transformers does not look for documents in position_ids.
    options = {"max_length_q": max(lengths), "max_length_k": max(lengths), "use_cache": False}
    return batch | {"position_ids": positions.unflatten(-1, (-1, width))} | _media(rows) | options


def fill_rows(lengths: Sequence[int], limit: int) -> list[list[int]]:
    """The samples of each row. The rows are few and about equally long, as the shorter ones are padded."""
    for count in range(ceil(sum(lengths) / limit), len(lengths)):
        rows = even_out(lengths, [len(lengths)] * count)
        if max(sum(lengths[index] for index in row) for row in rows) <= limit:
            return rows
    return even_out(lengths, [1] * len(lengths))


def even_out(costs: Sequence[float], rooms: Sequence[int]) -> list[list[int]]:
    """Deal the indices, the costliest first, each to the least loaded group that has room for one more."""
    groups, loads = [list[int]() for _ in rooms], [(0.0, group) for group, room in enumerate(rooms) if room]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, group = heapq.heappop(loads)
        groups[group].append(index)
        if len(groups[group]) < rooms[group]:
            heapq.heappush(loads, (load + costs[index], group))
    return groups


def _padding(key: str, processor: Any) -> int:
    tokenizer = processor.tokenizer
    token = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    return {"input_ids": token, "labels": IGNORED_LABEL}.get(key, 0)


def _positions(document: Encoded, processor: Any) -> Tensor:
    """A document's position ids. Qwen-VL takes the text's positions, and then each token's time, row and column."""
    plain = torch.arange(document.length)
    if not is_gridded(processor):
        return plain
    axes, end = plain.repeat(3, 1), 0
    places = plain[document.tokens["input_ids"] == processor.image_token_id]
    merge = processor.image_processor.merge_size
    for item in document.media:
        rows, columns = (item["image_grid_thw"][0, 1:] // merge).tolist()
        cells, start = torch.arange(rows * columns), int(places[end])
        offsets = torch.stack([0 * cells, cells // columns, cells % columns])
        axes[:, start : start + len(cells)] = axes[0, start] + offsets
        axes[:, start + len(cells) :] -= len(cells) - max(rows, columns)
        end += len(cells)
    return torch.cat([plain[None], axes])


def _media(rows: Sequence[Sequence[Encoded]]) -> dict[str, Tensor]:
    """The batch's media tensors: items along the first dimension, or for Idefics3 an entry for each row."""
    by_row = [[item for sample in row for item in sample.media] for row in rows]
    items = [item for row in by_row for item in row]
    batch = {}
    for key in dict.fromkeys(key for item in items for key in item):
        values = [item[key] for item in items if key in item]
        if "pixel_attention_mask" in items[0]:
            tiles = [torch.cat([values[0][0, :0], *(item[key][0] for item in row)]) for row in by_row]
            batch[key] = pad_sequence(tiles, batch_first=True)
        else:
            batch[key] = _stacked(values)
    return batch


def _stacked(values: Sequence[Tensor]) -> Tensor:
    """The tensors joined along the first dimension, and padded with zeros along the others."""
    sizes = [max(each) for each in zip(*(value.shape[1:] for value in values), strict=True)]
    result = values[0].new_zeros(sum(map(len, values)), *sizes)
    for part, value in zip(result.split([len(value) for value in values]), values, strict=True):
        part[tuple(map(slice, value.shape))] = value
    return result
