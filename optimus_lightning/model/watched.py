"""Parameters that notice their use: those of another stage, and those that are split or wait for their update."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import nn

from optimus_lightning.model.parts import part_of
from optimus_lightning.model.trees import function_name, tensors_in
from optimus_lightning.plan.errors import OptimusError

METADATA = frozenset(
    {"dtype", "shape", "ndim", "size", "dim", "numel", "stride", "layout", "is_floating_point", "is_meta", "is_leaf"}
    | {"requires_grad", "grad", "grad_fn", "is_cuda", "is_cpu", "element_size", "__len__", "__set__", "requires_grad_"}
)


class Absent(nn.Parameter):
    """A meta parameter that refuses to take part in a computation, which a plain one would silently spoil."""

    path: str
    _device_in_step: ClassVar[torch.device | None] = None

    @classmethod
    def like(cls, parameter: nn.Parameter, path: str) -> "Absent":
        absent = cls(
            torch.empty(part_of(parameter).shape, dtype=parameter.dtype, device="meta"), parameter.requires_grad
        )
        absent.path = path
        return absent

    @classmethod
    @contextmanager
    def in_step(cls, device: torch.device) -> Iterator[None]:
        """Allow only metadata, and report ``device``: Hugging Face models take theirs from their first parameter."""
        cls._device_in_step = device
        try:
            yield
        finally:
            cls._device_in_step = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        warnings.warn(
            "Weights of other pipeline stages are being saved without their values. "
            "Save trainer.strategy.full_state_dict(), or call trainer.save_checkpoint().",
            stacklevel=2,
        )
        return super().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function_name(func), kwargs or {}
        stepping = cls._device_in_step is not None
        if stepping and name == "device":
            return cls._device_in_step
        if not stepping and name in ("to", "cpu", "cuda") and isinstance(args[0], cls):
            return args[0]
        if not stepping and name == "equal":  # Lightning's fine-tuning callbacks look parameters up by value
            return args[0] is args[1]
        if not stepping and name == "detach":  # so that a state_dict() can still tell when it is saved
            with torch._C.DisableTorchFunctionSubclass():
                detached = cls(func(*args), requires_grad=False)
            detached.path = getattr(args[0], "path", "A weight")
            return detached
        with torch._C.DisableTorchFunctionSubclass():
            tensors = list(tensors_in((args, kwargs)))
            if name not in METADATA and (stepping or not all(tensor.is_meta for tensor in tensors)):
                path = next(getattr(tensor, "path", "a weight") for tensor in tensors if isinstance(tensor, cls))
                raise OptimusError(_IN_STEP.format(path) if stepping else _OUTSIDE_STEP.format(path))
            return func(*args, **kwargs)


_IN_STEP = (
    "The step reads {}, which another pipeline stage owns. A step must read no weights of other stages. Reach them "
    "only by calling their layer or part, take the module out of the Layout so that every rank holds it, or use "
    "Plan(pp=1)."
)
_OUTSIDE_STEP = (
    "{} is on another pipeline stage. The whole model is available in validation_step, test_step and predict_step, "
    "and from trainer.strategy.full_state_dict()."
)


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
