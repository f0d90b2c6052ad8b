"""Which rank holds which weights: the cut at set-up, and putting the whole model together again."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from optimus_lightning.distributed.consensus import gather_objects
from optimus_lightning.distributed.groups import Groups, Sharing
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.parts import Part, assemble, mark, part_of
from optimus_lightning.model.spec import ModelSpec, tracking_norms
from optimus_lightning.model.state import package_of
from optimus_lightning.model.watched import RemoteParameter, swap
from optimus_lightning.schedule.placement import Placement

Holders = Mapping[nn.Module, frozenset[int]]
_CHUNK = 1 << 22  # words


@dataclass(eq=False)
class Weight:
    """One parameter, which stays the same object wherever its values are. A tied one is on each stage that needs it.

    Attributes:
        part: What this rank has of it, if its stage holds it.
        llm: Whether it is in the LLM's layers of one stage, so that its gradient is complete when their tasks have run.
        loaded: Whether each holder has read it from a file.
    """

    name: str
    parameter: nn.Parameter
    part: Part
    stages: frozenset[int] = frozenset()
    llm: bool = True
    loaded: bool = False

    def __post_init__(self) -> None:
        self.kind: type = nn.Parameter if isinstance(self.parameter, RemoteParameter) else type(self.parameter)

    @property
    def nbytes(self) -> int:
        return prod(self.part.shape) * self.parameter.element_size()

    @property
    def sharing(self) -> Sharing:
        return self.stages, self.part.tp_size

    def hold(self, whole: Tensor, device: torch.device) -> None:
        """Make this rank's part of ``whole`` the parameter's value."""
        value = whole if self.part.split is None else self.part.take(whole)
        if self.parameter.is_meta:
            self.fill(value.to(device))
        elif value.shape != self.parameter.shape:
            self.parameter.grad, self.parameter.data = None, value.to(device)
        elif value.data_ptr() != self.parameter.data_ptr():
            self.parameter.data = torch.empty_like(self.parameter, device=device).copy_(value)
        mark(self.parameter, self.part)

    def fill(self, value: Tensor) -> None:
        """Give values to a parameter that is on the meta device."""
        swap(self.parameter, value.detach())
        vars(self.parameter).pop("path", None)
        self.parameter.__class__ = self.kind


def list_weights(spec: ModelSpec, placement: Placement, holders: Holders, tp_rank: int) -> list[Weight]:
    weights: dict[int, Weight] = {}
    llm_only = spec.llm_only()
    splits: dict[Any, tuple[Any, ...]] = {}
    for owner, tp_size in placement.tp_sizes.items():
        splitting = spec.parts[owner].splitting
        assert splitting is not None
        splitting.settle(spec.root, tp_size)
        splits |= {slot: (split, tp_rank % tp_size, tp_size) for slot, split in splitting.splits.items()}
    for path, module in spec.root.named_modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if isinstance(parameter, nn.UninitializedParameter):
                cause = f"{path}.{name} is lazy, so it has no shape yet."
                raise OptimusError(f"{cause} Run one forward before the Trainer.")
            part = Part(part_of(parameter).shape, *splits.get((module, name), ()))
            if part.split is not None and type(parameter) not in (nn.Parameter, RemoteParameter):
                raise OptimusError(f"{path}.{name} is a {type(parameter).__name__}, which cannot be split. Use tp=1.")
            weight = weights.setdefault(id(parameter), Weight(f"{path}.{name}".lstrip("."), parameter, part))
            weight.stages |= holders[module]
            weight.llm &= len(weight.stages) == 1 and module in llm_only
    return list(weights.values())


def checksum(tensor: Tensor) -> Tensor:
    """Two sums of a tensor's bytes, which also depend on their order. They stay on its device."""
    data = tensor.contiguous().view(-1).view(torch.uint8)
    aligned = not (len(data) % 8 or data.storage_offset() % 8)
    words = data if aligned else torch.cat([data, data.new_zeros(-len(data) % 8)])
    sums = data.new_zeros(2, dtype=torch.int64)
    for chunk in words.view(torch.int64).split(_CHUNK) if len(data) else ():
        odd = torch.arange(1, 2 * len(chunk), 2, device=data.device)
        sums = 3 * sums + torch.stack([(chunk * odd).sum(), ((chunk >> 32) * odd).sum()])
    return sums


