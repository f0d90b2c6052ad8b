"""What the families' images and clips share: tokens stand for them in ``input_ids``, in the order of the batch."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from torch import Tensor

from optimus_lightning.model.documents import unsplittable
from optimus_lightning.model.items import DROPPED, Call, Fields, Items
from optimus_lightning.model.layout import Encoder
from optimus_lightning.model.placeholders import tensors_in
from optimus_lightning.plan.errors import OptimusError

Bounds = Sequence[tuple[int, int]]


class Media(Items):
    """``keys`` name batch entries, the first of which holds the media. ``noun`` is also their token's name."""

    independent = True
    keys: tuple[str, ...]
    noun: str

    def __init__(self, base: Any) -> None:
        super().__init__(Encoder(module=self.noun, inputs=self.keys))
        self.config = base.config

    def samples(self, batch: Fields) -> int | None:
        return None

    def split(self, batch: Fields, samples: int, bounds: Bounds) -> list[dict[Any, Any]]:
        parts: list[dict[Any, Any]] = [{} for _ in bounds]
        if batch.get(self.keys[0]) is not None:
            for part, (start, stop) in zip(parts, self._item_bounds(batch, bounds), strict=True):
                keys = self._present(batch)
                part.update(self._select(batch, start, stop) if stop > start else dict.fromkeys(keys, DROPPED))
        positions = batch.get("position_ids")
        if isinstance(positions, Tensor):
            self._check_flash_attention(batch, positions, bounds)
            if positions.ndim == 3 and positions.shape[1] in (1, samples):  # M-RoPE puts its axes first
                for part, (low, high) in zip(parts, bounds, strict=True):
                    part["position_ids"] = positions[:, low:high] if positions.shape[1] > 1 else positions
        return parts

    def _check_flash_attention(self, batch: Fields, positions: Tensor, bounds: Bounds) -> None:
        """It looks for documents in position_ids only if it gets one row, without padding or boundaries."""
        attention, mask = self.config.get_text_config()._attn_implementation, batch.get("attention_mask")
        if "flash" not in str(attention) or batch.get("cu_seq_lens_q") is not None:
            return
        if positions.ndim == 3 and len(positions) == 4:  # Qwen-VL's text positions come before M-RoPE's three
            positions = positions[0]
        if positions.ndim != 2:
            return
        packed = (positions.diff() != 1).any(dim=1).expand(bounds[-1][1])
        if isinstance(mask, Tensor) and mask.ndim == 2:
            packed = packed & mask.all(dim=1)
        if packed[[low for low, high in bounds if high - low == 1]].any():
            raise unsplittable(
                f"{attention} keeps the documents of position_ids apart in a microbatch of one row, but not in the "
                "whole batch",
                "Add cu_seq_lens_q, cu_seq_lens_k, max_length_q and max_length_k, pack each batch into one row",
            )

    def expected(self, microbatch: Fields) -> bool:
        # The step may rename its keys, so any tensor that could be media counts.
        values = [value for key, value in microbatch.items() if key != "attention_mask"]
        floats = (tensor.is_floating_point() and tensor.ndim > 1 for tensor in tensors_in(values))
        return "input_ids" not in microbatch or microbatch.get(self.keys[0]) is not None or any(floats)

    def filler(self, pixels: Tensor) -> Tensor | None:
        return pixels.new_full((), float("nan")) if pixels.is_floating_point() else None

    def _named(self, call: Call) -> dict[str, Any]:
        return dict(zip(self.keys, call.args, strict=False)) | call.kwargs

    def _marks(self, batch: Fields) -> list[int]:
        """The number of each sample's tokens that stand for media."""
        token = getattr(self.config, f"{self.noun}_token_id", None)
        if token is None or not isinstance(batch.get("input_ids"), Tensor):
            missing = f"config.{self.noun}_token_id" if token is None else "input_ids"
            raise OptimusError(f"The batch has {self.keys[0]} but no {missing} to split them by. Give Layout(split=).")
        return (batch["input_ids"] == token).sum(dim=1).tolist()

    def _item_bounds(self, batch: Fields, bounds: Bounds) -> Bounds:
        """The items of each range of samples, found by matching the samples' media tokens to the items'."""
        per_sample = self._marks(batch)
        per_item = self._tokens(batch, sum(per_sample))
        sample_ends, item_ends = [0, *accumulate(per_sample)], [0, *accumulate(per_item)]
        if sample_ends[-1] != item_ends[-1] or not set(sample_ends) <= set(item_ends) or not all(per_item):
            raise OptimusError(
                f"The batch cannot be split: its samples have {per_sample} {self.noun} tokens, which do not add up to "
                f"its {len(per_item)} {self.noun} items. Check that truncation cuts no item's tokens, or give "
                "Layout(split=)."
            )
        return [(bisect_left(item_ends, sample_ends[i]), bisect_left(item_ends, sample_ends[j])) for i, j in bounds]

    def _select(self, batch: Fields, start: int, stop: int) -> dict[str, Any]:
        return self._take(batch, start, stop)

    def _take(self, named: Fields, start: int, stop: int) -> dict[str, Any]:
        return {key: named[key][start:stop] for key in self._present(named)}

    def _tokens(self, batch: Fields, total: int) -> list[int]:
        """The number of tokens that stand for each item, of which the batch has ``total``."""
        raise NotImplementedError
