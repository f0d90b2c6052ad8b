"""What trainers and producers send each other: JSON and safetensors, and nothing that could run.

ZeroMQ's CURVE encrypts each connection, and both ends must prove that they have the key. A request holds the trainer's
settings and an order, or no order if it only asks whether the settings agree. The answer is a status and its body.
"""

import json
import os
import re
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import zmq
from torch import Tensor

from optimus_lightning.data.batches import Made
from optimus_lightning.data.faults import naming
from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.mix import Size

VERSION = {"protocol": 4}
DONE, DIFFERS, FAILED = b"done", b"differs", b"failed"
PORT, KEY_FILE = 29600, "~/.config/optimus-lightning/producer.key"


def address_of(text: Any) -> tuple[str, int]:
    """The host and the port of ``host:port`` or ``[host]:port``."""
    match = re.fullmatch(r"(\w[\w.-]*|\[[\w:.%]+\]):(\d{1,5})", str(text), re.ASCII)
    if not match or int(match[2]) > 65535:
        raise OptimusError(f"A producer's address is host:port, such as 127.0.0.1:{PORT}, not {text!r}.")
    return match[1].strip("[]"), int(match[2])


def key_pair(file: Any, create: bool = False) -> tuple[bytes, bytes]:
    """The public and the secret key. A new file appears whole, and only its owner can read it."""
    path = Path(str(file)).expanduser()
    with naming(f"data.producer_key must be the key that `optimus preprocess` makes, but {path} cannot be read"):
        if create and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft, suppress(FileExistsError):
                draft.write(zmq.curve_keypair()[1] + b"\n")
                os.link(draft.name, path)
        return zmq.curve_public(secret := path.read_bytes().strip()), secret


def encode(made: Made) -> list[bytes]:
    tensors = {key: value.contiguous() for key, value in made.batch.items() if isinstance(value, Tensor)}
    rest = made._asdict() | {"batch": made.batch | dict.fromkeys(tensors)}
    return [json.dumps(rest, default=asdict).encode(), safetensors.torch.save(tensors)]


def decode(rest: bytes, tensors: bytes) -> Made:
    made = json.loads(rest)
    coming = made["coming"] and [[Size(**size) for size in sizes] for sizes in made["coming"]]
    return Made(**made | {"batch": made["batch"] | safetensors.torch.load(tensors), "coming": coming})
