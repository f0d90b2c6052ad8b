"""A step's ``self.log`` calls. Those that cannot be made at once are made when the step has ended, in batch order."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import lightning.pytorch as pl
from torch import Tensor
from torchmetrics import Metric

from optimus_lightning import internals
from optimus_lightning.model.patching import Route, patched
from optimus_lightning.model.trees import Function, map_tensors
from optimus_lightning.runtime.deferred import resolve
from optimus_lightning.runtime.routing import current_handler
from optimus_lightning.runtime.step import Step

_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "enable_graph", "sync_dist")
_REDUCTIONS: dict[str, Any] = {"sum": sum, "min": min, "max": max}


class Entry(NamedTuple):
    """For a metric object, ``metric`` is its path, and ``value`` is its value on the batch."""

    name: str
    value: Any
    options: dict[str, Any]
    metric: str | None = None

    def for_others(self) -> "Entry":
        """As the ranks that share this batch log it. It counts once in a sum."""
        value, options = map_tensors(Tensor.cpu, (self.value, self.options))  # or they would land on this rank's GPU
        sums = self.options.get("sync_dist") and _reduction(self.options) == "sum"
        return self._replace(value=value * 0 if sums and not self.metric else value, options=options)


def merged(sub_batches: Sequence[tuple[float, list[Entry]]]) -> list[Entry]:
    """One entry for each name, from those of a batch's sub-batches and their weights."""
    found: dict[str, list[tuple[float, Entry]]] = {}
    for weight, entries in sub_batches:
        for entry in entries:
            found.setdefault(entry.name, []).append((entry.options.get("batch_size") or weight, entry))
    return [_reduced(entries) for entries in found.values()]


def _reduced(entries: list[tuple[float, Entry]]) -> Entry:
    last, total = entries[-1][1], sum(weight for weight, _ in entries)
    reduction = _reduction(last.options)
    if last.metric is not None or not total:
        return last
    if reduction in _REDUCTIONS:
        return last._replace(value=_REDUCTIONS[reduction](entry.value for _, entry in entries))
    sized = {"batch_size": total} if last.options.get("batch_size") else {}
    mean = sum(weight * entry.value for weight, entry in entries if weight) / total
    return last._replace(value=mean, options=last.options | sized)


def _reduction(options: dict[str, Any]) -> str:
    return getattr(reduction := options.get("reduce_fx", "mean"), "__name__", reduction).lower()


class Logs:
    """Holds back ``self.log`` while ``deferring``, and with ``sync_dist``, which ranks reach at different times."""

    def __init__(self, module: pl.LightningModule) -> None:
        self._module, self.deferring = module, False
        self._entries: dict[Step, list[Entry]] = {}

    def take(self, step: Step) -> list[Entry]:
        return self._entries.pop(step, [])

    def replay(self, entries: list[Entry], batch: Any) -> None:
        """Lightning takes the batch size of an epoch's mean from the batch that is under way."""
        results = internals.results(self._module.trainer)
        if not entries or results is None:
            return
        with patched([(results, "batch", batch), (results, "batch_size", None)]):
            for name, value, options, path in entries:
                if path is not None:
                    metric: Any = self._module.get_submodule(path)
                    internals.forward_cache.set(metric, value)
                    value = metric
                self._module.log(name, value, **options)

    def route(self) -> Route:
        return self._module, "log", lambda log, call: call.to(partial(self._record, log))

    def _record(self, log: Function, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        step, value = current_handler(), resolve(value)
        options = dict(zip(_OPTIONS, args, strict=False)) | kwargs
        if not isinstance(step, Step) or not ((self.deferring and step.trains) or options.get("sync_dist")):
            return log(name, value, *args, **kwargs)
        path = None
        if isinstance(value, Metric):
            path = next((path for path, module in self._module.named_modules() if module is value), None)
            value = value if path is None else internals.forward_cache(value)
        value = value.detach().clone() if isinstance(value, Tensor) else value
        self._entries.setdefault(step, []).append(Entry(name, value, options, path))
