"""Run every plan that the planner lists for the benchmark's workload, and compare with what it predicted.

    python recipes/check_planner.py                # paced, four ranks
    python recipes/check_planner.py --mode real    # real compute on two ranks, with peak memory

The planner gets `cluster=cpu` and a profile that is measured on one device. It is shown the batches that are then run.
The target is 3% paced, and 10% for real compute and memory. A shared core's speed drifts between the profile and a
run, so real compute is also "rescaled" by how much longer than predicted the run's tasks took in all.
"""

import argparse
import logging
import os
import tempfile
import time
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from lightning.pytorch import Callback, Trainer
from omegaconf import OmegaConf
from torch.utils.data import DataLoader

from optimus_lightning import OptimusStrategy
from optimus_lightning.bench import Settings, choose_settings
from optimus_lightning.bench.memory import PeakMemory
from optimus_lightning.bench.model import BenchModule, layout_of
from optimus_lightning.bench.pacing import PacedDevice
from optimus_lightning.bench.profiling import measure
from optimus_lightning.bench.trainers import StartedRanks
from optimus_lightning.bench.workload import SKEWED_COUNTS, SKEWED_WEIGHTS, Dimensions, Workload, collate
from optimus_lightning.cli import CONF_DIR
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.shapes import shapes_of
from optimus_lightning.model.spec import ModelSpec
from optimus_lightning.planner.candidates import candidates, grids
from optimus_lightning.planner.cluster import Cluster
from optimus_lightning.planner.fields import parse
from optimus_lightning.planner.job import Fixed, Job
from optimus_lightning.planner.layer_costs import ProfiledCostModel
from optimus_lightning.planner.mix import Mix, Size
from optimus_lightning.planner.profile import Profile
from optimus_lightning.planner.ranking import describe, rank
from optimus_lightning.planner.saved import SavedPlan
from optimus_lightning.planner.trial import Trial, play
from optimus_lightning.schedule.presets import PRESETS

WARMUP, TIMED = 2, 3
FIXED = Fixed(free_tp=False, microbatch_size=1)


def describe_job(settings: Settings) -> Job:
    size = Dimensions.of(settings)
    shapes = shapes_of(ModelSpec(BenchModule(size, 0), layout_of(size)))
    rows = zip(SKEWED_COUNTS, SKEWED_WEIGHTS, strict=True)
    mix = Mix.of(Size(size.tokens, {"vision": count}, {"vision": size.patches}, weight) for count, weight in rows)
    cluster = parse(Cluster, OmegaConf.to_container(OmegaConf.load(Path(CONF_DIR, "cluster", "cpu.yaml"))), "cluster")
    sizes = {"batch": settings.microbatches, "devices": settings.ranks, "most_steps": TIMED}
    return Job(shapes=shapes, mix=mix, cluster=cluster, profile=Profile.analytic(cluster, "32-true", shapes), **sizes)


def loader(settings: Settings, steps: Sequence[Sequence[Size]], rank: int, size: int) -> DataLoader:
    work = Workload(settings, "skewed", [[sample.items.get("vision", 0) for sample in step] for step in steps])
    own = [work.samples[index] for step in range(len(steps)) for index in work.indices(step)[rank :: settings.ranks]]
    return DataLoader(own, size, collate_fn=collate)


def start(settings: Settings, store: Path, rank: int, world: int) -> AbstractContextManager[Any]:
    os.environ.update(OMP_NUM_THREADS="1", KINETO_LOG_LEVEL="6")  # or Lightning gives a single rank all cores
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=world)
    rate = Dimensions.of(settings).paced_flops_per_second
    return PacedDevice(rate).installed() if settings.mode == "paced" else nullcontext()


