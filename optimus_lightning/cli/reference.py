"""The gradient of a recorded step in one process, with plain PyTorch, and a step's error against it."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor, nn

from optimus_lightning import internals
from optimus_lightning.cli.recording import Record, switch_off_dropout
from optimus_lightning.model.sizes import Guess
from optimus_lightning.runtime.loss import LossWatch, LossWeight, given_weight

Gradients = Mapping[str, Tensor | None]
_NEGLIGIBLE = 1e-3  # A gradient under this share of the whole, as a key's bias has, is mostly rounding noise.


class Reference:
    """Runs each loaded batch whole, through a fresh copy of the model that no strategy has touched."""

    def __init__(
        self,
        module: pl.LightningModule,
        trainer: pl.Trainer,
        records: Sequence[Record],
        loss_weight: LossWeight,
        split: Any,
    ) -> None:
        self._module, self._trainer, self._records, self._loss_weight = module, trainer, records, loss_weight
        module.trainer, self._split = trainer, split
        module.log = lambda *args, **kwargs: None  # type: ignore[method-assign]
        module.setup("fit")
        module.configure_model()
        _load(module, {name: value for record in records for name, value in record.state.items()}, records[0].frozen)
        for name, part in module.named_modules():
            part.training = name not in records[0].evaluating
        switch_off_dropout(module)
        module.to(trainer.strategy.root_device)

    def gradients(self, seed: int) -> Gradients:
        """The gradient of the weighted mean of the batches' losses."""
        module, total = self._module, 0.0
        module.zero_grad()
        pl.seed_everything(seed, verbose=False)
        indexed = is_param_in_hook_signature(module.training_step, "batch_idx", min_args=2)
        for batch, index in (entry for record in self._records for entry in record.batches):
            on_device = move_data_to_device(copy.deepcopy(batch), module.device)
            for microbatch in [on_device] if self._split is None else self._split(on_device):
                given, rows = given_weight(self._loss_weight, microbatch), len(Guess.of(microbatch).lengths)
                with self._trainer.precision_plugin.train_step_context(), LossWatch() as watch:
                    output: Any = module.training_step(microbatch, *[index] * indexed)
                loss = output["loss"] if isinstance(output, Mapping) else output
                weight = watch.weight(loss, microbatch, rows, self._loss_weight) if given is None else given
                weight = 1.0 if weight is None else weight
                if weight and loss.requires_grad:
                    (weight * loss).backward()
                total += weight
        return {name: None if p.grad is None else p.grad.cpu() / total for name, p in module.named_parameters()}


def _load(root: nn.Module, state: Mapping[str, Tensor], frozen: set[str]) -> None:
    """Set all tensors. Unlike ``load_state_dict``, it fills a meta model, keeps ties, and covers unsaved buffers."""
    values: dict[Tensor, Tensor] = {buffer: state[name] for name, buffer in root.named_buffers()}
    values |= {old: nn.Parameter(state[name], name not in frozen) for name, old in root.named_parameters()}
    for module in root.modules():
        for name, old in [*internals.parameters(module).items(), *internals.buffers(module).items()]:
            if old is not None and old in values:
                setattr(module, name, values[old])


class Errors(NamedTuple):
    """Errors as shares of the reference's 2-norm. Each parameter counts with its worst replica."""

    overall: float
    parameters: dict[str, float]
    norm: float


def measure(ranks: Sequence[Gradients], reference: Gradients) -> Errors:
    norms = {name: 0.0 if value is None else float(value.double().norm()) for name, value in reference.items()}
    distances: dict[str, float] = {}
    for name, expected in reference.items():
        copies = [gradients[name] for gradients in ranks if name in gradients] or [None]
        if any(value is not None for value in (expected, *copies)):
            distances[name] = max(_distance(actual, expected) for actual in copies)
    norm = math.hypot(*norms.values())
    if not 0 < norm < math.inf:
        return Errors(math.inf, {}, norm)
    parameters = {name: distance / max(norms[name], _NEGLIGIBLE * norm) for name, distance in distances.items()}
    return Errors(math.hypot(*distances.values()) / norm, parameters, norm)


def _distance(actual: Tensor | None, expected: Tensor | None) -> float:
    """The 2-norm of the difference. A missing gradient counts as zero."""
    difference = (0 if actual is None else actual.double()) - (0 if expected is None else expected.double())
    distance = float(torch.as_tensor(difference, dtype=torch.float64).norm())
    return math.inf if math.isnan(distance) else distance
