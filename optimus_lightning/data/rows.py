"""Turns a row of any layout into a sample: its conversation as text with a tag for each item, and those items."""

import os
import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from optimus_lightning.data.faults import naming
from optimus_lightning.data.fields import FILES, MEDIA, Fields
from optimus_lightning.data.layouts import Message, conversation, tools_of
from optimus_lightning.data.locations import Embedded, Member, Url, kind_of, locate
from optimus_lightning.data.media import as_wav
from optimus_lightning.data.sample import Sample
from optimus_lightning.data.values import as_list, as_text, blank
from optimus_lightning.errors import OptimusError

_PART_KINDS = dict.fromkeys(("text", "input_text", "output_text"), "text")
_PART_KINDS |= dict.fromkeys(("reasoning", "thinking"), "reasoning")
_PART_KINDS |= {name: kind for kind in MEDIA for name in (kind, f"{kind}_url", f"input_{kind}")}
_INLINE = {  # a file's name between tags, as in Qwen-VL
    kind: re.compile(rf"<{tag}>([^<>\n]+)</{tag}>") for kind, tag in zip(MEDIA, ("img", "audio", "video"), strict=True)
}
Media = dict[str, list[Any]]  # by kind


def parse_row(
    row: Any, root: str | Path | None, origin: str, *, allow_urls: bool = False, columns: Mapping[str, str] = {}
) -> Sample:
    """A row as a sample. Relative paths start at ``root`` or the working folder, and errors begin with ``origin``.

    Media may also be what Hugging Face ``datasets`` gives: Pillow images, or dicts of ``bytes`` and ``path``, or of
    ``array`` and ``sampling_rate``.
    """
    with naming(origin, ValueError):
        if isinstance(row, list) and row and all(isinstance(each, Mapping) for each in row):
            row = {"messages": row}
        return _sample(Fields(row, "A row", columns), Path(root or "").absolute(), origin, allow_urls)


def _sample(row: Fields, root: Path, origin: str, allow_urls: bool) -> Sample:
    listed = _listed(row)
    messages, as_messages = conversation(row, has_media=any(listed.values()))
    placed: Media = {kind: [] for kind in MEDIA}
    for message in messages:
        content = _content(row, message["content"], placed)
        message["content"] = _thought(message.pop("reasoning", None)) + content
    prompts = [message for message in messages if message["role"] == "user"]
    for kind in (kind for kind in MEDIA if not listed[kind] and not placed[kind]):
        listed[kind] = _inline(prompts, kind, any_name=kind == "image" and "conversations" in row.names)
    for message in prompts if listed["video"] and not (listed["image"] or placed["image"]) else ():
        message["content"] = message["content"].replace("<image>", "<video>")  # as in LLaVA's video data
    media: Media = {}
    for kind in ("audio", "video", "image"):  # Of media without tags, images come first.
        media[kind] = [_source(each, kind, root, allow_urls) for each in _merged(kind, placed[kind], listed[kind])]
        if media[kind]:
            _match_tags(messages, kind, len(media[kind]), as_messages)
    tools, said = tools_of(row), "\n".join(message["content"] for message in messages)
    objects = row.take(("objects",)) if "<bbox>" in said or "<ref-object>" in said else None
    unused = row.unused({kind for kind in media if media[kind]}, messages)
    return Sample(messages, media["image"], media["audio"], origin, media["video"], tools, objects, unused)


def _listed(row: Fields) -> Media:
    """The media that the row lists. Beside those, a file name may be a label, so it counts only for another kind."""
    listed: Media = {kind: [] for kind in MEDIA}
    for kind, names in MEDIA.items():
        for name in (name for name in names if name in row.names and not listed[kind]):
            listed[kind] = [each for value in row.take_all((name,)) for each in as_list(value)]
        if listed[kind] and as_list(row.peek(names)) == listed[kind]:
            row.take(names)
    if len(listed["video"]) > 1 and all(kind_of(each) == "image" for each in listed["video"]):
        listed["video"] = [listed["video"]]
    if isinstance(row.peek(("frames",)), list):
        listed["video"].append(row.take(("frames",)))
    files = [(kind_of(file) or (None if any(listed.values()) else "image"), file) for file in as_list(row.peek(FILES))]
    if new := [(kind, file) for kind, file in files if kind and not listed[kind]]:
        row.take(FILES)
    for kind, file in new:
        listed[kind].append(file)
    return listed


