"""Keeps tensor parallelism from being silently wrong: a share taken for the whole weight, or a wrong layout."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from optimus_lightning import internals
from optimus_lightning.distributed.tensor.group import TensorGroup
from optimus_lightning.errors import OptimusError
from optimus_lightning.internals import without_dispatch_modes
from optimus_lightning.model.parts import Split, part_of
from optimus_lightning.model.patching import patched
from optimus_lightning.model.shard import whole
from optimus_lightning.model.splitting import Splitting
from optimus_lightning.model.trees import Arguments, pack, tensors_in
from optimus_lightning.model.watched import Watched

_FIX = (
    "Check column=, row= and heads=. A fused projection needs its count, as in column={'qkv': 3}, a head count that "
    "the layer stores belongs in heads=, and the rest of the layer must treat each token by itself. Or use tp=1."
)


@contextmanager
def in_step(parameters: Sequence[tuple[str, nn.Parameter]]) -> Iterator[None]:
    """Inside a step, a split weight raises when anything but its own module reads it."""
    for name, parameter in parameters:
        Watched.watch(parameter, "split", partial(_refuse_read, name))
    try:
        yield
    finally:
        for _, parameter in parameters:
            Watched.release(parameter, "split")


def _refuse_read(name: str) -> None:
    raise OptimusError(
        f"The step reads {name}, of which this rank has only a share under tensor parallelism. Reach it only by "
        "calling its module, or take an embedding or head out of Layout(first=, last=) so that it stays whole."
    )


def check_layer(
    layer: nn.Module,
    splitting: Splitting,
    tp_group: TensorGroup,
    call: Arguments,
    split: Callable[[Arguments], Any],
    unsplit: Callable[[Arguments], Any],
) -> None:
    """Compare a split layer with the whole one. Its experts stay divided, as they may be too large to gather."""
    try:
        packed = pack(call)
    except (pickle.PicklingError, TypeError, AttributeError):
        return  # a layer may edit its arguments, such as a cache, so it is only run again on copies
    modules = set(layer.modules())
    with without_dispatch_modes(), torch.no_grad(), patched((module, "training", False) for module in modules):
        packed = packed.map(lambda tensor: whole(tensor.detach()))
        dense = modules.difference(*(module.modules() for module in splitting.experts if module in modules))
        slots = [(module, name, how) for (module, name), how in splitting.splits.items() if module in dense]
        weights = [(module, name, _whole_weight(getattr(module, name), how, tp_group)) for module, name, how in slots]
        counts = [(owner, name) for owner, name in splitting.heads if owner in modules]
        heads = [(owner, name, getattr(owner, name) * tp_group.tp_size) for owner, name in counts]
        with patched([*weights, *heads]):
            expected = next(tensors_in(unsplit(packed.map(Tensor.clone).unpack())))
        try:
            actual = whole(next(tensors_in(split(packed.map(Tensor.clone).unpack()))))
        except RuntimeError as error:
            if "shape" not in str(error) and "size" not in str(error):
                raise
            raise OptimusError(
                f"A {type(layer).__name__} does not run at tp={tp_group.tp_size}: {error}. {_FIX}"
            ) from error
        if not _agree(actual, expected, next(tensors_in(packed.unpack()))):
            raise OptimusError(
                f"A {type(layer).__name__} gives another result at tp={tp_group.tp_size} than whole. {_FIX}"
            )


def _whole_weight(parameter: nn.Parameter, split: Split, tp_group: TensorGroup) -> Tensor:
    dim, shape = split.dim, part_of(parameter).shape
    with internals.without_subclasses():
        share = parameter.detach().unflatten(dim, (split.fused, -1))
    return tp_group.gather(share, dim + 1 - share.ndim, shape[dim] // split.fused).view(shape)


def _agree(actual: Tensor, expected: Tensor, given: Tensor) -> bool:
    """The error is measured against what the layer adds, which may be small beside what it passes on."""
    half = expected.element_size() < 4 or torch.is_autocast_enabled(expected.device.type)
    rounding = 4 * torch.finfo(expected.dtype).eps
    actual, expected = actual.float().nan_to_num(), expected.float().nan_to_num()
    added = expected - given.float().nan_to_num() if given.shape == expected.shape else expected
    return bool((actual - expected).norm() <= (5e-2 if half else 5e-3) * added.norm() + rounding * expected.norm())
