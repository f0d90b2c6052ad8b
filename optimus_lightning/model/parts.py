"""The part of a weight, or of its optimizer state, that one rank holds."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_MARK, _FRAGMENT = "optimus_part", "optimus_fragment"


def bounds(length: int, tp_rank: int, tp_size: int) -> tuple[int, int]:
    """A TP rank's share of a length. Shares differ by at most one, and the longer ones come first."""
    size, extra = divmod(length, tp_size)
    return tp_rank * size + min(tp_rank, extra), (tp_rank + 1) * size + min(tp_rank + 1, extra)


class Split(NamedTuple):
    """A weight that tensor parallelism cuts along ``dim``, in each of the ``fused`` matrices that lie along it."""

    dim: int
    fused: int = 1


class Part(NamedTuple):
    """One TP rank's share of a tensor of ``shape``. With a ``span``, only that range of the flattened share."""

    shape: tuple[int, ...]
    split: Split | None = None
    tp_rank: int = 0
    tp_size: int = 1
    span: tuple[int, int] | None = None

    @property
    def share_shape(self) -> tuple[int, ...]:
        if self.split is None:
            return self.shape
        dim, fused = self.split
        start, stop = bounds(self.shape[dim] // fused, self.tp_rank, self.tp_size)
        return (*self.shape[:dim], fused * (stop - start), *self.shape[dim + 1 :])

    @property
    def own_shape(self) -> tuple[int, ...]:
        return self.share_shape if self.span is None else (self.span[1] - self.span[0],)

    def take(self, whole: Tensor) -> Tensor:
        """A copy, which keeps nothing else of ``whole`` alive."""
        if self.split is not None:
            dim, fused = self.split
            start, stop = bounds(self.shape[dim] // fused, self.tp_rank, self.tp_size)
            whole = whole.unflatten(dim, (fused, -1)).narrow(dim + 1, start, stop - start).flatten(dim, dim + 1)
        if self.span is not None:
            whole = whole.reshape(-1)[slice(*self.span)]
        return whole.clone(memory_format=torch.contiguous_format)


def assemble(fragments: Sequence[tuple[Part, Tensor]]) -> Tensor:
    """The whole tensor, from parts that cover it once."""
    first, shares = fragments[0][0], []
    for tp_rank in range(first.tp_size):
        own = sorted((one for one in fragments if one[0].tp_rank == tp_rank), key=lambda one: one[0].span or ())
        shares.append(torch.cat([tensor.reshape(-1) for _, tensor in own]).view(own[0][0].share_shape))
    if first.split is None:
        return shares[0]
    dim, fused = first.split
    return torch.cat([share.unflatten(dim, (fused, -1)) for share in shares], dim + 1).flatten(dim, dim + 1)


def part_of(parameter: Tensor) -> Part:
    """What a parameter holds of its weight. It keeps that mark for as long as it is split, also after a fit."""
    return vars(parameter).get(_MARK) or Part(tuple(parameter.shape))


def mark(parameter: Tensor, part: Part) -> None:
    vars(parameter).pop(_MARK, None)
    if part.split is not None:
        vars(parameter)[_MARK] = part


def standing_for(part: Part, own: Tensor) -> Tensor:
    """A meta tensor of the whole shape, from which a save takes this rank's ``own`` part. Its views do as well."""
    whole = torch.empty(part.shape, dtype=own.dtype, device="meta")
    vars(whole.untyped_storage())[_FRAGMENT] = part, own.detach()
    return whole


def fragment_of(whole: Tensor) -> tuple[Part, Tensor] | None:
    found = vars(whole.untyped_storage()).get(_FRAGMENT) if whole.is_meta else None
    return found if found and found[0].shape == whole.shape and whole.is_contiguous() else None
