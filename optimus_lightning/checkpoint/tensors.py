"""Finds the large tensors of a Lightning checkpoint: its weights and its optimizers' state.

A meta checkpoint has meta tensors in their place. Their keys do not depend on the plan.
"""

from collections.abc import Callable, Mapping
from copy import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optimus_lightning.model.parts import Part

MASTER = "master_weight"  # in the optimizer state of a 16-bit parameter: its value in 32 bits
NAMES = "parameter_names"  # in an optimizer's state: the name of each index


class Piece(NamedTuple):
    """What one rank writes: the tensor that has this ``key``, or a ``part`` of it. It prints as its stored name."""

    key: str
    part: Part | None = None

    def __str__(self) -> str:
        return self.key if self.part is None else f"{self.key}@{self.part.tp_rank}:{(self.part.span or (0,))[0]}"


def map_tensors(checkpoint: Mapping[str, Any], function: Callable[[str, Tensor], Tensor]) -> dict[str, Any]:
    """A copy with ``function(key, tensor)`` for each tensor. A tied weight is visited once, and stays tied."""
    seen: dict[int, Tensor] = {}

    def visit(key: str, value: Any) -> Any:
        if isinstance(value, Tensor) and value.layout == torch.strided:
            if id(value) not in seen:
                seen[id(value)] = function(key, value)
            return seen[id(value)]
        if type(value) is dict:
            return {name: visit(f"{key}/{name}", item) for name, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(visit(f"{key}/{index}", item) for index, item in enumerate(value))
        return value

    mapped = dict(checkpoint)
    if "state_dict" in checkpoint:
        weights = mapped["state_dict"] = copy(checkpoint["state_dict"])  # with its modules' versions
        for name, value in weights.items():
            weights[name] = visit(f"state_dict/{name}", value)
    if "optimizer_states" in checkpoint:
        mapped["optimizer_states"] = []
        for number, optimizer in enumerate(checkpoint["optimizer_states"]):
            names, state = optimizer.get(NAMES, {}), {}
            for index, entry in optimizer.get("state", {}).items():
                seen.clear()  # what parameters share on this rank, they may not share on another
                state[index] = visit(f"optimizer_states/{number}/{names.get(index, index)}", entry)
            mapped["optimizer_states"].append(optimizer | {"state": state})
    return mapped
