"""Finds out what an optimizer's update of a value depends on, by running a copy of it on small tensors."""

from collections import OrderedDict, defaultdict
from copy import deepcopy
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from optimus_lightning.model.trees import leaves

_STEPS = 3
_SIDE = 128  # from which optimizers factor or quantise a matrix's state


class Reach(IntEnum):
    """What the update of one value reads. ``MODEL`` also stands for an optimizer that cannot be tried."""

    VALUE = 0
    TENSOR = 1
    MODEL = 2


def probe(optimizer: Optimizer, device: torch.device) -> Reach:
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            return _reach(optimizer, device)
    except Exception:  # it makes collectives, needs sparse gradients or a real loss, or holds what cannot be copied
        return Reach.MODEL


def _reach(optimizer: Optimizer, device: torch.device) -> Reach:
    """Each parameter has a twin. Only the twins, or only the ends of all, get other values in the later runs."""
    (plain, shared), (twins, changed) = (_run(optimizer, device, disturbed) for disturbed in ("", "twins"))
    if not _equal([*plain[::2], *shared], [*twins[::2], *changed]):
        return Reach.MODEL
    try:
        ends, flat = (_run(optimizer, device, disturbed)[0] for disturbed in ("ends", "flat"))
    except Exception:  # it takes only matrices
        return Reach.TENSOR
    by_value = _equal(*([value.flatten()[: value.numel() // 3] for value in run] for run in (plain, ends)))
    return Reach.VALUE if by_value and _equal([value.flatten() for value in plain], flat) else Reach.TENSOR


def _run(optimizer: Optimizer, device: torch.device, disturbed: str) -> tuple[list[Tensor], list[Any]]:
    """The parameters after some steps, and the numbers that the groups keep."""
    torch.manual_seed(0)
    copy: Any = _small_copy(optimizer, device, disturbed == "flat")
    generator, calls = torch.Generator().manual_seed(0), list[None]()
    parameters = [parameter for group in copy.param_groups for parameter in group["params"]]
    directions = [torch.randn(p.numel(), generator=generator, device="cpu").to(p) for p in parameters]
    for parameter, direction in zip(parameters, directions, strict=True):
        parameter.data.view(-1).copy_(direction.flip(0))

    def closure() -> Tensor:
        for index, (parameter, direction) in enumerate(zip(parameters, directions, strict=True)):
            gradient = direction + 0.1 * direction.roll(len(calls))
            if disturbed == "ends" or (disturbed == "twins" and index % 2):
                start = parameter.numel() // 3 * (disturbed == "ends")
                gradient[start:] *= -7.0 * (1 + len(calls))
                parameter.data.view(-1)[start:] *= 1.5
            parameter.grad = gradient.view_as(parameter)
        calls.append(None)
        return torch.ones((), device=device)

    for _ in range(_STEPS):
        type(copy).step(copy, closure=closure)
    if len(calls) != _STEPS:
        raise RuntimeError("It runs the step several times.")
    groups = ({key: value for key, value in group.items() if key != "params"} for group in copy.param_groups)
    numbers = [value for value in leaves(list(groups)) if isinstance(value, float | Tensor)]
    return [parameter.detach() for parameter in parameters], numbers


def _small_copy(optimizer: Optimizer, device: torch.device, flat: bool) -> Optimizer:
    """It has the same settings, no hooks, and two small parameters for each kind in each group."""
    smalls: dict[int, Any] = {}
    groups, state = list[dict[str, Any]](), defaultdict[Any, Any](dict)
    for group in optimizer.param_groups:
        smalls |= {id(parameter): nn.Parameter(torch.zeros(1, device=device)) for parameter in group["params"]}
        kinds = {(p.ndim, p.dtype): p for p in group["params"] if p.is_floating_point() and p.requires_grad}
        chosen = []
        for (ndim, dtype), real in [*kinds.items(), *kinds.items()]:
            small = torch.zeros((_SIDE, _SIDE, *[2] * ndim)[:ndim], dtype=dtype, device=device)
            smalls[id(real)] = parameter = nn.Parameter(small.flatten() if flat else small)
            chosen.append(parameter)
            for key, value in optimizer.state.get(real, {}).items():  # some optimizers start with a state
                by_value = isinstance(value, Tensor) and value.ndim
                state[parameter][key] = torch.full_like(parameter, 0.1) if by_value else deepcopy(value)
        chosen = [twin for pair in zip(chosen[: len(kinds)], chosen[len(kinds) :], strict=True) for twin in pair]
        settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        groups.append(deepcopy(settings, smalls) | {"params": chosen})
        if "lr" in group and not group["lr"]:  # as in a warm-up
            groups[-1]["lr"] = groups[-1]["lr"] + 0.01
    copy = smalls[id(optimizer)] = object.__new__(type(optimizer))
    smalls |= {id(optimizer.param_groups): groups, id(optimizer.state): state}
    for name, value in vars(optimizer).items():
        if name != "step":  # a scheduler's wrapper, which would step the real one
            vars(copy)[name] = OrderedDict() if name.endswith("_hooks") else deepcopy(value, smalls)
    return copy


def _equal(ours: list[Any], theirs: list[Any]) -> bool:
    pairs = zip(map(torch.as_tensor, ours), map(torch.as_tensor, theirs), strict=True)
    return all(torch.equal(one.nan_to_num(), other.nan_to_num()) for one, other in pairs)
