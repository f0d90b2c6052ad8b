import csv
import io
import json
import os
import signal
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import pytest
from commands import OPTIMUS, python_path, run, started
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf
from rich.console import Console
from support.toy import Toy, collate, mixed_samples
from torch.utils.data import DataLoader

from optimus_lightning.cli import RunSummary
from optimus_lightning.report.sweep_table import JobResult, print_ranking, write_csv
from optimus_lightning.runtime.profiler import Profiler

RECIPE = Path(__file__).parents[2] / "recipes" / "sweep.py"
SHORT = ("trainer.max_steps=5", "trainer.accelerator=cpu", "trainer.log_every_n_steps=1", "data.val_questions=4")

PROBE = """
import json, os, pathlib
from lightning.pytorch import Callback

class Probe(Callback):
    def __init__(self, stamp, crash=False):
        self.stamp, self.crash = stamp, crash

    def on_train_batch_start(self, trainer, *_):
        if self.crash and trainer.global_rank == 1:
            raise KeyError("[red]broken[/red]")

    def on_train_start(self, trainer, module):
        report = {"pid": os.getpid(), "stamp": self.stamp, "plan": trainer.strategy._engine.choice.arguments()}
        with pathlib.Path(trainer.default_root_dir, f"rank{trainer.global_rank}.json").open("x") as file:
            json.dump(report, file)
"""
EXPERIMENTS = {
    "two": "strategy: {llm: {pp: 2}, schedule: phases, microbatch_size: 8}",
    "invalid": "strategy: {llm: {pp: 3}}",
    "crash": "callbacks: {probe: {crash: true}}",
    "one": "trainer: {devices: 1}\nstrategy: {microbatch_size: 16}",
}


def table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def losses(folder):
    return [float(row["train/loss"]) for row in table(folder / "logs" / "metrics.csv") if row["train/loss"]]


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.timeout(600)
def test_a_sweep_outlives_its_failures_and_matches_a_solo_run(tmp_path):
    (tmp_path / "probe.py").write_text(PROBE)
    (tmp_path / "mine" / "experiment").mkdir(parents=True)
    for name, text in EXPERIMENTS.items():
        (tmp_path / "mine" / "experiment" / f"{name}.yaml").write_text(f"# @package _global_\n{text}\n")
    command = (OPTIMUS, "train", "--config-dir", "mine", *SHORT, "+callbacks.probe._target_=probe.Probe")
    command += ("+callbacks.probe.stamp=${now:%S-%f}",)
    options = {"cwd": tmp_path, "env": {"PYTHONPATH": python_path(tmp_path)}, "timeout": 400}
    output = run(*command, f"experiment={','.join(EXPERIMENTS)}", "-m", status=1, forks=4, **options)
    run(*command, "experiment=two", "hydra.run.dir=solo", **options)

    (sweep,) = tmp_path.glob("multirun/*/*")
    assert not (tmp_path / "outputs").exists()
    assert sorted(path.name for path in sweep.glob("[!.]*") if path.is_dir()) == ["0", "1", "2", "3"]
    rows = table(sweep / "results.csv")
    two, invalid, crash, one = by_job = sorted(rows, key=lambda row: row["job"])
    assert [(row["status"], row["devices"]) for row in by_job] == [
        ("ok", "2"),
        ("failed", ""),
        ("failed", ""),
        ("ok", "1"),
    ]
    assert [row["rank"] for row in rows] == ["1", "2", "", ""]
    lower, higher = (float(row["val_loss"]) for row in rows[:2])
    assert lower < higher and "Ranked by held-out loss." in output
    assert "Plan(pp=3) does not fit 2 devices" in invalid["reason"]
    assert "rank 1" in crash["reason"] and "KeyError: '[red]broken[/red]'" in crash["reason"]
    assert f"Job 1 failed (experiment=invalid): {invalid['reason']}" in output
    assert f"Job 2 failed (experiment=crash): {crash['reason']}" in output
    assert output.index(f" {lower:.4g} ") <= output.index(f" {higher:.4g} ")

    # Each rank ran once, in a process of its own, on its job's config.
    ranks = {path.relative_to(sweep).as_posix(): json.loads(path.read_text()) for path in sweep.glob("*/rank*.json")}
    assert sorted(ranks) == ["0/rank0.json", "0/rank1.json", "2/rank0.json", "2/rank1.json", "3/rank0.json"]
    assert len({rank["pid"] for rank in ranks.values()}) == 5
    assert not any(alive(rank["pid"]) for rank in ranks.values())
    for reports in (sweep / "0", tmp_path / "solo"):
        first, second = (json.loads((reports / f"rank{rank}.json").read_text()) for rank in range(2))
        assert (first["stamp"], first["plan"]) == (second["stamp"], second["plan"])
        assert "pp=2" in first["plan"] and "phases" in first["plan"]

    solo = json.loads((tmp_path / "solo" / "summary.json").read_text())
    assert len(losses(sweep / "0")) == 5
    assert losses(sweep / "0") == pytest.approx(losses(tmp_path / "solo"), rel=1e-5)
    assert float(two["peak_bytes"]) == pytest.approx(solo["peak_bytes"], rel=0.1)
    # Times differ from run to run, so they are compared with the job's own summary, which has a solo run's figures.
    own = json.loads((sweep / "0" / "summary.json").read_text())
    assert own.keys() == solo.keys() and two["objective"] == two["val_loss"]
    for figure in ("step_seconds", "bubble_ratio", "mfu"):
        assert float(two[figure]) == pytest.approx(own[figure]) and float(one[figure]) > 0


