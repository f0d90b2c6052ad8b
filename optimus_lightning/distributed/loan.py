"""The weights of a replica's other ranks, put into this rank's own parameter objects for a while."""

import gc
import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from optimus_lightning import internals
from optimus_lightning.distributed.host import HOST, OnHost
from optimus_lightning.distributed.weights import ModelWeights, Weight, checksum
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.parts import Part, mark
from optimus_lightning.model.watched import RemoteParameter, storage_users, swap


class View(NamedTuple):
    """A tensor that shares a lent weight's memory and has outlived the loan, as those of a cached ``state_dict()``."""

    tensor: "weakref.ref[Tensor]"
    weight: Weight
    place: tuple[Any, ...]


class Loan:
    """The whole weights on ``device``, and perhaps their ``gradients``. All ranks make one together.

    Without a device, this rank only sends its own. The ``views`` of earlier loans get their values again.
    """

    @torch.inference_mode(False)
    def __init__(
        self, model_weights: ModelWeights, device: torch.device | None, gradients: bool, views: list[View]
    ) -> None:
        self._model_weights, self._weights, self.device = model_weights, model_weights.cut_weights, device
        self._own: list[tuple[Weight, Tensor]] = []  # what each lent parameter held before
        self._gradients, self._views = gradients, views
        reached = self._reached() if gradients else [False] * len(self._weights)
        for weight, has_gradient in zip(self._weights, reached, strict=True):
            value = model_weights.fetch(weight, weight.parameter)
            gradient = model_weights.fetch(weight, weight.parameter.grad) if has_gradient else None
            if device is not None and (weight.part.split or isinstance(weight.parameter, RemoteParameter)):
                self._put(weight, value.to(device), gradient if gradient is None else gradient.to(device))
        for reference, weight, place in views if device is not None else ():
            if (tensor := reference()) is not None:
                with internals.without_subclasses():
                    value = torch.empty(0, dtype=tensor.dtype, device=device)
                    swap(tensor, value.set_(weight.parameter.untyped_storage(), *place))
                self._reveal(tensor, Tensor)
        self._users = [storage_users(weight.parameter) for weight, _ in self._own]
        self._checksums = self._checksum()

    def keep(self) -> None:
        """Never take it back."""
        for weight, _ in self._own:
            weight.parameter.__class__ = weight.kind
        for reference, *_ in self._views if self.device is not None else ():
            if (tensor := reference()) is not None:
                tensor.__class__ = Tensor
        self._own = []

    @torch.inference_mode(False)
    def share_edits(self, by_stage: bool) -> None:
        """Under DDP an edit that one rank makes stays in its model. So it must reach the weight's owners.

        Code that went ``by_stage`` may have edited a weight before it was lent, and a borrower would edit it again.
        """
        groups, model_weights = self._model_weights.groups, self._model_weights
        edited = torch.zeros(len(groups.replica_ranks), len(self._weights), device=model_weights.device)
        edited[groups.replica_rank] = (self._checksum() != self._checksums).any(dim=1).to(edited) * (1 + by_stage)
        dist.all_reduce(edited, group=groups.pipeline)
        for weight, ranks in zip(self._weights, edited.T.tolist(), strict=True):
            owners = (rank for rank in range(len(ranks)) if groups.grid.stage(rank) in weight.stages)
            if any(ranks) and not all(ranks[owner] for owner in owners):
                if max(ranks) > 1:
                    raise OptimusError(
                        f"A hook tests is_meta, and then edits {weight.name} on a stage that does not own it. Edit "
                        "either all weights, without that test, or only those that are not on the meta device."
                    )
                whole = self.device is not None or not weight.part.split
                like = weight.parameter if whole else weight.parameter.new_empty(weight.part.shape)
                value = model_weights.broadcast(like, groups.replica_ranks[ranks.index(1)], groups.pipeline)
                if not isinstance(weight.parameter, RemoteParameter):
                    weight.parameter.data.copy_(value if whole else weight.part.take(value))

    @torch.inference_mode(False)
    def take_back(self) -> list[View]:
        """Return the views that are left. They are remote now, so that none shows stale values."""
        views = self._find_views()
        for reference, weight, _ in views if self.device is not None else ():
            if (tensor := reference()) is not None:
                RemoteParameter.replace(tensor, weight.name)
        for weight, own in self._own:
            parameter = weight.parameter
            parameter.__class__ = nn.Parameter
            swap(parameter, own)
            if parameter.is_meta:
                parameter.__class__, vars(parameter)["path"] = RemoteParameter, weight.name
                continue
            mark(parameter, weight.part)
            parameter.data.copy_(weight.part.take(own.data))
            if self._gradients:
                parameter.grad = None if own.grad is None else weight.part.take(own.grad).to(parameter.device)
        self._own = []
        return views

    def _put(self, weight: Weight, value: Tensor, gradient: Tensor | None) -> None:
        parameter = weight.parameter
        swap(parameter, value)
        self._own.append((weight, value))
        mark(parameter, Part(weight.part.shape))
        parameter.__class__, parameter.grad = nn.Parameter, gradient
        self._reveal(parameter, weight.kind)

    def _reveal(self, tensor: Tensor, kind: type) -> None:
        vars(tensor).pop("path", None)
        tensor.__class__ = OnHost if self.device == HOST != self._model_weights.device else kind

    def _reached(self) -> list[bool]:
        own = [weight.parameter.grad is not None for weight in self._weights]
        reached = torch.tensor(own, dtype=torch.int32, device=self._model_weights.device)
        dist.all_reduce(reached, group=self._model_weights.groups.pipeline)
        return reached.bool().tolist()

    def _checksum(self) -> Tensor:
        """A tensor's version would miss an edit through ``.data``."""
        sums = torch.zeros(len(self._weights), 2, dtype=torch.int64, device=self._model_weights.device)
        with internals.without_subclasses():
            for index, weight in enumerate(self._weights if self.device is not None else ()):
                sums[index] = checksum(weight.parameter.data)
        return sums

    def _find_views(self) -> list[View]:
        """Searching all objects is slow, so it is done only if a weight's memory has more users than are known."""
        known = [view for view in self._views if view.tensor() is not None]
        with internals.without_subclasses():
            pairs = zip(self._own, self._users, strict=True)
            lost = len(self._views) - len(known)
            shared = [weight for (weight, _), users in pairs if storage_users(weight.parameter) > users - lost]
            if not shared:
                return known
            by_address = {weight.parameter.untyped_storage().data_ptr(): weight for weight in shared}
            others = {id(view.tensor()) for view in known} | {id(weight.parameter) for weight in shared}
            for tensor in gc.get_objects():
                if type(tensor) in (Tensor, nn.Parameter, OnHost) and id(tensor) not in others:
                    has_memory = internals.has_storage(tensor) and tensor.layout == torch.strided and tensor.numel()
                    if has_memory and (weight := by_address.get(tensor.untyped_storage().data_ptr())):
                        place = tensor.storage_offset(), tensor.shape, tensor.stride()
                        known.append(View(weakref.ref(tensor), weight, place))
        return known
