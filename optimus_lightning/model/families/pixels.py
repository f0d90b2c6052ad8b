"""The three ways in which Hugging Face processors lay out pixels."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from optimus_lightning.model.documents import MARKERS
from optimus_lightning.model.families.media import Bounds, Media
from optimus_lightning.model.items import Call, Fields, Items
from optimus_lightning.model.placeholders import tensors_in
from optimus_lightning.plan.errors import OptimusError

PIXELS = "pixel_values"


class Pixels(Media):
    """``keys`` also name the arguments of ``get_image_features``, in order."""

    noun = "image"

    def expected(self, microbatch: Fields) -> bool:
        if microbatch.get("pixel_values_videos") is not None:
            raise OptimusError("The batch has pixel_values_videos, but video is not supported. Pass frames as images.")
        return super().expected(microbatch)

    def sizes(self, call: Call, microbatch: Fields) -> list[int] | None:
        named = self._named(call)
        # Models pass the text's document boundaries on to the tower, to which they mean nothing.
        others = [value for key, value in named.items() if key not in (*self.keys, *MARKERS)]
        if len(call.args) > len(self.keys) or any(tensor.ndim for tensor in tensors_in(others)):
            return None
        return self._sizes(named)

    def take(self, call: Call, start: int, stop: int) -> Call:
        named = self._named(call)
        return Call((), named | self._take(named, start, stop))

    def trim(self, result: Any) -> Any:
        if not isinstance(result, Mapping):
            return result
        return type(result)(**{key: result[key] for key in ("pooler_output", "deepstack_features") if key in result})

    def join(self, results: Sequence[Any]) -> Any:
        first = results[0]
        if isinstance(first, Tensor):
            return torch.cat(list(results))
        if isinstance(first, Mapping):
            joined = {key: self.join([r[key] for r in results]) for key in first if key != "deepstack_features"}
            if "deepstack_features" in first:
                levels = zip(*(result["deepstack_features"] for result in results), strict=True)
                joined["deepstack_features"] = [self.join(level) for level in levels]
            return type(first)(**joined)
        return type(first)(image for result in results for image in result)

    def _sizes(self, named: Fields) -> list[int] | None:
        raise NotImplementedError


class ByImage(Pixels):
    """``[images, channels, height, width]``: LLaVA and Gemma 3."""

    keys = (PIXELS,)

    def __init__(self, base: Any) -> None:
        super().__init__(base)
        self.inputs = (PIXELS, "image_sizes")

    def _tokens(self, batch: Fields, total: int) -> list[int]:
        if batch.get("image_sizes") is not None:
            return (torch.as_tensor(batch["image_sizes"]) // self.config.vision_config.patch_size).prod(-1).tolist()
        return [total // max(1, len(batch[PIXELS]))] * len(batch[PIXELS])

    def _sizes(self, named: Fields) -> list[int] | None:
        pixels = named[PIXELS]
        return None if named.get("image_sizes") is not None else [pixels.shape[1:].numel()] * len(pixels)


class ByPatch(Pixels):
    """``[patches, values]``, with each image's grid beside it: Qwen-VL."""

    keys = (PIXELS, "image_grid_thw")

    def _patches(self, named: Fields) -> list[int]:
        if named.get("image_grid_thw") is None:
            raise OptimusError("The batch has pixel_values but no image_grid_thw. Pass on all the processor's outputs.")
        return named["image_grid_thw"].prod(dim=-1).tolist()

    def _tokens(self, batch: Fields, total: int) -> list[int]:
        return [patches // self.config.vision_config.spatial_merge_size**2 for patches in self._patches(batch)]

    def _sizes(self, named: Fields) -> list[int]:
        return [patches * named[PIXELS].shape[1] for patches in self._patches(named)]

    def _take(self, named: Fields, start: int, stop: int) -> dict[str, Any]:
        ends = [0, *accumulate(self._patches(named))]
        return {PIXELS: named[PIXELS][ends[start] : ends[stop]], "image_grid_thw": named["image_grid_thw"][start:stop]}


class BySample(Pixels):
    """``[samples, images, channels, height, width]``, padded with all-zero images: Idefics3 and SmolVLM."""

    keys = (PIXELS, "pixel_attention_mask")

    def split(self, batch: Fields, samples: int, bounds: Bounds) -> list[dict[Any, Any]]:
        return super().split({**batch, **self._by_row(batch, samples)}, samples, bounds)

    def withheld(self, microbatch: Fields) -> list[Any]:
        return self._present(microbatch)

    def join(self, results: Sequence[Any]) -> Any:
        return Items.join(self, results)  # every piece has an entry for every sample

    def filler(self, pixels: Tensor) -> Tensor | None:
        """The model drops the images that are all zero, so those stay zero."""
        if pixels.ndim != 5 or not pixels.is_floating_point():
            return None
        return torch.where(self._real({PIXELS: pixels}), torch.nan, 0.0).to(pixels.dtype)[..., None, None, None]

    def _real(self, named: Fields) -> Tensor:
        return named[PIXELS].flatten(2).ne(0).any(dim=2)

    def _tokens(self, batch: Fields, total: int) -> list[int]:
        images = int(self._real(batch).sum())
        return [total // max(1, images)] * images

    def _by_row(self, batch: Fields, samples: int) -> dict[str, Tensor]:
        """The model takes images in order, whichever entry they are in. A packed batch has one for each document."""
        marked = "input_ids" in batch and getattr(self.config, "image_token_id", None) is not None
        if batch.get(PIXELS) is None or (len(batch[PIXELS]) == samples and not marked):
            return {}
        counts = [stop - start for start, stop in super()._item_bounds(batch, list(pairwise(range(samples + 1))))]
        real = self._real(batch)
        if real.sum(dim=1).tolist() == counts:
            return {}
        return {key: pad_sequence(list(batch[key][real].split(counts)), True) for key in self._present(batch)}

    def _item_bounds(self, batch: Fields, bounds: Bounds) -> Bounds:
        """Ranges of samples stand for their images here. One without any becomes empty."""
        has_images = self._real(batch).any(dim=1).tolist()
        return [(low, high if any(has_images[low:high]) else low) for low, high in bounds]

    def _select(self, batch: Fields, start: int, stop: int) -> dict[str, Any]:
        rows = {key: batch[key][start:stop] for key in self._present(batch)}
        width = int(self._real(rows).any(dim=0).nonzero().max()) + 1
        return {key: value[:, :width].contiguous() for key, value in rows.items()}

    def _sizes(self, named: Fields) -> list[int]:
        return [named[PIXELS].shape[2:].numel()] * int(self._real(named).sum())

    def _take(self, named: Fields, start: int, stop: int) -> dict[str, Any]:
        rows, columns = self._real(named).nonzero()[start:stop].unbind(dim=1)
        slots = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows.contiguous(), rows.contiguous())
        taken = {}
        for key in self._present(named):
            value = named[key]
            taken[key] = value.new_zeros(len(value), int(slots.max()) + 1, *value.shape[2:])
            taken[key][rows, slots] = value[rows, columns]
        return taken
