"""What a call depends on beside its arguments and the weights. It travels with the call."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import nn

from optimus_lightning import internals
from optimus_lightning.model.state import Changes

_ADAPTERS = [switch.name for switch in internals.adapter_switches]  # where peft's layers keep them


class Numerics(NamedTuple):
    """Grad mode, the dtype of autocast if that is on, and the default dtype."""

    grad: bool
    autocast: torch.dtype | None
    dtype: torch.dtype

    @classmethod
    def now(cls, device: torch.device) -> "Numerics":
        autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        return cls(torch.is_grad_enabled(), autocast, torch.get_default_dtype())

    @contextmanager
    def applied(self, device: torch.device) -> Iterator[None]:
        """Autocast caches no weights, as the microbatches would share the casts' graph."""
        if self == Numerics.now(device):
            yield
            return
        dtype = torch.get_default_dtype()
        torch.set_default_dtype(self.dtype)
        try:
            autocast = torch.autocast(device.type, self.autocast, self.autocast is not None, cache_enabled=False)
            with torch.set_grad_enabled(self.grad), autocast:
                yield
        finally:
            torch.set_default_dtype(dtype)


class Mode(NamedTuple):
    """Which modules are in training mode, which parameters train, and peft's active or disabled adapters."""

    training: bytes
    trainable: bytes
    adapters: tuple[Any, ...]


class Context(NamedTuple):
    """A call's numerics and mode. ``given`` is what the step has changed in the part's state."""

    numerics: Numerics
    mode: Mode
    given: Changes


class Modes:
    """Reads and sets one model's :class:`Mode`. Read it again after the user's code has run, to renew ``current``."""

    def __init__(self, root: nn.Module) -> None:
        self._modules = list(root.modules())
        self._parameters = [p for _, p in root.named_parameters() if p.is_floating_point()]
        slots = product(self._modules, _ADAPTERS)
        self._adapters = [(owner, name) for owner, name in slots if name in vars(owner) or hasattr(type(owner), name)]
        self._places: dict[nn.Module, list[list[int]]] = {}
        self.read()

    def read(self) -> Mode:
        with internals.without_torch_function():
            trainable = bytes([parameter.requires_grad for parameter in self._parameters])
        adapters = tuple(_frozen(getattr(module, name)) for module, name in self._adapters)
        self.current = Mode(bytes([module.training for module in self._modules]), trainable, adapters)
        return self.current

    def holds_in(self, module: nn.Module, mode: Mode) -> bool:
        """Whether one module is as in ``mode``, which takes less time than reading all."""
        if module not in self._places:
            inside = {id(each) for each in (*module.modules(), *module.parameters())}
            owners = self._modules, self._parameters, [owner for owner, _ in self._adapters]
            self._places[module] = [[at for at, each in enumerate(found) if id(each) in inside] for found in owners]
        modules, parameters, adapters = self._places[module]
        with internals.without_torch_function():
            return (
                all(self._modules[at].training == mode.training[at] for at in modules)
                and all(self._parameters[at].requires_grad == mode.trainable[at] for at in parameters)
                and all(_frozen(getattr(*self._adapters[at])) == mode.adapters[at] for at in adapters)
            )

    def set(self, mode: Mode) -> None:
        if mode == self.current:
            return
        for module, training in zip(self._modules, mode.training, strict=True):
            vars(module)["training"] = bool(training)
        with internals.without_torch_function():
            for parameter, trainable in zip(self._parameters, mode.trainable, strict=True):
                parameter.requires_grad_(bool(trainable))
        for (module, name), value in zip(self._adapters, mode.adapters, strict=True):
            vars(module)[name] = list(value) if isinstance(value, tuple) else value
        self.current = mode

    @contextmanager
    def applied(self, mode: Mode) -> Iterator[None]:
        own = self.current
        self.set(mode)
        try:
            yield
        finally:
            self.set(own)


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
