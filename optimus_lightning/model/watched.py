"""Parameters that notice their use: while their update is still on its way, or while they are split in a step."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn

from optimus_lightning.model.absent import METADATA
from optimus_lightning.model.trees import function_name, tensors_in


class Watched(nn.Parameter):
    """A parameter has this class only while something watches it, as optimizers have fast paths for plain ones."""

    _watchers: ClassVar[dict[int, dict[str, Callable[[], None]]]] = {}

    @classmethod
    def watch(cls, parameter: nn.Parameter, reason: str, on_use: Callable[[], None]) -> None:
        cls._watchers.setdefault(id(parameter), {})[reason] = on_use
        parameter.__class__ = cls

    @classmethod
    def release(cls, parameter: nn.Parameter, reason: str) -> None:
        watchers = cls._watchers.get(id(parameter), {})
        if watchers.pop(reason, None) is not None and not watchers:
            del cls._watchers[id(parameter)]
            parameter.__class__ = nn.Parameter

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function_name(func), kwargs or {}
        name = func.__self__.__name__ if name == "__set__" else name
        if name not in METADATA and name not in ("device", "__hash__", "grad_dtype"):
            for tensor in list(tensors_in((args, kwargs))):
                for on_use in list(cls._watchers.get(id(tensor), {}).values()):
                    on_use()
        if any(kind is not cls and kind is not torch.Tensor for kind in types):
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)