@pytest.mark.slow
def test_optuna_on_submitit_goes_on_after_a_failed_trial(tmp_path):
    output = run(
        *(OPTIMUS, "train", "-m", "hydra/launcher=submitit_local", "hydra.sweep.dir=sweep", *SHORT),
        *("hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweeper.direction=maximize"),
        *("trainer.devices=1", "strategy.llm.pp=choice(1,2)", "objective=mfu"),
        cwd=tmp_path,
        status=1,
        timeout=280,
        forks=0,  # These jobs start in fresh interpreters.
    )
    good, bad = table(tmp_path / "sweep" / "results.csv")
    assert "Plan(pp=2) does not fit 1 devices" in bad["reason"] and bad["reason"] in output
    best = OmegaConf.load(tmp_path / "sweep" / "optimization_results.yaml")
    assert (best.best_params, best.best_value) == ({"strategy.llm.pp": 1}, float(good["mfu"]))
    assert len(list(tmp_path.glob("sweep/.submitit/*/*_result.pkl"))) == 2


FAILING_LAST = """
import pathlib
from optimus_lightning.cli import hydra_main

@hydra_main(version_base="1.3")
def main(cfg):
    with pathlib.Path("first").open("x") as file:  # Optuna goes through a grid in random order.
        file.write(str(cfg.x))
    return cfg.x

main()
"""


def test_a_grid_that_ends_on_a_failed_trial_has_a_best_one(tmp_path):
    (tmp_path / "script.py").write_text(FAILING_LAST)
    arguments = ("-m", "hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweep.dir=sweep", "+x=choice(1,2)")
    assert "1 of 2 jobs finished" in run(sys.executable, "script.py", *arguments, cwd=tmp_path, status=1, forks=2)
    best = OmegaConf.load(tmp_path / "sweep" / "optimization_results.yaml")
    assert best.best_value == int((tmp_path / "first").read_text())


@pytest.mark.slow
def test_a_script_of_your_own_sweeps(tmp_path):
    arguments = ("-m", "devices=2", "pp=2", "steps=4", "hydra.job.chdir=true", "hydra.sweep.dir=sweep")
    output = run(sys.executable, RECIPE, *arguments, cwd=tmp_path, timeout=280)
    (row,) = table(tmp_path / "sweep" / "results.csv")
    summary = json.loads((tmp_path / "sweep" / "0" / "summary.json").read_text())
    assert {name: float(row[name]) for name in summary} == summary
    assert summary["devices"] == 2 and 0 < summary["bubble_ratio"] < 1
    assert f"{float(row['objective']):.4g}" in output
    assert (tmp_path / "sweep" / "0" / "output.log").read_text().count("with llm=Plan(pp=2") == 1


