"""Joins the results of a divided call. How is learned from one that also ran whole, which is the division's check."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from optimus_lightning.model.dividing import Trim
from optimus_lightning.model.host_values import upload
from optimus_lightning.model.trees import children, leaves, rebuild

Path = tuple[Any, ...]
Missing = dict[int, Tensor]  # by the id of each trimmed tensor, a mask of the rows' columns that it lacks
Pieces = Sequence[list[int]]  # for each microbatch, the videos of which it has frames
_SAME, _PAD, _CHAIN, _BY_VIDEO = "same", "pad", "chain", "by video"


class JoinError(Exception):
    """The results of the microbatches do not make the result of the whole call."""


class Omitted:
    """Stands for a result that was not sent, for lack of the outputs of ``layers``. Using it repeats the call.

    After a join, its ``shape`` is only a guess, by which autograd checks a gradient.
    """

    def __init__(self, layers: frozenset[int] | None, shape: Sequence[int]) -> None:
        self.layers, self.shape = layers, tuple(shape)


class Unavailable:
    """Stands in a result for a key-value cache, of which each stage has filled only its own layers."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"The step reads {name} of a key-value cache, which stays on the stages that filled it. Use the cache, "
            "and generate(), in validation_step, test_step or predict_step, with evaluation='gathered'."
        )


class Recipe:
    """For each place in a result, whether microbatches are concatenated there, and along which dimension."""

    def __init__(self) -> None:
        self._ways: dict[Path, int | str] = {}
        self._pieces: Pieces = ()  # of the call that is being joined

    @classmethod
    def learn(cls, whole: Any, results: Sequence[Any], trim: Trim | None, pieces: Pieces, tolerance: float) -> "Recipe":
        """Raises unless the values agree."""
        recipe = cls()
        recipe._pieces = pieces
        recipe._learn(whole, results, (), trim)
        result, missing = recipe.join(results, trim, pieces)
        joined, expected = list(leaves(result)), list(leaves(whole))
        if len(joined) != len(expected):
            raise JoinError
        for ours, theirs in zip(joined, expected, strict=True):
            if isinstance(theirs, Tensor) and not _agree(ours, theirs, missing.get(id(ours)), tolerance):
                raise JoinError
        return recipe

    def join(self, results: Sequence[Any], trim: Trim | None, pieces: Pieces) -> tuple[Any, Missing]:
        """A tensor that was trimmed has zeros for the rest."""
        missing: Missing = {}
        self._pieces = pieces
        return self._join(results, (), trim, missing), missing

    def _learn(self, whole: Any, results: Sequence[Any], path: Path, trim: Trim | None) -> None:
        if any(type(result) is not type(whole) for result in results):
            raise JoinError
        if isinstance(whole, Tensor):
            if self._ways.setdefault(path, way := _way(whole, results, trim)) != way:
                raise JoinError
        elif _has_pieces(results, self._pieces) and len(whole) == self._pieces[-1][-1] + 1:
            self._ways[path] = _BY_VIDEO
        elif isinstance(whole, tuple | list) and any(len(result) != len(whole) for result in results):
            self._ways[path] = _CHAIN
        else:
            for key, part in (children(whole) or {}).items():
                self._learn(part, _column(results, key), _below(path, key, part), trim)

    def _join(self, results: Sequence[Any], path: Path, trim: Trim | None, missing: Missing) -> Any:
        first, way = results[0], self._ways.get(path)
        if any(type(result) is not type(first) for result in results):
            raise JoinError
        if isinstance(first, Tensor):
            return _join_tensors(results, way, trim, missing)
        if isinstance(first, Omitted):
            return _join_omitted(results, trim)
        if way == _BY_VIDEO:
            return _join_videos(results, self._pieces)
        if way == _CHAIN:
            parts = [part for result in results for part in result]
            return type(first)(parts[place] for place in _places(len(parts), trim) or range(len(parts)))
        if (entries := children(first)) is None:
            if not isinstance(first, Unavailable) and any(result != first for result in results):
                raise JoinError
            return first
        if isinstance(first, tuple | list) and any(len(result) != len(first) for result in results):
            raise JoinError
        joined = {k: self._join(_column(results, k), _below(path, k, v), trim, missing) for k, v in entries.items()}
        return rebuild(first, joined)


