"""Makes a cut model whole for the user's hooks, at the moment when one of them uses it.

A rank that touches a cut weight asks the others for the model. They answer when they touch one themselves, before their
next collective, or when the hooks end. So a hook may look on rank 0 alone, and one that never looks costs no transfer.
No rank edits a cut weight before it has been lent, so each sees the values that it would have under DDP.
"""

import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from optimus_lightning.distributed.consensus import gather_objects
from optimus_lightning.distributed.gradients import Gradients
from optimus_lightning.distributed.groups import before_collectives
from optimus_lightning.distributed.host import HOST, spare_bytes
from optimus_lightning.distributed.loan import Loan
from optimus_lightning.distributed.remote_gradients import RemoteGradients
from optimus_lightning.distributed.weights import ModelWeights, Weight
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.parts import part_of
from optimus_lightning.model.patching import patched
from optimus_lightning.model.state import LIBRARIES
from optimus_lightning.model.trees import tensors_in
from optimus_lightning.model.watched import METADATA, UNAVAILABLE, Intercepted, RemoteParameter, Watched

_NOTHING, _NORMS, _WEIGHTS = range(3)  # what a rank asks for
_SIZES = ("shape", "size", "numel", "nelement", "nbytes", "__len__")  # a share reports those of the whole weight


class Lender:
    """All ranks call its public methods at the same points.

    Attributes:
        loan: The weights that are lent now. It is empty on a rank that cannot hold them.
        loans: How often a hook has asked for the weights.
        by_stage: Whether the user's code has ever asked which weights are here, and so may keep state for those alone.
    """

    def __init__(self, model_weights: ModelWeights, gradients: Gradients, ranks_per_node: int) -> None:
        self._model_weights, self._gradients, self._ranks_per_node = model_weights, gradients, ranks_per_node
        self._cut = model_weights.cut_weights
        self._by_id = {id(weight.parameter): weight for weight in self._cut}
        self._views: list[Any] = []
        self._opened: tuple[bool, bool] | None = None
        self._until_closed = ExitStack()
        self._remote: RemoteGradients | None = None
        self._listener: tuple[int, int] | None = None  # the process and thread whose requests are served
        self._observed, self._knows_stages, self.by_stage = True, False, False
        self.loan: Loan | None = None
        self.loans = 0

    def open(self, listening: bool, gradients: bool = False) -> None:
        """Hooks may run from here on. Unless it is ``listening``, a use of what is not here raises."""
        self.close()
        if not self._cut:
            return
        self._opened, self._knows_stages = (listening, gradients), False
        self._watch(weight for weight in self._cut if listening or weight.part.split)
        if listening:
            self._listener, Intercepted.intercept = (os.getpid(), threading.get_ident()), self._intercept
            self._until_closed.enter_context(before_collectives(self._before_collective))
            self._remote = RemoteGradients(self._model_weights, partial(self._ask, _WEIGHTS)) if gradients else None

    def close(self) -> None:
        """Take the loan back, with the changes that the hooks have made."""
        self._ask(_NOTHING)
        loan, remote = self.loan, self._remote
        self._stop_listening()
        if remote is not None:
            remote.finish()
        if loan is not None:
            loan.share_edits(self._knows_stages)
            self._take_back()

    def abandon(self) -> None:
        """Close after an error, without the other ranks."""
        self._stop_listening()
        self._take_back()

    @contextmanager
    def closed(self) -> Iterator[None]:
        opened = self._opened
        self.close()
        yield
        if opened is not None:
            self.open(*opened)

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        """For code that knows which weights are here."""
        self._ask(_NOTHING)
        with patched([(self, "_listener", None), (self, "_observed", False)]):
            yield

    def lend(self, device: torch.device | None = None) -> None:
        """Put the whole model on ``device``, or by default wherever it fits."""
        with self.unobserved():
            if self.loan is not None and device is not None and self.loan.device != device:
                self.loan.share_edits(self._knows_stages)
                self._take_back()
            if self._cut and self.loan is None:
                self._gradients.await_weights()
                self._lend(device or self._find_device(self._model_weights.device))

    def fits(self, device: torch.device) -> bool:
        """Whether every rank has the memory for the whole model there."""
        if not self._cut or (self.loan is not None and self.loan.device == device):
            return True
        with self.unobserved():
            return all(gather_objects(self._find_device(device) == device, self._model_weights.groups.host_world))

    def state_dict(self) -> dict[str, Any]:
        """A copy of the whole model's on rank 0, and an empty one on the others."""
        model_weights, first = self._model_weights, dist.get_rank() == 0
        with self.unobserved(), ExitStack() as stack:
            self._gradients.await_weights()
            model_weights.share_buffers()
            if self._cut and self.loan is None:
                self._release()
                watched = [w for w in self._cut if self._opened and (self._opened[0] or w.part.split)]
                stack.callback(self._watch, watched)
                stack.callback(Loan(model_weights, HOST if first else None, False, []).take_back)
            return copied(model_weights.root.state_dict()) if first else {}

    @property
    def is_whole(self) -> bool:
        return not any(w.parameter.is_meta or part_of(w.parameter).split for w in self._model_weights.weights)

    def end(self, whole: bool) -> None:
        """With ``whole``, each rank whose host has the memory keeps the whole model."""
        if not whole:
            return self.close()
        self._ask(_NOTHING)
        self._stop_listening()
        if self._cut and self.loan is None:
            self._gradients.await_weights()
            self._lend(self._find_device(HOST))
        loan, self.loan = self.loan, None
        self._release()
        if loan is not None:
            loan.keep()
            self._cut = self._cut if not any(gather_objects(loan.device, self._model_weights.groups.host_world)) else []

    def guard(self) -> None:
        """After the run, a use of what is not whole raises."""
        self._watch(weight for weight in self._model_weights.cut_weights if part_of(weight.parameter).split)

    # Serving

    def _ask(self, wanted: int) -> None:
        """A rank that wants nothing stays until no other does either."""
        while self._listener == (os.getpid(), threading.get_ident()):
            with patched([(self, "_listener", None), (self, "_observed", False)]):
                asked = torch.tensor(wanted, device=HOST)
                dist.all_reduce(asked, dist.ReduceOp.MAX, self._model_weights.groups.host_world)
                if asked == _WEIGHTS:
                    self.loans += 1
                    self._gradients.await_weights()
                    self._lend(self._find_device(self._model_weights.device))
                elif asked == _NORMS and self._remote is not None:
                    self._remote.measure()
            if wanted or not asked:
                return

    def _before_collective(self, group: dist.ProcessGroup, name: str) -> None:
        if group.size() == dist.get_world_size() and "send" not in name and "recv" not in name:
            self._ask(_NOTHING)

    def _find_device(self, device: torch.device) -> torch.device | None:
        """The device, or the host, or else the host on rank 0 alone."""
        gradients = self._remote is not None
        size = sum(weight.nbytes * (1 + (gradients and weight.parameter.requires_grad)) for weight in self._cut)
        host = spare_bytes(HOST)
        own = device != HOST and size <= spare_bytes(device), size * self._ranks_per_node <= host, size <= host
        on_device, on_hosts, on_one = zip(*gather_objects(own, self._model_weights.groups.host_world), strict=True)
        if all(on_device):
            return device
        return HOST if all(on_hosts) or (on_one[0] and dist.get_rank() == 0) else None

    def _lend(self, device: torch.device | None) -> None:
        self._release()
        self.loan = Loan(self._model_weights, device, self._remote is not None, self._views)
        if self._remote is not None and device is not None:
            self._remote.apply_edits()
            self._remote = None
        self._watch(self._cut if device is None else ())

    def _take_back(self) -> None:
        loan, self.loan = self.loan, None
        if loan is not None:
            self._views = loan.take_back()

    def _stop_listening(self) -> None:
        self._until_closed.close()
        self._opened = self._listener = self._remote = Intercepted.intercept = None
        self._release()

    def _watch(self, weights: Iterable[Weight]) -> None:
        for weight in weights:
            if type(weight.parameter) in (torch.nn.Parameter, Watched):
                Watched.watch(weight.parameter, "cut", partial(self._check_share, weight))

    def _release(self) -> None:
        for weight in self._cut:
            Watched.release(weight.parameter, "cut")

    # The user's code

    def _check_share(self, weight: Weight) -> None:
        if weight.part.split and self._observed and not self._knows_stages:
            raise OptimusError(UNAVAILABLE.format(weight.name))

    def _intercept(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._listener != (os.getpid(), threading.get_ident()):
            return NotImplemented
        if name in METADATA and name not in ("is_meta", "grad", "device", *_SIZES):
            return NotImplemented
        tensors = list(tensors_in((args, kwargs)))
        weight = next((self._by_id[id(t)] for t in tensors if id(t) in self._by_id), None)
        remote = any("path" in vars(tensor) for tensor in tensors)
        if name == "device":
            return self._model_weights.device if remote else NotImplemented
        if name in _SIZES:
            if weight is None or not weight.part.split or self.loan is not None or self._knows_stages:
                return NotImplemented
            size = getattr(RemoteParameter.meta(weight.parameter), name)
            return size(*args[1:], **kwargs) if callable(size) else size
        if name == "is_meta" and _caller() not in LIBRARIES:
            self._knows_stages = self.by_stage = True
        elif name == "grad":
            return self._gradient(weight, *args[1:])
        elif self.loan is None and (remote or (weight is not None and not self._knows_stages)):
            self._ask(_WEIGHTS)
        return NotImplemented

    def _gradient(self, weight: Weight | None, *new: Tensor | None) -> Any:
        if weight is None or self._remote is None or self._knows_stages:
            return NotImplemented
        if not self._remote.measured:
            self._ask(_NORMS)
        if self._remote is None:  # another rank has asked for the weights
            return NotImplemented
        return self._remote.assign(weight, *new) if new else self._remote.stand_in(weight)


def copied(state: dict[str, Any]) -> dict[str, Any]:
    """Tied weights stay tied."""
    copies: dict[tuple[Any, ...], Tensor] = {}
    for key, value in state.items():
        if isinstance(value, Tensor):
            view = (value.device, value.data_ptr(), value.dtype, value.shape, value.stride())
            state[key] = copies[view] = copies[view] if view in copies else value.to(HOST, copy=True)
    return state


def _caller() -> str:
    """The package whose code has used a parameter."""
    frame: Any = sys._getframe(2)
    while frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").partition(".")[0]
