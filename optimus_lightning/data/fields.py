"""The names that data sets give their fields, and the account of which fields of a row have been used."""

import functools
import re
import reprlib
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from optimus_lightning.data.locations import Member, kind_of
from optimus_lightning.data.values import blank, missing, structured
from optimus_lightning.errors import OptimusError

CHATS = ("messages", "conversations", "conversation", "texts", "dialog", "dialogue")
PROMPTS = ("instruction", "query", "question", "problem", "prompt")
REPLIES = ("output", "response", "answer", "completion", "solution", "chosen")
CAPTIONS = ("text", "caption", "transcription", "transcript", "sentence")
ANSWERS = (*REPLIES, *CAPTIONS, "title")
SYSTEMS, CHOICES, TOOLS = ("system", "system_prompt", "system_message"), ("choices", "options"), ("tools", "functions")
REASONING = ("reasoning_content", "reasoning", "thinking")
LOSS: tuple[str, ...] = ("loss", "weight", "loss_weight", "loss_scale", "loss_mask", "train", "training")
LOSS += ("trainable", "train_on", "is_train", "should_train", "do_train")
LETTERS = tuple("abcdefghij")  # as fields that hold a choice each
_ENDINGS = ("s", "", "_path", "_paths", "_filepath", "_file", "_url", "_file_name", "_file_names", "_base64")
MEDIA = {kind: tuple(kind + ending for ending in _ENDINGS) for kind in ("image", "audio", "video")}
MEDIA["image"] += ("img_path", "img_paths", "img_file", "img_url")
FILES = ("file_name", "file_names", "filepath", "file_path", "filename")
LINKS = frozenset(FILES).union(*MEDIA.values())
_STRUCTURED = LINKS.union(CHATS, CHOICES, TOOLS, ("history", "objects", "frames"))
FIELDS = _STRUCTURED.union(PROMPTS, ANSWERS, SYSTEMS, REASONING, ("input",))
LAYOUTS = "messages, conversations, instruction and output, query and response, or file_name and text"

_ROLES = "messages, prompt, answer, system, reasoning, choices, image, audio, video, frames, loss or ignore"
_OF_MESSAGES = ("role", "from", "content", "value", "type", "text", "url", "path", "source", *MEDIA)
_NOTHING = frozenset(("nan", "none", "null", "na", "n/a", "#n/a", "<na>"))
_FLAGS = dict.fromkeys(("1", "1.0", "true", "yes", "good", "chosen", "accepted"), True)
_FLAGS |= dict.fromkeys(("0", "0.0", "false", "no", "bad", "rejected"), False)
_METADATA = re.compile(
    r"rejected|^title$|^txt$|(^|_)(u*ids?|idx|index|key|source|dataset|split|subset|category|type|lang|language|url"
    r"|link|licen[cs]e|width|height|size|duration|date|hash|name|author|model|version|meta|metadata|exif|tags|topic"
    r"|in_json)$"
)
_MASKS = re.compile(r"(^|_)(loss|weights?|mask|masked|labels?|train_detail|offset|start|end)(_|$)")
_GUESSES = {  # by a part of the name
    "image": re.compile("image|img|picture|photo|jpe?g|png"),
    "audio": re.compile("audio|wav"),
    "video": re.compile("video"),
    "reasoning": re.compile("reason|thought|think|rationale|explanation|solution|(^|_)cot(_|$)"),
    "prompt": re.compile("prompt|question|instruction|query|context|hint|input|passage|choice|option"),
    "ignore": re.compile("answer|response|reply|output|target|caption|description|text|system|message|tool|box"),
}
_CHOICE = re.compile(r"(op|opt|option|choice|candidate)_?([a-j]|\d)|(a|ans)_?\d")
_ALWAYS_ASKED = re.compile(f"context|hints?|passage|candidates|{_CHOICE.pattern}")  # even if it is short, or a number
_ANSWER = re.compile("answer|label|response|reply|output|target|caption|description|comment|text")
_PROSE = re.compile(r"\w\W* (\S+ ){2}\S|[\u0e00-\u0e7f\u3040-\u9fff]{6}")  # four words, or a script without spaces
_NUMBERS = re.compile(r"[-+\d.,e\[\] ]*|true|false", re.IGNORECASE)


