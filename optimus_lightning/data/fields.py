"""The names that data sets give a row's fields, and how their values are read."""

import functools
import math
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from optimus_lightning.plan.errors import OptimusError

# The names of each field. Prompts are joined. Of the others, a row's first one that has a value is used.
CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("instruction", "query", "question", "prompt")
REPLIES = ("output", "response", "answer", "completion")
CAPTIONS = ("text", "caption", "transcription", "sentence")
ANSWERS = (*REPLIES, *CAPTIONS, "title")
IMAGES = ("images", "image", "image_path", "image_url", "image_file_name", "image_file_names")
AUDIOS = ("audios", "audio", "audio_path", "audio_filepath", "audio_url", "audio_file_name", "audio_file_names")
VIDEOS = ("videos", "video")
FILES = ("file_name", "file_names", "filepath", "file_path", "filename")
FIELDS = frozenset((*CHATS, *PROMPTS, *ANSWERS, *IMAGES, *AUDIOS, *FILES, "input", "system", "history"))
LAYOUTS = "messages, conversations, instruction and output, query and response, or file_name and text"
AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".au", ".m4a", ".aac")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".pjpeg", ".mpo", ".jp2", ".j2k", ".jxl", ".heic", ".heif", ".avif"),
    *(".png", ".apng", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".qoi"),
)

_SURROGATE = re.compile("[\ud800-\udfff]")


@functools.lru_cache(maxsize=1024)
def field_name(key: object) -> str:
    """`` File Name`` is ``file_name``."""
    return "_".join(str(key).lower().replace("-", " ").split())


def named(value: Any, what: str) -> dict[str, Any]:
    """The fields that have a value, under their usual names."""
    if not isinstance(value, dict | Mapping):
        raise OptimusError(f"{what} must be an object with named fields, not {reprlib.repr(value)}.")
    return {field_name(key): each for key, each in value.items() if not _missing(each)}


def _missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else _missing(value) or (isinstance(value, list) and not value)


def first(fields: Mapping[str, Any], names: Sequence[str]) -> Any:
    for name in names:
        if name in fields and not blank(fields[name]):
            return fields[name]
    return None


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return [each for each in (value if isinstance(value, list | tuple) else [value]) if not blank(each)]


def as_text(value: Any, what: str) -> str:
    if not isinstance(value, str | int | float) or _missing(value):
        raise OptimusError(f"{what} must be text, not {reprlib.repr(value)}.")
    text = str(value)
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise OptimusError(f"{what} holds {half[0]!a}, which is half of a character. No tokenizer takes it.")
    return text
