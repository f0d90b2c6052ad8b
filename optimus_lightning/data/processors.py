"""Loads a model's own processor, and limits the size of its images."""

import functools
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from math import isqrt
from typing import Any

from optimus_lightning.data.sources import digest
from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.plan import check_count

IMAGE_SIZE = 512


def load_processor(name: str | os.PathLike[str], image_size: int | None = IMAGE_SIZE) -> Any:
    """The processor of a Hub name or folder. Images are scaled down to about ``image_size`` pixels a side.

    With None, it keeps its own settings.
    """
    import transformers
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

    if image_size is not None:
        check_count("image_size", image_size)
    with loading("processor", name):
        try:
            processor = transformers.AutoProcessor.from_pretrained(os.fspath(name))
        except (ImportError, AttributeError, ValueError):
            if transformers.utils.is_torchvision_available():
                raise
            kind: Any = PROCESSOR_MAPPING.get(type(transformers.AutoConfig.from_pretrained(os.fspath(name))), None)
            if kind is None or "video_processor" not in kind.get_attributes():
                raise
            processor = without_video(kind).from_pretrained(os.fspath(name))
    if not isinstance(processor, transformers.ProcessorMixin):
        raise OptimusError(f"{name} has no processor for images or audio. Name a multimodal model.")
    if image_size is not None and hasattr(processor, "image_processor"):
        _limit_images(processor, image_size)
    return processor


@contextmanager
def loading(what: str, name: object) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        reason = " ".join(str(error).split())
        raise OptimusError(f"Cannot load the {what} of {name}. Give a Hub name or a folder. {reason:.500}") from error


@functools.cache
def without_video(kind: Any) -> Any:
    """A subclass of a processor class that lacks the video processor, which needs torchvision."""

    def get_attributes(_: Any) -> list[str]:
        return [name for name in kind.get_attributes() if name != "video_processor"]

    def save_pretrained(self: Any, folder: Any, **options: Any) -> Any:
        self.image_processor.save_pretrained(folder)  # the whole class builds its video processor from this file
        return kind.save_pretrained(self, folder, **options)

    methods = {"get_attributes": classmethod(get_attributes), "save_pretrained": save_pretrained}
    return type(kind.__name__, (kind,), methods | {"__reduce__": lambda self: (_blank, (kind,), vars(self))})


def _blank(kind: Any) -> Any:
    return object.__new__(without_video(kind))


def describe_processor(processor: Any) -> dict[str, str]:
    """Digests of what decides its outputs, whichever folder it came from."""
    parts = (getattr(processor, name, None) for name in ("image_processor", "feature_extractor"))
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
