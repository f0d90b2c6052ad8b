"""Which rank holds which weights: the cut at set-up, and putting the whole model together again."""

import weakref
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from optimus_lightning.model.parts import Part, assemble, mark, part_of
from optimus_lightning.model.spec import ModelSpec, tracking_norms
from optimus_lightning.model.watched import Absent
from optimus_lightning.parallel.consensus import gather_objects
from optimus_lightning.parallel.groups import Groups, Sharing
from optimus_lightning.parallel.tensor.guards import guard, knowingly
from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.plan.placement import Placement

Holders = Mapping[nn.Module, frozenset[int]]


@dataclass
class Weight:
    """One parameter. A tied one has several slots, and stays a single parameter on each stage that needs any.

    Attributes:
        part: What this rank has of it, if its stage holds it.
        llm: Whether it is in the LLM's layers of one stage, so that its gradient is complete when their tasks have run.
        loaded: Whether each holder has read it from a file.
    """

    name: str
    parameter: nn.Parameter
    part: Part
    stages: frozenset[int] = frozenset()
    llm: bool = False
    slots: list[tuple[nn.Module, str]] = field(default_factory=list)
    loaded: bool = False

    def __post_init__(self) -> None:
        self.origin = weakref.ref(self.parameter)  # which an optimizer that was built before the cut still has

    @property
    def sharing(self) -> Sharing:
        return self.stages, self.part.degree

    def hold(self, whole: Tensor, device: torch.device) -> None:
        """Make this rank's part of ``whole`` the parameter's value."""
        value = whole if self.part.split is None else self.part.take(whole)
        if self.parameter.is_meta:
            self.parameter = nn.Parameter(value.to(device), self.parameter.requires_grad)
        elif value.shape != self.parameter.shape:
            self.parameter.grad, self.parameter.data = None, value.to(device)
        elif value.data_ptr() != self.parameter.data_ptr():
            self.parameter.data = torch.empty_like(self.parameter, device=device).copy_(value)
        mark(self.parameter, self.part)
        self.install(self.parameter)

    def install(self, parameter: nn.Parameter) -> None:
        for module, name in self.slots:
            module._parameters[name] = parameter


def list_weights(spec: ModelSpec, placement: Placement, holders: Holders, lane: int) -> list[Weight]:
    weights: dict[int, Weight] = {}
    splits: dict[Any, tuple[Any, ...]] = {}
    for owner, width in placement.widths.items():
        splitting = spec.parts[owner].splitting
        assert splitting is not None
        splitting.settle(spec.root, width)
        splits |= {slot: (split, lane % width, width) for slot, split in splitting.splits.items()}
    for path, module in spec.root.named_modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if isinstance(parameter, nn.UninitializedParameter):
                raise OptimusError(
                    f"{path}.{name} is lazy, so it has no shape yet. Run one forward before the Trainer."
                )
            part = Part(part_of(parameter).shape, *splits.get((module, name), ()))
            if part.split is not None and type(parameter) not in (nn.Parameter, Absent):
                raise OptimusError(f"{path}.{name} is a {type(parameter).__name__}, which cannot be split. Use tp=1.")
            weight = weights.setdefault(id(parameter), Weight(f"{path}.{name}".lstrip("."), parameter, part))
            weight.stages |= holders[module]
            weight.slots.append((module, name))
    llm_only = spec.llm_only()
    for weight in weights.values():
        weight.llm = len(weight.stages) == 1 and all(module in llm_only for module, _ in weight.slots)
    return list(weights.values())


