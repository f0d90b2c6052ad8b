"""What trainers and producers send each other: JSON and tensors' bytes, and nothing that could run.

ZeroMQ's CURVE encrypts each connection, and both ends must prove that they have the key. A trainer first asks for the
producer's ``settings``, and then sends an ``order`` for each batch.
"""

import os
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
import zmq
from torch import Tensor

from optimus_lightning.data.batches import Made
from optimus_lightning.data.locations import cause
from optimus_lightning.distributed.wire import TensorMeta, flat_size, flatten, unflatten
from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.mix import Size

VERSION = {"protocol": 3}
PORT, KEY_FILE = 29600, "~/.config/optimus-lightning/producer.key"
_HOST = torch.device("cpu")
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


def address_of(text: Any) -> tuple[str, int]:
    """The host and the port of ``host:port`` or ``[host]:port``."""
    host, _, port = str(text).rpartition(":")
    if not host or not (port.isascii() and port.isdigit()) or int(port) > 65535:
        raise OptimusError(f"A producer's address is host:port, such as 127.0.0.1:{PORT}, not {text!r}.")
    return host.strip("[]"), int(port)


def key_pair(file: Any, create: bool = False) -> tuple[bytes, bytes]:
    """The public and the secret key. A new file appears whole, and only its owner can read it."""
    path = Path(str(file)).expanduser()
    try:
        if create and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft, suppress(FileExistsError):
                draft.write(zmq.curve_keypair()[1] + b"\n")
                os.link(draft.name, path)
        return zmq.curve_public(secret := path.read_bytes().strip()), secret
    except (OSError, ValueError, zmq.ZMQError) as error:
        advice = "`optimus preprocess` makes it. Copy it to this node, or name it with data.producer_key."
        raise OptimusError(f"The producers' key {path} cannot be read: {cause(error)} {advice}") from None


def encode(made: Made) -> tuple[dict[str, Any], Any]:
    tensors = {key: value for key, value in made.batch.items() if isinstance(value, Tensor)}
    header = {
        "batch": {key: None if key in tensors else value for key, value in made.batch.items()},
        "tensors": {key: [value.shape, str(value.dtype)] for key, value in tensors.items()},
        "coming": None if made.coming is None else [[asdict(size) for size in sizes] for sizes in made.coming],
    }
    return made._asdict() | header, flatten(list(tensors.values()), _HOST).numpy()


def decode(header: dict[str, Any], data: Any) -> Made:
    described = [TensorMeta(tuple(shape), _DTYPES[dtype], True, False) for shape, dtype in header["tensors"].values()]
    flat = torch.empty(flat_size(described), dtype=torch.uint8, device=_HOST)
    np.copyto(flat.numpy(), np.frombuffer(data, np.uint8))
    made = Made(**{key: header[key] for key in Made._fields})
    tensors = dict(zip(header["tensors"], unflatten(flat, described, _HOST), strict=True))
    coming = header["coming"] and [[Size(**size) for size in sizes] for sizes in header["coming"]]
    return made._replace(batch=made.batch | tensors, coming=coming)
