"""The figures by which runs are compared."""

import json
import resource
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from hydra.core.hydra_config import HydraConfig
from lightning.pytorch.utilities import rank_zero_info

from optimus_lightning.callbacks.base import WARMUP_STEPS, StepCallback
from optimus_lightning.runtime.profiler import Mark, Profiler

SUMMARY = "summary.json"


class RunSummary(pl.Callback):
    """Writes a fit's step time, peak memory, bubble ratio, MFU and held-out loss to ``summary.json``, for a sweep.

    The file goes to Hydra's output folder, or without Hydra to ``default_root_dir``. It works under any strategy. Two
    figures need ``BubbleRatio`` and ``MFU`` among the callbacks. The loss is the latest ``val/loss`` or ``val_loss``.
    """

    def __init__(self) -> None:
        self._figures: dict[str, Any] = {}
        self._loss: dict[str, float] = {}
        self._since: Mark = None  # the start of the batches that have run without a pause
        self._until: Mark = None  # and the end of the latest

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        device = trainer.strategy.root_device
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        self._clock, self._figures = Profiler(device), {}
        self._loss = {}
        self._first_step = self._timed_from = trainer.global_step
        self._seconds, self._until = 0.0, None

    def _pause(self, *args: Any, **kwargs: Any) -> None:
        """Stop timing until the next batch, as this time is no part of a step. Only this waits for a GPU."""
        if self._until is not None:
            self._seconds += self._clock.between(self._since, self._until)
        self._since = self._until = None

    on_train_epoch_start = on_validation_start = on_save_checkpoint = _pause

    def on_train_batch_start(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        if self._timed_from == self._first_step == trainer.global_step - WARMUP_STEPS:
            self._timed_from, self._seconds, self._since, self._until = trainer.global_step, 0.0, self._until, None
        if self._since is None:
            self._since = self._clock.mark()

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if self._since is not None:
            self._until = self._clock.mark()

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._pause()
        ranks = [(self._seconds, _peak_bytes(trainer.strategy.root_device))] * trainer.world_size
        if trainer.world_size > 1:
            dist.all_gather_object(ranks, ranks[0])
        steps = trainer.global_step - self._timed_from
        seconds, peak = map(max, zip(*ranks, strict=True))
        self._figures = {"devices": trainer.world_size, "step_seconds": seconds / steps if steps else None}
        self._figures |= {"bubble_ratio": None, "mfu": None, "peak_bytes": peak}

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        for name in ("val_loss", "val/loss"):
            if name in trainer.callback_metrics and not trainer.sanity_checking:
                self._loss = {"val_loss": float(trainer.callback_metrics[name])}

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if not self._figures:
            return
        for callback in trainer.callbacks if stage == "fit" else ():  # type: ignore[attr-defined]
            if isinstance(callback, StepCallback):
                self._figures |= {name.removeprefix("optimus/"): value for name, value in callback._overall.items()}
        self._write(trainer)
        if stage == "fit" and (seconds := self._figures["step_seconds"]):
            rank_zero_info(f"Step time {seconds:.4f} s, peak memory {self._figures['peak_bytes'] / 2**20:,.0f} MiB")

    def _write(self, trainer: pl.Trainer) -> None:
        folder = Path(HydraConfig.get().runtime.output_dir if HydraConfig.initialized() else trainer.default_root_dir)
        if trainer.is_global_zero:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / SUMMARY).write_text(json.dumps(self._figures | self._loss, indent=1) + "\n")


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with suppress(OSError):  # On Linux, getrusage would count the peak of the process that started this one.
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
