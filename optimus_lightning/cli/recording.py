"""Records the first optimizer step of a fit, for `optimus check`, and ends the fit there."""

import copy
from dataclasses import dataclass, field
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn

from optimus_lightning import internals
from optimus_lightning.model.parts import Part, assemble, part_of
from optimus_lightning.strategy.run import EngineRun
from optimus_lightning.strategy.strategy import OptimusStrategy

_HOST = torch.device("cpu")
_RATES = ("dropout", "drop_prob", "drop_path", "pdrop", "layerdrop", "jitter_noise")


@dataclass
class Record:
    """One rank's side of the step, on the host.

    Attributes:
        batches: The loader's batches, untouched by the strategy, each with its index.
        state: The buffers and parameters that the step started from, unless an earlier rank has them.
        gradients: For every parameter that the rank holds.
        parts: What it holds of the parameters that are split. On rank 0, those are then made whole.
        frozen: The parameters that need no gradient.
        evaluating: The modules that are not in training mode.
    """

    batches: list[tuple[Any, int]] = field(default_factory=list)
    state: dict[str, Tensor] = field(default_factory=dict)
    gradients: dict[str, Tensor | None] = field(default_factory=dict)
    parts: dict[str, Part] = field(default_factory=dict)
    frozen: set[str] = field(default_factory=set)
    evaluating: set[str] = field(default_factory=set)


def switch_off_dropout(root: nn.Module) -> None:
    """Zero all dropout rates. Evaluation mode would also turn off gradient checkpointing and much else."""
    for module in root.modules():
        if isinstance(module, internals.Dropout):
            module.p = 0.0
        for owner in (module, vars(module).get("config")):
            for name, value in list(getattr(owner, "__dict__", {}).items()):
                if isinstance(value, float) and any(rate in name for rate in _RATES):
                    setattr(owner, name, 0.0)


def _join_shares(records: list[Record]) -> None:
    """Make split parameters whole. Each rank's gradient gets the other ranks' shards, so every copy is compared."""
    for name in {name for record in records for name in record.parts}:
        holders = [record for record in records if name in record.parts]
        first = {record.parts[name]: record for record in reversed(holders)}
        holders[0].state[name] = assemble([(part, record.state.pop(name)) for part, record in first.items()])
        others = {part: record.gradients[name] for part, record in first.items()}
        for record in holders:
            shares = others | {record.parts[name]: record.gradients[name]}
            present = [(part, share) for part, share in shares.items() if share is not None]
            record.gradients[name] = assemble(present) if len(present) == len(shares) else None


class Recorder(pl.Callback):
    """Records the first optimizer step. After the fit, ``records`` holds every rank's record on rank 0."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self._own = Record()
        self._done, self._loads = False, True

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        switch_off_dropout(pl_module)
        if isinstance(trainer.strategy, OptimusStrategy) and isinstance(run := trainer.strategy._run, EngineRun):
            run.update.needs_whole_gradients = True
            self._loads = run.training is not None and run.training.loads
        self._own.state = {name: buffer.to(_HOST, copy=True) for name, buffer in pl_module.named_buffers()}

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._loads and not self._done:
            self._own.batches.append((move_data_to_device(copy.deepcopy(batch), _HOST), batch_idx))

    def on_before_optimizer_step(self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Any) -> None:
        if self._done:
            return
        own, self._done = self._own, True
        held = {name: parameter for name, parameter in pl_module.named_parameters() if not parameter.is_meta}
        own.gradients = {name: None if p.grad is None else p.grad.to(_HOST, copy=True) for name, p in held.items()}
        own.parts = {name: part_of(p) for name, p in held.items() if part_of(p).split}
        own.frozen = {name for name, parameter in pl_module.named_parameters() if not parameter.requires_grad}
        own.evaluating = {name for name, module in pl_module.named_modules() if not module.training}
        earlier: list[Any] = [None] * trainer.world_size
        if trainer.world_size > 1:
            dist.all_gather_object(earlier, [(name, own.parts.get(name)) for name in (*held, *own.state)])
        sent = {name for names in earlier[: trainer.global_rank] for name, part in names if part == own.parts.get(name)}
        state = own.state | held
        own.state = {name: value.detach().to(_HOST, copy=True) for name, value in state.items() if name not in sent}
        if trainer.world_size > 1:
            self.records = [own] * trainer.world_size if trainer.is_global_zero else []
            dist.gather_object(own, self.records or None)
            _join_shares(self.records)
        else:
            self.records = [own]
        trainer.should_stop = True
        trainer.strategy.lr_scheduler_configs = []  # one that waits for a validation metric would raise
