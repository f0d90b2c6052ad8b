"""The ways in which a call might be divided, judged from its own arguments. Each is checked before it is trusted."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optimus_lightning.model.host_values import is_at_hand, upload
from optimus_lightning.model.trees import Arguments, leaves, map_tensors, pack

_MASK, _POSITIONS, _BOUNDARIES = "attention_mask", "position_ids", "cu_seq"
_ATTENDED = "cross_attention_states"
_LEAST_COLUMNS = 2  # a model takes one column for a step of generation


class Trim(NamedTuple):
    """How a decoder call's rows lose their padding.

    Attributes:
        order: The rows, from the longest to the shortest, as the microbatches take them.
        lengths: Theirs without the padding, in that order.
    """

    columns: int
    order: list[int]
    lengths: tuple[int, ...]
    on_left: bool


class Division:
    """A call as units with ``sizes`` in tokens, of a ``kind`` that shares one check. This base class stays whole."""

    trim: Trim | None = None
    units = "items"

    def __init__(self, arguments: Arguments, sizes: Sequence[float], kind: Hashable = "whole") -> None:
        self.arguments, self.sizes, self.kind, self.divides = arguments, sizes, kind, kind != "whole"

    def take(self, start: int, stop: int) -> Arguments:
        """The arguments for a range of the units."""
        return self.arguments

    def pieces(self, start: int, stop: int) -> list[int] | None:
        """If units are parts of items, the item that each of a microbatch's own items is a piece of."""
        return None

    def whole(self) -> "Division":
        return Division(self.arguments, [sum(self.sizes)])


def divisions(arguments: Arguments, elements_per_token: int | None, trim: bool = False) -> list[Division]:
    """The candidates, the best first and the whole call last. Without ``elements_per_token``, they are by rows."""
    tensors = [leaf for leaf in leaves(arguments) if isinstance(leaf, Tensor)]
    found: list[Division]
    if elements_per_token is None:
        found = list(_by_rows(arguments, tensors, trim))
    else:
        found = list(_by_items(arguments, tensors, elements_per_token))
    whole = found[0].whole() if found else Division(arguments, [max([1, *map(Tensor.numel, tensors)])])
    opaque = len(pack(arguments).tensors) > len(set(map(id, tensors)))  # as a filled cache or a BlockMask is
    return [whole] if opaque else [*found, whole]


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


def _by_rows(arguments: Arguments, tensors: list[Tensor], trim: bool) -> Iterator[Division]:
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


class Items(Division):
    """An encoder call by items. Arguments with an entry for each item are cut, and so are the patches along ``dim``."""

    def __init__(
        self, arguments: Arguments, main: Tensor, lengths: Sequence[int], per_token: int, dim: int = 0
    ) -> None:
        self._main, self._ends, self._dim = main, [0, *accumulate(lengths)], dim
        named = arguments.named().items()
        self._keys = tuple(key for key, value in named if value is main or _has_length(value, len(lengths)))
        sizes = [length * main.numel() / main.shape[dim] / per_token for length in lengths]
        super().__init__(arguments, sizes, ("items", self._keys, dim, len(lengths) == len(main)))

    def take(self, start: int, stop: int) -> Arguments:
        named, main = self.arguments.named(), self._main
        own = main.narrow(self._dim, self._ends[start], self._ends[stop] - self._ends[start])
        return self.arguments.replace(
            {key: own if named[key] is main else named[key][start:stop] for key in self._keys}
        )


class Frames(Division):
    """An encoder call of videos, with rows of patches and a ``grid`` of frames, height and width, by its frames."""

    units = "frames"

    def __init__(self, arguments: Arguments, main: Tensor, grid: Tensor, per_token: int) -> None:
        self._main, self._grid, self._sizes = main, grid, grid.tolist()
        self._videos = [video for video, (frames, *_) in enumerate(self._sizes) for _ in range(frames)]
        lengths = [prod(self._sizes[video][1:]) for video in self._videos]
        self._ends = [0, *accumulate(lengths)]
        super().__init__(arguments, [length * main.shape[1:].numel() / per_token for length in lengths], "frames")

    def pieces(self, start: int, stop: int) -> list[int]:
        return list(dict.fromkeys(self._videos[start:stop]))

    def take(self, start: int, stop: int) -> Arguments:
        sizes = [[frames, *self._sizes[video][1:]] for video, frames in Counter(self._videos[start:stop]).items()]
        grid = upload(torch.tensor(sizes, dtype=self._grid.dtype, device="cpu"), self._grid.device)
        cuts = {id(self._main): self._main[self._ends[start] : self._ends[stop]], id(self._grid): grid}
        return map_tensors(lambda tensor: cuts.get(id(tensor), tensor), self.arguments)


