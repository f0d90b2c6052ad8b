"""`optimus check`: one step of a training config under its strategy, against the same step in one process.

With ``data.path=``, it checks that data instead.
"""

import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import hydra
import torch
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from hydra.utils import instantiate
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping
from omegaconf import DictConfig, OmegaConf, open_dict

from optimus_lightning.cli import CONF_DIR
from optimus_lightning.cli.arguments import exit_on_bad_input, key_of, typed_overrides
from optimus_lightning.cli.console import without_banners
from optimus_lightning.cli.recording import Record, Recorder
from optimus_lightning.cli.reference import Errors, Reference, measure
from optimus_lightning.cli.train import check_config, join_ranks, restore_command_line
from optimus_lightning.errors import OptimusError

_FLOAT32, _TF32, _HALF = 1e-4, 2e-3, 5e-2  # tolerances
_PARAMETER_ALLOWANCE = 10  # times the tolerance, as rounding hits some parameters harder than the whole
_SHOWN = 5  # parameters
_ONE_STEP = {"limit_val_batches": 0, "min_steps": None, "min_epochs": None, "enable_checkpointing": False}
_QUIET = {"enable_progress_bar": False, "enable_model_summary": False}


@dataclass(frozen=True)
class Verdict:
    """The check's result. ``noise`` is the error between two one-process runs, measured only after a failure."""

    errors: Errors
    tolerance: float
    batches: int
    noise: float = 0.0

    @property
    def passed(self) -> bool:
        worst = max(self.errors.parameters.values(), default=0.0)
        return self.errors.overall <= self.tolerance and worst <= _PARAMETER_ALLOWANCE * self.tolerance

    def __str__(self) -> str:
        errors, limit = self.errors, _PARAMETER_ALLOWANCE * self.tolerance
        if not errors.parameters:
            return f"Failed: one process gives a gradient of norm {errors.norm}, so there is nothing to compare."
        worst = sorted(errors.parameters.items(), key=lambda entry: -entry[1])[:_SHOWN]
        lines = [
            f"Compared one step of {self.batches} batches and {len(errors.parameters)} parameters, without dropout.",
            f"Relative gradient error: {errors.overall:.1e} (tolerance {self.tolerance:.1e})",
            f"Worst parameters (tolerance {limit:.1e}):",
            *(f"  {error:.1e}  {name}" for name, error in worst),
            "Passed." if self.passed else "Failed: the strategy's gradient is not that of one process.",
        ]
        if self.noise > self.tolerance:
            lines.append(
                f"Two runs of one process differ by {self.noise:.1e} too, so the step draws random numbers. "
                "Turn that off for the check."
            )
        return "\n".join(lines)


@hydra.main(config_path=CONF_DIR, config_name="check", version_base="1.3")
@exit_on_bad_input("check")
@without_banners()
def main(cfg: DictConfig) -> None:
    if HydraConfig.get().mode == RunMode.MULTIRUN:
        sys.exit("optimus check does not support --multirun. Run one command for each setting.")
    with open_dict(cfg):
        tolerance = cfg.pop("tolerance", None)
    if tolerance is not None and (type(tolerance) not in (int, float) or not 0 < tolerance < float("inf")):
        sys.exit(f"optimus check: tolerance must be a positive number or null, not {tolerance!r}.")
    check_config(cfg)
    restore_command_line("check")
    if str(cfg.data._target_).endswith(".ChatDataModule"):
        sys.exit(0 if _check_data(cfg) else 1)
    if (verdict := check(cfg, tolerance)) is not None:
        print(verdict)
        if not verdict.passed:
            sys.exit(1)


def _check_data(cfg: DictConfig) -> bool:
    from optimus_lightning.cli.check_data import check_data  # matplotlib takes most of a second to import

    for key in map(key_of, typed_overrides()):
        if not re.fullmatch(r"experiment|(data|model)(\..*)?", key):
            raise OptimusError(f"With data.path, only the data is checked, which does not read {key}. Leave it out.")
    options: Any = OmegaConf.to_container(cfg.data, resolve=True)
    del options["_target_"]
    return check_data(options, Path(HydraConfig.get().runtime.output_dir))


def check(cfg: DictConfig, tolerance: float | None) -> Verdict | None:
    """Compare one step's gradient with that of one process. All ranks call it, and rank 0 gets the verdict."""
    trainer, records = _record(cfg)
    if not trainer.is_global_zero:
        return None
    if not records:
        raise OptimusError("The fit ended before its first optimizer step. Check trainer.max_steps and the data.")
    seed_everything(cfg.seed, workers=True, verbose=False)
    options = instantiate({key: cfg.strategy.get(key) for key in ("loss_weight", "layout")}, _convert_="all")
    split = options["layout"] and options["layout"].split
    reference = Reference(instantiate(cfg.model, _convert_="all"), trainer, records, options["loss_weight"], split)
    expected = reference.gradients(seed=0)
    errors = measure([record.gradients for record in records], expected)
    batches = sum(len(record.batches) for record in records)
    verdict = Verdict(errors, tolerance or _tolerance(trainer, records), batches)
    if verdict.passed:
        return verdict
    return replace(verdict, noise=measure([reference.gradients(seed=1)], expected).overall)


def _record(cfg: DictConfig) -> tuple[Trainer, list[Record]]:
    cfg = cfg.copy()
    with open_dict(cfg):
        cfg.trainer = OmegaConf.merge(cfg.trainer, _ONE_STEP, _QUIET)
        for name, callback in list((cfg.get("callbacks") or {}).items()):
            if isinstance(instantiate(callback, _convert_="all"), Checkpoint | EarlyStopping):
                del cfg.callbacks[name]
    seed_everything(cfg.seed, workers=True, verbose=False)
    trainer, recorder = join_ranks(cfg), Recorder()
    trainer.callbacks.append(recorder)  # type: ignore[attr-defined]
    data, model = instantiate(cfg.data, _convert_="all"), instantiate(cfg.model, _convert_="all")
    trainer.fit(model, datamodule=data, ckpt_path=cfg.get("ckpt_path"))
    return trainer, recorder.records


def _tolerance(trainer: Trainer, records: list[Record]) -> float:
    weights = (value for record in records for name, value in record.state.items() if name in record.gradients)
    if "16" in str(trainer.precision) or any(weight.dtype in (torch.bfloat16, torch.float16) for weight in weights):
        return _HALF
    return _TF32 if trainer.strategy.root_device.type == "cuda" else _FLOAT32
