"""Keeps a lane's share of a weight from being taken for the whole."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

from torch import nn

from optimus_lightning.model.parts import part_of
from optimus_lightning.model.watched import Watched
from optimus_lightning.plan.errors import OptimusError

_SAVING = "This state_dict() has only one rank's share of the weights that tensor parallelism splits"


class _Step:
    running: ClassVar[bool] = False


def guard(module: nn.Module) -> None:
    """Outside a step, a split module refuses to run, and warns when it is saved."""
    if _refuse_call not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(_refuse_call)
        module.register_state_dict_pre_hook(_warn_of_saving)


@contextmanager
def in_step(parameters: Sequence[tuple[str, nn.Parameter]]) -> Iterator[None]:
    """Inside one, a split weight raises when anything but its own module reads it."""
    _Step.running = True
    for name, parameter in parameters:
        Watched.watch(parameter, "split", partial(_refuse_read, name))
    try:
        yield
    finally:
        _Step.running = False
        for _, parameter in parameters:
            Watched.release(parameter, "split")


@contextmanager
def knowingly() -> Iterator[None]:
    """For a caller of ``state_dict()`` that deals with the shares."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", re.escape(_SAVING))
        yield


def _is_split(module: nn.Module) -> bool:
    return any(part_of(parameter).split is not None for parameter in module.parameters(recurse=False))


def _refuse_call(module: nn.Module, _: Any) -> None:
    if not _Step.running and _is_split(module):
        raise OptimusError(
            f"This {type(module).__name__} is split by tensor parallelism. The whole model is available in "
            "validation_step, test_step and predict_step, and from trainer.strategy.full_state_dict()."
        )


def _warn_of_saving(module: nn.Module, *_: Any) -> None:
    if _is_split(module):
        warnings.warn(f"{_SAVING}. Use trainer.strategy.full_state_dict() or trainer.save_checkpoint().", stacklevel=1)


def _refuse_read(name: str) -> None:
    raise OptimusError(
        f"The step reads {name}, of which this rank has only a share under tensor parallelism. Reach it only by "
        "calling its module, or take an embedding or head out of Layout(first=, last=) so that it stays whole."
    )
