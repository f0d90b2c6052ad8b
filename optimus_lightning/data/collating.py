"""Lays encoded samples out as a batch: one to a row, or packed."""

from collections.abc import Sequence
from itertools import accumulate
from math import ceil
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from optimus_lightning.data.encoding import Encoded
from optimus_lightning.data.processors import is_gridded
from optimus_lightning.runtime.loss import IGNORED_LABEL

# The processors of models that are known to keep a row's documents apart by their positions.
PACKABLE = ("Idefics3", "SmolVLM", "Llava", "Qwen2VL", "Qwen2_5_VL", "Qwen3VL", "Qwen2Audio")


def padded(samples: Sequence[Encoded], processor: Any) -> dict[str, Any]:
    """The mask comes from the lengths, so it is right where the padding token also ends a turn."""
    batch = {
        key: pad_sequence([sample.tokens[key] for sample in samples], True, _padding(key, processor))
        for key in samples[0].tokens
    }
    batch["attention_mask"] = pad_sequence([torch.ones(sample.length, dtype=torch.long) for sample in samples], True)
    return batch | _media([[sample] for sample in samples])


def packed(samples: Sequence[Encoded], processor: Any, max_length: int) -> dict[str, Any]:
    """What is left of a row becomes a document without labels."""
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
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    for count in range(ceil(sum(lengths) / limit), len(lengths)):
        rows: list[list[int]] = [[] for _ in range(count)]
        used = [0] * count
        for index in order:
            emptiest = used.index(min(used))
            rows[emptiest].append(index)
            used[emptiest] += lengths[index]
        if max(used) <= limit:
            return rows
    return [[index] for index in order]


def _padding(key: str, processor: Any) -> int:
    tokenizer = processor.tokenizer
    token = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    return {"input_ids": token, "labels": IGNORED_LABEL}.get(key, 0)


def _positions(document: Encoded, processor: Any) -> Tensor:
    """Qwen-VL takes the text's positions, and then each token's time, row and column."""
    plain = torch.arange(document.length)
    if not is_gridded(processor):
        return plain
    axes, end = plain.repeat(3, 1), 0
    places, merge = (
        plain[document.tokens["input_ids"] == processor.image_token_id],
        processor.image_processor.merge_size,
    )
    for item in document.media:
        rows, columns = (item["image_grid_thw"][0, 1:] // merge).tolist()
        cells, start = torch.arange(rows * columns), int(places[end])
        axes[:, start : start + len(cells)] = axes[0, start] + torch.stack(
            [0 * cells, cells // columns, cells % columns]
        )
        axes[:, start + len(cells) :] -= len(cells) - max(rows, columns)
        end += len(cells)
    return torch.cat([plain[None], axes])


def _media(rows: Sequence[Sequence[Encoded]]) -> dict[str, Tensor]:
    """Items follow each other along the first dimension, except that Idefics3 has an entry for each row."""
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
    """Joined along the first dimension, and padded with zeros along the others."""
    sizes = [max(each) for each in zip(*(value.shape[1:] for value in values), strict=True)]
    result = values[0].new_zeros(sum(map(len, values)), *sizes)
    for part, value in zip(result.split([len(value) for value in values]), values, strict=True):
        part[tuple(map(slice, value.shape))] = value
    return result
