"""Writes a sample's boxes and points in the model's own units and tokens."""

import json
import re
from dataclasses import replace
from typing import Any

from optimus_lightning.data.media import image_size
from optimus_lightning.data.processors import box_extent, boxes_in_pixels
from optimus_lightning.data.sample import Sample
from optimus_lightning.data.settings import is_number
from optimus_lightning.data.values import as_list, as_text
from optimus_lightning.errors import OptimusError

_WRITTEN = re.compile(r"""(?:bbox|point)_2d['"]?\s*:\s*\[(?:[-\d.,\s]|\[[-\d.,\s]*\])*\]""")  # one, or a list of them
_NUMBERS = re.compile(r"\[\s*-?\d+(?:\.\d+)?(?:\s*,\s*-?\d+(?:\.\d+)?)+\s*\]")


def with_boxes(sample: Sample, processor: Any, mode: str) -> Sample:
    """The sample with its ``objects`` filled in, and each ``bbox_2d`` and ``point_2d`` in pixels scaled."""

    def scaled(box: re.Match[str]) -> str:
        values, sizes = [float(each) for each in box[0][1:-1].split(",")], set(map(image_size, sample.images))
        if mode == "auto" and not boxes_in_pixels(processor):
            if max(values) > 1000:
                raise OptimusError(f"Its {box[0]} is not in thousandths. Set data.boxes=pixels to scale it, or keep.")
            return box[0]
        if len(sizes) != 1:
            raise OptimusError(f"Its {box[0]} has no single image to follow. Use objects, or set data.boxes=keep.")
        size, are_shares = sizes.pop(), "." in box[0] and max(values) <= 1
        return str(_scaled(values, (1, 1) if are_shares else size, box_extent(processor, size)))

    def rewritten(value: Any) -> Any:
        if isinstance(value, list):  # tool calls
            return json.loads(rewritten(json.dumps(value, default=str)))
        return _WRITTEN.sub(lambda found: _NUMBERS.sub(scaled, found[0]), value) if isinstance(value, str) else value

    messages = sample.messages
    if mode != "keep" and (sample.images or sample.videos):
        messages = [{key: rewritten(value) for key, value in message.items()} for message in messages]
    if sample.objects is not None:
        texts = _filled([message["content"] for message in messages], sample, processor)
        messages = [message | {"content": text} for message, text in zip(messages, texts, strict=True)]
    return replace(sample, messages=messages)


def _filled(texts: list[str], sample: Sample, processor: Any) -> list[str]:
    """The texts with the names and boxes of ms-swift's ``objects`` in place of their tags."""
    objects = sample.objects if isinstance(sample.objects, dict) else {}
    names, boxes, units = as_list(objects.get("ref")), as_list(objects.get("bbox")), objects.get("bbox_type") or "real"
    places = as_list(objects.get("image_id")) or [0] * len(boxes)
    tags = [sum(text.count(tag) for text in texts) for tag in ("<ref-object>", "<bbox>", "<bbox>")]
    if tags != [len(names), len(boxes), len(places)] or not all(each in range(len(sample.images)) for each in places):
        raise OptimusError("Its objects need a ref for each <ref-object>, and a bbox on an image for each <bbox>.")
    if units not in ("real", "norm1"):
        raise OptimusError(f"Its bbox_type must be real or norm1, not {units!r:.40}.")
    sizes = [image_size(sample.images[int(place)]) for place in places]
    scaled = (
        _scaled(box, size if units == "real" else (1, 1), box_extent(processor, size))
        for box, size in zip(boxes, sizes, strict=True)
    )
    has_tokens, rest = "<|box_start|>" in processor.tokenizer.get_added_vocab(), iter(names)

    def written(tag: re.Match[str]) -> str:
        plain = not has_tokens or "_2d" in tag.string  # as in Qwen's JSON answers
        if tag[0] == "<ref-object>":
            name = as_text(next(rest), "A ref")
            return name if plain else f"<|object_ref_start|>{name}<|object_ref_end|>"
        box = next(scaled)
        corners = ",".join(f"({x},{y})" for x, y in zip(box[::2], box[1::2], strict=True))
        return str(box) if plain else f"<|box_start|>{corners}<|box_end|>"

    return [re.sub("<ref-object>|<bbox>", written, text) for text in texts]


def _scaled(box: Any, size: tuple[int, int], extent: tuple[int, int]) -> list[int]:
    if not isinstance(box, list) or len(box) not in (2, 4) or not all(map(is_number, box)):
        raise OptimusError(f"A box is [x1, y1, x2, y2] and a point [x, y], from 0 up, not {box!r:.60}.")
    if any(value > size[axis % 2] * 1.02 for axis, value in enumerate(box)):
        cause = f"Its {box} lies outside its image of {size[0]} x {size[1]}."
        raise OptimusError(f"{cause} Give it in that image's pixels, or set data.boxes=keep if it is scaled already.")
    return [round(min(value / size[axis % 2], 1) * extent[axis % 2]) for axis, value in enumerate(box)]
