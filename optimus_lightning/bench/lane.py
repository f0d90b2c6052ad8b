"""Lets several training loops take turns in one process, a step at a time."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue

import torch
from torch import Tensor

from optimus_lightning.bench.memory import PeakMemory
from optimus_lightning.bench.settings import WARMUP_STEPS


@dataclass(frozen=True)
class Step:
    """What one rank knows of an optimizer step. The mean of `loss` over the ranks is the global batch's loss."""

    loss: Tensor | float
    bubble_ratio: Tensor | float | None = None
    hidden: Tensor | float | None = None


StepDone = Callable[[Step], None]
TrainingLoop = Callable[[StepDone], None]


class Lane:
    """A training loop that is held between its optimizer steps.

    `Trainer.fit` cannot be left and re-entered, so the loop has a thread of its own. Only one thread runs at a time.
    """

    def __init__(self, name: str, loop: TrainingLoop, device: torch.device) -> None:
        self.name = name
        self.memory = PeakMemory(device)
        self._loop = loop
        self._device = device
        self._steps = 0
        self._go = threading.Semaphore(0)
        self._outcomes: SimpleQueue[Step | BaseException | None] = SimpleQueue()
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def step(self) -> Step:
        """Run the loop until its next optimizer step has finished on the device."""
        step = self._resume()
        if step is None:
            raise RuntimeError(f"{self.name} stopped after {self._steps} steps, before the end of its data.")
        return step

    def finish(self) -> None:
        """Let the loop end."""
        if self._resume() is not None:
            raise RuntimeError(f"{self.name} took more optimizer steps than it had batches for.")

    def _resume(self) -> Step | None:
        self._go.release()
        outcome = self._outcomes.get()
        if isinstance(outcome, BaseException):
            raise RuntimeError(f"{self.name} failed after {self._steps} steps: {outcome}") from outcome
        return outcome

    def _run(self) -> None:
        self._go.acquire()
        try:
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
            self.memory.start()
            self._loop(self._step_done)
        except BaseException as error:
            self.memory.abandon()
            self._outcomes.put(error)
        else:
            self._outcomes.put(None)

    def _step_done(self, step: Step) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self._steps += 1
        if self._steps == WARMUP_STEPS - 1:
            self.memory.reset_peak()
        elif self._steps == WARMUP_STEPS:
            self.memory.stop()
        self._outcomes.put(step)
        self._go.acquire()