class ModelWeights:
    """All of a model's parameters, with the stages that hold each."""

    def __init__(
        self, root: nn.Module, weights: list[Weight], holders: Holders, groups: Groups, device: torch.device
    ) -> None:
        self.root, self.weights, self.groups, self.device = root, weights, groups, device
        self.holders = holders
        self.cut_weights = [w for w in weights if w.part.split is not None or len(w.stages) < groups.grid.pp]

    def cut(self) -> None:
        """Leave each rank with its own weights, taken from the first rank that has them.

        That is rank 0 for a new model. For one that was cut before, under any plan, it is the weight's last owner.
        A weight travels only if some rank lacks its values, so a later fit or validation usually moves none.
        """
        sources = self._sources()
        for weight, (source, part), stays in zip(self.weights, sources, self._in_place(sources), strict=True):
            parameter = weight.parameter
            if stays:
                value = None if parameter.is_meta or part_of(parameter) == weight.part else parameter.data
            else:
                value = self._fetch(parameter, part, source, None)
            if self.groups.stage not in weight.stages:
                RemoteParameter.replace(parameter, weight.name)
                mark(parameter, Part(weight.part.shape))
            elif value is not None:
                weight.hold(value, self.device)
        self.root.to(self.device)
        for buffer in self.root.buffers():
            self._refresh(buffer, 0)

    def share_buffers(self) -> None:
        """Give all ranks the buffers, such as running statistics, of a rank that updates them."""
        sources = {module: min(stages) * self.groups.grid.tp for module, stages in self.holders.items()}
        if norms := tracking_norms(self.root):
            updates = gather_objects([int(norm.num_batches_tracked) for norm in norms], self.groups.host_world)
            for norm, counts in zip(norms, zip(*updates, strict=True), strict=True):
                sources[norm] = counts.index(max(counts))
        for module in self.root.modules():
            for buffer in module.buffers(recurse=False):
                self._refresh(buffer, sources.get(module, 0))

    def fetch(self, weight: Weight, own: Tensor | None) -> Tensor:
        """The whole of a weight or of its gradient, of which this rank has ``own``. Its replica's ranks all call it."""
        if own is None:
            own = torch.empty(weight.part.share_shape, dtype=weight.parameter.dtype, device="meta")
        source = self.groups.replica_ranks[min(weight.stages) * self.groups.grid.tp]
        return self._fetch(own.to(weight.parameter.dtype), weight.part, source, self.groups.pipeline)

    def _sources(self) -> list[tuple[int, Part]]:
        """For each weight, the first rank that has any of it, and its part."""
        tensors = [*((weight.name, weight.parameter) for weight in self.weights), *self.root.named_buffers()]
        shapes = zlib.crc32(repr([(name, part_of(tensor).shape, tensor.dtype) for name, tensor in tensors]).encode())
        held = sum(1 << index for index, (_, tensor) in enumerate(tensors) if not tensor.is_meta)
        parts = {index: part for index, (_, tensor) in enumerate(tensors) if (part := part_of(tensor)).split}
        reports = gather_objects((shapes, held, parts), self.groups.host_world)
        for rank, (theirs, *_) in enumerate(reports):
            if theirs != reports[0][0]:
                cause = f"The models of ranks 0 and {rank} differ in their parameters' names, shapes or dtypes."
                raise OptimusError(f"{cause} Build the same model on every rank.")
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

    def _in_place(self, sources: list[tuple[int, Part]]) -> list[bool]:
        """For each weight, whether all its holders have the values that its source has."""
        rank, own = dist.get_rank(), dict[tuple[int, int], Tensor | None]()
        if dist.get_world_size() == 1:
            return [part.split is None for _, part in sources]
        for index, (weight, (source, _)) in enumerate(zip(self.weights, sources, strict=True)):
            tp_ranks = {weight.part.tp_rank} if self.groups.stage in weight.stages else set()
            if rank == source:  # if it has another plan's share, it has none of these
                given = part_of(weight.parameter)
                tp_ranks |= {given.tp_rank % weight.part.tp_size} if given.split else set(range(weight.part.tp_size))
            for tp_rank in () if weight.loaded else tp_ranks:
                own[index, tp_rank] = self._checksum(weight.parameter, weight.part._replace(tp_rank=tp_rank))
        first: dict[tuple[int, int], Any] = {}
        moving = set()
        values = {key: sums if sums is None else sums.tolist() for key, sums in own.items()}
        for report in gather_objects(values, self.groups.host_world):
            moving |= {key[0] for key, sums in report.items() if sums is None or first.setdefault(key, sums) != sums}
        return [index not in moving for index in range(len(self.weights))]

    def _checksum(self, parameter: Tensor, part: Part) -> Tensor | None:
        """That of a part of a weight, if this rank has it."""
        given = part_of(parameter)
        if parameter.is_meta or (given.split is not None and given != part):
            return None
        return checksum((parameter.data if given == part else part.take(parameter.data)).to(self.device))

    def _fetch(self, tensor: Tensor, part: Part, source: int, group: Any) -> Tensor:
        """The whole of a weight, from ``source`` and as many ranks after it as it is split over."""
        fragments = []
        for tp_rank in range(part.tp_size):
            theirs = part._replace(tp_rank=tp_rank)
            reusable = dist.get_rank() == source + tp_rank or (part.split is None and part_of(tensor).split is None)
            given = tensor if reusable else torch.empty(theirs.share_shape, dtype=tensor.dtype, device="meta")
            fragments.append((theirs, self.broadcast(given, source + tp_rank, group)))
        return fragments[0][1] if part.split is None else assemble(fragments)

    def broadcast(self, tensor: Tensor, source: int, group: Any) -> Tensor:
        if tensor.is_meta:
            value = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device)
        else:
            value = tensor.data.to(self.device).contiguous()
        if value.numel():
            dist.broadcast(value.view(-1).view(torch.uint8), source, group=group)
        return value

    def _refresh(self, buffer: Tensor, source: int) -> None:
        value = self.broadcast(buffer, source, None)
        if value.data_ptr() != buffer.data_ptr():
            buffer.data = value.to(buffer.device)


