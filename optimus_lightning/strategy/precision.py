"""What Lightning's precision plugins leave out: master weights, exact rotary frequencies, and fused clipping."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch.plugins import Precision
from torch import Tensor, nn
from torch.optim import Optimizer

from optimus_lightning.checkpoint.tensors import MASTER
from optimus_lightning.model.patching import Patch
from optimus_lightning.model.state import package_of
from optimus_lightning.strategy.packages import MixedPlugins

HALVES = (torch.bfloat16, torch.float16)


def convert(module: nn.Module, plugin: Any) -> None:
    """Rounded rotary frequencies would shift a pretrained model's positions, so they stay as Transformers made them."""
    rotary = (one for one in module.modules() if package_of(type(one)) == "transformers")
    kept = [(one, name, b) for one in rotary for name, b in one.named_buffers(recurse=False) if "inv_freq" in name]
    plugin.convert_module(module)
    for owner, name, buffer in kept:
        if getattr(owner, name).dtype in HALVES:
            setattr(owner, name, buffer)


def clipping(plugin: Any) -> Iterator[Patch]:
    """Lightning refuses to clip for a fused optimizer, which unscales by itself. Without a scaler there is no need."""
    if type(plugin) in MixedPlugins and plugin.scaler is None:
        yield plugin, "clip_gradients", partial(Precision.clip_gradients, plugin)


@contextmanager
def master_weights(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """In here, each 16-bit parameter that has a gradient is its 32-bit master, so that small updates add up.

    A value that something else has changed since the last update replaces its master.
    """
    swapped = []
    for optimizer in optimizers:
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        for parameter in (p for p in parameters if p.dtype in HALVES and p.grad is not None):
            state, narrow, gradient = optimizer.state[parameter], parameter.data, parameter.grad
            master = state.pop(MASTER, None)  # optimizers take an empty state for a new one
            master = narrow.float() if master is None else torch.where(master.to(narrow) == narrow, master, narrow)
            state.update({key: v.float() for key, v in state.items() if type(v) is Tensor and v.dtype in HALVES})
            _set(parameter, master, gradient.float())
            swapped.append((optimizer, parameter, narrow, gradient))
    try:
        yield
    finally:
        for optimizer, parameter, narrow, gradient in swapped:
            optimizer.state[parameter][MASTER] = parameter.data
            _set(parameter, narrow.copy_(parameter.data), gradient)


def restore_widths(state: dict[str, Any], saved: Mapping[str, Any], parameter: Tensor) -> None:
    """Loading has rounded the state to its parameter's type."""
    if parameter.dtype not in HALVES:
        state.pop(MASTER, None)
    elif MASTER in saved:
        rounded = (key for key, value in state.items() if type(value) is Tensor and value.dtype == parameter.dtype)
        state.update({key: saved[key].to(parameter.device, copy=True) for key in rounded})


def _set(parameter: Tensor, value: Tensor, gradient: Tensor) -> None:
    parameter.grad, parameter.data = None, value
    parameter.grad_dtype = None
    parameter.grad = gradient
