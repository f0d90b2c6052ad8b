"""Turns a row of any layout into a sample."""

import functools
import math
import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from optimus_lightning.data.locations import Embedded, Member, Url, locate
from optimus_lightning.data.media import Waveform
from optimus_lightning.data.sample import Sample
from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.report.sweep_table import one_line

# The names of each field. A row's first one that has a value is used.
CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("instruction", "query", "question", "prompt")
REPLIES = ("output", "response", "answer", "completion")
ANSWERS = (*REPLIES, "text", "caption", "transcription", "sentence", "title")
IMAGES = ("images", "image", "image_path", "image_url", "image_file_name", "image_file_names")
AUDIOS = ("audios", "audio", "audio_path", "audio_filepath", "audio_url", "audio_file_name", "audio_file_names")
FILES = ("file_name", "file_names", "filepath", "file_path", "filename")
FIELDS = frozenset((*CHATS, *PROMPTS, *ANSWERS, *IMAGES, *AUDIOS, *FILES, "input", "system", "history"))
LAYOUTS = "messages, conversations, instruction and output, query and response, or file_name and text"
AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".au", ".m4a", ".aac")

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant"),
}
_PART_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
}
_QWEN_PICTURE = re.compile(r"<img>([^<>\n]+)</img>")
_SURROGATE = re.compile("[\ud800-\udfff]")


def parse_row(row: Mapping[str, Any], root: str | Path | None, origin: str, *, allow_urls: bool = False) -> Sample:
    """Relative paths start at ``root``, or else at the working folder. Errors begin with ``origin``.

    Media may also be what Hugging Face ``datasets`` gives: Pillow images, or dicts of ``bytes`` and ``path``, or of
    ``array`` and ``sampling_rate``.
    """
    try:
        return _sample(row, Path(root or "").absolute(), origin, allow_urls)
    except ValueError as error:
        raise OptimusError(one_line(f"{origin}: {error}")) from None


@functools.lru_cache(maxsize=1024)
def field_name(key: object) -> str:
    """`` File Name`` is ``file_name``."""
    return "_".join(str(key).lower().replace("-", " ").split())


def _sample(row: Any, root: Path, origin: str, allow_urls: bool) -> Sample:
    fields = _fields(row, "A row")
    if _listed(_first(fields, ("videos", "video"))):
        raise OptimusError("It has a video, which is not supported. Give its frames as images.")
    listed = {"image": _listed(_first(fields, IMAGES)), "audio": _listed(_first(fields, AUDIOS))}
    if not listed["image"] and not listed["audio"]:
        for file in _listed(_first(fields, FILES)):
            listed["audio" if str(file).strip().lower().endswith(AUDIO_SUFFIXES) else "image"].append(file)
    turns = _turns(fields, row, has_media=any(listed.values()))
    placed: dict[str, list[Any]] = {"image": [], "audio": []}
    messages = [{"role": role, "content": _content(content, placed)} for role, content in turns]
    if "conversations" in fields and not listed["image"] and not placed["image"]:
        for message in messages:
            if message["role"] == "user":
                listed["image"] += _QWEN_PICTURE.findall(message["content"])
                message["content"] = _QWEN_PICTURE.sub("<image>", message["content"])
    if messages[0]["role"] != "system" and (system := _text(fields.get("system", ""), "system")):
        messages.insert(0, {"role": "system", "content": system})
    media = {}
    for kind in ("audio", "image"):  # Of media without tags, images come first.
        media[kind] = [_source(each, kind, root, allow_urls) for each in _merged(kind, placed[kind], listed[kind])]
        _match_tags(messages, kind, len(media[kind]))
    return Sample(messages, media["image"], media["audio"], origin)


def _fields(value: Any, what: str) -> dict[str, Any]:
    """The fields that have a value, under their usual names."""
    if not isinstance(value, dict | Mapping):
        raise OptimusError(f"{what} must be an object with named fields, not {reprlib.repr(value)}.")
    return {field_name(key): each for key, each in value.items() if not _missing(each)}


def _missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else _missing(value) or (isinstance(value, list) and not value)


def _first(fields: Mapping[str, Any], names: Sequence[str]) -> Any:
    for name in names:
        if name in fields and not _blank(fields[name]):
            return fields[name]
    return None


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return [each for each in (value if isinstance(value, list | tuple) else [value]) if not _blank(each)]


