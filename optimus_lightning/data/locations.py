"""Where the bytes of an image or a clip are: in a file, in a tar shard, in the row itself or at a URL."""

import base64
import io
import os
import re
import stat
import threading
import time
import urllib.parse
import urllib.request
from concurrent import futures
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from optimus_lightning.data import limits
from optimus_lightning.errors import OptimusError

_SCHEME = re.compile(r"([a-z][a-z0-9+.-]{1,20})://", re.IGNORECASE)
_LONGEST_PATH = 4096
_BLOCK = 2**16  # bytes of a download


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
class Embedded:
    """A file whose bytes came with the row."""

    data: bytes = field(repr=False)

    def read_bytes(self) -> bytes:
        return self.data

    def __str__(self) -> str:
        return f"the embedded file of {len(self.data)} bytes"


@dataclass(frozen=True)
class Url:
    """An HTTP address that the user has allowed to be fetched. Each read fetches it."""

    address: str

    def read_bytes(self) -> bytes:
        return download(self.address)

    def __str__(self) -> str:
        return self.address


def locate(text: str, root: Path, allow_urls: bool) -> Path | Embedded | Url:
    """What a row's path, data URI or URL stands for. No file needs to exist yet."""
    text = text.strip()
    if text[:5].lower() == "data:" and "," in text:
        kind, _, payload = text.partition(",")
        data = urllib.parse.unquote_to_bytes(payload)
        try:
            return Embedded(base64.b64decode(data + b"==") if kind.lower().endswith(";base64") else data)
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
    file = io.BytesIO(source.read_bytes()) if isinstance(source, Member | Embedded | Url) else open_file(source)
    if not file.read(1):
        file.close()
        raise OSError("The file is empty")
    file.seek(0)
    return file


def cause(error: BaseException) -> str:
    """An error as a sentence, without the path that an OSError repeats."""
    text = getattr(error, "strerror", None) or getattr(error, "error_string", None) or str(error)
    return f"{text or type(error).__name__}".rstrip(".") + "."


class _Redirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, req: Any, fp: Any, code: int, msg: str, headers: Any, newurl: str) -> Any:
        fp.close()  # urllib would read this body, however long.
        if urllib.parse.urlsplit(newurl).scheme not in ("http", "https"):
            raise OSError("It redirects to an address that is not HTTP")
        return super().redirect_request(req, fp, code, msg, headers, newurl)


def download(address: str) -> bytes:
    """Fetch a URL within the limits. A thread does it, as a socket's timeout misses look-ups and slow servers."""
    result: futures.Future[bytes] = futures.Future()

    def work() -> None:
        try:
            result.set_result(_fetch(address))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    try:
        return result.result(limits.DOWNLOAD_SECONDS)
    except (futures.TimeoutError, TimeoutError):
        raise OSError(f"It did not arrive within the limit of {limits.DOWNLOAD_SECONDS:g} seconds") from None


def _fetch(address: str) -> bytes:
    deadline, data = time.monotonic() + limits.DOWNLOAD_SECONDS, bytearray()
    quoted = urllib.parse.quote(address, safe="%/:=&?~#+!$,;'@()*[]")
    request = urllib.request.Request(quoted, headers={"User-Agent": "optimus-lightning"})
    with urllib.request.build_opener(_Redirects).open(request, timeout=limits.DOWNLOAD_SECONDS) as response:
        while len(data) + (response.length or 0) <= limits.DOWNLOAD_BYTES:
            if time.monotonic() > deadline:
                raise TimeoutError
            if not (block := response.read1(_BLOCK)):
                if response.length:
                    raise OSError(f"The server stopped {response.length:,} bytes short")
                return bytes(data)
            data += block
    raise OSError(f"It is larger than the limit of {limits.DOWNLOAD_BYTES:,} bytes")