def _below(path: Path, key: Any, value: Any) -> Path:
    """The entries of a list share a way, as their number may change from call to call."""
    return (*path, type(value) if isinstance(key, int) else key)


def _column(results: Sequence[Any], key: Any) -> list[Any]:
    return [(children(result) or {}).get(key) for result in results]


def _way(whole: Tensor, results: Sequence[Tensor], trim: Trim | None) -> int | str:
    if any(result.ndim != whole.ndim for result in results):
        raise JoinError
    if trim is not None and whole.ndim > 2 and whole.shape[1] == trim.columns:
        return _PAD
    return next((dim for dim in range(whole.ndim) if sum(r.shape[dim] for r in results) == whole.shape[dim]), _SAME)


def _join_tensors(results: Sequence[Tensor], way: int | str | None, trim: Trim | None, missing: Missing) -> Any:
    try:
        if isinstance(way, int):
            joined = torch.cat(list(results), way)
            places = _places(joined.shape[way], trim)
            return joined.index_select(way, upload(places, joined.device)) if places else joined
        if way == _PAD and trim is not None:
            return _padded(results, trim, missing)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, IndexError) as error:
        raise JoinError from error
    if way != _SAME or not all(torch.equal(result, results[0]) for result in results):
        raise JoinError
    return results[0]


def _has_pieces(results: Sequence[Any], pieces: Pieces) -> bool:
    """Whether each result lists a tensor for each of its videos."""
    if not pieces or not isinstance(results[0], tuple | list):
        return False
    pairs = zip(results, pieces, strict=True)
    return all(len(result) == len(own) and all(isinstance(one, Tensor) for one in result) for result, own in pairs)


def _join_videos(results: Sequence[Any], pieces: Pieces) -> Any:
    if not _has_pieces(results, pieces):
        raise JoinError
    videos: dict[int, list[Tensor]] = {}
    for video, tensor in zip(chain(*pieces), chain(*results), strict=True):
        videos.setdefault(video, []).append(tensor)
    return type(results[0])(_join_tensors(own, 0, None, {}) for own in videos.values())


def _join_omitted(results: Sequence[Omitted], trim: Trim | None) -> Omitted:
    shape = [sum(result.shape[0] for result in results), *results[0].shape[1:]] if results[0].shape else []
    if trim is not None and len(shape) > 2:
        shape[1] = trim.columns
    return Omitted(results[0].layers, shape)


def _places(count: int, trim: Trim | None) -> list[int] | None:
    """Where each of the call's rows is among those of the microbatches, if they were regrouped."""
    if trim is None or trim.order == sorted(trim.order):
        return None
    if count != len(trim.order):
        raise JoinError
    return sorted(range(count), key=trim.order.__getitem__)


def _padded(results: Sequence[Tensor], trim: Trim, missing: Missing) -> Tensor:
    """Padding on the left may attend to all columns or to none, so even what was computed of it counts as missing."""
    sides = [(trim.columns - result.shape[1], 0)[:: 1 if trim.on_left else -1] for result in results]
    padded = torch.cat([F.pad(r, (*(0, 0) * (r.ndim - 2), *side)) for r, side in zip(results, sides, strict=True)])
    lengths = trim.lengths if trim.on_left else [result.shape[1] for result in results for _ in range(len(result))]
    lacks = torch.arange(trim.columns, device="cpu") >= torch.tensor(lengths, device="cpu")[:, None]
    if places := _places(len(padded), trim):
        padded, lacks = padded[upload(places, padded.device)], lacks[places]
    missing[id(padded)] = lacks.flip(1) if trim.on_left else lacks
    return padded


def _agree(ours: Any, theirs: Tensor, missing: Tensor | None, tolerance: float) -> bool:
    if not isinstance(ours, Tensor) or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if missing is not None:
        ours, theirs = ours[~missing], theirs[~missing]
    if not theirs.is_floating_point():
        return torch.equal(ours, theirs)
    ours, theirs = ours.float().nan_to_num(), theirs.float().nan_to_num()
    return bool((ours - theirs).norm() <= tolerance * theirs.norm())
