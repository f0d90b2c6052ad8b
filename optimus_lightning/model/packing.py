"""Separates any picklable value into its tensors and the structure around them."""

import io
import pickle
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

_unpacking = threading.local()


class Packed(NamedTuple):
    """A value as a pickle without its tensors, and those tensors."""

    structure: bytes
    tensors: Sequence[Tensor]

    def unpack(self) -> Any:
        """The value, in fresh containers."""
        _unpacking.tensors = self.tensors
        try:
            return pickle.loads(self.structure)
        finally:
            _unpacking.tensors = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Packed":
        return Packed(self.structure, [function(tensor) for tensor in self.tensors])


def pack(value: Any) -> Packed:
    """A tensor that occurs twice is listed once."""
    stream = io.BytesIO()
    pickler = _Pickler(stream, pickle.HIGHEST_PROTOCOL)
    pickler.tensors = []
    pickler.dump(value)
    return Packed(stream.getvalue(), pickler.tensors)


class _Pickler(pickle.Pickler):
    tensors: list[Tensor]

    def reducer_override(self, obj: Any) -> Any:
        """Unlike ``persistent_id``, it is not called for numbers, strings and plain containers."""
        if not isinstance(obj, Tensor):
            return NotImplemented
        self.tensors.append(obj)
        return _tensor, (len(self.tensors) - 1,)


def _tensor(index: int) -> Tensor:
    return _unpacking.tensors[index]
