"""The microbatches of an accumulation window: as loaded, and as every stage of the pipeline gets them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import Any, NamedTuple

import torch

from optimus_lightning.model.anatomy import Anatomy
from optimus_lightning.model.batches import LossWeight, count_samples, fields_of, replace, split_batch, weigh
from optimus_lightning.model.documents import is_packed
from optimus_lightning.model.packing import Packed, pack
from optimus_lightning.model.padding import Trimmer
from optimus_lightning.model.placeholders import Spec, Withheld
from optimus_lightning.model.seeding import Seeder
from optimus_lightning.model.standins import StandIns
from optimus_lightning.parallel import wire
from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.plan.plan import check_count
from optimus_lightning.plan.workload import Microbatch

_DEFAULT_MICROBATCHES = 4


class Loaded(NamedTuple):
    """A microbatch on the rank that loaded it. ``arguments`` follow the batch in the call of the step.

    The first microbatch that we split from a ``batch`` keeps it, and the others have None. Each one from
    ``Layout(split=)`` is its own.
    """

    data: Any
    arguments: tuple[Any, ...]
    samples: int
    weight: float
    batch: Any


@dataclass(frozen=True)
class Batching:
    """How a loader's batch becomes weighted microbatches."""

    size: int | None
    loss_weight: LossWeight
    split: Callable[[Any], Sequence[Any]] | None
    trims: bool

    def __post_init__(self) -> None:
        if self.size is not None:
            check_count("microbatch_size=", self.size)
            if self.split is not None:
                raise OptimusError("Layout(split=) decides the microbatches by itself. Leave microbatch_size= out.")
        if not callable(self.loss_weight) and self.loss_weight not in ("tokens", "samples"):
            raise OptimusError(
                f"loss_weight= takes 'tokens', 'samples' or a function of the microbatch, not {self.loss_weight!r}."
            )

    def size_for(self, samples: int) -> int:
        """The samples in a microbatch of a batch with so many."""
        return self.size or ceil(samples / _DEFAULT_MICROBATCHES)

    def load(self, batch: Any, arguments: tuple[Any, ...], anatomy: Anatomy, loader_size: int | None) -> list[Loaded]:
        encoders = [encoder.items for encoder in anatomy.encoders.values()]
        if self.split is None:
            # A loader that batches batches has more samples than its batch_size says, and one that packs has fewer.
            loader_size = None if is_packed(fields_of(batch)) else loader_size
            size = self.size_for(max(loader_size or 1, count_samples(batch, encoders)))
            microbatches = split_batch(batch, size, encoders)
        else:
            parts = self.split(batch)
            if not isinstance(parts, list | tuple | Iterator):
                raise OptimusError(f"Layout(split=) must return a list of microbatches, not {parts!r:.80}.")
            microbatches = list(parts)
        loaded: list[Loaded] = []
        for microbatch in microbatches:
            samples = count_samples(microbatch, encoders)
            weight = weigh(microbatch, samples, self.loss_weight, anatomy.shifts_labels, anatomy.masks_labels)
            whole = microbatch if self.split else None if loaded else batch
            loaded.append(Loaded(microbatch, arguments, samples, weight, whole))
        return loaded

    def trim(self, window: list[Loaded], loss: Callable[..., Any], stand_ins: StandIns, seeder: Seeder) -> list[Loaded]:
        """Drop trailing padding where that is safe. ``loss`` runs the step. Weights are those of the whole rows."""
        if not self.trims or self.split is not None:
            return window
        trim = Trimmer(stand_ins, seeder).trim
        return [
            mb._replace(data=trim(mb.data, partial(loss, arguments=mb.arguments, microbatch=None))) for mb in window
        ]


class Skeleton(NamedTuple):
    """A microbatch as bytes, without the tensors that only its encoders read."""

    structure: bytes
    withheld: dict[int, Spec]
    described: list[wire.Described]
    data: bytes

    @classmethod
    def of(cls, microbatch: Any, withheld_keys: list[Any]) -> "Skeleton":
        fields, host = fields_of(microbatch), torch.device("cpu")
        stand_ins = {key: Withheld.like(Spec.of(fields[key]), host) for key in withheld_keys}
        structure, tensors = pack(replace(microbatch, stand_ins))
        withheld = {index: Spec.of(tensor) for index, tensor in enumerate(tensors) if isinstance(tensor, Withheld)}
        sent = [tensor for tensor in tensors if not isinstance(tensor, Withheld)]
        described = [wire.Described.of(tensor) for tensor in sent]
        return cls(structure, withheld, described, wire.flatten(sent, host).numpy().tobytes())

    def build(self, device: torch.device) -> Any:
        """A copy of its own for each replay, as steps pop keys and edit tensors in place."""
        flat = torch.frombuffer(bytearray(self.data or b"\0"), dtype=torch.uint8)
        if device.type == "cuda":
            flat = flat.pin_memory()
        # Each tensor gets its own storage, or an edit of one would look to autograd like an edit of all.
        tensors = [tensor.clone() for tensor in wire.unflatten(flat, self.described, device)]
        for index, spec in self.withheld.items():
            tensors.insert(index, Withheld.like(spec, device))
        return Packed(self.structure, tensors).unpack()

    def shapes(self) -> tuple[Any, ...]:
        return (*(described.shape for described in self.described), *self.withheld.values())


class Shared(NamedTuple):
    """What all stages know of a microbatch."""

    size: Microbatch
    skeleton: Skeleton
    arguments: tuple[Any, ...]
    samples: int
    weight: float
    seed: int
    autocasts: dict[str, torch.dtype]  # of the encoders that the step calls under autocast
