"""torchmetrics objects in a replayed step.

Only the replay that has the real values updates a metric, so its state grows on one stage. The other ranks are kept
ready for the world-wide sync in ``compute()``, to which they add nothing.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_mean

from optimus_lightning.model.patching import Patch, patched
from optimus_lightning.model.placeholders import Spec
from optimus_lightning.model.shard import Shard
from optimus_lightning.model.standins import StandIns
from optimus_lightning.plan.errors import OptimusError

EmptyStates = dict[str, Spec]


def muted_result(holder: Metric | MetricCollection) -> Any:
    """What calling a metric gives in a replay that must not update it."""
    return torch.zeros(()) if isinstance(holder, Metric) else dict.fromkeys(holder.keys(), torch.zeros(()))


class Metrics:
    def __init__(self, root: nn.Module, stand_ins: StandIns, on_value: Callable[[str, Any], None]) -> None:
        self._stand_ins, self._on_value = stand_ins, on_value
        self._calling = False
        self._holders = [module for module in root.modules() if isinstance(module, Metric | MetricCollection)]
        self.by_path = {path: module for path, module in root.named_modules() if isinstance(module, Metric)}
        self.paths = {id(metric): path for path, metric in self.by_path.items()}
        self._updated: set[str] = set()

    def patches(self) -> Iterator[Patch]:
        for holder in self._holders:
            for method in ("update", "forward"):
                yield holder, method, self._gate(holder, method)

    def _gate(self, holder: Metric | MetricCollection, method: str) -> Callable[..., Any]:
        real = getattr(holder, method)

        def gated(*args: Any, **kwargs: Any) -> Any:
            handler = self._stand_ins.handler
            if not handler.live:
                return muted_result(holder)
            args, kwargs = tree_map_only(Shard, Shard.whole, (args, kwargs))
            if not handler.leads:  # the step may use the value, but the state is the first lane's to keep
                outermost = not self._calling
                with patched([(self, "_calling", True)]):
                    result = real(*args, **kwargs)
                if outermost:
                    holder.reset()
                return result
            result = real(*args, **kwargs)
            # A collection may update only one metric of each group that shares a state.
            members = [holder] if isinstance(holder, Metric) else holder.values(copy_state=False)
            self._updated.update(self.paths[id(metric)] for metric in members)
            if method == "forward" and isinstance(holder, Metric):
                self._on_value(self.paths[id(holder)], result)
            return result

        return gated

    def updated(self) -> dict[str, EmptyStates]:
        """For each metric that this rank updated, what an empty entry of each of its list states looks like."""
        return {path: _empty_states(path, self.by_path[path]) for path in sorted(self._updated)}

    def mark_updated(self, path: str, empty_states: EmptyStates, step_value: float | None) -> None:
        metric = self.by_path[path]
        metric._computed = None
        metric._update_count = max(1, metric._update_count)
        if step_value is not None:
            metric._forward_cache = torch.tensor(step_value, device=metric.device)  # type: ignore[assignment]
        for name, (shape, dtype) in empty_states.items():
            if not getattr(metric, name):
                getattr(metric, name).append(torch.empty(shape, dtype=dtype, device=metric.device))


def _empty_states(path: str, metric: Metric) -> EmptyStates:
    states = {}
    for name, reduction in metric._reductions.items():
        state = getattr(metric, name)
        if reduction is dim_zero_mean or (isinstance(state, list) and reduction is not dim_zero_cat):
            raise OptimusError(
                f"training_step updates the metric {path!r}, whose state {name!r} needs every rank to see batches, "
                "but only the last stage sees the model's outputs. Update it in validation_step instead."
            )
        if isinstance(state, list) and state:
            states[name] = Spec((0, *state[0].shape[1:]), state[0].dtype)
    return states
