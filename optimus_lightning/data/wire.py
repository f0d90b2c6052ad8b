"""What trainers and producers put into a producer's store: JSON and safetensors, and nothing that could run.

``settings``            the producer's, as JSON
``orders``              a queue of JSON orders, each with a name that its trainer made up
``wanted/NAME``         a counter that the trainer raises as it reads, and deletes when it is done
``answer/NAME``         JSON: everything but the tensors, and their number of parts
``answer/NAME/PART``    the tensors
"""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import safetensors.torch
from torch import Tensor

from optimus_lightning.data.batches import Made
from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.plan.mix import Size

VERSION = {"protocol": 1}
SETTINGS, ORDERS = "settings", "orders"
PORT = 29600
POLL = 0.005  # seconds
_PART = 2**22  # bytes; a store refuses values over 8 MiB


def address_of(text: Any) -> tuple[str, int]:
    """From ``host:port`` or ``[host]:port``."""
    host, _, port = str(text).rpartition(":")
    if not host or not (port.isascii() and port.isdigit()) or int(port) > 65535:
        raise OptimusError(f"A producer's address is host:port, such as 127.0.0.1:{PORT}, not {text!r}.")
    return host.strip("[]"), int(port)


def encode(made: Made) -> tuple[str, list[bytes]]:
    tensors = {key: value.contiguous() for key, value in made.batch.items() if isinstance(value, Tensor)}
    data = safetensors.torch.save(tensors)
    parts = [data[start : start + _PART] for start in range(0, len(data), _PART)]
    plain = {key: None if key in tensors else value for key, value in made.batch.items()}
    coming = None if made.coming is None else [[asdict(size) for size in sizes] for sizes in made.coming]
    return json.dumps(made._asdict() | {"batch": plain, "coming": coming, "parts": len(parts)}), parts


def decode(header: dict[str, Any], parts: Sequence[bytes]) -> Made:
    made = Made(**{key: header[key] for key in Made._fields})
    coming = header["coming"] and [[Size(**size) for size in sizes] for sizes in header["coming"]]
    return made._replace(batch=made.batch | safetensors.torch.load(b"".join(parts)), coming=coming)
