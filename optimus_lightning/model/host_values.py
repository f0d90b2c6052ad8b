"""Keeps a batch's masks, labels and grids on the host too, so that reading them never waits for the device.

A small integer tensor may have a **twin** on the host. Under ``reading()``, plain arithmetic on such tensors is
repeated on their twins, and a read gets the twin's value. A tensor that has no twin, or was edited, is read as usual.
"""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from optimus_lightning import internals
from optimus_lightning.model.trees import function_name, leaves, tensors_in

DEVICES = ("cuda",)  # those that run behind their host
_LARGEST = 1 << 18  # values
_HOST = torch.device("cpu")
_READS = frozenset({"tolist", "item", "__bool__", "__int__", "__float__", "__index__", "equal"})
_FACTORIES = frozenset({"arange", "zeros", "ones", "full", "tensor"})
# Only functions that give the same integers on every device.
_OPERATORS = "eq ne lt le gt ge add sub mul floordiv mod neg and or invert radd rsub rmul getitem"
_FUNCTIONS = """eq ne lt le gt ge add sub mul floor_divide remainder neg abs clamp logical_and logical_or logical_not
    sum prod cumsum any all amax amin max min diff count_nonzero where masked_fill to cuda long int bool clone detach
    contiguous view reshape flatten squeeze unsqueeze transpose permute expand repeat repeat_interleave narrow select
    index_select unbind split flip roll pad cat stack zeros_like ones_like full_like new_ones new_zeros"""
_REPEATED = frozenset({*_FUNCTIONS.split(), *(f"__{name}__" for name in _OPERATORS.split()), *_FACTORIES})

_twins: WeakIdKeyDictionary = WeakIdKeyDictionary()  # each with the version of its tensor

Twins = tuple[tuple[int, np.ndarray], ...]  # as they travel: by place in a list of tensors


def remember(batch: Any) -> None:
    """Before a batch goes to the device, which it must then do under ``reading()``."""
    for tensor in leaves(batch):
        if _may_have_twin(tensor) and tensor.is_cpu:
            _note(tensor, tensor.clone())


def reading() -> AbstractContextManager[Any]:
    return _Reading() if len(_twins) else nullcontext()


def upload(values: Tensor | Sequence[int], device: torch.device) -> Tensor:
    """Indices from the host. A plain copy would wait until the device has nothing left to do."""
    with internals.without_torch_function():
        twin = torch.as_tensor(values, device=_HOST)
        if device.type not in DEVICES:
            return twin.to(device)
        tensor = twin.clone() if device == _HOST else twin.contiguous().pin_memory().to(device, non_blocking=True)
    _note(tensor, twin)
    return tensor


def is_at_hand(tensor: Tensor) -> bool:
    """Whether reading it waits for nothing."""
    return tensor.device.type not in DEVICES or _twin(tensor) is not None


def twins_of(tensors: Sequence[Tensor]) -> Twins:
    with internals.without_torch_function():
        return tuple((place, twin.numpy()) for place, t in enumerate(tensors) if (twin := _twin(t)) is not None)


def adopt(tensors: Sequence[Tensor], twins: Twins) -> None:
    for place, values in twins:
        _note(tensors[place], torch.from_numpy(values.copy()))


class _Reading(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name, twin = function_name(func), _twin(args[0]) if args else None
        if twin is not None and name in ("data", "data_ptr", "numpy"):  # an edit through these changes no version
            _twins.clear()
        elif twin is not None and name in _READS and (mirrored := _mirrored(args, kwargs)):
            return func(*mirrored[0], **mirrored[1])
        elif twin is not None and name == "cpu":
            return twin.clone()
        elif twin is not None and name == "nonzero" and len(args) == 1 and not kwargs:
            return upload(twin.nonzero(), args[0].device)
        result = func(*args, **kwargs)
        if twin is not None and name == "__deepcopy__":
            _note(result, twin)
        elif name in _REPEATED and type(result) in (Tensor, tuple):
            results = result if isinstance(result, tuple) else (result,)
            if results and all(map(_is_tracked, results)) and (mirrored := _mirrored(args, kwargs)):
                _repeat(func, *mirrored, name, results)
        return result


def _repeat(func: Any, args: Any, kwargs: dict[str, Any], name: str, results: Iterable[Tensor]) -> None:
    if "out" in kwargs:
        return
    with suppress(RuntimeError):  # such as a view that the twin's strides do not allow
        own = args[0] if name == "cuda" else func(*args, **kwargs | ({"device": _HOST} if name in _FACTORIES else {}))
        for tensor, twin in zip(results, own if isinstance(own, tuple) else (own,), strict=True):
            _note(tensor, twin)


def _mirrored(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """The arguments as the host has them, if it has all."""
    if any(_twin(tensor) is None for tensor in tensors_in((args, kwargs))):
        return None

    def on_host(value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(on_host, value))
        names_device = isinstance(value, torch.device) or (isinstance(value, str) and value.startswith(DEVICES))
        return _twin(value) if isinstance(value, Tensor) else _HOST if names_device else value

    return on_host(args), {key: _HOST if key == "device" else on_host(value) for key, value in kwargs.items()}


def _may_have_twin(value: Any) -> bool:
    plain = type(value) is Tensor and value.layout == torch.strided and not (value.is_nested or value.is_inference())
    return plain and not (value.is_floating_point() or value.is_complex()) and value.numel() <= _LARGEST


def _is_tracked(value: Any) -> bool:
    return _may_have_twin(value) and value.device.type in DEVICES


def _note(tensor: Tensor, twin: Tensor) -> None:
    with internals.without_torch_function():
        if twin.is_cpu and twin is not tensor and not tensor.is_inference():
            _twins[tensor] = internals.version(tensor), twin


def _twin(value: Any) -> Tensor | None:
    if type(value) is not Tensor or (found := _twins.get(value)) is None:
        return None
    with internals.without_torch_function():
        return found[1] if found[0] == internals.version(value) else None
