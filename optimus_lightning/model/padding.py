"""Drops the trailing columns of a microbatch that are padding in all its rows, where that changes no result."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from optimus_lightning.model.batches import IGNORED_LABEL, fields_of, replace
from optimus_lightning.model.families.causal import padding_blind_model
from optimus_lightning.model.items import Fields
from optimus_lightning.model.rehearsal import passes_through
from optimus_lightning.model.seeding import Seeder
from optimus_lightning.model.standins import StandIns

_REQUIRED = ("input_ids", "attention_mask", "labels")
_PER_TOKEN = (*_REQUIRED, "shift_labels", "position_ids", "token_type_ids", "mm_token_type_ids")
_OPTIONS = ("use_cache", "return_dict")
_LEAST = 2  # a model takes one column for a step of generation


class Trimmer:
    """Serves one window, as hooks, dropout and adapters may change between steps."""

    def __init__(self, stand_ins: StandIns, seeder: Seeder) -> None:
        self._stand_ins, self._seeder, self._anatomy = stand_ins, seeder, stand_ins.anatomy
        self._models: dict[bool, Any] = {}

    def trim(self, microbatch: Any, step: Callable[[Any], Any]) -> Any:
        """The shorter microbatch, or in any doubt the same one."""
        fields = fields_of(microbatch)
        tokens = {key: fields[key] for key in _PER_TOKEN if fields.get(key) is not None}
        model = self._model("position_ids" in tokens) if _in_columns(tokens) else None
        if model is None or (length := _needed(tokens, model.config)) >= tokens["input_ids"].shape[1]:
            return microbatch
        tokens = {key: value[..., :length].contiguous() for key, value in tokens.items()}
        media = [key for encoder in self._anatomy.encoders.values() for key in encoder.items.inputs]

        def accepts(arguments: Fields) -> bool:
            others = {key: value for key, value in arguments.items() if key not in (*media, *_OPTIONS)}
            return all(key in others for key in _REQUIRED) and all(v is tokens.get(k) for k, v in others.items())

        trimmed = replace(microbatch, tokens)
        safe = passes_through(step, trimmed, tokens.values(), model, accepts, self._stand_ins, self._seeder)
        return trimmed if safe else microbatch

    def _model(self, with_positions: bool) -> Any:
        if with_positions not in self._models:
            self._models[with_positions] = padding_blind_model(self._anatomy, with_positions)
        return self._models[with_positions]


def _in_columns(tokens: Fields) -> bool:
    if not all(key in tokens for key in _REQUIRED) or not all(isinstance(v, Tensor) for v in tokens.values()):
        return False
    shape = tokens["input_ids"].shape
    return len(shape) == 2 and all(
        value.shape[-1:] == shape[1:] if key == "position_ids" else value.shape == shape
        for key, value in tokens.items()
    )


def _needed(tokens: Fields, config: Any) -> int:
    """The columns up to the last with a token, a label or media, or all if a row is not padded on the right alone."""
    real = tokens["attention_mask"] != 0
    # A position that may attend to nothing attends to everything under eager attention, the padding included.
    used = real | ~real[:, 0].all() | (real[:, 1:] & ~real[:, :-1]).any()
    for key in tokens.keys() & {"labels", "shift_labels"}:
        used |= tokens[key] != IGNORED_LABEL
    for name in ("image_token_id", "audio_token_id"):
        if (token := getattr(config, name, None)) is not None:
            used |= tokens["input_ids"] == token
    columns = torch.arange(1, real.shape[1] + 1, device=real.device)
    return max(_LEAST, int((used * columns).max()))
