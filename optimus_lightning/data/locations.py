"""Where the bytes of an image, a clip or a video are: in a file, in a tar shard, in the row itself or at a URL."""

import base64
import io
import os
import re
import stat
import urllib.parse
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeAlias

import aiohttp
import pyarrow as pa
from fsspec import FSTimeoutError, asyn
from PIL import Image

from optimus_lightning.data import limits
from optimus_lightning.errors import OptimusError

SUFFIXES = {
    "image": (
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".pjpeg", ".mpo"),
        *(".jp2", ".j2k", ".jxl", ".heic", ".heif", ".avif"),
        *(".png", ".apng", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".qoi"),
    ),
    "audio": (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".au", ".m4a", ".aac"),
    "video": (".mp4", ".m4v", ".webm", ".mov", ".mkv", ".avi", ".mpg", ".mpeg", ".ogv", ".flv", ".wmv"),
}

_BASE64 = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR)[\w+/=\s]{20,}")  # a JPEG, PNG, GIF, WebP or WAV file
_SCHEME = re.compile(r"([a-z][a-z0-9+.-]{1,20})://", re.IGNORECASE)
_LONGEST_PATH = 4096
Embedded: TypeAlias = bytes | pa.Buffer  # a file that came with the row


@dataclass(frozen=True)
class Member:
    """A file inside an uncompressed tar shard."""

    shard: Path
    name: str
    offset: int
    size: int

    def read_bytes(self) -> bytes:
        with open_file(self.shard) as file:
            file.seek(self.offset)
            return file.read(self.size)

    def __str__(self) -> str:
        return f"{self.shard}/{self.name}"


@dataclass(frozen=True)
class Url:
    """An HTTP address that the user has allowed to be fetched. Each read fetches it."""

    address: str

    def read_bytes(self) -> bytes:
        return download(self.address)

    def __str__(self) -> str:
        return self.address


def kind_of(value: Any) -> str | None:
    """The kind of media that a value seems to be, by its suffix or its type. Unnamed bytes count as an image."""
    if isinstance(value, Mapping):
        return "audio" if "sampling_rate" in value else kind_of([value.get(key) for key in ("path", "url", "bytes")])
    if isinstance(value, list | tuple):
        return next(filter(None, map(kind_of, value)), None)
    if not isinstance(value, str | os.PathLike | Member):
        return "image" if isinstance(value, Embedded | Image.Image) else None
    name = str(value).strip()
    if name.startswith("data:") or _BASE64.fullmatch(name):
        return next((kind for kind in SUFFIXES if name.startswith(kind, 5)), "image")
    name = (name.partition("?")[0] if "://" in name else name).lower()
    return next((kind for kind, suffixes in SUFFIXES.items() if name.endswith(suffixes)), None)


def locate(text: str, root: Path, allow_urls: bool) -> Path | Embedded | Url:
    """What a row's path, base64 text, data URI or URL stands for. No file needs to exist yet."""
    text = f"data:;base64,{text}" if _BASE64.fullmatch(text := text.strip()) else text
    if text[:5].lower() == "data:" and "," in text:
        kind, _, payload = text.partition(",")
        data = urllib.parse.unquote_to_bytes(payload)
        try:
            return base64.b64decode(data + b"==") if kind.lower().endswith(";base64") else data
        except ValueError as error:
            raise OptimusError(f"Its data URI is not valid base64: {error}.") from None
    if match := _SCHEME.match(text):
        scheme = match[1].lower()
        if scheme in ("http", "https"):
            if not allow_urls:
                raise OptimusError(f"{text!r:.200} is a URL. Set allow_urls=true to fetch media from URLs.")
            return Url(text)
        if scheme != "file":
            raise OptimusError(f"{text!r:.200} cannot be fetched. Use a path, or an http or https URL.")
        text = urllib.request.url2pathname(text[match.end() :].removeprefix("localhost"))
    if len(text) > _LONGEST_PATH or "\0" in text:
        raise OptimusError(f"{text!r:.60} is not a path. To embed a file, write it as a data: URI.")
    if "\\" in text and not os.path.exists(root / text):  # written on Windows
        text = text.replace("\\", "/")
    return root / os.path.expanduser(text)


def open_file(path: str | os.PathLike[str]) -> IO[bytes]:
    """Opens only a regular file, as a pipe or a device could be read for ever."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise OSError("It is a folder" if os.path.isdir(path) else "It is not a regular file")
    return open(path, "rb")


def open_media(source: Any) -> IO[bytes]:
    if isinstance(source, str):
        source = locate(source, Path(), allow_urls=False)
    source = source.read_bytes() if isinstance(source, Member | Url) else source
    file = io.BytesIO(source) if isinstance(source, Embedded) else open_file(source)
    if not file.read(1):
        file.close()
        raise OSError("The file is empty")
    file.seek(0)
    return file


def download(address: str) -> bytes:
    """Fetch a URL within the limits. The time limit covers look-ups, redirects and slow servers."""
    try:
        return asyn.sync(asyn.get_loop(), _fetch, address, timeout=limits.DOWNLOAD_SECONDS)
    except FSTimeoutError:
        raise OSError(f"It did not arrive within the limit of {limits.DOWNLOAD_SECONDS:g} seconds") from None
    except aiohttp.NonHttpUrlClientError:
        raise OSError("It redirects to an address that is not HTTP") from None


async def _fetch(address: str) -> bytes:
    # aiohttp's own use of the environment would also send the passwords in .netrc.
    url, data, headers = urllib.parse.urlsplit(address), bytearray(), {"User-Agent": "optimus-lightning"}
    proxy = None if urllib.request.proxy_bypass(url.netloc) else urllib.request.getproxies().get(url.scheme)
    async with aiohttp.request("GET", address, headers=headers, proxy=proxy, raise_for_status=True) as response:
        while max(len(data), response.content_length or 0) <= limits.DOWNLOAD_BYTES:
            if not (block := await response.content.readany()):
                return bytes(data)
            data += block
    raise OSError(f"It is larger than the limit of {limits.DOWNLOAD_BYTES:,} bytes")
