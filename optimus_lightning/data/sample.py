"""One conversation with its media, whatever layout it came from."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Sample(Mapping[str, Any]):
    """A conversation with its media. Fields are read as attributes or by key, and equality ignores ``origin``.

    ``messages`` are dicts of ``role`` (system, user or assistant) and ``content``, a string. It has one ``<image>``
    for each of ``images``, in order, and likewise ``<audio>``. Without media of its kind, a tag is plain text.
    ``images`` and ``audios`` hold absolute paths or, for media that have no file of their own, other values that
    ``load_image`` and ``load_audio`` take. ``origin`` names the file and the row.
    """

    messages: list[dict[str, str]]
    images: list[Any] = field(default_factory=list)
    audios: list[Any] = field(default_factory=list)
    origin: str = field(default="", compare=False)

    def parts(self) -> list[dict[str, Any]]:
        """The messages as chat templates take them: ``content`` is a list of text, image and audio parts."""
        kinds = {f"<{kind}>": kind for kind, media in (("image", self.images), ("audio", self.audios)) if media}
        return [{"role": message["role"], "content": _typed(message["content"], kinds)} for message in self.messages]

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


def _typed(content: str, kinds: Mapping[str, str]) -> list[dict[str, str]]:
    segments = re.split(f"({'|'.join(kinds)})", content) if kinds else [content]
    parts = [{"type": kinds[each]} if each in kinds else {"type": "text", "text": each} for each in segments if each]
    return parts or [{"type": "text", "text": ""}]
