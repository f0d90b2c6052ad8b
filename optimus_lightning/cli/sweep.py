"""``@hydra.main`` for scripts that start several ranks, and so cannot run a sweep's jobs in its own process."""

import functools
import json
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hydra
from hydra.conf import HydraConf
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.types import RunMode, TaskFunction
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from omegaconf import DictConfig

from optimus_lightning.cli import job
from optimus_lightning.report.sweep_table import JobResult, one_line, print_ranking, write_csv

_started: list[Path] = []  # the folder of the sweep that this process runs


def hydra_main(*args: Any, **kwargs: Any) -> Callable[[TaskFunction], Callable[..., Any]]:
    """Stands in for ``hydra.main``, with the same arguments.

    Under ``--multirun``, each job runs in fresh processes from its saved config, and a job that fails does not stop
    the rest. The sweep ends with a ranked table and ``results.csv``, and with exit status 1 if any job failed.
    """

    def decorate(task: TaskFunction) -> Callable[..., Any]:
        source = getattr(sys.modules.get(task.__module__), "__file__", None) or ""
        name = f"{task.__module__}.{task.__qualname__} of {os.path.basename(source)}"
        # Taken now: a launcher such as submitit calls `dispatch` in a process with another command line.
        command = [sys.executable, *sys.orig_argv[1:]]

        @functools.wraps(task)
        def dispatch(cfg: DictConfig) -> Any:
            return job.launch(cfg, command, name) if HydraConfig.get().mode == RunMode.MULTIRUN else task(cfg)

        application = hydra.main(*args, **kwargs)(dispatch)

        @functools.wraps(task)
        def main(cfg_passthrough: DictConfig | None = None) -> Any:
            if cfg_passthrough is not None:
                return task(cfg_passthrough)
            return job.run_saved(task) if job.is_job(name) else _run(application)

        return main

    return decorate


def _run(application: Callable[[], Any]) -> None:
    # Hydra tells only its callbacks where a sweep goes, so this one becomes a default of every config.
    store = functools.partial(ConfigStore.instance().store, group="hydra", name="config", provider="hydra")
    store(node=HydraConf(callbacks={"optimus_sweep": {"_target_": f"{__name__}.{SweepStart.__name__}"}}))
    try:
        application()
    finally:
        store(node=HydraConf())
        failed = _report(_started.pop()) if _started else False
    if failed:
        sys.exit(1)


class SweepStart(Callback):
    """The Hydra callback that prepares a sweep."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        ranks = int(os.environ["WORLD_SIZE"]) if TorchElasticEnvironment.detect() else job.slurm_tasks()
        if ranks > 1:
            sys.exit(
                f"--multirun was started on {ranks} ranks, and each would run the whole sweep. Start it once, without "
                "torchrun or srun. For jobs on several nodes, use hydra/launcher=submitit_slurm."
            )
        folder = Path(config.hydra.sweep.dir).absolute()
        shutil.rmtree(folder / job.RECORDS, ignore_errors=True)  # of an earlier sweep in the same folder
        _started.append(folder)


def _report(folder: Path) -> bool:
    """Print and write the results so far, and say whether any job failed."""
    records = (JobResult(**json.loads(path.read_text())) for path in (folder / job.RECORDS).glob("*.json"))
    results = sorted(records, key=lambda result: result.job)
    if not results:
        return False
    print()
    print_ranking(results)
    write_csv(results, folder / "results.csv")
    failures = sum(result.reason is not None for result in results)
    print(one_line(f"{len(results) - failures} of {len(results)} jobs finished. Wrote {folder / 'results.csv'}"))
    return failures > 0
