"""`optimus plan`: rank the plans for a job by simulation, and save the best for `optimus train`."""

import json
import logging
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig
from rich.console import Console
from rich.progress import Progress

from optimus_lightning.cli import CONF_DIR
from optimus_lightning.cli.arguments import exit_on_bad_input, key_of, typed_overrides, writable
from optimus_lightning.cli.subject import build_job, option
from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.job import Fixed, Job
from optimus_lightning.planner.plan import Plan, check_count
from optimus_lightning.planner.ranking import Ranking, rank
from optimus_lightning.planner.saved import SavedPlan
from optimus_lightning.report.plan_table import as_json, print_plans, timelines
from optimus_lightning.report.timelines import check_path, write_timelines
from optimus_lightning.schedule.placement import LLM
from optimus_lightning.schedule.presets import PRESETS

_JOB = ("cluster", "cluster_file", "shapes", "devices", "batch", "precision", "recompute", "mix", "profile", "measure")
_SEARCH = ("schedules", "llm", "encoders", "microbatch_size", "unfixed", "effort", "save", "output", "chart")
_RECIPE = ("experiment", "seed", "model", "data", "strategy.layout", "strategy.loss_weight")
_TRAINER = ("trainer.devices", "trainer.num_nodes", "trainer.precision", "trainer.accumulate_grad_batches")


@dataclass(frozen=True)
class _Sizes:
    pp: int | None = None
    tp: int | None = None
    ep: int | None = None
    dp: int | None = None
    interleave: int | None = None

    def plan(self) -> Plan:
        tp, ep = (1 if size is None else size for size in (self.tp, self.ep))
        return Plan(pp=self.pp, tp=tp, ep=ep, dp=self.dp, interleave=self.interleave)


def main() -> None:
    """Run the command. ``cluster=FILE`` is renamed first, or Hydra would look for it among the group's options."""
    for index, argument in enumerate(sys.argv):
        if argument.startswith("cluster=") and argument.rstrip("'\"").endswith((".yaml", ".yml", ".json")):
            sys.argv[index] = argument.replace("cluster=", "cluster_file=", 1)
    _plan()


@hydra.main(config_path=CONF_DIR, config_name="plan", version_base="1.3")
@exit_on_bad_input("plan")
def _plan(cfg: DictConfig) -> None:
    _check_overrides(cfg)
    paths = {key: writable(key, cfg[key]) for key in ("save", "output", "measure") if cfg[key] is not None}
    if cfg.chart is not None:
        check_path(cfg.chart)
    for name in ("lightning.pytorch", "lightning.fabric"):  # their banners describe this machine, not the cluster
        logging.getLogger(name).setLevel(logging.WARNING)
    job, notes = build_job(cfg)
    ranking = search(cfg, job)
    print_plans(ranking, notes)
    if "output" in paths:
        paths["output"].write_text(json.dumps(as_json(ranking, cfg.precision), indent=1) + "\n")
        print(f"Wrote {paths['output']}")
    if ranking.best is not None and ranking.best.trial is not None:
        path = paths.get("save", Path(HydraConfig.get().runtime.output_dir, "plan.json"))
        (saved := SavedPlan.of(job, ranking.best.trial, cfg.precision)).save(path)
        batches = f"batch_size={saved.batch_size} and accumulate_grad_batches={saved.accumulate_grad_batches}"
        print(f"Wrote {path}, for `optimus train plan=FILE`. In a script, with {batches}:")
        print(f"OptimusStrategy({', '.join(f'{key}={value!r}' for key, value in saved.arguments().items())})")
        if job.recompute:
            print("The plan needs a model that checkpoints its layers, as with model.gradient_checkpointing=true.")
        if cfg.chart is not None:
            write_timelines(timelines(ranking), cfg.chart)
            print(f"Wrote {cfg.chart}")
    else:
        print("None of our plans fits, so none is saved or drawn.")


def search(cfg: DictConfig, job: Job) -> Ranking:
    check_count("effort=", cfg.effort)
    fixed, console = _fixed(cfg, job), Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=1.0)
        return rank(job, fixed, cfg.effort, lambda name, done: bar.update(task, description=name, completed=done))


def _fixed(cfg: DictConfig, job: Job) -> dict[str, Fixed]:
    """What each schedule's search must leave as it is. A size that a schedule has no use for is left out."""
    llm, encoders = (option(cfg, key, _Sizes) for key in ("llm", "encoders"))
    if (size := cfg.microbatch_size) is not None:
        check_count("microbatch_size=", size)
    found, unfixed = {}, _schedules(cfg, "unfixed")
    for name in _schedules(cfg, "schedules"):
        own = llm if PRESETS[name].interleaves else replace(llm, interleave=None)
        given = [key for key in job.shapes if key != LLM and encoders != _Sizes() and not PRESETS[name].chained]
        plans = dict.fromkeys(given, encoders.plan())
        fixed = Fixed(llm=own.plan(), free_tp=llm.tp is None and llm.ep is None, encoders=plans, microbatch_size=size)
        found[name] = Fixed() if name in unfixed else fixed
    if not found:
        raise OptimusError(f"schedules= is empty. Name some of {', '.join(PRESETS)}.")
    return found


def _schedules(cfg: DictConfig, key: str) -> tuple[str, ...]:
    names = (cfg[key],) if isinstance(cfg[key], str) else option(cfg, key, tuple[str, ...])
    if unknown := [name for name in names if name not in PRESETS]:
        raise OptimusError(f"{key}= names {unknown[0]!r}, which is unknown. Use {', '.join(PRESETS)}.")
    return names


def _check_overrides(cfg: DictConfig) -> None:
    """Refuse overrides that have no effect: the config includes `optimus train`'s, but planning reads only a part."""
    known = [*_JOB, *_SEARCH, *_RECIPE, *_TRAINER]
    unread = ["model", "data", "strategy", "trainer.precision"] if cfg.shapes is not None else []
    unread += ["cluster"] * (cfg.cluster_file is not None)
    for key in map(key_of, typed_overrides()):
        if not any(f"{key}.".startswith(f"{each}.") for each in known):
            raise OptimusError(f"{key} has no effect on a plan. These keys do: {', '.join(known)}.")
        if group := next((each for each in unread if f"{key}.".startswith(f"{each}.")), None):
            instead = "cluster=FILE" if group == "cluster" else "shapes="
            raise OptimusError(f"{key} is not read beside {instead}. Give only one of them.")
