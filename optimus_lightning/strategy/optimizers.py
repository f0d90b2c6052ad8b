"""An optimizer that was built for the whole model, and steps only this rank's parameters."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from optimus_lightning.parallel.groups import Groups

_PER_PARAMETER = ("params", "param_names")


class LocalOptimizer:
    """Its state is saved and loaded under the whole model's numbering, as one process would."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._whole: list[dict[str, list[Any]]] = []
        self._prune()

    def _prune(self) -> None:
        groups = self.optimizer.param_groups
        self._whole = [{key: list(group[key]) for key in _PER_PARAMETER if key in group} for group in groups]
        for group, whole in zip(groups, self._whole, strict=True):
            for key, values in whole.items():
                group[key] = [value for value, p in zip(values, whole["params"], strict=True) if not p.is_meta]
        for parameter in [parameter for parameter in self.optimizer.state if parameter.is_meta]:
            del self.optimizer.state[parameter]

    @contextmanager
    def _unpruned(self) -> Iterator[list[Tensor]]:
        for group, whole in zip(self.optimizer.param_groups, self._whole, strict=False):
            group.update(whole)
        try:
            yield [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        finally:
            self._prune()

    def full_state_dict(self, groups: Groups) -> dict[str, Any]:
        """The first pipeline's state, on rank 0's host. Other ranks get nothing."""
        if groups.replica:
            return {}
        with self._unpruned():
            local = tree_map_only(Tensor, Tensor.cpu, self.optimizer.state_dict())
        stages: list[Any] | None = None if groups.stage else [None] * groups.grid.pp
        dist.gather_object(local["state"] if groups.stage else {}, stages, dst=0, group=groups.host_pipeline)
        if stages is None:
            return {}
        state = {index: entry for part in (*stages, local["state"]) for index, entry in part.items()}
        return local | {"state": dict(sorted(state.items()))}

    def load_full_state_dict(self, full: dict[str, Any]) -> None:
        with self._unpruned() as parameters:
            absent = {index for index, parameter in enumerate(parameters) if parameter.is_meta}
            state = {index: entry for index, entry in full["state"].items() if index not in absent}
            self.optimizer.load_state_dict(full | {"state": state})
