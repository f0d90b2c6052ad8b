"""Train for many steps of varying shapes, and print each rank's memory and step time along the way.

    python recipes/endurance.py --steps 2000

A core's speed may drift, so step time is also given relative to a fixed product that is timed between the steps.
"""

import argparse
import gc
import statistics
import time
from typing import Any

import lightning as L
import psutil
import torch

from optimus_lightning import MFU, BubbleRatio, OptimusStrategy, Plan
from optimus_lightning.zoo import TinyLlava, TinyLlavaDigits


class Gauges(L.Callback):
    def __init__(self, every: int) -> None:
        self.every = every
        self.steps: list[float] = []
        self.probes: list[float] = []
        self.matrix = torch.ones(256, 256)

    def on_train_batch_start(self, *args: Any) -> None:
        start = time.perf_counter()
        self.matrix @ self.matrix
        self.start = time.perf_counter()
        self.probes.append(self.start - start)

    def on_train_batch_end(self, trainer: L.Trainer, *args: Any) -> None:
        self.steps.append(time.perf_counter() - self.start)
        if len(self.steps) == self.every:
            step, probe = statistics.median(self.steps), statistics.median(self.probes)
            self.steps, self.probes = [], []
            gc.collect()
            print(
                f"rank {trainer.global_rank}, step {trainer.global_step:5}: "
                f"{psutil.Process().memory_info().rss / 2**20:6.1f} MiB resident, {len(gc.get_objects()):,} objects, "
                f"{step * 1e3:5.1f} ms a step ({step / probe:.0f} products)",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description="Check that memory and step time stay flat.")
    parser.add_argument("--steps", type=int, default=2000)
    steps = parser.parse_args().steps
    L.seed_everything(0)
    trainer = L.Trainer(
        strategy=OptimusStrategy(llm=Plan(pp=2)),
        accelerator="cpu",
        devices=2,
        max_steps=steps,
        limit_val_batches=0,
        callbacks=[BubbleRatio(), MFU(), Gauges(max(1, steps // 10))],
        enable_checkpointing=False,
        enable_progress_bar=False,
        logger=False,
    )
    # With few samples and up to 8 images each, lengths and image counts change from microbatch to microbatch.
    data = TinyLlavaDigits(batch_size=2, max_images=8, val_questions=1)
    trainer.fit(TinyLlava(), datamodule=data)


if __name__ == "__main__":
    main()
