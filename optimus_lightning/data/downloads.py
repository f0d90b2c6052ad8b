"""Fetches a URL within limits of time and size."""

import threading
import time
import urllib.parse
import urllib.request
from concurrent import futures
from typing import Any

from optimus_lightning.data import limits

_PIECE = 2**16  # bytes


class _Redirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, req: Any, fp: Any, code: int, msg: str, headers: Any, newurl: str) -> Any:
        fp.close()  # urllib would read this body, however long.
        if urllib.parse.urlsplit(newurl).scheme not in ("http", "https"):
            raise OSError("It redirects to an address that is not HTTP")
        return super().redirect_request(req, fp, code, msg, headers, newurl)


def download(address: str) -> bytes:
    """A thread does the work, as a socket's timeout covers neither name look-ups nor a server that trickles."""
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
            if not (piece := response.read1(_PIECE)):
                if response.length:
                    raise OSError(f"The server stopped {response.length:,} bytes short")
                return bytes(data)
            data += piece
    raise OSError(f"It is larger than the limit of {limits.DOWNLOAD_BYTES:,} bytes")