class SharedBuffers:
    """Starts each step from rank 0's buffers, as DDP does. Transformers' own are constants and caches, and stay."""

    def __init__(self, weights: ModelWeights) -> None:
        everywhere = (m for m in weights.root.modules() if len(weights.holders[m]) == weights.groups.grid.pp)
        modules = [m for m in everywhere if package_of(type(m)) != "transformers" and dist.get_world_size() > 1]
        self._slots = [(m, name, t.nbytes) for m in modules for name, t in m.named_buffers(recurse=False) if t.numel()]
        self._device = weights.device

    def broadcast(self) -> None:
        """A buffer that has changed its size, here or on rank 0, keeps its values. A byte before each says so."""
        if not self._slots:
            return
        sizes = [1 + size for *_, size in self._slots]
        flat, own = torch.zeros(sum(sizes), dtype=torch.uint8, device=self._device), []
        for (module, name, size), part in zip(self._slots, flat.split(sizes), strict=True):
            if (buffer := getattr(module, name, None)) is not None and not buffer.is_sparse and buffer.nbytes == size:
                own.append((buffer.data, values := buffer.data.contiguous().view(-1).view(torch.uint8), part))
                part[0], part[1:] = 1, values
        dist.broadcast(flat, 0)
        for buffer, values, part in own if dist.get_rank() else ():
            received = torch.where(part[0].bool(), part[1:], values.to(self._device))
            buffer.copy_(received.view(buffer.dtype).view(buffer.shape))
