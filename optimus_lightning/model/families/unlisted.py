"""Pixel layouts for models that follow Hugging Face's conventions, but that nobody has listed.

The layout is guessed from the arguments of ``get_image_features``, and checked on the first batch.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from optimus_lightning.model.families.pixels import PIXELS, ByPatch, BySample, Pixels
from optimus_lightning.model.items import Fields
from optimus_lightning.model.placeholders import Placeholders, tensors_in
from optimus_lightning.model.probe import Probe
from optimus_lightning.plan.errors import OptimusError

_OPTIONS = ("vision_", "output_", "return_")  # how the arguments begin that are no data
_TOWER_OUTPUTS = ("last_hidden_state", "hidden_states", "attentions")


def arguments(base: Any) -> tuple[str, ...]:
    parameters = inspect.signature(base.get_image_features).parameters.values()
    return tuple(parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD)


def guess_pixels(base: Any) -> Pixels:
    data = tuple(name for name in arguments(base) if not name.startswith(_OPTIONS))
    return next((kind for kind in (_ByPatch, _BySample) if kind.keys == data), _ByRow)(base)


class _Guessed(Pixels):
    guessed = True

    def trim(self, result: Any) -> Any:
        """Whatever the model adds to its tower's outputs, it may read."""
        if not isinstance(result, Mapping) or "pooler_output" not in result:
            return result
        return type(result)(**{key: value for key, value in result.items() if key not in _TOWER_OUTPUTS})


class _BySample(_Guessed, BySample):
    """As Idefics3."""


class _ByPatch(_Guessed, ByPatch):
    """As Qwen-VL, with any fixed number of patches to a token."""

    def _tokens(self, batch: Fields, total: int) -> list[int]:
        patches = self._patches(batch)
        return [count * total // sum(patches) for count in patches]


class _ByRow(_Guessed):
    """Every argument has one row for each image or tile. If not, calls stay whole and batches are not split."""

    def __init__(self, base: Any) -> None:
        self.keys = arguments(base)
        super().__init__(base)
        self._base, self._probe = base, Probe(base)

    def _present(self, batch: Fields) -> list[Any]:
        data = (key for key in self.keys if not key.startswith(_OPTIONS))
        return [key for key in data if isinstance(batch.get(key), Tensor | list | tuple)]

    def _in_rows(self, named: Fields) -> bool:
        pixels, values = named.get(PIXELS), [named[key] for key in self._present(named)]
        if not isinstance(pixels, Tensor) or pixels.ndim < 3 or any(not t.ndim for t in tensors_in(values)):
            return False
        return all(len(value) == len(pixels) for value in values)

    def _sizes(self, named: Fields) -> list[int] | None:
        return [named[PIXELS].shape[1:].numel()] * len(named[PIXELS]) if self._in_rows(named) else None

    def _tokens(self, batch: Fields, total: int) -> list[int]:
        if not self._in_rows(batch):
            shapes = {key: tuple(getattr(batch[key], "shape", [len(batch[key])])) for key in self._present(batch)}
            raise OptimusError(
                f"The batch cannot be split: {type(self._base).__name__} is not a listed family, and its inputs "
                f"{shapes} do not have one row for each image. Load batches of one sample and raise "
                "accumulate_grad_batches, set microbatch_size= to the batch's size, or give Layout(split=)."
            )
        rows = len(batch[PIXELS])
        if len(self._present(batch)) == 1 or not rows:
            return [total // max(1, rows)] * rows
        # The other arguments, such as image sizes, decide the number of tokens. The model says how.
        features = self._features(batch, 0, rows)
        if len(features) != rows or (isinstance(features, Tensor) and features.ndim < 3):
            features = [self._features(batch, row, row + 1) for row in range(rows)]
        return [sum(tensor.shape[:-1].numel() for tensor in tensors_in(image)) for image in features]

    def _features(self, batch: Fields, start: int, stop: int) -> Any:
        """The features of these rows, as shapes without data."""
        sketch = self._probe.sketch("", self._base.get_image_features, (), self._take(batch, start, stop))
        with torch.no_grad():
            result = Placeholders(torch.device("meta")).value(sketch)
        return result.get("pooler_output", ()) if isinstance(result, Mapping) else result
