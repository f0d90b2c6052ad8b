"""Turns a row of any layout into a sample."""

import os
import re
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from optimus_lightning.data.fields import as_text, first, listed_media, named, turns_of
from optimus_lightning.data.locations import Embedded, Member, Url, locate
from optimus_lightning.data.media import Waveform
from optimus_lightning.data.sample import Sample
from optimus_lightning.errors import OptimusError
from optimus_lightning.report.sweep_table import one_line

_PART_KINDS = {"text": "text", "input_text": "text", "output_text": "text"}
_PART_KINDS |= {name: kind for kind in ("image", "audio") for name in (kind, f"{kind}_url", f"input_{kind}")}
_QWEN_PICTURE = re.compile(r"<img>([^<>\n]+)</img>")


def parse_row(row: Mapping[str, Any], root: str | Path | None, origin: str, *, allow_urls: bool = False) -> Sample:
    """A row as a sample. Relative paths start at ``root`` or the working folder, and errors begin with ``origin``.

    Media may also be what Hugging Face ``datasets`` gives: Pillow images, or dicts of ``bytes`` and ``path``, or of
    ``array`` and ``sampling_rate``.
    """
    with naming(origin):
        return _sample(row, Path(root or "").absolute(), origin, allow_urls)


@contextmanager
def naming(origin: str) -> Iterator[None]:
    """Begin a row's errors with its origin. Processors refuse media with ValueError, as Qwen-VL a very narrow image."""
    try:
        yield
    except ValueError as error:
        raise OptimusError(one_line(f"{origin}: {error}")) from error


def _sample(row: Any, root: Path, origin: str, allow_urls: bool) -> Sample:
    fields = named(row, "A row")
    listed = listed_media(fields)
    turns, as_messages = turns_of(fields, row, has_media=any(listed.values()))
    placed: dict[str, list[Any]] = {"image": [], "audio": []}
    messages = [{"role": role, "content": _content(content, placed)} for role, content in turns]
    if "conversations" in fields and not listed["image"] and not placed["image"]:
        for message in messages:
            if message["role"] == "user":
                listed["image"] += _QWEN_PICTURE.findall(message["content"])
                message["content"] = _QWEN_PICTURE.sub("<image>", message["content"])
    if messages[0]["role"] != "system" and (system := as_text(fields.get("system", ""), "system")):
        messages.insert(0, {"role": "system", "content": system})
    media = {}
    for kind in ("audio", "image"):  # Of media without tags, images come first.
        media[kind] = [_source(each, kind, root, allow_urls) for each in _merged(kind, placed[kind], listed[kind])]
        if media[kind] and not as_messages:
            _refuse_tags_in_answers(messages, kind)
        _match_tags(messages, kind, len(media[kind]))
    return Sample(messages, media["image"], media["audio"], origin)


def _content(content: Any, placed: dict[str, list[Any]]) -> str:
    """The text, with a tag for each media part. ``placed`` gains what the part names, or None if it names nothing."""
    if isinstance(content, str):
        return as_text(content, "A message")
    segments = []
    for part in content if isinstance(content, list | tuple) else [content]:
        fields = named(part, "A part") if isinstance(part, Mapping) else {"type": "text", "text": part}
        name = fields.get("type") or next((key for key in fields if key in _PART_KINDS), None)
        kind = _PART_KINDS.get(name) if isinstance(name, str) else None
        if kind is None:
            raise OptimusError(f"A part has the type {reprlib.repr(name)}. Use text, image, image_url or audio.")
        if kind == "text":
            if (text := fields.get("text", fields.get("value"))) is None:
                raise OptimusError("A text part has no text.")
            segments.append(as_text(text, "A message's content"))
        else:
            placed[kind].append(first(fields, (str(name), kind, f"{kind}_url", "url", "path", "value")))
            if "base64" in fields:
                placed[kind][-1] = {"data": fields["base64"]}
            segments.append(f"<{kind}>")
    return "".join(segments)


def _merged(kind: str, placed: list[Any], listed: list[Any]) -> list[Any]:
    """The row's media of one kind. Parts that name no file take theirs from the row's list, in order."""
    vacant = sum(each is None for each in placed)
    if not placed or (not vacant and len(listed) in (0, len(placed))):
        return placed or listed
    if vacant != len(listed):
        raise OptimusError(f"It has {_count(vacant, f'{kind} part')} without a file, but {_count(len(listed), kind)}.")
    rest = iter(listed)
    return [next(rest) if each is None else each for each in placed]


def _source(value: Any, kind: str, root: Path, allow_urls: bool) -> Any:
    if isinstance(value, Mapping):
        if kind == "audio" and value.get("array") is not None:
            try:
                values = np.asarray(value["array"], dtype=np.float32)
                return Waveform(values, int(value["sampling_rate"]))
            except (KeyError, TypeError, ValueError, OverflowError):
                raise OptimusError("Decoded audio needs an array of numbers and a sampling_rate.") from None
        if isinstance(value.get("data"), str):  # OpenAI's input_audio
            value = value["data"] if value["data"].startswith("data:") else f"data:;base64,{value['data']}"
        else:
            value = first(value, ("bytes", "path", "url")) or value
    if isinstance(value, str | os.PathLike):
        return locate(os.fspath(value), root, allow_urls)
    if isinstance(value, bytes):
        return Embedded(value)
    if isinstance(value, Member | Embedded | Url | (Image.Image if kind == "image" else Waveform)):
        return value
    raise OptimusError(f"An {kind} must be a path, not {reprlib.repr(value)}.")


def _refuse_tags_in_answers(messages: list[dict[str, str]], kind: str) -> None:
    """Refuse a media tag in an answer: where the sample has such media, it would place an item and not stay text."""
    if any(message["role"] == "assistant" and f"<{kind}>" in message["content"] for message in messages):
        cause = f"Its answer or caption holds <{kind}>, which would move the {kind} there."
        raise OptimusError(f"{cause} Remove the tag, or write the row as messages if the {kind} belongs in the answer.")


def _match_tags(messages: list[dict[str, str]], kind: str, count: int) -> None:
    if not count:
        return
    tag = f"<{kind}>"
    tags = sum(message["content"].count(tag) for message in messages)
    if tags and tags != count:
        raise OptimusError(f"It has {_count(tags, f'{tag} tag')} but {_count(count, kind)}.")
    if not tags:
        prompt = next((message for message in messages if message["role"] == "user"), None)
        if prompt is None:
            raise OptimusError(f"It has neither an {tag} tag nor a user's message to put the {kind} in.")
        prompt["content"] = tag * count + prompt["content"]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