def profile(rank: int, settings: Settings, folder: Path) -> None:
    """Real compute is measured on each core at once, as the cores are all busy in training too."""
    job, size = describe_job(settings), Dimensions.of(settings)
    with start(settings, folder / f"store-{rank}", 0, 1):
        data = loader(settings, job.steps, 0, job.batch // job.devices)
        found = measure(job, BenchModule(size, 0), data, layout_of(size), microbatch_size=1)
    found.save(folder / f"profile-{rank}.json")


class Clock(Callback):
    def __init__(self, estimate: ProfiledCostModel, memory: PeakMemory | None) -> None:
        self.ends: list[float] = []
        self.memory, self.measured, self.predicted = memory, 0.0, 0.0
        self.estimate = estimate

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if trainer.global_step == len(self.ends):  # the window goes on
            return
        self.ends.append(time.monotonic())
        if trainer.global_step > WARMUP:
            for task in trainer.strategy._engine_run.finished.simulation.graph.costs.latest:
                self.measured += task.seconds
                self.predicted += self.estimate.seconds(task.kind, task.tokens)
        if self.memory and trainer.global_step == WARMUP:
            self.memory.reset_peak()


def fit(settings: Settings, job: Job, trial: Trial, memory: PeakMemory | None = None) -> Clock:
    size, clock, plan = Dimensions.of(settings), Clock(trial.estimate, memory), SavedPlan.of(job, trial)
    strategy = OptimusStrategy(layout=layout_of(size), cluster_environment=StartedRanks(), **plan.arguments())
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    options = {"accelerator": "cpu", "devices": job.devices, "use_distributed_sampler": False, "max_epochs": 1}
    options["accumulate_grad_batches"] = plan.accumulate_grad_batches
    data = loader(settings, [*job.steps[-WARMUP:], *job.steps[:TIMED]], dist.get_rank(), plan.batch_size)
    Trainer(strategy=strategy, callbacks=[clock], **options, **quiet).fit(BenchModule(size, 0), data)
    return clock


def run(own: int, settings: Settings, folder: Path, every: int) -> None:
    job = replace(describe_job(settings), profile=Profile.load(folder / "profile-0.json"))
    trials = []
    for schedule in PRESETS:
        for grid in grids(job, FIXED, schedule):
            for candidate in candidates(job, FIXED, schedule, grid):
                with suppress(OptimusError):
                    trials.append(play(job, candidate.choice(job), 1))
    pick = rank(job, dict.fromkeys(PRESETS, FIXED)).best.trial.choice
    trials = [trial for index, trial in enumerate(trials) if index % every == 0 or trial.choice == pick]
    errors: dict[str, list[float]] = {}
    measured = []
    with start(settings, folder / "store", own, job.devices):
        for trial in trials:
            clock = fit(settings, job, trial)
            measured.append(seconds := (clock.ends[-1] - clock.ends[WARMUP - 1]) / TIMED)
            ratios = {"step time": trial.seconds / seconds}
            if settings.mode == "real":
                ratios["rescaled"] = trial.seconds * clock.measured / clock.predicted / seconds
                (memory := PeakMemory(torch.device("cpu"))).start()
                fit(settings, job, trial, memory)
                memory.stop()
                dist.all_reduce(peak := torch.tensor(memory.bytes), dist.ReduceOp.MAX)
                ratios["memory"] = trial.peak_bytes / int(peak)
            for name, ratio in ratios.items():
                errors.setdefault(name, []).append(ratio - 1)
            if own == 0:
                figures = "".join(f"  {name} {ratio - 1:+6.1%}" for name, ratio in ratios.items())
                print(f"{trial.choice.schedule:12}{describe(trial):68}{seconds:.3f} s{figures}", flush=True)
    if own == 0:
        for name, found in errors.items():
            sizes = sorted(map(abs, found))
            near = sum(size <= (0.03 if settings.mode == "paced" else 0.1) for size in sizes)
            print(f"{name}: {near} of {len(sizes)} within target, median {median(sizes):.1%}, worst {sizes[-1]:.1%}")
        picked = next(seconds for trial, seconds in zip(trials, measured, strict=True) if trial.choice == pick)
        print(f"The planner's pick ({pick.arguments()}) is {picked / min(measured) - 1:.1%} slower than the best.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mode", choices=("paced", "real"), default="paced")
    parser.add_argument("--every", type=int, default=1, help="run only every n-th plan, and the planner's pick")
    arguments = parser.parse_args()
    chosen = choose_settings(mode=arguments.mode)
    with tempfile.TemporaryDirectory() as name:
        mp.start_processes(
            profile, (chosen, Path(name)), chosen.ranks if chosen.mode == "real" else 1, start_method="fork"
        )
        mp.start_processes(run, (chosen, Path(name), arguments.every), chosen.ranks, start_method="fork")
