"""Routes the calls of a model's parts, and the user's collectives, to whatever the thread is running."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.utils.checkpoint
from torch.autograd import set_multithreading_enabled
from torch.distributed import ProcessGroup
from torch.overrides import TorchFunctionMode

from optimus_lightning import internals
from optimus_lightning.distributed.groups import before_collectives, is_ours
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.patching import Patch, Route, patched
from optimus_lightning.model.spec import ModelSpec, entry_of
from optimus_lightning.model.state import LIBRARIES, package_of
from optimus_lightning.model.trees import Arguments, Function, tensors_in
from optimus_lightning.model.watched import RemoteParameter
from optimus_lightning.runtime.skipped import Skipped


class Handler:
    """Decides what a part does when it is called. By default it does its real work."""

    runs_task = False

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


_thread, _checkpointing = _Thread(), SimpleNamespace(never_reentrant=False)


@contextmanager
def handled_by(handler: Handler) -> Iterator[None]:
    """Backward passes stay on this thread, as checkpointing calls layers again in them."""
    with patched([(_thread, "handler", handler), (_thread, "routed", True)]), set_multithreading_enabled(False):
        yield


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
    """Sends the calls of the model's parts and layers to the thread's handler. ``real`` has their own methods."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self._spec, self._device = spec, device
        self.real: dict[Any, Function] = {}
        self._encoding = [module for name in spec.encoders for module in spec.parts[name].scope]

    def routes(self) -> list[Route]:
        spec = self._spec
        layers = (((name, i), layer) for name, part in spec.parts.items() for i, layer in enumerate(part.layers))
        methods: dict[Any, tuple[Any, str]] = {key: entry_of(layer) for key, layer in layers}
        methods |= {path: (owner, attribute) for path, (_, owner, attribute) in spec.entries.items()}
        if spec.talkers and package_of(spec.talkers[-1].forward) in LIBRARIES:
            methods[None] = spec.talkers[-1], "forward"
        self.real = {key: getattr(*method) for key, method in methods.items()}
        return [(*method, functools.partial(self._route, key)) for key, method in methods.items()]

    @contextmanager
    def in_batch(self) -> Iterator[None]:
        """Also route the user's collectives and checkpoints."""
        remote, collectives = RemoteParameter.in_step(self._device), before_collectives(_before_collective)
        with patched([NOT_REENTRANT]), remote, collectives, self._without_forced_gradients():
            yield

    @contextmanager
    def _without_forced_gradients(self) -> Iterator[None]:
        """Lift the hooks of ``enable_input_require_grads`` from encoders, or a frozen tower would have a backward.

        Only re-entrant checkpointing needs them, so the other kind takes its place throughout.
        """
        hooks = (hooks for module in self._encoding if (hooks := internals.forward_hooks(module)))
        lifted = [(own, key, hook) for own in hooks for key, hook in own.items() if _forces_gradient(hook)]
        for own, key, _ in lifted:
            own[key] = _no_hook
        try:
            with patched([(_checkpointing, "never_reentrant", bool(lifted))]):
                yield
        finally:
            for own, key, hook in lifted:
                own.update({key: hook} if key in own else {})

    def _route(self, key: Any, real: Function, arguments: Arguments) -> Any:
        if isinstance(key, tuple):
            return _thread.handler.layer(key[0], key[1], self.real[key], arguments)
        if key is not None:
            return _thread.handler.entry(key, self.real[key], arguments)
        if internals.loss_function.name in vars(self._spec.talkers[-1]):  # the user has replaced the model's own loss
            return arguments.to(real)
        return _thread.handler.model(self.real[key], arguments)


def _forces_gradient(hook: Function) -> bool:
    return getattr(hook, "__name__", "") == "make_inputs_require_grads" and package_of(hook) in LIBRARIES


def _no_hook(*_: Any) -> None:
    pass


def _before_collective(group: ProcessGroup, name: str) -> None:
    if _thread.routed and not is_ours(group):
        _thread.handler.collective(name)


class _Checkpoint(torch.utils.checkpoint.CheckpointFunction):
    """Re-entrant checkpointing hides a forward's graph until the backward, so the other kind takes its place."""

    @classmethod
    def apply(cls, function: Function, preserve: bool, *args: Any) -> Any:
        tracked = (isinstance(tensor, Skipped) or tensor.requires_grad for tensor in tensors_in(args))
        if _thread.routed and (_checkpointing.never_reentrant or any(tracked)):
            return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve)
        return super().apply(function, preserve, *args)


NOT_REENTRANT: Patch = (torch.utils.checkpoint, "CheckpointFunction", _Checkpoint)
