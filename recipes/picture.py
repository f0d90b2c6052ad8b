"""Draw the README's picture: one batch of the paced reference workload, measured under ``balanced`` and ``auto``.

    python recipes/picture.py [docs/timeline.png]

Both train on four ranks as in ``optimus bench counts=skewed``. Of the timed steps, it draws the one with the median
speed-up (the lower of the middle two).
"""

import logging
import sys
import tempfile
import warnings
from datetime import timedelta
from pathlib import Path
from statistics import median_low

import lightning.pytorch as pl
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from optimus_lightning.bench import choose_settings
from optimus_lightning.bench.model import BenchModule
from optimus_lightning.bench.pacing import PacedDevice
from optimus_lightning.bench.race import _cut
from optimus_lightning.bench.settings import WARMUP_STEPS
from optimus_lightning.bench.trainers import train_preset
from optimus_lightning.bench.workload import Workload
from optimus_lightning.errors import OptimusError
from optimus_lightning.report import check_path, write_timelines
from optimus_lightning.report.callback import gather_step
from optimus_lightning.schedule.timeline import Timeline

SETTINGS = choose_settings()


class Keeper(pl.Callback):
    """Gathers every step once the training is over, so that none is disturbed."""

    def __init__(self) -> None:
        self.steps, self.timelines = [], []

    def on_train_batch_end(self, trainer: pl.Trainer, *args: object) -> None:
        self.steps.append(trainer.strategy._engine_run.finished)

    def on_train_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        for step in self.steps:
            self.timelines += gather_step(step, range(SETTINGS.ranks), trainer.strategy._engine.groups, predicted=False)


def measure(schedule: str, workload: Workload) -> list[Timeline]:
    keeper, device = Keeper(), PacedDevice(workload.dimensions.paced_flops_per_second)
    BenchModule.configure_callbacks = lambda module: keeper
    with device.installed():
        train_preset(schedule, _cut(schedule, workload), workload, lambda step: None)
    return keeper.timelines


def run(rank: int, store: str, path: str) -> None:
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, timedelta(seconds=SETTINGS.timeout), SETTINGS.ranks, rank)
    workload = Workload(SETTINGS, "skewed")
    balanced, auto = measure("balanced", workload), measure("auto", workload)
    if rank == 0:
        steps = {balanced[step].seconds / auto[step].seconds: step for step in range(WARMUP_STEPS, len(auto))}
        step = steps[speed_up := median_low(steps)]
        write_timelines({'schedule="balanced"': balanced[step], 'schedule="auto"': auto[step]}, path)
        print(f"Speed-ups of {len(steps)} paced steps: {min(steps):.2f} to {max(steps):.2f}.")
        print(f"{path} shows step {step + 1}, at {speed_up:.2f}, with {workload.counts[step].tolist()} images.")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    path = sys.argv[1] if len(sys.argv) > 1 else str(Path(__file__).parents[1] / "docs" / "timeline.png")
    try:
        check_path(path)
    except OptimusError as error:
        sys.exit(str(error))
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(run, (Path(folder, "store").as_uri(), path), SETTINGS.ranks)
