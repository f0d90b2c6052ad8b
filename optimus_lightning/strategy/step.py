"""The user's ``training_step`` as the engine calls it, and what it logs and returns."""

import inspect
import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from numbers import Real
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins import Precision
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torchmetrics import Metric

from optimus_lightning.model.patching import patched
from optimus_lightning.model.placeholders import Withheld
from optimus_lightning.model.standins import StandIns
from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.runtime.window import Shared
from optimus_lightning.strategy.logs import Tally, merge_tallies, reduction_name
from optimus_lightning.strategy.metrics import EmptyStates, Metrics
from optimus_lightning.strategy.signals import Signals

_LOG = inspect.signature(pl.LightningModule.log)
_LOSS = ("loss", "")


class Record(NamedTuple):
    """What a window's steps left behind.

    Attributes:
        tallies: By source ("loss", "log", "output" or "metric") and name.
        logged_metrics: The path and ``self.log`` options of each logged metric object, by name.
        updated_metrics: By path.
        outputs: The keys of a returned dictionary.
        signal: The number of a signal that asked a rank to stop, or 0.
    """

    tallies: dict[tuple[str, str], Tally]
    logged_metrics: dict[str, tuple[str, dict[str, Any]]]
    updated_metrics: dict[str, EmptyStates]
    outputs: dict[str, None]
    signal: int = 0

    @property
    def loss(self) -> float:
        return self.tallies.get(_LOSS, Tally()).mean()[0]


class _Entry(NamedTuple):
    key: tuple[str, str]
    value: Tensor | float
    options: dict[str, Any]
    microbatch: Shared


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)


class TrainingStep:
    """Serves one window."""

    def __init__(self, module: pl.LightningModule, precision: Precision, stand_ins: StandIns, signals: Signals) -> None:
        self._module, self._precision, self._stand_ins, self._signals = module, precision, stand_ins, signals
        self._metrics = Metrics(module, stand_ins, lambda path, value: self._note(("metric", path), value, {}))
        self._microbatch: Shared | None = None
        self._entries: list[_Entry] = []
        self._record = Record({}, {}, {}, {})

    @contextmanager
    def recording(self) -> Iterator[None]:
        with patched([(self._module, "log", self._log), *self._metrics.patches()]):
            yield

    def precision(self) -> AbstractContextManager[Any]:
        return self._precision.train_step_context()

    def loss(self, batch: Any, arguments: tuple[Any, ...], microbatch: Shared | None) -> Tensor:
        self._microbatch = microbatch
        output = self._module.training_step(batch, *arguments)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise OptimusError(
                f"training_step must return a scalar loss, or a dictionary with one under 'loss', not {loss!r:.80}. "
                "To skip a microbatch, give it no supervised token, or a loss_weight= of 0."
            )
        self._note(_LOSS, loss, {})
        if isinstance(output, Mapping):
            self._record.outputs.update(dict.fromkeys(output))
            for name, value in output.items():
                self._note(("output", name), value, {})
        return loss

    def _log(self, *args: Any, **kwargs: Any) -> None:
        if not self._stand_ins.handler.live:
            return
        call = _LOG.bind(self._module, *args, **kwargs)
        call.apply_defaults()
        _, name, value = (call.arguments.pop(key) for key in ("self", "name", "value"))
        # Every rank logs the value of the whole step, so there is no smaller group to reduce it over.
        options = call.arguments | {"sync_dist_group": None, "rank_zero_only": False}
        options["reduce_fx"] = reduction_name(options["reduce_fx"])
        if isinstance(value, Metric) and id(value) in self._metrics.paths:
            self._record.logged_metrics[name] = (self._metrics.paths[id(value)], options)
        elif _is_scalar(value):
            self._note(("log", name), value, options)
        else:
            raise OptimusError(
                f"self.log({name!r}, ...) takes a number, a tensor of one element, or a metric that is an attribute "
                f"of the module, not {value!r:.80}."
            )

    def _note(self, key: tuple[str, str], value: Any, options: dict[str, Any]) -> None:
        if self._microbatch is None or not self._stand_ins.handler.leads or not _is_scalar(value):
            return
        if isinstance(value, Withheld):
            raise Withheld.refusal()
        value = value.detach().reshape(()).to(torch.float64, copy=True) if isinstance(value, Tensor) else float(value)
        self._entries.append(_Entry(key, value, options, self._microbatch))

    def report(self) -> Record:
        """Values stay on the device until here, and then come to the host together."""
        on_device = [e.value for e in self._entries if isinstance(e.value, Tensor) and not e.value.is_cpu]
        fetched = iter(torch.stack(on_device).tolist() if on_device else ())
        values = [
            next(fetched) if isinstance(e.value, Tensor) and not e.value.is_cpu else float(e.value)
            for e in self._entries
        ]
        losses = {id(e.microbatch): value for e, value in zip(self._entries, values, strict=True) if e.key == _LOSS}
        for (key, _, options, microbatch), value in zip(self._entries, values, strict=True):
            size = microbatch.samples if options.get("batch_size") is None else float(options["batch_size"])
            is_loss = key == _LOSS or value == losses.get(id(microbatch))
            self._record.tallies.setdefault(key, Tally(options)).add(value, size, microbatch.weight, is_loss)
        return self._record._replace(updated_metrics=self._metrics.updated(), signal=self._signals.received)

    def merge(self, reports: list[Record]) -> Record:
        signal = max((report.signal for report in reports), default=0)
        merged = Record(merge_tallies(report.tallies for report in reports), {}, {}, {}, signal)
        for report in reports:
            merged.logged_metrics.update(report.logged_metrics)
            merged.updated_metrics.update(report.updated_metrics)
            merged.outputs.update(report.outputs)
        return merged

    def publish(self, record: Record, device: torch.device) -> Tensor | dict[str, Tensor]:
        """Log the merged record, the same on every rank, and return the window's output."""
        for path, empty_states in record.updated_metrics.items():
            tally = record.tallies.get(("metric", path))
            self._metrics.mark_updated(path, empty_states, tally.mean()[0] if tally else None)
        for name, (path, options) in record.logged_metrics.items():
            self._module.log(name, self._metrics.by_path[path], **options)
        output = {"loss": torch.tensor(record.loss, device=device)}
        for (source, name), tally in record.tallies.items():
            if source == "log":
                tally.log(self._module, name)
                if math.isnan(tally.total) and math.isfinite(record.loss):
                    rank_zero_warn(
                        f"self.log({name!r}) got NaN. Embeddings, features and inner hidden states are NaN after the "
                        "LLM, so log them where they are computed."
                    )
            elif source == "output":
                output[name] = torch.tensor(tally.mean()[0], device=device)
        if dropped := [name for name in record.outputs if name not in output]:
            rank_zero_warn(f"training_step returns {dropped}, but only scalars leave the last stage. They are dropped.")
        return output if record.outputs else output["loss"]
