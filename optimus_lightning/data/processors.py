"""Loads a model's own processor, and limits the size of its images and videos."""

import copy
import os
import warnings
from contextlib import AbstractContextManager
from math import isqrt
from typing import Any

from optimus_lightning.data.faults import naming
from optimus_lightning.data.sources import digest
from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.plan import check_count

IMAGE_SIZE = 512
_NARROWEST = 200  # Qwen-VL refuses an image whose sides differ by a larger factor.


def load_processor(name: str | os.PathLike[str], image_size: int | None = IMAGE_SIZE) -> Any:
    """The processor of a Hub name or folder. Images are scaled down to about ``image_size`` pixels a side.

    With None, it keeps its own settings.
    """
    import transformers

    if image_size is not None:
        check_count("image_size", image_size)
    with loading("processor", name):
        processor = transformers.AutoProcessor.from_pretrained(os.fspath(name))
    if not isinstance(processor, transformers.ProcessorMixin):
        raise OptimusError(f"{name} has no processor for images or audio. Name a multimodal model.")
    if image_size is not None and hasattr(processor, "image_processor"):
        _limit_images(processor, image_size)
    return processor


def loading(what: str, name: object) -> AbstractContextManager[None]:
    return naming(f"Cannot load the {what} of {name}, as a Hub name or a folder", (OSError, ValueError, ImportError))


def for_videos(processor: Any, fps: float, frames: int) -> Any:
    """A copy of the processor that picks frames as ``load_video`` does, and makes them no larger than its images."""
    if not hasattr(processor, "video_processor"):
        return processor
    processor = copy.copy(processor)
    videos = processor.video_processor = copy.deepcopy(processor.video_processor)
    if is_tiled(processor):
        videos.fps, videos.num_frames = fps, frames
        vars(videos).pop("video_sampling", None)  # which would override both
    elif is_gridded(processor):
        videos.fps, videos.max_frames, videos.do_sample_frames = fps, frames, True
        shared = 1 if type(videos).__name__.startswith("Qwen2") else frames  # Later ones limit all frames together.
        _cap(videos, shared * processor.image_processor.size["longest_edge"], "shortest_edge", "longest_edge")
    return processor


def describe_processor(processor: Any) -> dict[str, str]:
    """Digests of what decides its outputs, whichever folder it came from."""
    parts = (getattr(processor, name, None) for name in ("image_processor", "feature_extractor", "video_processor"))
    media = [[type(part).__name__, part.to_dict()] for part in parts if part is not None]
    return {
        "image_size or processor": digest([media, getattr(processor, "image_seq_len", None)]),
        "chat template": digest(processor.chat_template),
        "vocabulary": digest(processor.tokenizer.get_vocab()),
    }


def is_tiled(processor: Any) -> bool:
    """Whether it cuts images into square tiles, as Idefics3 and SmolVLM do."""
    return hasattr(getattr(processor, "image_processor", None), "max_image_size")


def is_gridded(processor: Any) -> bool:
    """Whether images keep their shape, as a grid of patches with rotary positions on three axes, as in Qwen-VL."""
    return "image_grid_thw" in getattr(getattr(processor, "image_processor", None), "model_input_names", ())


def padded_size(processor: Any, size: tuple[int, int]) -> tuple[int, int]:
    """The size to which an image is padded, on the right or below, if it is too narrow for the processor."""
    least = -(-max(size) // _NARROWEST) if is_gridded(processor) else 1
    return max(size[0], least), max(size[1], least)


def boxes_in_pixels(processor: Any) -> bool:
    """Whether the model gives a box in pixels of the resized image, and not in thousandths."""
    return type(processor).__name__.startswith("Qwen2_5")


def box_extent(processor: Any, size: tuple[int, int]) -> tuple[int, int]:
    """An image's far corner in the model's units."""
    from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

    if not boxes_in_pixels(processor):
        return 1000, 1000
    images, (width, height) = processor.image_processor, padded_size(processor, size)
    pixels = images.size["shortest_edge"], images.size["longest_edge"]
    new_height, new_width = smart_resize(height, width, images.patch_size * images.merge_size, *pixels)
    return round(new_width * size[0] / width), round(new_height * size[1] / height)


def _limit_images(processor: Any, limit: int) -> None:
    images = processor.image_processor
    if is_tiled(processor):
        tile = images.max_image_size["longest_edge"]
        _warn_if_smaller(images.size["longest_edge"], limit)
        _cap(images, limit, "longest_edge")
        if limit < tile:
            step = tile // isqrt(processor.image_seq_len)  # the pixels that one token spans
            if limit % step:
                raise OptimusError(f"Below {tile}, this model's image_size must be a multiple of {step}, not {limit}.")
            images.max_image_size, processor.image_seq_len = {"longest_edge": limit}, (limit // step) ** 2
            if hasattr(processor, "video_processor"):  # A frame is one tile.
                processor.video_processor.max_image_size = {"longest_edge": limit}
    elif is_gridded(processor):
        _warn_if_smaller(isqrt(images.size["longest_edge"]), limit)
        _cap(images, limit**2, "shortest_edge", "longest_edge")
    elif (own := max(filter(None, dict(images.size).values()), default=0)) > limit:
        warnings.warn(f"This model takes images of {own} pixels, whatever image_size is ({limit}).", stacklevel=3)


def _cap(images: Any, limit: int, *edges: str) -> None:
    images.size = type(images.size)(**dict(images.size) | {edge: min(limit, images.size[edge]) for edge in edges})


def _warn_if_smaller(own: int, limit: int) -> None:
    if own < limit:
        warnings.warn(
            f"This processor limits images to {own} pixels a side, which image_size={limit} does not raise. If it "
            "comes from an export, name the original model as data.processor for larger images.",
            stacklevel=4,
        )
