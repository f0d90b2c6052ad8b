"""Routes the calls of a model's listed parts to whichever replay is running."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from optimus_lightning.model.absent import Absent
from optimus_lightning.model.anatomy import Anatomy
from optimus_lightning.model.items import Call
from optimus_lightning.model.patching import Patch, patched
from optimus_lightning.model.shard import Lanes
from optimus_lightning.plan.errors import OptimusError

Function = Callable[..., Any]
_COLLECTIVES = (
    *("all_reduce", "all_gather", "all_gather_object", "all_gather_into_tensor", "all_to_all", "all_to_all_single"),
    *("barrier", "broadcast", "broadcast_object_list", "gather", "gather_object", "reduce", "reduce_scatter"),
    *("reduce_scatter_tensor", "scatter"),
)


class Stop(BaseException):
    """Ends a replay. It is no ``Exception``, so that a step's own ``try`` blocks let it through."""


class Handler:
    """Decides what each listed part does. By default it does its real work."""

    live = False  # whether the step now computes with real values that no other stage sees
    leads = True  # whether this is the first of the lanes that compute them together

    def layer(self, module: str, index: int, real: Function, call: Call) -> Any:
        return real(*call.args, **call.kwargs)

    def encoder(self, name: str, real: Function, call: Call) -> Any:
        return real(*call.args, **call.kwargs)

    def generator(self, name: str, real: Function, call: Call) -> Any:
        return real(*call.args, **call.kwargs)

    def first(self, path: str, real: Function, call: Call) -> Any:
        return real(*call.args, **call.kwargs)


class StandIns:
    def __init__(self, anatomy: Anatomy, device: torch.device) -> None:
        self.anatomy, self.device = anatomy, device
        self.handler = Handler()
        self.wary = True  # whether replays make the checks that wait for the device
        self.lanes: dict[str, Lanes] = {}  # of the modules that tensor parallelism splits
        self._refusing, self._refusals = 0, ExitStack()

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Put the stand-ins in place for one optimizer step. Outside it the model is the user's own."""
        with patched(self._patches()), Absent.in_replay(self.device):
            yield

    @contextmanager
    def handled_by(self, handler: Handler) -> Iterator[None]:
        previous, self.handler = self.handler, handler
        try:
            yield
        finally:
            self.handler = previous

    @contextmanager
    def without_collectives(self) -> Iterator[None]:
        """A collective in a replayed step would run on some ranks only, and hang them."""
        if not self._refusing:  # replays that take turns end in any order
            refusals = ((torch.distributed, name, functools.partial(_refuse, name)) for name in _COLLECTIVES)
            self._refusals.enter_context(patched(refusals))
        self._refusing += 1
        try:
            yield
        finally:
            self._refusing -= 1
            if not self._refusing:
                self._refusals.close()

    def _patches(self) -> Iterator[Patch]:
        for module, layers in self.anatomy.layers.items():
            for index, layer in enumerate(layers):
                yield self._patch(*entry_of(layer), "layer", module, index)
        for name, encoder in self.anatomy.encoders.items():
            yield self._patch(*encoder.entry, "generator" if name in self.anatomy.following else "encoder", name)
        for path, part in self.anatomy.first.items():
            yield self._patch(*entry_of(part), "first", path)
        for model in self.anatomy.talkers:
            yield model, "generate", _refuse_generation

    def _patch(self, owner: Any, attribute: str, role: str, *key: Any) -> Patch:
        real = getattr(owner, attribute)

        @functools.wraps(real, updated=())
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            return getattr(self.handler, role)(*key, real, Call(args, kwargs))

        return owner, attribute, stand_in


def entry_of(module: nn.Module) -> tuple[nn.Module, str]:
    """Stand-ins sit inside a module's hooks, but outside what ``Module.compile`` compiled."""
    return module, "forward" if module._compiled_call_impl is None else "_compiled_call_impl"


def _refuse_generation(*args: Any, **kwargs: Any) -> None:
    raise OptimusError(
        "generate() calls the LLM once for each token, but a pipelined step must call the LLM once. Generate in "
        "validation_step, test_step or predict_step, with evaluation='gathered'."
    )


def _refuse(name: str, *args: Any, **kwargs: Any) -> None:
    raise OptimusError(
        f"The step calls torch.distributed.{name}, but a step must make no collective calls: each stage runs it "
        "at another time. Use self.log, which is reduced over all ranks, or move the call to on_train_batch_end. "
        "A metric's compute() and dist_sync_on_step=True are collectives too."
    )
