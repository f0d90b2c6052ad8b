"""The layouts of a row: the names that data sets give its fields, and the conversation and media that they hold."""

import functools
import math
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from optimus_lightning.errors import OptimusError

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
MEDIA = (*IMAGES, *AUDIOS, *FILES)
FIELDS = frozenset((*CHATS, *PROMPTS, *ANSWERS, *MEDIA, "input", "system", "history"))
NOT_TEXT = frozenset((*CHATS, *MEDIA, *VIDEOS, "history"))
LAYOUTS = "messages, conversations, instruction and output, query and response, or file_name and text"
AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".au", ".m4a", ".aac")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".pjpeg", ".mpo", ".jp2", ".j2k", ".jxl", ".heic", ".heif", ".avif"),
    *(".png", ".apng", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".qoi"),
)

_SURROGATE = re.compile("[\ud800-\udfff]")
_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
_ROLES |= dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant")
_TOOL_CALLS = ("tool_calls", "function_call")

Turn = tuple[str, Any]  # a role, and its text or typed parts


@functools.lru_cache(maxsize=1024)
def field_name(key: object) -> str:
    """A field's name in its usual form: `` File Name`` is ``file_name``."""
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


def listed_media(fields: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The row's images and clips. Beside those, a file name may be a label, so it counts only for the other kind."""
    if as_list(first(fields, VIDEOS)):
        raise OptimusError("It has a video, which is not supported. Give its frames as images.")
    listed = {"image": as_list(first(fields, IMAGES)), "audio": as_list(first(fields, AUDIOS))}
    files: dict[str, list[Any]] = {"image": [], "audio": []}
    for file in as_list(first(fields, FILES)):
        name = str(file).strip().lower()
        if name.endswith(AUDIO_SUFFIXES):
            files["audio"].append(file)
        elif name.endswith(IMAGE_SUFFIXES) or not listed["audio"]:
            files["image"].append(file)
    return {kind: listed[kind] or files[kind] for kind in listed}


def asks_and_answers(names: set[str]) -> bool:
    """Whether fields of these names can hold a prompt or media, and an answer."""
    asks = not names.isdisjoint((*PROMPTS, *MEDIA, "input"))
    return (asks and not names.isdisjoint(ANSWERS)) or ("text" in names and not names.isdisjoint(REPLIES))


def turns_of(fields: Mapping[str, Any], row: Mapping[str, Any], has_media: bool) -> tuple[list[Turn], bool]:
    """The turns, and whether the answers were given as messages. ``fields`` are those of ``row`` that have a value."""
    if (chat := first(fields, CHATS)) is not None:
        return _chat(chat), True
    names = {field_name(key) for key in row}
    answer_names = _answer_names(fields, names)
    answer = first(fields, answer_names)
    prompts = _prompts(fields, answer)
    if answer is None or not (prompts or has_media):
        for group in (CHATS, answer_names if answer is None else (*PROMPTS, *MEDIA)):
            if empty := [name for name in group if name in names]:
                raise OptimusError(f"Its {empty[0]} is empty.")
        raise OptimusError(f"It needs {LAYOUTS}. Its fields are: {', '.join(map(str, row)) or 'none':.200}.")
    turns = _history(fields.get("history"))
    if len(prompts) == 1 and is_chat(prompts[0]):  # TRL's prompt and completion
        turns += _chat(prompts[0])
    else:
        turns.append(("user", "\n".join(dict.fromkeys(as_text(each, "The prompt") for each in prompts))))
    if is_chat(answer):
        return turns + _chat(answer), True
    if isinstance(answer, list) and len(answer) > 1:
        raise OptimusError(f"It has {len(answer)} answers or captions. Give each a row of its own.")
    return [*turns, ("assistant", answer)], False


def is_chat(value: Any) -> bool:
    """Whether it is a list that holds a message, as opposed to captions, typed parts or other records."""
    items = value if isinstance(value, list) else ()
    records = (named(each, "A message") for each in items if isinstance(each, Mapping))
    return any(_role(each) and not each.keys().isdisjoint(("content", "value", *_TOOL_CALLS)) for each in records)


def _answer_names(fields: Mapping[str, Any], names: set[str]) -> tuple[str, ...]:
    """The fields that may hold the answer. Neither a question nor a title stands in for one that was left empty."""
    asks = first(fields, ("text",) if names.isdisjoint(PROMPTS) else PROMPTS) is not None
    if asks and not names.isdisjoint(REPLIES):
        return REPLIES
    return ANSWERS if fields.keys().isdisjoint(CAPTIONS) else (*REPLIES, *CAPTIONS)


def _prompts(fields: Mapping[str, Any], answer: Any) -> list[Any]:
    """The prompt's parts, with ``text`` if there is a reply. Alpaca's copies of the whole row are left out."""
    replied = first(fields, REPLIES) is not None
    found: list[Any] = []
    for name in (*PROMPTS, "input", "text") if replied else (*PROMPTS, "input"):
        if blank(value := fields.get(name)):
            continue
        repeats = name in ("prompt", "text") and found and _repeats(value, found[0], answer)
        if not repeats and not (name == "text" and value == answer):
            found.append(value)
    return found


def _repeats(whole: Any, prompt: Any, answer: Any) -> bool:
    """Whether it is a text that holds the prompt and, after that, the answer."""
    if not isinstance(whole, str):
        return False
    for part in (prompt, answer):
        for text in [content for _, content in _chat(part)] if is_chat(part) else [part]:
            if (at := whole.find(words := str(text).strip())) < 0:
                return False
            whole = whole[at + len(words) :]
    return True


def _history(history: Any) -> list[Turn]:
    turns = []
    for pair in as_list(history):
        if isinstance(pair, Mapping):
            turns += _chat([pair])
        elif isinstance(pair, list | tuple) and len(pair) == 2:
            turns += [("user", pair[0]), ("assistant", pair[1])]
        else:
            raise OptimusError(f"history must be a list of [prompt, answer] pairs, but holds {reprlib.repr(pair)}.")
    return turns


def _chat(chat: Any) -> list[Turn]:
    if not isinstance(chat, list | tuple) or not chat:
        raise OptimusError(f"The conversation must be a list of messages, not {reprlib.repr(chat)}.")
    return [_turn(message, f"Message {number}") for number, message in enumerate(chat, 1)]


def _turn(message: Any, what: str) -> Turn:
    fields = named(message, what)
    if (role := _role(fields)) is None:
        given = reprlib.repr(fields.get("role", fields.get("from")))
        raise OptimusError(f"{what} has the role {given}. Use system, user or assistant.")
    if first(fields, _TOOL_CALLS) is not None:
        raise OptimusError(f"{what} has a tool call, which is not supported. Write the call as its content.")
    if as_list(first(fields, (*IMAGES, *AUDIOS, *VIDEOS))):
        raise OptimusError(f"{what} has media beside its content. Use typed parts, or the row's images and audios.")
    if role == "assistant" and fields.get("weight", 1) != 1:
        cause = f"{what} has the weight {reprlib.repr(fields['weight'])}, but all assistant turns are learnt alike."
        raise OptimusError(f"{cause} Remove the turn or its weight.")
    if (content := fields.get("content", fields.get("value"))) is None:
        raise OptimusError(f"{what} has no content.")
    return role, content


def _role(fields: Mapping[str, Any]) -> str | None:
    role = fields.get("role", fields.get("from"))
    return _ROLES.get(role.strip().lower()) if isinstance(role, str) else None
