"""Lets several training loops take turns in one process, a step at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from optimus_lightning.bench.memory import PeakMemory
from optimus_lightning.bench.settings import WARMUP_STEPS
from optimus_lightning.distributed.coroutine import Coroutine


@dataclass(frozen=True)
class Step:
    """What one rank knows of an optimizer step. The mean of `loss` over the ranks is the global batch's loss."""

    loss: Tensor | float
    bubble_ratio: Tensor | float | None = None
    hidden: Tensor | float | None = None


StepDone = Callable[[Step], None]
TrainingLoop = Callable[[StepDone], None]


class SteppedLoop:
    """A training loop that is held between its optimizer steps.

    `Trainer.fit` cannot be left and re-entered, so the loop has a thread of its own. Only one thread runs at a time.
    """

    def __init__(self, name: str, loop: TrainingLoop, device: torch.device) -> None:
        self.name = name
        self.memory = PeakMemory(device)
        self._loop = loop
        self._device = device
        self._steps = 0
        self._coroutine = Coroutine(self._run)

    def step(self) -> Step:
        """Run the loop until its next optimizer step has finished on the device."""
        self._coroutine.resume()
        if self._coroutine.done:
            raise RuntimeError(f"{self.name} stopped after {self._steps} steps, before the end of its data.")
        return self._latest

    def finish(self) -> None:
        """Let the loop end."""
        self._coroutine.resume()
        if not self._coroutine.done:
            raise RuntimeError(f"{self.name} took more optimizer steps than it had batches for.")

    def _run(self) -> None:
        try:
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
            self.memory.start()
            self._loop(self._step_done)
        except BaseException as error:
            self.memory.stop()
            raise RuntimeError(f"{self.name} failed after {self._steps} steps: {error}") from error

    def _step_done(self, step: Step) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self._steps += 1
        if self._steps == WARMUP_STEPS - 1:
            self.memory.reset_peak()
        elif self._steps == WARMUP_STEPS:
            self.memory.stop()
        self._latest = step
        self._coroutine.pause()
