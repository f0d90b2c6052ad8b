"""Splits a loader's batch into microbatches, and weighs them."""

import copy
import dataclasses
import math
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from optimus_lightning.model.documents import split_documents
from optimus_lightning.model.items import DROPPED, Fields, Items
from optimus_lightning.plan.errors import OptimusError

LossWeight = str | Callable[[Any], float | Tensor]
_TOKEN_KEYS = ("input_ids", "labels", "attention_mask")
IGNORED_LABEL = -100


class _TextOnly(dict[Any, Any]):
    """A microbatch that lost its batch's pixel keys. A step that asks for them by name gets None."""

    dropped: frozenset[Any] = frozenset()

    def __missing__(self, key: Any) -> None:
        if key not in self.dropped:
            raise KeyError(key)


def fields_of(batch: Any) -> Fields:
    """A container's entries, by key, field name or index."""
    if isinstance(batch, Mapping):
        return batch
    if dataclasses.is_dataclass(batch):
        return {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    if isinstance(batch, tuple | list):
        return dict(zip(getattr(batch, "_fields", range(len(batch))), batch, strict=True))
    return {}


def replace(batch: Any, changes: Fields) -> Any:
    """A copy of a container with some entries changed or dropped."""
    if not changes:
        return batch
    values = {key: value for key, value in {**fields_of(batch), **changes}.items() if value is not DROPPED}
    if isinstance(batch, tuple | list):
        return type(batch)(*values.values()) if hasattr(batch, "_fields") else type(batch)(values.values())
    dropped = frozenset(changes.keys() - values.keys())
    if dropped and (type(batch) is dict or isinstance(batch, UserDict)):
        text_only = _TextOnly(values)
        text_only.dropped = dropped
        if not isinstance(batch, UserDict):
            return text_only
        result = copy.copy(batch)
        result.data = text_only
        return result
    if isinstance(batch, Mapping) and not isinstance(batch, dict | UserDict):
        return values
    other = copy.copy(batch)
    for key in changes:
        if not isinstance(other, dict | UserDict):
            object.__setattr__(other, key, values.get(key))
        elif key in dropped:
            del other[key]
        else:
            other[key] = values[key]
    return other


def count_samples(batch: Any, encoders: Iterable[Items]) -> int:
    fields, encoders = fields_of(batch), list(encoders)
    if isinstance(fields.get("input_ids"), Tensor) and fields["input_ids"].ndim == 1:
        return 1  # documents that are packed without a batch dimension
    for key in _TOKEN_KEYS:
        if isinstance(fields.get(key), Tensor) and fields[key].ndim:
            return len(fields[key])
    for items in encoders:
        if (samples := items.samples(fields)) is not None:
            return samples
    by_item = {key for items in encoders for key in items.inputs}
    first = _first_array({key: value for key, value in fields.items() if key not in by_item} or batch)
    if first is None:
        raise OptimusError(f"The batch, a {type(batch).__name__}, holds no tensor to count its samples by.")
    return len(first)


def _first_array(value: Any) -> Tensor | np.ndarray | None:
    if isinstance(value, Tensor | np.ndarray):
        return value if value.ndim else None
    return next((found for part in fields_of(value).values() if (found := _first_array(part)) is not None), None)


def count_tokens(microbatch: Any, samples: int) -> int:
    """Positions, padding included. It only steers the schedule, so a guess will do."""
    fields = fields_of(microbatch)
    return next((fields[key].numel() for key in _TOKEN_KEYS if isinstance(fields.get(key), Tensor)), samples)


def split_batch(batch: Any, size: int, encoders: Sequence[Items]) -> list[Any]:
    samples = count_samples(batch, encoders)
    if samples <= size:
        return [batch]
    bounds = [(low, min(low + size, samples)) for low in range(0, samples, size)]
    fields = fields_of(batch)
    if not fields:
        return [_rows(batch, samples, low, high, "batch") for low, high in bounds]
    by_encoder = [items.split(fields, samples, bounds) for items in encoders]
    taken = {key for parts in by_encoder for key in parts[0]}
    by_document = split_documents({key: value for key, value in fields.items() if key not in taken}, samples, bounds)
    microbatches = []
    for index, (low, high) in enumerate(bounds):
        changes = {key: value for parts in by_encoder for key, value in parts[index].items()}
        changes |= {key: values[index] for key, values in by_document.items()}
        for key, value in fields.items():
            if key not in changes:
                changes[key] = _rows(value, samples, low, high, f"batch[{key!r}]")
        microbatches.append(replace(batch, changes))
    return microbatches


def _rows(value: Any, samples: int, low: int, high: int, path: str) -> Any:
    if isinstance(value, Tensor | np.ndarray):
        if value.ndim and len(value) != samples:
            raise _unsplittable(f"{path} has shape {tuple(value.shape)}", samples)
        return value[low:high] if value.ndim else value
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        columns = all(isinstance(part, Tensor) and part.shape[:1] == (samples,) for part in value)
        if columns and len(value) == samples:
            raise _unsplittable(f"{path} could be one tensor per sample, or {samples} tensors of all samples", samples)
        if len(value) == samples:
            return value[low:high]
        if not all(isinstance(part, Tensor) or fields_of(part) for part in value):
            raise _unsplittable(f"{path} has {len(value)} entries", samples)
    parts = fields_of(value).items()
    return replace(value, {key: _rows(part, samples, low, high, f"{path}[{key!r}]") for key, part in parts})


def _unsplittable(cause: str, samples: int) -> OptimusError:
    return OptimusError(
        f"The batch of {samples} samples cannot be split into microbatches: {cause}. If it holds an encoder's items, "
        "name it in Encoder(inputs=, counts=). Otherwise give Layout(split=), or set microbatch_size= to the batch's."
    )


def weigh(microbatch: Any, samples: int, loss_weight: LossWeight, shifted: bool, masked: bool = False) -> float:
    """The microbatch's weight in the step's mean loss.

    ``shifted`` models predict labels from the second on, and ``masked`` ones skip those of padding.
    """
    if callable(loss_weight):
        weight = float(loss_weight(microbatch))
        if not math.isfinite(weight) or weight < 0:
            raise OptimusError(f"loss_weight= returned {weight} for a microbatch. It must be finite and not negative.")
        return weight
    if loss_weight == "samples":
        return samples
    fields = fields_of(microbatch)
    if shifted and isinstance(fields.get("shift_labels"), Tensor):
        return float((fields["shift_labels"] != IGNORED_LABEL).sum())
    labels = fields.get("labels")
    if not isinstance(labels, Tensor):
        raise OptimusError(
            f"The batch has no 'labels' tensor to count supervised tokens in (its keys are {list(fields)}). Pass "
            "loss_weight='samples', or a function that returns how many terms a microbatch's loss averages."
        )
    if masked and isinstance(fields.get("attention_mask"), Tensor) and fields["attention_mask"].shape == labels.shape:
        labels = labels.masked_fill(fields["attention_mask"] == 0, IGNORED_LABEL)
    shifted = shifted and labels.ndim > 1 and labels.shape[-1] > 1  # one label a sample is a class, not a sequence
    return float(((labels[..., 1:] if shifted else labels) != IGNORED_LABEL).sum())
