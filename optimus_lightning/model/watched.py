"""Parameters that notice their use: those of another stage, and those that are split or wait for their update."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from copy import deepcopy
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from optimus_lightning import internals
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.parts import part_of
from optimus_lightning.model.patching import patched
from optimus_lightning.model.trees import Function, function_name, tensors_in

METADATA = {"dtype", "shape", "ndim", "size", "dim", "numel", "stride", "layout", "is_floating_point", "is_meta"}
METADATA |= {"requires_grad", "grad", "grad_fn", "is_cuda", "is_cpu", "element_size", "__len__", "requires_grad_"}
METADATA |= {"__hash__", "grad_dtype", "nbytes", "itemsize", "nelement", "ndimension", "is_sparse", "is_complex"}
METADATA |= {"is_leaf", "device", internals.can_set_data.__name__}
_now = SimpleNamespace(device_in_step=None, tolerant=False)
MOVES = ("to", "cpu", "cuda")
UNAVAILABLE = (
    "{} is not whole on this rank, and cannot be fetched here. Use the model in a hook of the module or of a callback, "
    "or after fit. If it is too large for the host's memory, save a checkpoint and run `optimus export`."
)
_IN_STEP = (
    "The step reads {}, which another pipeline stage owns. A step must read no weights of other stages. Reach them "
    "only by calling their layer or part, take the module out of the Layout so that every rank holds it, or use "
    "Plan(pp=1)."
)


def operation(func: Function) -> str:
    """The name of a torch function, or of the property that it reads or sets."""
    name = function_name(func)
    return func.__self__.__name__ if name == "__set__" else name  # type: ignore[attr-defined]


def swap(tensor: Tensor, other: Tensor) -> None:
    """Exchange values and gradients. Each object keeps its identity, so optimizers and callbacks may hold it."""
    with internals.without_subclasses():
        if tensor.is_leaf:
            other.requires_grad_(tensor.requires_grad)
        internals.swap_tensor_impl(tensor, other)


def storage_users(tensor: Tensor) -> int:
    """It grows by one with each tensor that shares this one's memory."""
    return internals.storage_use_count(internals.storage_address(tensor.untyped_storage()))


class Intercepted(nn.Parameter):
    """A parameter whose uses ``intercept`` sees first. That returns a result, or ``NotImplemented`` to go on."""

    intercept: ClassVar[Callable[[str, Any, dict[str, Any]], Any] | None] = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        value = self.data
        if not isinstance(self, Intercepted):  # that use has fetched it
            return deepcopy(self, memo)
        return memo.setdefault(id(self), nn.Parameter(value.clone(), self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        value = self.data
        with internals.without_subclasses():
            plain = value.as_subclass(Tensor)
        plain = nn.Parameter(plain, self.requires_grad) if isinstance(self, nn.Parameter) else plain
        return plain.__reduce_ex__(protocol)


class RemoteParameter(Intercepted):
    """A meta parameter that refuses to take part in a computation, which a plain one would silently spoil."""

    path: str

    @staticmethod
    def meta(tensor: Tensor) -> Tensor:
        """A plain meta tensor with the shape of the whole weight."""
        return torch.empty(part_of(tensor).shape, dtype=tensor.dtype, device="meta")

    @classmethod
    def replace(cls, tensor: Tensor, path: str) -> None:
        """Drop the values of a parameter, or of a view of one."""
        swap(tensor, cls.meta(tensor))
        tensor.__class__, vars(tensor)["path"] = cls, path

    @classmethod
    def in_step(cls, device: torch.device) -> AbstractContextManager[None]:
        """Allow only metadata, and report ``device``: Hugging Face models take theirs from their first parameter."""
        return patched([(_now, "device_in_step", device)])

    @classmethod
    def tolerated(cls) -> AbstractContextManager[None]:
        """Allow what stays on the meta device, for a caller that drops or fills in such results."""
        return patched([(_now, "tolerant", True)])

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation(func), kwargs or {}
        stepping = _now.device_in_step is not None
        if stepping and name == "device":
            return _now.device_in_step
        if not stepping and name == "equal" and cls.intercept is None:  # as Lightning's fine-tuning looks them up
            return args[0] is args[1]
        if cls.intercept is not None and (result := cls.intercept(name, args, kwargs)) is not NotImplemented:
            return result
        tensors = list(tensors_in((args, kwargs)))
        if (remote := next((tensor for tensor in tensors if isinstance(tensor, cls)), None)) is None:
            return func(*args, **kwargs)
        if not stepping and (name in MOVES or (name == "data" and args[1:] and args[1] is remote)):
            return remote  # Module.to() leaves it as it is
        with internals.without_subclasses():
            if name not in METADATA and not (_now.tolerant and all(tensor.is_meta for tensor in tensors)):
                raise OptimusError((_IN_STEP if stepping else UNAVAILABLE).format(remote.path))
            result = func(*args, **kwargs)
        if name in ("detach", "data") and result is not None:
            cls.replace(result, remote.path)
        return result


class Watched(Intercepted):
    """A parameter has this class only while something watches it, as optimizers have fast paths for plain ones."""

    @classmethod
    def watch(cls, parameter: nn.Parameter, reason: str, on_use: Callable[[], None]) -> None:
        vars(parameter).setdefault("_watchers", {})[reason] = on_use
        parameter.__class__ = cls

    @classmethod
    def release(cls, parameter: nn.Parameter, reason: str) -> None:
        watchers = vars(parameter).get("_watchers", {})
        if watchers.pop(reason, None) is not None and not watchers:
            del vars(parameter)["_watchers"]
            parameter.__class__ = nn.Parameter

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation(func), kwargs or {}
        if cls.intercept is not None and (result := cls.intercept(name, args, kwargs)) is not NotImplemented:
            return result
        if name not in METADATA:
            for tensor in list(tensors_in((args, kwargs))):
                for on_use in list(vars(tensor).get("_watchers", {}).values()):
                    on_use()
        if any(kind is not cls and kind is not Tensor for kind in types):
            return NotImplemented
        with internals.without_subclasses():
            return func(*args, **kwargs)