class Tiles(Division):
    """An encoder call of ``[samples, slots, ...]`` that is padded with all-zero images, by its real images.

    Every microbatch keeps all samples, so a result with an entry for each sample still has them all.
    """

    units = "tiles"

    def __init__(self, arguments: Arguments, main: Tensor, elements_per_token: int) -> None:
        self._real = main.flatten(2).ne(0).any(dim=2).nonzero()
        named = arguments.named().items()
        self._keys = tuple(key for key, v in named if isinstance(v, Tensor) and v.shape[:2] == main.shape[:2])
        sizes = [main.shape[2:].numel() / elements_per_token] * len(self._real)
        super().__init__(arguments, sizes, ("tiles", self._keys))

    def take(self, start: int, stop: int) -> Arguments:
        (rows, columns), named = self._real[start:stop].unbind(dim=1), self.arguments.named()
        cuts = {key: _Padded(named[key][rows, columns], rows.tolist(), len(named[key])) for key in self._keys}
        return self.arguments.replace(cuts)


class _Padded:
    """Travels as its real images alone, and is unpickled as a tensor with the padding."""

    def __init__(self, images: Tensor, rows: list[int], samples: int) -> None:
        self._parts = images, rows, samples

    def __reduce__(self) -> tuple[Any, ...]:
        return _pad, self._parts


def _pad(images: Tensor, rows: list[int], samples: int) -> Tensor:
    slots = [index - rows.index(row) for index, row in enumerate(rows)]
    padded = images.new_zeros(samples, max(slots) + 1, *images.shape[1:])
    padded[upload(rows, images.device), upload(slots, images.device)] = images
    return padded


def _by_items(arguments: Arguments, tensors: list[Tensor], elements_per_token: int) -> Iterator[Division]:
    given = [value for value in arguments.named().values() if isinstance(value, Tensor) and value.ndim]
    # A mask may be larger than the features that it belongs to, which come first.
    main = next((tensor for tensor in given if tensor.ndim > 1 and tensor.is_floating_point()), None)
    main = max(given, key=Tensor.numel, default=None) if main is None else main
    if main is None or not main.numel():
        yield Division(arguments, [sum(map(Tensor.numel, tensors)) / elements_per_token])
        return
    others = [tensor for tensor in given if tensor is not main and len(tensor) == len(main)]
    by_slot = all(t.shape[:2] == main.shape[:2] and (t.ndim > 2 or t.dtype == torch.bool) for t in others)
    if main.ndim == 5 and by_slot and (tiles := Tiles(arguments, main, elements_per_token)).sizes:
        yield tiles
    for grid in (tensor for tensor in given if tensor.ndim == 2 and not tensor.is_floating_point()):
        lengths = grid.prod(dim=1).tolist() if grid.shape[1] <= 3 else []
        if lengths and main.ndim in (2, 4) and sum(lengths) == len(main):
            if grid.shape[1] == 3 and len(given) == 2 and int(grid[:, 0].max()) > 1:
                yield Frames(arguments, main, grid, elements_per_token)
            yield Items(arguments, main, lengths, elements_per_token)
            return
        if lengths and main.ndim == 4 and len(main) == 1 and sum(lengths) * main.shape[2] == main.shape[3]:
            yield Items(arguments, main, [n * main.shape[2] for n in lengths], elements_per_token, 3)  # side by side
            return
    yield Items(arguments, main, [1] * len(main), elements_per_token)


def _has_length(value: Any, length: int) -> bool:
    return (isinstance(value, list) or (isinstance(value, Tensor) and value.ndim > 0)) and len(value) == length
