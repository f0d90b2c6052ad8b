"""The sizes of a batch's samples, read from its keys without running the step."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from optimus_lightning.model.anatomy import Anatomy
from optimus_lightning.model.batches import count_samples, count_tokens, fields_of, split_batch
from optimus_lightning.model.items import Call
from optimus_lightning.plan.mix import Size


def sizes_in(batch: Any, anatomy: Anatomy) -> Iterator[Size]:
    """An encoder that names no ``inputs`` counts as getting one item, as long as the LLM's sequence."""
    encoders = [encoder.items for encoder in anatomy.encoders.values()]
    for sample in split_batch(batch, 1, encoders):
        fields, items, each = fields_of(sample), {}, {}
        mask, tokens = fields.get("attention_mask"), count_tokens(sample, count_samples(sample, encoders))
        tokens = int(mask.count_nonzero()) if isinstance(mask, Tensor) and mask.ndim == 2 else tokens
        for name, encoder in anatomy.encoders.items():
            inputs = {str(key): fields[key] for key in encoder.items.inputs if isinstance(fields.get(key), Tensor)}
            if not encoder.items.inputs:
                items[name], each[name] = 1, float(tokens)
            elif largest := max((tensor.numel() for tensor in inputs.values()), default=0):
                sizes = encoder.items.sizes(Call((), inputs), fields) or [largest]
                items[name], each[name] = len(sizes), sum(sizes) / len(sizes) / encoder.elements_per_token
        yield Size(max(1, tokens), items, each)
