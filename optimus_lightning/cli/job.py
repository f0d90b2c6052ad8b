"""One job of a sweep: the sweep's own command, run again in fresh processes that read the job's saved config."""

import json
import math
import os
import pickle
import pkgutil
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import configure_log, setup_globals
from hydra.types import TaskFunction
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities import rank_zero_only
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from optimus_lightning.cli.arguments import typed_overrides
from optimus_lightning.cli.summary import SUMMARY
from optimus_lightning.errors import OptimusError
from optimus_lightning.report.sweep_table import JobResult, one_line
from optimus_lightning.strategy.cluster import in_batch_script

RECORDS = ".jobs"  # in the sweep's folder: each job's result, and the files that it exchanges with the sweep
_VARIABLE = "_OPTIMUS_JOB"
_RELAYED = re.compile(r"RuntimeError: Rank (\d+) failed: (.*)")  # how the watchdog words another rank's error
_GRACE_SECONDS = 15  # for the other ranks to end after the first one


def slurm_tasks() -> int:
    """The number of processes that srun started together with this one, itself included."""
    if "SLURM_NTASKS" not in os.environ or in_batch_script() or not SLURMEnvironment.detect():
        return 1
    return int(os.environ["SLURM_NTASKS"])


# The sweep's side


def launch(cfg: DictConfig, command: Sequence[str], task_name: str) -> Any:
    """Run the current Hydra job and record its result. A failure does not raise, as that would stop the sweeper."""
    hydra = HydraConfig.get()
    task = int(os.environ["SLURM_PROCID"]) if slurm_tasks() > 1 else 0  # Each task of submitit's is one rank.
    records, folder = Path(hydra.runtime.cwd, hydra.sweep.dir, RECORDS), Path(hydra.runtime.output_dir)
    exchange, log = records / f"{hydra.job.num}.{task}", folder / (f"output-{task}.log" if task else "output.log")
    result = JobResult(job=hydra.job.num, overrides=typed_overrides(), folder=str(folder), reason="It did not finish.")

    def record(result: JobResult) -> None:
        if task == 0:
            draft = records / f"{result.job}.{os.getpid()}.part"
            draft.write_text(json.dumps(asdict(result)))
            draft.replace(records / f"{result.job}.json")

    records.mkdir(parents=True, exist_ok=True)
    record(result)
    print(one_line(f"Job {result.job}: {' '.join(result.overrides)}"), flush=True)
    terminated = threading.Event()
    try:
        if int(os.environ.get("SUBMITIT_LOCAL_NTASKS", 1)) > 1:
            raise OptimusError("A local job starts its own ranks. Leave hydra.launcher.tasks_per_node at 1.")
        if task == 0:
            (folder / SUMMARY).unlink(missing_ok=True)
        _save(cfg, exchange)
        status = _run(command, {"exchange": str(exchange), "task": task_name}, log, terminated)
        result = _outcome(result, status, exchange, log)
    except Exception as error:
        result = replace(result, reason=_describe(error))
    record(result)
    if result.reason is not None:
        print(one_line(f"Job {result.job} failed. Its output is in {log}"), flush=True)
    if terminated.is_set():
        sys.exit(128 + signal.SIGTERM)
    return result.objective if result.reason is None else _failed_trial(hydra.sweeper)


def _failed_trial(sweeper: Any) -> float | list[float] | None:
    """A failed job's objective: None, or for Optuna's grid the worst value, as a grid that ends on None crashes."""
    if not str(OmegaConf.select(sweeper, "sampler._target_")).endswith(".GridSampler"):
        return None
    directions = sweeper.direction if OmegaConf.is_list(sweeper.direction) else [sweeper.direction]
    worst = [-math.inf if str(direction).endswith("maximize") else math.inf for direction in directions]
    return worst if len(worst) > 1 else worst[0]


def _save(cfg: DictConfig, exchange: Path) -> None:
    shutil.rmtree(exchange, ignore_errors=True)  # A requeued job finds its earlier attempt here.
    exchange.mkdir()
    with suppress(OmegaConfBaseException):
        OmegaConf.to_container(cfg, resolve=True)  # Fills the cache of ${now:...}, which the ranks then share.
    with (exchange / "config.pickle").open("wb") as file:
        _ConfigPickler(file).dump((cfg, HydraConfig.instance().cfg, os.getcwd()))