SCRIPT = """
import os, pathlib, signal, subprocess, sys, time
from optimus_lightning.cli import hydra_main

@hydra_main(version_base="1.3")
def main(cfg):
    child = subprocess.Popen(["sleep", "300"])
    if cfg.end == "killed":
        pathlib.Path("killed").write_text(f"{child.pid}")
        os.kill(os.getpid(), signal.SIGKILL)
    pathlib.Path("draft").write_text(f"{os.getpid()} {child.pid} {os.environ['SLURM_JOB_NAME']}")
    os.rename("draft", "waiting")
    time.sleep(300)

main()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("ends", "stop"), [("killed,never,never", signal.SIGTERM), ("never", signal.SIGKILL)])
def test_no_process_outlives_its_job_or_the_sweep(tmp_path, ends, stop):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = (sys.executable, "script.py", "-m", f"+end={ends}", "hydra.sweep.dir=sweep")
    with started(*command, cwd=tmp_path, env={"SLURM_NTASKS": 1, "SLURM_JOB_NAME": "sweep"}, forks=2) as sweep:
        deadline = time.monotonic() + 200
        while not (tmp_path / "waiting").exists():
            assert sweep.poll() is None and time.monotonic() < deadline, sweep.communicate(timeout=1)
            time.sleep(0.1)
        os.kill(sweep.pid, stop)
        output, _ = sweep.communicate(timeout=30)

    *pids, name = (tmp_path / "waiting").read_text().split()
    assert name == "interactive"  # In a SLURM job of one task, Lightning must start the ranks.
    if stop == signal.SIGTERM:
        pids.append((tmp_path / "killed").read_text())
        assert sweep.returncode == 143
        assert "Job 0 failed (+end=killed): It was killed by signal 9" in output
        assert [row["job"] for row in table(tmp_path / "sweep" / "results.csv")] == ["0", "1"]
    deadline = time.monotonic() + 10
    while any(map(alive, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_text_stays_text(tmp_path):
    texts = ["=1+1", "+key=[bold]x[/bold]", "-2", "@sum", " =1", "[/oops] :smile:"]
    results = [
        JobResult(job=job, overrides=[text], folder=text, step_seconds=9.0 - job, objective=-1.5)
        for job, text in enumerate(texts)
    ]
    results.append(JobResult(job=6, overrides=["a=1"], folder="f", reason='=cmd\r\n=x, "y" \x1b[2J[/b]'))
    write_csv(results, tmp_path / "results.csv")
    *rows, failed = table(tmp_path / "results.csv")
    assert [row["overrides"] for row in rows] == [texts[-1], *(f"'{text}" for text in reversed(texts[:-1]))]
    assert all(row["folder"] == row["overrides"] and row["objective"] == "-1.5" for row in rows)
    assert failed["reason"] == '\'=cmd\\r =x, "y" \\x1b[2J[/b]'

    console = Console(file=io.StringIO(), width=200)
    print_ranking(results, console)
    printed = console.file.getvalue()
    assert all(text in printed for text in [*texts, failed["reason"][1:]])
    assert "\x1b" not in printed


@pytest.mark.parametrize(
    ("key", "order"),
    [("model.lr", "210"), ("+lr", "210"), ("data.batch_size", "210"), ("strategy.llm.pp", "012"), ("devices", "012")],
)
def test_jobs_that_learn_different_things_are_ranked_by_held_out_loss(tmp_path, key, order):
    results = [
        JobResult(job=job, overrides=["seed=1", f"{key}={job}"], folder="f", step_seconds=1.0 + job, val_loss=loss)
        for job, loss in enumerate([float("nan"), 2.0, 1.0])
    ]
    write_csv(results, tmp_path / "results.csv")
    assert "".join(row["job"] for row in table(tmp_path / "results.csv")) == order


def test_step_time_leaves_out_warm_up_validation_and_saving(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)  # Hydra keeps that of any earlier application.
    monkeypatch.setattr(Profiler, "mark", lambda self: clock[0])

    class Timed(Toy):
        def on_train_batch_start(self, batch, index):
            clock[0] += 100 if self.global_step < 3 else 1 + index % 2

        def validation_step(self, *_):
            clock[0] += 100

        on_save_checkpoint = validation_step

    loader = DataLoader(mixed_samples(12), 1, collate_fn=collate)
    pl.Trainer(
        accelerator="cpu",
        callbacks=[RunSummary(), pl.callbacks.ModelCheckpoint(every_n_train_steps=5)],
        max_epochs=1,
        accumulate_grad_batches=2,
        val_check_interval=8,
        limit_val_batches=1,
        default_root_dir=tmp_path,
        logger=False,
    ).fit(Timed(depth=1), loader, loader)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["devices"], summary["step_seconds"], summary["mfu"]) == (1, 3.0, None)
