"""Divides a decoder call by rows, with or without their padding."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optimus_lightning.model.dividing.division import Division, Trim
from optimus_lightning.model.host_values import is_at_hand, upload
from optimus_lightning.model.trees import Arguments, leaves, map_tensors

_MASK, _POSITIONS, _BOUNDARIES = "attention_mask", "position_ids", "cu_seq"
_ATTENDED = "cross_attention_states"
_LEAST_COLUMNS = 2  # a model takes one column for a step of generation


class _Axes(NamedTuple):
    """A tensor's dimensions along rows and columns, or the ``marks`` of the tokens that it has an entry for."""

    rows: int | None = None
    columns: tuple[int, ...] = ()
    marks: Tensor | None = None
    boundaries: bool = False
    in_blocks: bool = False  # whether each row has several entries along the first dimension


class Rows(Division):
    """A decoder call by rows. With a ``trim``, a microbatch loses the columns that are padding in all its rows."""

    def __init__(self, arguments: Arguments, shape: Sequence[int], trim: Trim | None) -> None:
        self.rows, self.columns, self.trim = shape[0], shape[1], trim
        tensors = [leaf for leaf in leaves(arguments) if isinstance(leaf, Tensor)]
        self._masks = [t for t in tensors if t.dtype == torch.bool and t.shape == (self.rows, self.columns)]
        names = {id(value): name for name, value in arguments.kwargs.items()}
        self._axes = {id(tensor): self._find_axes(tensor, names.get(id(tensor), "")) for tensor in tensors}
        rules = tuple((axes.rows, axes.columns, axes.marks is not None) for axes in self._axes.values())
        super().__init__(arguments, [self.columns] * self.rows, ("rows", trim is not None, rules, _manner(arguments)))

    def take(self, start: int, stop: int) -> Arguments:
        trim, length, rows = self.trim, self.columns, list(range(start, stop))
        if trim is not None:
            length, rows = max(_LEAST_COLUMNS, trim.lengths[start]), trim.order[start:stop]
        first = self.columns - length if trim is not None and trim.on_left else 0
        in_a_row = rows == list(range(rows[0], rows[0] + len(rows)))

        def cut(tensor: Tensor) -> Tensor:
            axes = self._axes[id(tensor)]
            if axes.marks is not None:
                ends = [0, *accumulate(axes.marks.sum(dim=1).tolist())]
                return torch.cat([tensor[ends[row] : ends[row + 1]] for row in rows])
            if axes.in_blocks:
                return tensor.unflatten(0, (self.rows, -1))[upload(rows, tensor.device)].flatten(0, 1)
            if axes.boundaries:
                ends, low, high = tensor.tolist(), start * self.columns, stop * self.columns
                return tensor[bisect_right(ends, low) - 1 : bisect_left(ends, high) + 1] - low
            for dim in axes.columns if trim is not None else ():
                tensor = tensor.narrow(dim, first, length)
            if axes.rows is None:
                return tensor
            if in_a_row:
                return tensor.narrow(axes.rows, rows[0], len(rows))
            return tensor.index_select(axes.rows, upload(rows, tensor.device))

        cuts = {id(leaf): cut(leaf) for leaf in leaves(self.arguments) if isinstance(leaf, Tensor)}
        return map_tensors(lambda tensor: cuts[id(tensor)], self.arguments)

    def _find_axes(self, tensor: Tensor, name: str) -> _Axes:
        shape, rows, columns = tuple(tensor.shape), self.rows, self.columns
        if name.startswith(_BOUNDARIES) and len(shape) == 1:  # of packed documents, counted through all rows
            return _Axes(boundaries=set(range(0, rows * columns + 1, columns)) <= set(tensor.tolist()))
        if name == _ATTENDED and len(shape) == 3 and shape[0] % rows == 0:
            return _Axes(in_blocks=True)
        if len(shape) == 2 and tensor.is_floating_point() and name != _MASK:
            marks = next((mask for mask in self._masks if int(mask.sum()) == len(tensor)), None)
            if marks is not None:
                return _Axes(marks=marks)
        first = int(shape[1:3] in ((rows, columns), (1, columns)) and (name == _POSITIONS or shape[0] not in (1, rows)))
        if len(shape) < 2 and shape != (rows,):
            return _Axes(None, (0,) * (shape == (columns,)))
        square = len(shape) == 4 and shape[2:] == (columns, columns)
        if len(shape) == 4 and shape[:3] == (rows, 1, columns) and (not square or name.startswith("cross")):
            return _Axes(0, (2,))
        along = (2, 3) if square else (first + 1,) * (shape[first + 1 : first + 2] == (columns,))
        return _Axes(first if shape[first : first + 1] == (rows,) else None, along)


def by_rows(arguments: Arguments, tensors: list[Tensor], trim: bool) -> Iterator[Division]:
    named = (arguments.kwargs.get(name) for name in ("inputs_embeds", "input_ids"))
    main = next((tensor for tensor in (*named, *tensors) if tensor is not None and tensor.ndim > 1), None)
    if main is None or not main.numel():
        return
    shape = (len(main), 1) if main.ndim == 2 and main.is_floating_point() else main.shape
    packed = any(name.startswith(_BOUNDARIES) for name in arguments.kwargs)
    if trim and not packed and (found := _find_padding(arguments.kwargs.get(_MASK), *shape[:2])):
        yield Rows(arguments, shape, found)
    yield Rows(arguments, shape, None)


def _find_padding(mask: Any, rows: int, columns: int) -> Trim | None:
    """The columns that nothing attends to, if there are any, and all rows have them on the same side."""
    used = None
    for one in leaves(mask):
        if not isinstance(one, Tensor) or (len(one), one.shape[-1]) != (rows, columns) or one.ndim not in (2, 4):
            return None
        if one.ndim == 4:
            one = (one == 0 if one.is_floating_point() else one != 0).flatten(1, 2).any(dim=1)
        used = one != 0 if used is None else used | (one != 0)
    if used is None or columns <= _LEAST_COLUMNS:
        return None
    places = torch.arange(columns, device=used.device)
    counts = used.sum(dim=1, keepdim=True)
    sides = torch.stack([(used == (places < counts)).all(), (used == (places >= columns - counts)).all()])
    on_right, on_left, *lengths = torch.cat([sides, counts[:, 0]]).tolist()
    if not (on_right or on_left) or not 0 < min(lengths) < columns:
        return None
    order = sorted(range(rows), key=lambda row: -lengths[row])
    return Trim(columns, order, tuple(lengths[row] for row in order), not on_right)


def _manner(arguments: Arguments) -> tuple[bool, bool]:
    """Whether rows are packed, and whether they are padded on the left. Models take other paths for those."""
    positions, mask = (arguments.kwargs.get(name) for name in (_POSITIONS, _MASK))
    # Beside a mask, Transformers finds no documents in the positions, so they are not worth a wait for the device.
    packed = isinstance(positions, Tensor) and (mask is None or is_at_hand(positions))
    packed = packed and bool((positions[..., 1:] == 0).any())  # type: ignore[index]
    return packed, isinstance(mask, Tensor) and mask.ndim == 2 and not bool(mask[:, 0].all())
