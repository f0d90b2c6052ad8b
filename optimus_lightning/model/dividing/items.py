"""Divides an encoder call by items, for each way in which their pixels are laid out."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import prod
from typing import Any

import torch
from torch import Tensor

from optimus_lightning.model.dividing.division import Division
from optimus_lightning.model.host_values import upload
from optimus_lightning.model.trees import Arguments, map_tensors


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


class Crops(Items):
    """Items with a count of crops each, and a table with a row for each cell of their two ``grids``, as Molmo's are."""

    def __init__(self, arguments: Arguments, main: Tensor, counts: list[int], grids: Tensor, per_token: int) -> None:
        super().__init__(arguments, main, counts, per_token)
        self._cells = [0, *accumulate(a * b + c * d for a, b, c, d in grids.tolist())]
        named = ((key, value) for key, value in arguments.named().items() if key not in self._keys)
        tables = {key: value for key, value in named if isinstance(value, Tensor) and value.ndim > 1}
        self._by_crop = {key: value for key, value in tables.items() if value.shape[:2] == main.shape[:2]}
        self._by_cell = {key: value for key, value in tables.items() if key not in self._by_crop}
        self.kind = self.kind, tuple(self._by_crop), tuple(self._by_cell)

    def take(self, start: int, stop: int) -> Arguments:
        crops = {key: value[self._ends[start] : self._ends[stop]] for key, value in self._by_crop.items()}
        cells = {key: value[self._cells[start] : self._cells[stop]] for key, value in self._by_cell.items()}
        return super().take(start, stop).replace(crops | cells)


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


def by_items(arguments: Arguments, tensors: list[Tensor], elements_per_token: int) -> Iterator[Division]:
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
        for counts in (t for t in given if grid.shape[1] == 4 and t.shape == (len(grid),) and t.dtype == grid.dtype):
            if sum(crops := counts.tolist()) == len(main):
                yield Crops(arguments, main, crops, grid, elements_per_token)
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
