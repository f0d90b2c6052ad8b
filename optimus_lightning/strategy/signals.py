"""Holds SIGTERM, and SLURM's requeue signal, back until all ranks are between two optimizer steps.

Lightning's own handlers make collective calls from wherever the signal finds a rank, which a pipeline cannot survive.
"""

import os
import signal
import threading
from types import FrameType
from typing import Any

import lightning.pytorch as pl

from optimus_lightning import internals
from optimus_lightning.model.patching import patched
from optimus_lightning.strategy.packages import ModelCheckpoints, SLURMEnvironments


class Signals:
    """Create it before Lightning installs its handlers. Lightning puts the original ones back when the fit ends."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        self._users = signal.getsignal(signal.SIGTERM)
        self._requeue: dict[int, Any] = {}
        self._installed = False
        self.received = 0
        self.agreed = 0

    def install(self) -> None:
        if self._installed or threading.current_thread() is not threading.main_thread():
            return
        self._installed = True
        signal.signal(signal.SIGTERM, self._note)
        environment = getattr(self._trainer.strategy, "cluster_environment", None)
        if isinstance(environment, SLURMEnvironments) and environment.auto_requeue and environment.requeue_signal:
            self._requeue[environment.requeue_signal] = signal.signal(environment.requeue_signal, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.received = self.received or number
        if number == signal.SIGTERM and callable(self._users):
            self._users(number, frame)

    def pending(self) -> int:
        return self.received

    def stop(self, number: int) -> None:
        """Called on all ranks after the same step. Lightning then raises ``SIGTERMException`` at the step's end."""
        self.agreed = number
        internals.signal_connector(self._trainer).received_sigterm = True

    def save(self) -> str | None:
        """Write the checkpoint that ``ckpt_path="last"`` finds, or let Lightning save and requeue the SLURM job."""
        if callable(requeue := self._requeue.get(self.agreed)):
            requeue(self.agreed, None)
            return None
        trainer: Any = self._trainer
        savers = [callback for callback in trainer.callbacks if isinstance(callback, ModelCheckpoints)]
        saver = max(savers, key=lambda each: bool(each.save_last), default=None)
        saver = saver or pl.callbacks.ModelCheckpoint(trainer.default_root_dir)
        # The last checkpoint that this run has saved, or else resumed from, is its own to replace.
        folder, name = os.path.split(internals.last_path(saver) or trainer.ckpt_path or "")
        if name.startswith(saver.CHECKPOINT_NAME_LAST) and os.path.realpath(folder) == saver.dirpath:
            saver.last_model_path = saver.last_model_path or os.path.join(saver.dirpath, name)
        with patched([(saver, "save_last", True)]):  # it passes over the names that other runs have taken
            internals.save_last(saver)(trainer, internals.monitor_candidates(saver)(trainer))
        return saver.last_model_path