class Cells(dict[str, Any]):
    """A row of a CSV file, in which a list or a number cannot be told from text that looks like one."""


@functools.lru_cache(maxsize=1024)
def field_name(key: object) -> str:
    """A field's name in its usual form: `` File Name`` is ``file_name``."""
    return "_".join(str(key).lower().replace("-", " ").replace(",", " ").split())


def checked_columns(columns: Any) -> dict[str, str]:
    """What each of the user's own names stands for, from a mapping or from text such as ``{picture:image}``."""
    if isinstance(columns, str):
        columns = dict(pair.rpartition(":")[::2] for pair in columns.strip("{} ").split(",") if pair)
    if isinstance(columns, Mapping | None):
        found = {field_name(name): field_name(role) for name, role in (columns or {}).items()}
        allowed = {*FIELDS, *LOSS, *LETTERS, "masked", "role", "content", "ignore"}
        if all(name and role in allowed for name, role in found.items()):
            return found
    raise OptimusError(f"columns maps each of your names to {_ROLES}, as in {{picture:image}}, not {columns!r:.200}.")


class Fields:
    """The fields of a row, a message or a part. What is read is taken out, so ``unused`` can judge the rest.

    Attributes:
        names: The usual names of all fields, with or without a value.
        given: Those of the fields that are not null, though they may be empty.
        is_answer: Whether it is an assistant's message, in which any flag may say whether it is trained.
    """

    def __init__(self, record: Any, what: str, columns: Mapping[str, str]) -> None:
        if not isinstance(record, dict | Mapping):
            raise OptimusError(f"{what} must be an object with named fields, not {reprlib.repr(record)}.")
        self.is_text, self.is_answer, self.columns = isinstance(record, Cells), False, columns
        self.names, self.given = set[str](), set[str]()
        self._left: dict[str, list[tuple[str, Any]]] = {}  # by the usual name, each field's own name and its value
        self._inner: list[Fields] = []
        for key, value in record.items():
            self.names.add(name := columns.get(own := field_name(key), own))
            if isinstance(value, str) and name in _STRUCTURED:
                value = None if value.strip().lower() in _NOTHING else structured(value, own)
            if missing(value):
                continue
            self.given.add(name)
            if name in ("content", "value") or not blank(value):
                self._left.setdefault(name, []).append((own, value))

    def inner(self, record: Any, what: str) -> "Fields":
        """The fields of one of its messages or parts, which count as its own."""
        columns = {name: role for name, role in self.columns.items() if name not in _OF_MESSAGES}
        self._inner.append(Fields(record, what, columns))
        return self._inner[-1]

    def peek(self, names: Sequence[str]) -> Any:
        for name in names:
            if self._left.get(name):
                return self._left[name][0][1]
        return None

    def take_all(self, names: Sequence[str]) -> list[Any]:
        return [value for name in names if name in self._left for _, value in self._left.pop(name)]

    def take(self, names: Sequence[str]) -> Any:
        """The first value under these names, or None. Its copies are taken too, and other values stay."""
        if (value := self.peek(names)) is not None:
            for name in self._left.keys() & names:
                self._left[name] = [each for each in self._left[name] if not (each[1] is value or each[1] == value)]
        return value

    def take_flags(self, names: Sequence[str]) -> dict[str, bool]:
        """Those of these fields that say yes or no, by their own names."""
        found: dict[str, bool] = {}
        for name in self._left.keys() & names:
            found |= {own: _FLAGS[word] for own, value in self._left[name] if (word := str(value).lower()) in _FLAGS}
            self._left[name] = [each for each in self._left[name] if each[0] not in found]
        return found

    def unused(self, kinds: set[str], messages: Sequence[Mapping[str, Any]]) -> list[str]:
        """The names of the fields that are left. Any but metadata and copies of the messages' text is an error.

        ``kinds`` are those of the row's media.
        """
        if not (left := self._rest()):
            return []
        prompts = "\n".join(each["content"] for each in messages if each["role"] != "assistant")
        answers = [each["content"].strip() for each in messages if each["role"] == "assistant"]
        asked = {own: value for name, own, value in left if _may_matter(name, value, kinds, prompts, answers)}
        of_answers = (field for inner in self._inner if inner.is_answer for field in inner._rest())
        if asked := asked | {own: value for name, own, value in of_answers if type(value) is bool and name != "ignore"}:
            lost = "It has media tags, but no media. " * (not kinds and any(f"<{kind}>" in prompts for kind in MEDIA))
            cause = f"Nothing reads its {', '.join(asked):.200}, which may hold a prompt, an answer, media or a mask."
            raise OptimusError(f"{lost}{cause} {self.advice(asked)}")
        return sorted({own for _, own, _ in left})

    def advice(self, asked: Mapping[str, Any] | None = None) -> str:
        """A line to paste, with a guess at what each of these fields holds. By default, at all unknown ones."""
        if asked is None:
            asked = {own: value for name, own, value in self._rest() if name not in FIELDS and name != "ignore"}
            asked = {own: value for own, value in asked.items() if kind_of(value) or not _METADATA.search(own)}
        roles = {own: _role(own, value) for own, value in asked.items()}
        roles |= dict(zip(filter(_CHOICE.fullmatch, asked), LETTERS, strict=False))
        texts = [own for own, role in roles.items() if role in ("prompt", "reasoning", "ignore")]
        words = [own for own in texts if isinstance(asked[own], str) and not _NUMBERS.fullmatch(asked[own])]
        if not self.names.isdisjoint(CHATS):  # Messages leave no place for more text.
            roles |= dict.fromkeys(texts, "ignore")
        elif texts and self.names.isdisjoint(ANSWERS):
            roles |= dict.fromkeys(words if self.names.isdisjoint(PROMPTS) else (), "prompt")
            roles[max(reversed(texts), key=lambda own: (bool(_ANSWER.search(own)), own in words))] = "answer"
        pairs = ",".join(f"{own}:{role}" for own, role in ({**self.columns} | roles).items()) or "NAME:answer"
        return f"Say what each field is ({_ROLES}), such as: {shlex.quote(f'data.columns={{{pairs:.2000}}}')}"

    def _rest(self) -> list[tuple[str, str, Any]]:
        own = [(name, *field) for name, fields in self._left.items() for field in fields]
        return own + [field for inner in self._inner for field in inner._rest()]


