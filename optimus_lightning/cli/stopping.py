"""Makes Ctrl-C and SIGTERM end a fit between two optimizer steps, with a checkpoint, under any strategy."""

import os
import signal
import threading
from types import FrameType
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from optimus_lightning import internals
from optimus_lightning.strategy.signals import Signals
from optimus_lightning.strategy.strategy import OptimusStrategy


class SaveOnSignal(pl.Callback):
    """Saves a checkpoint and stops after a signal. With ``at_end``, it also saves when training is complete.

    ``saved`` is that final checkpoint's path, and ``received`` the number of the signal that this rank got, or 0.
    Lightning puts the original handlers back when the fit ends.
    """

    def __init__(self, at_end: bool) -> None:
        self._at_end, self._pid = at_end, os.getpid()
        self.received = 0
        self._step = 0
        self.saved: str | None = None

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._step, self._speaks = trainer.global_step, trainer.is_global_zero
        self._passes_on = isinstance(trainer.strategy, OptimusStrategy)  # which stops and saves on SIGTERM by itself
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT,) if self._passes_on else (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a loader's worker, which was forked with this handler
            if number == signal.SIGTERM:
                os._exit(0)
            return
        if self.received and number == signal.SIGINT:
            raise KeyboardInterrupt
        if self._speaks and number == signal.SIGINT:
            os.write(2, b"\nSaving after this step. Ctrl-C again quits.\n")
        self.received = number
        if self._passes_on:
            signal.raise_signal(signal.SIGTERM)

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        stepped, self._step = trainer.global_step > self._step, trainer.global_step
        if self._passes_on or not stepped:
            return
        if trainer.strategy.reduce(torch.tensor(self.received, device=trainer.strategy.root_device), None, "sum"):
            path = Signals(trainer).save()
            trainer.print(f"Stopped after step {trainer.global_step}. Saved {path}.")
            raise SIGTERMException

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        callback = trainer.checkpoint_callback
        if isinstance(callback, ModelCheckpoint) and internals.last_step(callback) == trainer.global_step:
            self.saved = internals.last_path(callback) or None
        if self._at_end and self.saved is None:
            self.saved = Signals(trainer).save()