def _inline(prompts: list[Message], kind: str, any_name: bool) -> list[str]:
    """The files that prompts name as in ``<img>a.png</img>``, each of which becomes a tag. Other markup stays text."""
    found = []
    for message in prompts:
        for match in _INLINE[kind].finditer(message["content"]):
            if any_name or kind_of(match[1]) == kind:
                found.append(match[1])
                message["content"] = message["content"].replace(match[0], f"<{kind}>", 1)
    return found


def _thought(reasoning: Any) -> str:
    return "" if reasoning is None else f"<think>\n{as_text(reasoning, 'The reasoning').strip()}\n</think>\n\n"


def _content(row: Fields, content: Any, placed: Media) -> str:
    """The text, with a tag for each media part. ``placed`` gains the part's file and its index, if it has them."""
    segments = []
    for part in content if isinstance(content, list | tuple) else [content]:
        if not isinstance(part, Mapping):
            segments.append(as_text(part, "A message's content"))
            continue
        fields = row.inner(part, "A part")
        if (name := fields.take(("type",))) is None:
            name = next((key for key in _PART_KINDS if fields.peek((key,)) is not None), None)
            if name is None or (part is content and len(fields.given) > 1):
                raise OptimusError(f"It has the object {reprlib.repr(part)} where text belongs. Write it as JSON text.")
        if (kind := _PART_KINDS.get(name := str(name))) is None:
            raise OptimusError(f"A part has the type {reprlib.repr(name)}. Use text, image, audio or video.")
        index = fields.take(("index",))
        if kind in MEDIA:
            value = fields.take((name, kind, f"{kind}_url", "url", "path", "value", "source"))
            encoded = fields.take(("base64", "data"))
            placed[kind].append((value if encoded is None else {"data": encoded}, index))
            segments.append(f"<{kind}>")
        elif (text := fields.take(("text", "value", name))) is None and not isinstance(text := part.get("text"), str):
            raise OptimusError("A text part has no text.")
        else:
            segments.append(_thought(text) if kind == "reasoning" else as_text(text, "A message's content"))
    return "".join(segments)


def _merged(kind: str, parts: list[Any], listed: list[Any]) -> list[Any]:
    """The row's media of one kind. Parts that name no file take theirs from the row's list, by index or in order."""
    placed, indices = [file for file, _ in parts], [index for file, index in parts if blank(file)]
    if not placed or (not indices and len(listed) in (0, len(placed))):
        return placed or listed
    if len(indices) != len(listed):
        vacant = counted(len(indices), f"{kind} part")
        raise OptimusError(f"It has {vacant} without a file, but {counted(len(listed), kind)}.")
    rest = iter([listed[int(at)] for at in indices] if all(at in indices for at in range(len(listed))) else listed)
    return [next(rest) if blank(each) else each for each in placed]


def _source(value: Any, kind: str, root: Path, allow_urls: bool) -> Any:
    if kind == "video" and isinstance(value, list | tuple):
        return [_source(frame, "image", root, allow_urls) for frame in value]
    if isinstance(value, Mapping):
        if kind == "audio" and value.get("array") is not None:
            return as_wav(value["array"], value.get("sampling_rate"))
        if isinstance(value.get("data"), str):  # OpenAI's input_audio, and Anthropic's source
            value = value["data"] if value["data"].startswith("data:") else f"data:;base64,{value['data']}"
        else:
            value = next((value[key] for key in ("bytes", "path", "url") if not blank(value.get(key))), value)
    if isinstance(value, str | os.PathLike):
        return locate(os.fspath(value), root, allow_urls)
    if isinstance(value, Member | Embedded | Url) or (kind == "image" and isinstance(value, Image.Image)):
        return value
    raise OptimusError(f"Its {kind} must be a path, not {reprlib.repr(value)}.")


def _match_tags(messages: list[Message], kind: str, count: int, as_messages: bool) -> None:
    tag = f"<{kind}>"
    if not as_messages and any(message["role"] == "assistant" and tag in message["content"] for message in messages):
        cause = f"Its answer or caption holds {tag}, which would move the {kind} there."
        raise OptimusError(f"{cause} Remove the tag, or write the row as messages if the {kind} belongs in the answer.")
    tags = sum(message["content"].count(tag) for message in messages)
    if tags and tags != count:
        raise OptimusError(f"It has {counted(tags, f'{tag} tag')} but {counted(count, kind)}.")
    if not tags:
        prompt = next((message for message in messages if message["role"] == "user"), None)
        if prompt is None:
            raise OptimusError(f"It has neither an {tag} tag nor a user's message to put the {kind} in.")
        prompt["content"] = tag * count + prompt["content"]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