class _ConfigPickler(pickle.Pickler):
    """Pickles the config classes of Hydra's plugins by name. Hydra reimports them, so pickle finds them stale."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value.__module__.startswith("hydra_plugins."):
            return pkgutil.resolve_name, (f"{value.__module__}:{value.__qualname__}",)
        return NotImplemented


def _run(command: Sequence[str], job: dict[str, Any], log: Path, terminated: threading.Event) -> int:
    """Run the job's command, and return its first process's exit status. None of its processes outlives this call."""
    lifeline, held = os.pipe()
    environment = os.environ | {_VARIABLE: json.dumps(job | {"lifeline": lifeline}), "PYTHONUNBUFFERED": "1"}
    if "SLURM_NTASKS" in environment and slurm_tasks() == 1:
        environment["SLURM_JOB_NAME"] = "interactive"  # Under this name, Lightning starts the ranks itself.
    with open(lifeline, "rb"), open(held, "wb"), log.open("wb") as output:
        process = subprocess.Popen(
            command,
            cwd=HydraConfig.get().runtime.cwd,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            pass_fds=[lifeline],
            start_new_session=True,
        )
        try:
            with _passing_on_sigterm(process, terminated):
                status = process.wait()
            deadline = time.monotonic() + (_GRACE_SECONDS if status == 0 else 0)
            with suppress(ProcessLookupError, PermissionError):
                while time.monotonic() < deadline and any(Path(job["exchange"]).glob("running-*")):
                    os.killpg(process.pid, 0)
                    time.sleep(0.05)
            return status
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextmanager
def _passing_on_sigterm(process: "subprocess.Popen[bytes]", terminated: threading.Event) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield  # The launcher has a handler of its own.
        return

    def pass_on(*_: object) -> None:
        terminated.set()
        process.terminate()

    signal.signal(signal.SIGTERM, pass_on)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _outcome(result: JobResult, status: int, exchange: Path, log: Path) -> JobResult:
    # The first error is the cause, and the later ones are other ranks noticing.
    if errors := sorted(exchange.glob("error-*")):
        return replace(result, reason=json.loads(errors[0].read_text()))
    returned = exchange / "returned.json"
    if status or not returned.exists():
        lines = log.read_text(errors="replace").strip().splitlines()
        how = f"was killed by signal {-status}" if status < 0 else f"ended early with exit status {status}"
        return replace(result, reason=f"It {how}." + (f" Its last output: {lines[-1][-300:]}" if lines else ""))
    summary = Path(result.folder, SUMMARY)
    figures = json.loads(summary.read_text()) if summary.exists() else {}
    return replace(result, reason=None, objective=json.loads(returned.read_text()), **figures)


def _describe(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        if error.__cause__ is not None:
            return _describe(error.__cause__)
        return error.code if isinstance(error.code, str) else f"It ended early with exit status {error.code or 0}."
    return str(error) if isinstance(error, OptimusError) else f"{type(error).__name__}: {error}"


# The job's side


def is_job(task_name: str) -> bool:
    """Whether this process is a rank of a job. Another application that a job starts inherits the variable too."""
    return _VARIABLE in os.environ and json.loads(os.environ[_VARIABLE])["task"] == task_name


def run_saved(task: TaskFunction) -> None:
    """Call the task as Hydra would, on the saved config. The ranks that Lightning starts come here too."""
    job = json.loads(os.environ[_VARIABLE])
    exchange, lifeline = Path(job["exchange"]), job.pop("lifeline", None)
    os.environ[_VARIABLE] = json.dumps(job)
    if lifeline is not None:
        threading.Thread(target=_end_with_the_sweep, args=(lifeline,), daemon=True).start()
    running = exchange / f"running-{os.getpid()}"
    running.touch()
    try:
        cfg, HydraConfig.instance().cfg, cwd = pickle.loads((exchange / "config.pickle").read_bytes())
        setup_globals()
        os.chdir(cwd)
        configure_log(HydraConfig.get().job_logging, HydraConfig.get().verbose)  # type: ignore[arg-type]
        value = task(cfg)
        if lifeline is not None:
            (exchange / "returned.json").write_text(json.dumps(value, default=_plain))
    except BaseException as error:
        draft, rank = exchange / f"draft-{os.getpid()}", getattr(rank_zero_only, "rank", 0)
        cause = _describe(error)
        if relayed := _RELAYED.match(cause):  # It may get here before the rank that failed does.
            rank, cause = int(relayed[1]), relayed[2]
        draft.write_text(json.dumps((f"On rank {rank}: " if rank else "") + cause))
        draft.replace(exchange / f"error-{time.time_ns()}")
        raise
    finally:
        running.unlink()


def _end_with_the_sweep(lifeline: int) -> None:
    os.read(lifeline, 1)  # Nothing is ever written: this returns when the sweep's process is gone.
    os.killpg(0, signal.SIGKILL)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
