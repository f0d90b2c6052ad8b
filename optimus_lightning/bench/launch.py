"""Starts the ranks once for all races, and ends them all if one fails or stalls."""

import gc
import logging
import os
import pickle
import platform
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.queues import SimpleQueue
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from optimus_lightning.bench.race import run_race
from optimus_lightning.bench.results import Race, Results
from optimus_lightning.bench.settings import Settings
from optimus_lightning.data.loader import usable_cores
from optimus_lightning.distributed.groups import group_of

_START_METHOD = "spawn"


class BenchError(RuntimeError):
    """A rank failed or stalled."""


def run_bench(settings: Settings, progress: Callable[[str], None] | None = None) -> Results:
    """Run the races in fresh processes. `progress` is told of each step before it starts.

    The processes are spawned, so a script that calls this needs an `if __name__ == "__main__":` guard.
    """
    messages: SimpleQueue[str] = mp.get_context(_START_METHOD).SimpleQueue()
    with tempfile.TemporaryDirectory(prefix="optimus-bench-") as name:
        folder = Path(name)
        arguments = (settings, folder, messages)
        ranks = mp.start_processes(_rank, arguments, settings.ranks, join=False, start_method=_START_METHOD)
        doing, since = "starting the ranks", time.monotonic()
        try:
            while not ranks.join(timeout=0.2, grace_period=1):
                while not messages.empty():
                    doing, since = messages.get(), time.monotonic()
                    if progress:
                        progress(doing)
                if time.monotonic() - since > settings.timeout:
                    advice = "raise timeout if the machine is only slow."
                    raise BenchError(f"Nothing finished within timeout={settings.timeout} seconds ({doing}): {advice}")
        except (mp.ProcessRaisedException, mp.ProcessExitedException) as error:
            raise BenchError(f"Rank {error.error_index} failed ({doing}): {error}") from None
        finally:
            for process in ranks.processes:
                process.kill()
                process.join()
        return pickle.loads((folder / "results").read_bytes())


def _rank(rank: int, settings: Settings, folder: Path, messages: "SimpleQueue[str]") -> None:
    _silence()
    torch.set_num_threads(1)
    device = settings.device(rank)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")
    timeout = timedelta(seconds=settings.timeout)
    store, bound = (folder / "store").as_uri(), device if settings.backend == "nccl" else None  # as Lightning binds it
    dist.init_process_group(settings.backend, store, timeout, world_size=settings.ranks, rank=rank, device_id=bound)
    control = group_of(tuple(range(settings.ranks)), "gloo", timeout, "bench")
    progress = messages.put if rank == 0 else lambda message: None
    races: list[Race] = []
    for kind in settings.counts:
        if races:
            gc.collect()
        gc.freeze()  # Each contender's warm-up collects twice, which would walk all that was imported.
        races.append(run_race(settings, kind, control, progress))
    if rank == 0:
        results = Results(settings=settings, machine=_machine(device), races=races)
        (folder / "results").write_bytes(pickle.dumps(results))
    dist.barrier(control)
    dist.destroy_process_group()


def _silence() -> None:
    """Keep the banners, hints and summaries of many Trainers out of the report. Errors still reach stderr."""
    with open(os.devnull, "w") as null:
        os.dup2(null.fileno(), sys.stdout.fileno())
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    warnings.filterwarnings("ignore", message="FSDP2-wrapped module .* returned a view")  # The logits are only read.


def _machine(device: torch.device) -> str:
    hardware = f"{usable_cores()} {platform.machine()} cores"
    if device.type == "cuda":
        hardware = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name(device)}, {hardware}"
    return f"{hardware}; torch {torch.__version__}, lightning {lightning.__version__}"
