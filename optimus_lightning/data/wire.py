"""What trainers and producers put into a producer's store: JSON and tensors' bytes, and nothing that could run.

``settings``            the producer's, as JSON
``orders``              a queue of JSON orders, each with a name that its trainer made up
``wanted/NAME``         a counter that the trainer raises as it reads, and deletes when it is done
``answer/NAME``         JSON: everything but the tensors' values
``answer/NAME/PART``    those values
"""

import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optimus_lightning.data.batches import Made
from optimus_lightning.distributed.wire import TensorMeta, flat_size, flatten, unflatten
from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.mix import Size

VERSION = {"protocol": 2}
SETTINGS, ORDERS = "settings", "orders"
PORT = 29600
POLL = 0.005  # seconds
_PART = 2**22  # bytes; a store refuses values over 8 MiB
_HOST = torch.device("cpu")
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


def address_of(text: Any) -> tuple[str, int]:
    """The host and the port of ``host:port`` or ``[host]:port``."""
    host, _, port = str(text).rpartition(":")
    if not host or not (port.isascii() and port.isdigit()) or int(port) > 65535:
        raise OptimusError(f"A producer's address is host:port, such as 127.0.0.1:{PORT}, not {text!r}.")
    return host.strip("[]"), int(port)


def encode(made: Made) -> tuple[str, list[bytes]]:
    tensors = {key: value for key, value in made.batch.items() if isinstance(value, Tensor)}
    data = flatten(list(tensors.values()), _HOST).numpy()
    parts = [data[start : start + _PART].tobytes() for start in range(0, len(data), _PART)]
    header = {
        "batch": {key: None if key in tensors else value for key, value in made.batch.items()},
        "tensors": {key: [value.shape, str(value.dtype)] for key, value in tensors.items()},
        "coming": None if made.coming is None else [[asdict(size) for size in sizes] for sizes in made.coming],
    }
    return json.dumps(made._asdict() | header), parts


def decode(header: dict[str, Any], read: Callable[[int], bytes]) -> Made:
    """Rebuild a batch from the parts that ``read`` gives by number. Small parts do not hold up the training thread."""
    described = [TensorMeta(tuple(shape), _DTYPES[dtype], True, False) for shape, dtype in header["tensors"].values()]
    flat = torch.empty(flat_size(described), dtype=torch.uint8, device=_HOST)
    for number, part in enumerate(flat.split(_PART)):
        np.copyto(part.numpy(), np.frombuffer(read(number), np.uint8).reshape(len(part)))
    made = Made(**{key: header[key] for key in Made._fields})
    tensors = dict(zip(header["tensors"], unflatten(flat, described, _HOST), strict=True))
    coming = header["coming"] and [[Size(**size) for size in sizes] for sizes in header["coming"]]
    return made._replace(batch=made.batch | tensors, coming=coming)