def _turns(fields: Mapping[str, Any], row: Mapping[str, Any], has_media: bool) -> list[tuple[str, Any]]:
    if (chat := _first(fields, CHATS)) is not None:
        return _chat(chat)
    prompt, answer = _first(fields, PROMPTS), _first(fields, ANSWERS)
    if prompt is not None and any(field_name(key) in REPLIES for key in row):
        answer = _first(fields, REPLIES)  # Alpaca's text is the whole row again, and must not stand in for it.
    if isinstance(prompt, list) and isinstance(answer, list):  # TRL's prompt and completion
        return _chat(prompt + answer)
    asked = [_text(each, "The prompt") for each in (prompt, fields.get("input")) if not _blank(each)]
    if answer is None or not (asked or has_media):
        names = {field_name(key) for key in row}
        for group in (CHATS, ANSWERS if answer is None else (*PROMPTS, *IMAGES, *AUDIOS, *FILES)):
            if empty := [name for name in group if name in names]:
                raise OptimusError(f"Its {empty[0]} is empty.")
        raise OptimusError(f"It needs {LAYOUTS}. Its fields are: {', '.join(map(str, row)) or 'none':.200}.")
    turns = []
    for pair in _listed(fields.get("history")):
        if isinstance(pair, Mapping):
            turns += _chat([pair])
        elif isinstance(pair, list | tuple) and len(pair) == 2:
            turns += [("user", pair[0]), ("assistant", pair[1])]
        else:
            raise OptimusError(f"history must be a list of [prompt, answer] pairs, but holds {reprlib.repr(pair)}.")
    if isinstance(answer, list) and len(answer) > 1:
        raise OptimusError(f"It has {len(answer)} answers or captions. Give each a row of its own.")
    return [*turns, ("user", "\n".join(asked)), ("assistant", answer)]


def _chat(chat: Any) -> list[tuple[str, Any]]:
    if not isinstance(chat, list | tuple) or not chat:
        raise OptimusError(f"The conversation must be a list of messages, not {reprlib.repr(chat)}.")
    turns = []
    for number, message in enumerate(chat, 1):
        fields = _fields(message, f"Message {number}")
        role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
        if not isinstance(role, str) or role.strip().lower() not in _ROLES:
            raise OptimusError(f"Message {number} has the role {reprlib.repr(role)}. Use system, user or assistant.")
        if content is None:
            raise OptimusError(f"Message {number} has no content.")
        turns.append((_ROLES[role.strip().lower()], content))
    return turns


def _content(content: Any, placed: dict[str, list[Any]]) -> str:
    """The text, with a tag for each media part. ``placed`` gains what the part names, or None if it names nothing."""
    if isinstance(content, str):
        return _text(content, "A message")
    pieces = []
    for part in content if isinstance(content, list | tuple) else [content]:
        fields = _fields(part, "A part") if isinstance(part, Mapping) else {"type": "text", "text": part}
        name = fields.get("type") or next((key for key in fields if key in _PART_KINDS), None)
        kind = _PART_KINDS.get(name) if isinstance(name, str) else None
        if kind is None:
            raise OptimusError(f"A part has the type {reprlib.repr(name)}. Use text, image, image_url or audio.")
        if kind == "text":
            if (text := fields.get("text", fields.get("value"))) is None:
                raise OptimusError("A text part has no text.")
            pieces.append(_text(text, "A message's content"))
        else:
            placed[kind].append(_first(fields, (str(name), kind, f"{kind}_url", "url", "path", "value")))
            if "base64" in fields:
                placed[kind][-1] = {"data": fields["base64"]}
            pieces.append(f"<{kind}>")
    return "".join(pieces)


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str | int | float) or _missing(value):
        raise OptimusError(f"{what} must be text, not {reprlib.repr(value)}.")
    text = str(value)
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise OptimusError(f"{what} holds {half[0]!a}, which is half of a character. No tokenizer takes it.")
    return text


def _merged(kind: str, placed: list[Any], listed: list[Any]) -> list[Any]:
    """Parts that name no file take theirs from the row's list, in order."""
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
            value = _first(value, ("bytes", "path", "url")) or value
    if isinstance(value, str | os.PathLike):
        return locate(os.fspath(value), root, allow_urls)
    if isinstance(value, bytes):
        return Embedded(value)
    if isinstance(value, Member | Embedded | Url | (Image.Image if kind == "image" else Waveform)):
        return value
    raise OptimusError(f"An {kind} must be a path, not {reprlib.repr(value)}.")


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
