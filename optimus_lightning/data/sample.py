"""One conversation with its media, whatever layout it came from."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Sample(Mapping[str, Any]):
    """A conversation with its media. Fields are read as attributes or by key, and equality ignores ``origin``.

    ``messages`` are dicts of ``role`` (system, user, assistant or tool) and ``content``, a string. An answer may also
    have ``tool_calls``, and ``loss=False`` if it is not trained on. The contents have one ``<image>`` for each of
    ``images``, in order, and likewise ``<audio>`` and ``<video>``. Without media of its kind, a tag is plain text.
    Media are absolute paths or other values that ``load_image``, ``load_audio`` and ``load_video`` take. ``tools`` are
    JSON schemas, and ``objects`` fill the ``<ref-object>`` and ``<bbox>`` tags. ``origin`` names the file and the row,
    and ``unused`` the row's fields that are not trained on.
    """

    messages: list[dict[str, Any]]
    images: list[Any] = field(default_factory=list)
    audios: list[Any] = field(default_factory=list)
    origin: str = field(default="", compare=False)
    videos: list[Any] = field(default_factory=list)
    tools: list[dict[str, Any]] = field(default_factory=list)
    objects: Any = None
    unused: list[str] = field(default_factory=list, compare=False)

    @property
    def media(self) -> dict[str, list[Any]]:
        return {"image": self.images, "audio": self.audios, "video": self.videos}

    def parts(self) -> list[dict[str, Any]]:
        """The messages as chat templates take them: ``content`` is a list of text and media parts."""
        kinds = {f"<{kind}>": kind for kind, media in self.media.items() if media}
        return [message | {"content": _typed(message["content"], kinds)} for message in self.messages]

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
