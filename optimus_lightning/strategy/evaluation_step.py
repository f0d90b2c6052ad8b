"""A ``validation_step``, ``test_step`` or ``predict_step`` in the pipeline.

Its ``self.log`` calls, metric updates and result are recorded where the real values are, and repeated on the rank that
loaded the batch. So each rank ends up as if it had run the step itself.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins import Precision
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from optimus_lightning.model.packing import pack
from optimus_lightning.model.patching import patched
from optimus_lightning.model.placeholders import Withheld
from optimus_lightning.model.shard import made_whole
from optimus_lightning.model.standins import StandIns
from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.runtime.window import Shared, Skeleton
from optimus_lightning.strategy.metrics import muted_result


class _MetricAt(NamedTuple):
    path: str


class EvaluationStep:
    """Serves one evaluation."""

    hook = "validation_step"

    def __init__(self, module: pl.LightningModule, precision: Precision, stand_ins: StandIns) -> None:
        self._module, self._precision, self._stand_ins = module, precision, stand_ins
        self._metrics = {path: m for path, m in module.named_modules() if isinstance(m, Metric | MetricCollection)}
        self._paths = {id(metric): path for path, metric in self._metrics.items()}
        # Calling a metric returns its value on the batch, which a copy computes without touching the real state.
        self._copies = {path: deepcopy(metric) for path, metric in self._metrics.items()}
        self._effects: dict[int, list[Skeleton]] = {}
        self._owner = 0

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._effects = {}
        patches = [
            (m, name, self._gate(path, name)) for path, m in self._metrics.items() for name in ("update", "forward")
        ]
        with patched([(self._module, "log", self._log), *patches]):
            yield

    def precision(self) -> AbstractContextManager[Any]:
        return getattr(self._precision, f"{self.hook.replace('validation', 'val')}_context")()

    def loss(self, batch: Any, arguments: tuple[Any, ...], microbatch: Shared | None) -> Tensor:
        self._owner = microbatch.size.owner if microbatch else 0
        self._record(None, "return", (getattr(self._module, self.hook)(batch, *arguments),), {})
        return torch.zeros(())

    def effects(self, seat: int) -> list[Skeleton]:
        return self._effects.get(seat, [])

    def apply(self, effects: list[Skeleton]) -> Any:
        output = None
        for effect in effects:
            path, method, args, kwargs = effect.build(self._stand_ins.device)
            if method == "return":
                (output,) = args
            elif path is not None:
                getattr(self._metrics[path], method)(*args, **kwargs)
            else:
                name, value, *rest = args
                value = self._metrics[value.path] if isinstance(value, _MetricAt) else value
                self._module.log(name, value, *rest, **kwargs)  # type: ignore[arg-type]
        return output

    def _log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        value = _MetricAt(self._paths[id(value)]) if id(value) in self._paths else value
        self._record(None, "log", (name, value, *args), kwargs)

    def _gate(self, path: str, method: str) -> Callable[..., Any]:
        def gated(*args: Any, **kwargs: Any) -> Any:
            self._record(path, method, args, kwargs)
            if method == "update" or not self._stand_ins.handler.live:
                return muted_result(self._metrics[path])
            self._copies[path].reset()
            return self._copies[path](*args, **kwargs)

        return gated

    def _record(self, path: str | None, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._stand_ins.handler.live:
            return
        effect = made_whole((path, method, args, kwargs))  # which takes all lanes
        if not self._stand_ins.handler.leads:
            return
        tensors = pack(effect).tensors
        if any(isinstance(tensor, Withheld) for tensor in tensors):
            raise Withheld.refusal()
        if any(tensor.numel() > 1 and tensor.is_floating_point() and tensor.isnan().all() for tensor in tensors):
            raise OptimusError(
                f"{self.hook} passes on a tensor of NaNs. Under evaluation='pipelined', inner hidden states and an "
                "encoder's features are NaN on later stages. Return only what follows from the last layer, such as "
                "the logits, or use evaluation='gathered'."
            )
        self._effects.setdefault(self._owner, []).append(Skeleton.of(effect, []))