class Residency:
    def __init__(
        self,
        root: nn.Module,
        weights: list[Weight],
        holders: Holders,
        groups: Groups,
        device: torch.device,
    ) -> None:
        self.root, self.weights, self.groups, self.device = root, weights, groups, device
        self._holders = holders

    def cut(self) -> None:
        """Leave each rank with its own weights, taken from the first rank that has them.

        That is rank 0 for a new model. For one that was cut before, under any plan, it is the weight's last owner.
        """
        for weight, (source, part) in zip(self.weights, self._sources(), strict=True):
            parameter = weight.parameter
            value = None if weight.loaded else self._fetch(parameter, part, source, None)
            if self.groups.stage not in weight.stages:
                if not isinstance(parameter, Absent):
                    weight.parameter = Absent.like(parameter, weight.name)
                    weight.install(weight.parameter)
                continue
            if value is not None:
                weight.hold(value, self.device)
            for module, _ in weight.slots if weight.part.split else ():
                guard(module)
        self.root.to(self.device)
        for buffer in self.root.buffers():
            self._refresh(buffer, 0)

    def share_buffers(self) -> None:
        """Give all ranks the buffers, such as running statistics, of a rank that updates them."""
        sources = {module: min(stages) * self.groups.grid.tp for module, stages in self._holders.items()}
        if norms := tracking_norms(self.root):
            updates = gather_objects([int(norm.num_batches_tracked) for norm in norms], self.groups.host_world)
            for norm, counts in zip(norms, zip(*updates, strict=True), strict=True):
                sources[norm] = counts.index(max(counts))
        for module in self.root.modules():
            for buffer in module.buffers(recurse=False):
                self._refresh(buffer, sources.get(module, 0))

    @contextmanager
    def gathered(self, keep_on: torch.device | None) -> Iterator[None]:
        """Lend this rank the weights of its replica's other ranks. With None, it only sends its own."""
        try:
            for weight in self.weights:
                split = weight.part.split is not None
                if split or len(weight.stages) < self.groups.grid.pp:
                    source = self.groups.peers[min(weight.stages) * self.groups.grid.tp]
                    value = self._fetch(weight.parameter, weight.part, source, self.groups.pipeline)
                    if keep_on is not None and (split or isinstance(weight.parameter, Absent)):
                        weight.install(nn.Parameter(value.to(keep_on), weight.parameter.requires_grad))
            yield
        finally:
            for weight in self.weights:
                weight.install(weight.parameter)

    @contextmanager
    def replaced(self, values: Mapping[str, Tensor]) -> Iterator[None]:
        """Put these values in place of the weights of their names."""
        slots = [(module._parameters, name, w) for w in self.weights if w.name in values for module, name in w.slots]
        before = [parameters[name] for parameters, name, _ in slots]  # an evaluation may be under way
        try:
            for weight in (weight for weight in self.weights if weight.name in values):
                weight.install(nn.Parameter(values[weight.name], weight.parameter.requires_grad))
            yield
        finally:
            for (parameters, name, _), parameter in zip(slots, before, strict=True):
                parameters[name] = parameter

    def full_state_dict(self) -> dict[str, Any]:
        self.share_buffers()
        if self.groups.replica:
            return {}
        host = None if self.groups.seat else torch.device("cpu")
        installed = [weight.slots[0][0]._parameters[weight.slots[0][1]] for weight in self.weights]
        with self.gathered(host), knowingly():
            state = self.root.state_dict() if host else {}
        for weight, parameter in zip(self.weights, installed, strict=True):
            weight.install(parameter)  # type: ignore[arg-type]  # an evaluation may be under way
        copies: dict[tuple[Any, ...], Tensor] = {}
        for key, value in state.items():
            if isinstance(value, Tensor):
                view = (value.device, value.data_ptr(), value.dtype, value.shape, value.stride())
                state[key] = copies[view] = copies[view] if view in copies else value.to("cpu", copy=True)
        return state

    def _sources(self) -> list[tuple[int, Part]]:
        """For each weight, the first rank that has any of it, and its part."""
        tensors = [*((weight.name, weight.parameter) for weight in self.weights), *self.root.named_buffers()]
        shapes = zlib.crc32(repr([(name, part_of(tensor).shape, tensor.dtype) for name, tensor in tensors]).encode())
        held = sum(1 << index for index, (_, tensor) in enumerate(tensors) if not tensor.is_meta)
        parts = {index: part for index, (_, tensor) in enumerate(tensors) if (part := part_of(tensor)).split}
        reports = gather_objects((shapes, held, parts), self.groups.host_world)
        for rank, (theirs, *_) in enumerate(reports):
            if theirs != reports[0][0]:
                raise OptimusError(
                    f"The models of ranks 0 and {rank} differ in their parameters' names, shapes or dtypes. "
                    "Build the same model on every rank."
                )
        sources = []
        for index, (name, tensor) in enumerate(tensors):
            holders = [rank for rank, (_, held, _) in enumerate(reports) if held >> index & 1]
            if len(holders) < (1 if index < len(self.weights) else len(reports)):
                raise OptimusError(
                    f"{name} is on the meta device. Name the safetensors folder or Hub model that holds it in "
                    "OptimusStrategy(weights=), or build it with real values."
                )
            sources.append((holders[0], reports[holders[0]][2].get(index, Part(part_of(tensor).shape))))
        return sources[: len(self.weights)]

    def _fetch(self, tensor: Tensor, part: Part, source: int, group: Any) -> Tensor:
        """The whole of a weight, from ``source`` and as many ranks after it as it is split over."""
        pieces = []
        for lane in range(part.degree):
            theirs = part._replace(lane=lane)
            reusable = dist.get_rank() == source + lane or (part.split is None and part_of(tensor).split is None)
            given = tensor if reusable else torch.empty(theirs.share_shape, dtype=tensor.dtype, device="meta")
            pieces.append((theirs, self._broadcast(given, source + lane, group)))
        return pieces[0][1] if part.split is None else assemble(pieces)

    def _broadcast(self, tensor: Tensor, source: int, group: Any) -> Tensor:
        if tensor.is_meta:
            value = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device)
        else:
            value = tensor.data.to(self.device).contiguous()
        if value.numel():
            dist.broadcast(value.view(-1).view(torch.uint8), source, group=group)
        return value

    def _refresh(self, buffer: Tensor, source: int) -> None:
        value = self._broadcast(buffer, source, None)
        if value.data_ptr() != buffer.data_ptr():
            buffer.data = value.to(buffer.device)
