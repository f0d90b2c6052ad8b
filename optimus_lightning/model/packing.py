"""Separates any picklable value into its tensors and the structure around them."""

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Packed(NamedTuple):
    structure: bytes
    tensors: Sequence[Tensor]

    def unpack(self) -> Any:
        """The value, in fresh containers."""
        return _Unpickler(self).load()

    def map(self, function: Callable[[Tensor], Tensor]) -> "Packed":
        return Packed(self.structure, [function(tensor) for tensor in self.tensors])


def pack(value: Any) -> Packed:
    stream = io.BytesIO()
    pickler = _Pickler(stream, pickle.HIGHEST_PROTOCOL)
    pickler.tensors = {}
    pickler.dump(value)
    return Packed(stream.getvalue(), [tensor for _, tensor in pickler.tensors.values()])


class _Pickler(pickle.Pickler):
    tensors: dict[int, tuple[int, Tensor]]

    def persistent_id(self, obj: Any) -> int | None:
        return self.tensors.setdefault(id(obj), (len(self.tensors), obj))[0] if isinstance(obj, Tensor) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, packed: Packed) -> None:
        super().__init__(io.BytesIO(packed.structure))
        self.tensors = packed.tensors

    def persistent_load(self, pid: int) -> Tensor:
        return self.tensors[pid]
