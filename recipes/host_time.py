"""Measure the host's time for each task of ``auto``, as the microbatches and the stages grow.

    python recipes/host_time.py

It trains the paced benchmark's model, with 8 of its layers on each stage, and without the sleeps. Its matrices are
tiny, so nearly all CPU time of the ranks' processes is the host's: planning, messages, and Python around the layers.
"""

import logging
import multiprocessing
import tempfile
import time
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from optimus_lightning.bench import choose_settings
from optimus_lightning.bench.settings import WARMUP_STEPS, Settings
from optimus_lightning.bench.trainers import train_preset
from optimus_lightning.bench.workload import Workload
from optimus_lightning.runtime.engine import Engine

SIZES = ((2, 8), (2, 80), (8, 8))  # stages and microbatches


def run(rank: int, settings: Settings, store: str) -> None:
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, timedelta(seconds=settings.timeout), settings.ranks, rank)
    clocks, tasks, finish = [], [], Engine.finish

    def counting(*args: object) -> object:
        outcome = finish(*args)
        tasks.append(len(outcome.simulation.graph.tasks))
        return outcome

    Engine.finish = counting
    train_preset("auto", None, Workload(settings, "skewed"), lambda step: clocks.append(time.process_time()))
    dist.all_reduce(seconds := torch.tensor(clocks[-1] - clocks[WARMUP_STEPS - 1]))
    if rank == 0:
        each = 1e3 * seconds / sum(tasks[WARMUP_STEPS:])
        print(f"{settings.ranks} stages, {settings.microbatches} microbatches: {each:.2f} ms a task", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    for stages, microbatches in SIZES:
        sizes = {"ranks": stages, "microbatches": microbatches, "llm_layers": 8 * stages, "encoder_layers": 8}
        settings = choose_settings(**sizes, steps=1, rounds=8)
        with tempfile.TemporaryDirectory() as folder:
            store, start = Path(folder, "store").as_uri(), multiprocessing.get_context("fork").Process
            ranks = [start(target=run, args=(rank, settings, store)) for rank in range(stages)]
            for process in ranks:
                process.start()
            for process in ranks:
                process.join()
