"""How an encoder's items (images, tiles, clips) lie in a batch, in the encoder's call and in its result."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optimus_lightning.model.layout import Encoder
from optimus_lightning.model.packing import Packed, pack
from optimus_lightning.plan.errors import OptimusError

Fields = Mapping[Any, Any]
DROPPED = object()  # a key that a microbatch should not have


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Items:
    """Items along dim 0, as :class:`Encoder` declares them. Recognised families override what differs."""

    independent = False  # True if the result is known to join; otherwise that is checked on the first call
    guessed = False  # True for an unlisted model, whose first batch checks all of this against the real encoder

    def __init__(self, encoder: Encoder) -> None:
        self.inputs = encoder.inputs
        self.counts = encoder.counts

    def samples(self, batch: Fields) -> int | None:
        """The batch's size, if this encoder's keys show it."""
        if self.counts is not None:
            return len(batch[self.counts]) if self.counts in batch else None
        return len(batch[self._present(batch)[0]]) if self._present(batch) else None

    def split(self, batch: Fields, samples: int, bounds: Sequence[tuple[int, int]]) -> list[dict[Any, Any]]:
        """For each range of samples, the values of the keys that do not simply split by sample."""
        keys = self._present(batch)
        if not keys:
            return [{} for _ in bounds]
        if self.counts is not None and self.counts not in batch:
            raise OptimusError(f"Encoder(counts={self.counts!r}) is not among the batch's keys, {list(batch)}.")
        counts = [1] * samples if self.counts is None else torch.as_tensor(batch[self.counts]).tolist()
        if not all(isinstance(count, int) and count >= 0 for count in counts):
            raise OptimusError(f"Encoder(counts={self.counts!r}) must hold a whole number per sample, not {counts}.")
        if len(counts) != samples:
            raise OptimusError(
                f"The batch cannot be split: Encoder(counts={self.counts!r}) has {len(counts)} entries for {samples} "
                "rows. If documents are packed, count the items of each row, or give Layout(split=)."
            )
        starts = [0, *accumulate(counts)]
        for key in keys:
            if len(batch[key]) != starts[-1]:
                source = f"batch[{self.counts!r}] adds up to" if self.counts is not None else "the sample count is"
                raise OptimusError(
                    f"The batch cannot be split: batch[{key!r}] has {len(batch[key])} items, but {source} "
                    f"{starts[-1]}. Name the key with each sample's item count in Encoder(counts=), or give "
                    "Layout(split=)."
                )
        return [{key: batch[key][starts[low] : starts[high]] for key in keys} for low, high in bounds]

    def expected(self, microbatch: Fields) -> bool:
        """Whether the step is likely to call the encoder. If it does so unexpectedly, the first stage encodes."""
        return not self.inputs or any(len(microbatch[key]) for key in self._present(microbatch))

    def withheld(self, microbatch: Fields) -> list[Any]:
        """The keys that only the encoder reads. Integer tensors other than pixels may be needed on every stage."""
        tensors = {key: microbatch[key] for key in self._present(microbatch) if isinstance(microbatch[key], Tensor)}
        return [
            key
            for key, tensor in tensors.items()
            if tensor.numel() and (tensor.is_floating_point() or (tensor.dtype == torch.uint8 and tensor.ndim > 2))
        ]

    def sizes(self, call: Call, microbatch: Fields) -> list[int] | None:
        """The number of input elements of each item in a call, or None if the call cannot be divided."""
        inputs = [microbatch[key] for key in self._present(microbatch)]
        tensors = [tensor for tensor in pack(call).tensors if tensor.ndim]
        if not inputs or not tensors or not all(isinstance(value, Tensor) for value in inputs):
            return None
        # One argument may be computed from the inputs. Any other could have the items' length by coincidence.
        derived = [tensor for tensor in tensors if not any(tensor is value for value in inputs)]
        largest = max(tensors, key=Tensor.numel)
        if any(len(tensor) != len(inputs[0]) for tensor in tensors) or any(t is not largest for t in derived):
            return None
        return [largest[0].numel()] * len(largest)

    def take(self, call: Call, start: int, stop: int) -> Call:
        return pack(call).map(lambda tensor: tensor[start:stop] if tensor.ndim else tensor).unpack()

    def filler(self, pixels: Tensor) -> Tensor | None:
        """What a cut encoder's later chunks may get in place of the pixels, if that is known."""
        return None

    def trim(self, result: Any) -> Any:
        """The part of the encoder's result that the model reads."""
        return result

    def join(self, results: Sequence[Any]) -> Any:
        """The result of one call on all the items, from the results of its pieces."""
        packs = [pack(result) for result in results]
        columns = zip(*(packed.tensors for packed in packs), strict=True)
        return Packed(packs[0].structure, [torch.cat(column) for column in columns]).unpack()

    def _present(self, batch: Fields) -> list[Any]:
        return [key for key in self.inputs if batch.get(key) is not None]