def _guess(name: str) -> str | None:
    return next((role for role, pattern in _GUESSES.items() if pattern.search(name)), None)


def _role(name: str, value: Any) -> str:
    if str(value).lower() in _FLAGS and re.search("loss|train|mask|skip|reject|good|correct|kto", name):
        return "masked" if re.search("^mask|skip|reject|incorrect", name) else "loss"
    if _NUMBERS.fullmatch(str(value)) and not _ALWAYS_ASKED.fullmatch(name):
        return "ignore"
    return kind_of(value) or ("choices" if name == "candidates" else _guess(name)) or "ignore"


def _may_matter(name: str, value: Any, kinds: set[str], prompts: str, answers: list[str]) -> bool:
    """Whether a field that no layout has read may hold a prompt, an answer, media or a loss mask."""
    if name == "ignore" or (name in ("file", "path") and kind_of(value) in kinds):  # where embedded media came from
        return False
    if _METADATA.search(name) or (name in LINKS and name.removesuffix("s") not in MEDIA):  # such as an image's old path
        return not kinds and bool(kind_of(value) or (_guess(name) in MEDIA and isinstance(value, str)))
    if kind_of(value) or (_MASKS.search(name) and not (name == "offset" and str(value) in ("0", "0.0"))):
        return True
    text = str(value.name if isinstance(value, Path | Member) else value).strip()
    asks = (_guess(name) == "prompt" and "answer" not in name) or _ALWAYS_ASKED.fullmatch(name)
    # What the model should be given is no copy just because the answer repeats it.
    answered = not asks and any(text == each or (text in each and name not in CAPTIONS) for each in answers)
    if answered or text in prompts or text.lower() in _NOTHING:
        return False
    has_words = not _NUMBERS.fullmatch(text) and (_guess(name) or _PROSE.search(text))
    return name in FIELDS or bool(has_words or _ALWAYS_ASKED.fullmatch(name))
