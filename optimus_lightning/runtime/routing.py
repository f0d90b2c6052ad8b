"""Routes the calls of a model's parts, and the user's collectives, to whatever the thread is running."""

import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.utils.checkpoint
from torch.distributed import ProcessGroup
from torch.overrides import TorchFunctionMode

from optimus_lightning import internals
from optimus_lightning.distributed.groups import before_collectives, is_ours
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.patching import Patch, patched
from optimus_lightning.model.spec import ModelSpec, entry_of
from optimus_lightning.model.state import LIBRARIES, package_of
from optimus_lightning.model.trees import Arguments, Function, tensors_in
from optimus_lightning.model.watched import RemoteParameter
from optimus_lightning.runtime.deferred import resolve
from optimus_lightning.runtime.skipped import Skipped


class Handler:
    """Decides what a part does when it is called. By default it does its real work."""

    def entry(self, path: str, real: Function, arguments: Arguments) -> Any:
        return arguments.to(real)

    def layer(self, part: str, index: int, real: Function, arguments: Arguments) -> Any:
        return arguments.to(real)

    def model(self, real: Function, arguments: Arguments) -> Any:
        """The forward of the Hugging Face model around the decoder, which computes its loss."""
        return arguments.to(real)

    def collective(self, name: str) -> None:
        """Called before the user's code starts one."""


class _Thread(threading.local):
    handler = Handler()
    routed = False


_thread = _Thread()


@contextmanager
def handled_by(handler: Handler) -> Iterator[None]:
    """Backward passes stay on this thread, as checkpointing calls layers again in them."""
    outer = _thread.handler, _thread.routed
    _thread.handler, _thread.routed = handler, True
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _thread.handler, _thread.routed = outer


@contextmanager
def unwatched(watch: TorchFunctionMode | None) -> Iterator[None]:
    """Switch a mode off, if it is the innermost one."""
    mode = internals.pop_function_mode() if watch is not None and internals.function_modes()[-1:] == [watch] else None
    try:
        yield
    finally:
        if mode is not None:
            internals.push_function_mode(mode)


def current_handler() -> Handler:
    return _thread.handler


def collective_refusal(name: str, where: str) -> OptimusError:
    return OptimusError(
        f"torch.distributed's {name} is called {where}, which each rank reaches at another time. Make the call in "
        "training_step itself, on every rank, and after the model's last call if a gradient flows through it."
    )


class Router:
    """
    Attributes:
        real: While it is installed, what each entry's path and each layer's ``(part, index)`` would have run.
    """

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self._spec, self._device = spec, device
        self.real: dict[Any, Function] = {}
        self._stand_ins: dict[Any, Function] = {}

    @contextmanager
    def installed(self) -> Iterator[None]:
        """For one batch. Outside it the model is the user's own."""
        with ExitStack() as stack:
            stack.enter_context(patched([*self._patches(), *_torch_patches()]))
            stack.enter_context(RemoteParameter.in_step(self._device))
            stack.enter_context(before_collectives(_before_collective))
            yield

    def _patches(self) -> Iterator[Patch]:
        for part, found in self._spec.parts.items():
            for index, layer in enumerate(found.layers):
                yield self._patch(*entry_of(layer), (part, index))
        for path, (_, owner, attribute) in self._spec.entries.items():
            yield self._patch(owner, attribute, path)
        for model in self._spec.talkers[-1:]:
            if package_of(model.forward) in LIBRARIES and internals.loss_function.name not in vars(
                model
            ):  # its loss is its own
                yield self._patch(model, "forward", None)

    def _patch(self, owner: Any, attribute: str, key: str | tuple[str, int] | None) -> Patch:
        real = self.real[key] = getattr(owner, attribute)

        def stand_in(*args: Any, **kwargs: Any) -> Any:
            handler, arguments = _thread.handler, Arguments(args, kwargs)
            if key is None:
                return handler.model(self.real[key], arguments)
            if isinstance(key, str):
                return handler.entry(key, self.real[key], arguments)
            return handler.layer(*key, self.real[key], arguments)

        if key not in self._stand_ins:  # the same one in every batch, or it would look like a change to the model
            self._stand_ins[key] = functools.wraps(real, updated=())(stand_in)
        return owner, attribute, self._stand_ins[key]


def _before_collective(group: ProcessGroup, name: str) -> None:
    if _thread.routed and not is_ours(group):
        _thread.handler.collective(name)


def _torch_patches() -> Iterator[Patch]:
    unwrap = internals.functorch_utils.unwrap_dead_wrappers
    # An autograd function passes its arguments through this one, and shows them to no __torch_function__.
    yield internals.functorch_utils, "unwrap_dead_wrappers", lambda args: unwrap(tuple(map(resolve, args)))
    yield NOT_REENTRANT


class _Checkpoint(torch.utils.checkpoint.CheckpointFunction):
    """Re-entrant checkpointing hides a forward's graph until the backward, so the other kind takes its place."""

    @classmethod
    def apply(cls, function: Function, preserve: bool, *args: Any) -> Any:
        if _thread.routed and any(isinstance(t, Skipped) or t.requires_grad for t in tensors_in(args)):
            return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve)
        return super().apply(function, preserve, *args)


NOT_REENTRANT: Patch = (torch.utils.checkpoint, "CheckpointFunction", _Checkpoint)
