"""`optimus train`: validate, fit, validate again and export, with everything built from `conf/train.yaml`."""

import itertools
import signal
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from hydra.utils import instantiate
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import Checkpoint, LambdaCallback, ModelCheckpoint, ProgressBar
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from omegaconf import DictConfig

from optimus_lightning import MFU, BubbleRatio, OptimusStrategy, export_checkpoint
from optimus_lightning.checkpoint.export import DTYPES
from optimus_lightning.cli import CONF_DIR, rendezvous
from optimus_lightning.cli.arguments import (
    check_keys,
    exit_on_bad_input,
    keep_overrides,
    resume_command,
    swept_keys,
    typed_overrides,
)
from optimus_lightning.cli.console import StepBar, without_banners
from optimus_lightning.cli.stopping import SaveOnSignal
from optimus_lightning.cli.summary import RunSummary
from optimus_lightning.cli.sweep import hydra_main
from optimus_lightning.cli.validating import KeepBest, ValidateEvery
from optimus_lightning.errors import OptimusError
from optimus_lightning.report.sweep_table import changes_learning
from optimus_lightning.strategy.cluster import check_launch

_GROUPS = ("model", "data", "strategy", "trainer", "callbacks", "logger")
_KEYS = ("seed", "ckpt_path", "save_every", "val_every", "keep_best", "export", "export_dtype", "objective", *_GROUPS)
_LOSS = "val/loss"


@hydra_main(config_path=CONF_DIR, config_name="train", version_base="1.3")
def main(cfg: DictConfig) -> float | None:
    check_config(cfg)
    restore_command_line("train")
    # As decorators, these would hold generators, which submitit cannot pickle.
    with exit_on_bad_input("train"), without_banners():
        return _train(cfg)


def _train(cfg: DictConfig) -> float | None:
    """Validate, fit, validate and export. Returns the value of `objective`, for a sweeper."""
    seed_everything(cfg.seed, workers=True, verbose=False)
    trainer, summary, checkpoint = join_ranks(cfg), RunSummary(), cfg.get("ckpt_path")
    saver = SaveOnSignal(at_end=bool(cfg.get("export") or (cfg.get("save_every") and trainer.checkpoint_callback)))
    folder = HydraConfig.get().runtime.output_dir
    keeper = LambdaCallback(on_train_start=lambda *_: keep_overrides(folder) if trainer.is_global_zero else None)
    trainer.callbacks[:0] = summary, saver, keeper  # type: ignore[attr-defined]
    if not trainer.is_global_zero:
        transformers.logging.disable_progress_bar()  # Rank 0 shows the same downloads and loading.
    if str(cfg.data._target_).startswith("optimus_lightning.zoo."):  # The digits are in memory, and need no workers.
        warnings.filterwarnings("ignore", ".* does not have many workers")
    data = instantiate(cfg.data, _convert_="all")
    model = instantiate(cfg.model, _convert_="all")
    if checkpoint and trainer.is_global_zero:
        _keep_earlier_metrics(trainer)

    before = trainer.validate(model, datamodule=data, verbose=False, ckpt_path=checkpoint)
    objective, best = _objective(cfg, trainer, before), _watch_validation(cfg, trainer, before)
    try:
        trainer.fit(model, datamodule=data, ckpt_path=checkpoint)
    except (SIGTERMException, OptimusError) as error:
        last = getattr(trainer.checkpoint_callback, "last_model_path", "")  # which a bad row has saved
        has_saved = isinstance(error, SIGTERMException) or bool(last)
        if has_saved and trainer.is_global_zero and HydraConfig.get().mode != RunMode.MULTIRUN:
            print(f"To go on: {resume_command(sys.argv[2:], _overrides(), folder)}", flush=True)
            if saver.received == signal.SIGINT:  # so that a script does not go on to its next command
                sys.exit(128 + signal.SIGINT)
        raise
    trained = saver.saved or trainer.ckpt_path  # A run that was complete already saves nothing.
    after = trainer.validate(model, datamodule=data, verbose=False)
    if trainer.is_global_zero:
        _print_change(before, after)
    if best and best.best_model_score is not None and not after[0][_LOSS] <= (lowest := float(best.best_model_score)):
        trained, after, summary._loss = best.best_model_path, [{**after[0], _LOSS: lowest}], {"val_loss": lowest}
        summary._write(trainer)
        trainer.print(f"The lowest held-out loss was {lowest:.4g}, in {trained}")

    if trainer.is_global_zero:
        if cfg.get("export") and trained:
            output = Path(folder, "adapter" if cfg.export == "peft" else "model")
            _set_aside(output)
            print(f"Exported to {export_checkpoint(trained, output, format=cfg.export, dtype=cfg.get('export_dtype'))}")
        print(f"Output folder: {folder}")
    return next((figures[objective] for figures in (summary._figures, *after) if objective in figures), None)


def _watch_validation(cfg: DictConfig, trainer: Any, metrics: Sequence[Mapping[str, float]]) -> ModelCheckpoint | None:
    """Apply ``val_every`` and ``keep_best``. Returns the callback that keeps the best checkpoint."""
    if cfg.get("val_every"):
        if not metrics:
            raise OptimusError("val_every needs held-out data. Set data.val_size or data.val_path.")
        trainer.callbacks.append(ValidateEvery(cfg.val_every))
    if not cfg.get("keep_best"):
        return None
    if not metrics or _LOSS not in metrics[0]:
        raise OptimusError(f"keep_best needs a {_LOSS}, which this run has not. Set data.val_size or data.val_path.")
    fresh = not cfg.get("ckpt_path")
    best = KeepBest(filename="best", monitor=_LOSS, save_on_train_epoch_end=False, enable_version_counter=fresh)
    trainer.callbacks.append(best)
    return best


def build_trainer(cfg: DictConfig) -> Trainer:
    callbacks = list(instantiate(cfg.callbacks, _convert_="all").values()) if cfg.get("callbacks") else []
    if cfg.trainer.get("enable_checkpointing") and not any(isinstance(each, Checkpoint) for each in callbacks):
        # Under the name that "last" finds. A resumed run replaces the checkpoint that a signal left.
        every, fresh = cfg.get("save_every"), not cfg.get("ckpt_path")
        callbacks.append(ModelCheckpoint(filename="last", every_n_train_steps=every, enable_version_counter=fresh))
    if cfg.trainer.get("enable_progress_bar") and not any(isinstance(each, ProgressBar) for each in callbacks):
        callbacks.append(StepBar())
    options: dict[str, Any] = {"accelerator": _accelerator(cfg.trainer)}
    if cfg.trainer.get("precision") == "auto":
        has_bf16 = options["accelerator"] in ("cuda", "gpu") and torch.cuda.is_bf16_supported(False)
        options["precision"] = "bf16-mixed" if has_bf16 else "32-true"
    if cfg.trainer.get("max_steps") == -1 and "max_epochs" in cfg.trainer and cfg.trainer.max_epochs is None:
        options["max_epochs"] = 1
    strategy = instantiate(cfg.strategy, _convert_="all")
    if isinstance(strategy, OptimusStrategy):
        strategy._settings.used_afterwards = False  # an export reads the checkpoint
    logger = instantiate(cfg.logger, _convert_="all") if cfg.get("logger") else False
    return instantiate(cfg.trainer, **options, strategy=strategy, callbacks=callbacks, logger=logger, _convert_="all")


def join_ranks(cfg: DictConfig) -> Trainer:
    """A Trainer that agrees with its launcher, and writes to the same folder as the other ranks."""
    trainer = build_trainer(cfg)
    strategy = trainer.strategy
    if isinstance(strategy, ParallelStrategy):
        check_launch(strategy, strategy._settings.request.llm if isinstance(strategy, OptimusStrategy) else None)
    # A sweep's job has one saved config for all ranks, and outside a Hydra application there is no folder to agree on.
    single_run = HydraConfig.initialized() and HydraConfig.get().mode != RunMode.MULTIRUN
    return build_trainer(cfg) if single_run and rendezvous.join(trainer, cfg) else trainer


def _accelerator(trainer: DictConfig) -> str:
    """Resolve `auto`. Lightning's own choice fails on a machine with fewer GPUs than ranks, or with Apple's MPS."""
    if trainer.accelerator != "auto":
        return trainer.accelerator
    needed = max(trainer.devices, 1) if isinstance(trainer.devices, int) else 1
    return "cuda" if torch.cuda.device_count() >= needed else "cpu"


def check_config(cfg: DictConfig) -> None:
    check_keys("train", cfg, _KEYS)
    for key in _GROUPS[:4]:
        if not isinstance(cfg.get(key), DictConfig) or "_target_" not in cfg[key]:
            sys.exit(f"optimus train needs a {key} with a _target_. `optimus train --help` lists the options.")
    for key in ("strategy", "callbacks", "logger"):
        if key in cfg.trainer:
            sys.exit(f"optimus train does not read trainer.{key}. Set {key}=... instead.")
    if not isinstance(cfg.get("seed"), int) or not 0 <= cfg.seed < 2**32:
        sys.exit(f"seed must be an integer from 0 to {2**32 - 1}, not {cfg.get('seed')!r}.")
    if not isinstance(cfg.get("ckpt_path"), str | None):
        sys.exit(f"ckpt_path must be a path, last or null, not {cfg.ckpt_path!r}.")
    for key in ("save_every", "val_every"):
        if (every := cfg.get(key)) is not None and (type(every) is not int or every < 1):
            sys.exit(f"{key} must be a number of steps or null, not {every!r}.")
    if cfg.get("val_every") and {"val_check_interval", "check_val_every_n_epoch"} & set(cfg.trainer):
        sys.exit("val_every replaces the trainer's val_check_interval and check_val_every_n_epoch. Leave those out.")
    if not isinstance(best := cfg.get("keep_best", False), bool) or (
        best and not cfg.trainer.get("enable_checkpointing")
    ):
        sys.exit(f"keep_best takes true or false, and needs trainer.enable_checkpointing. It is {best!r}.")
    _check_export(cfg)


def _check_export(cfg: DictConfig) -> None:
    if (dtype := cfg.get("export_dtype")) is not None and (dtype not in DTYPES or not cfg.get("export")):
        sys.exit(f"export_dtype takes one of {', '.join(DTYPES)}, and needs an export. It is {dtype!r}.")
    if cfg.get("export") not in ("huggingface", "peft", None):
        sys.exit(f"export must be huggingface, peft or null, not {cfg.export!r}.")
    if cfg.get("export") == "peft" and cfg.model.get("tune", "lora") != "lora":
        sys.exit(f"export=peft needs adapters, which model.tune={cfg.model.tune} has not. Use export=huggingface.")


def _objective(cfg: DictConfig, trainer: Trainer, validation: Sequence[Mapping[str, float]]) -> str:
    """The name of the figure to return, checked before the training that it would waste."""
    names = ["step_seconds", "peak_bytes", *(name for metrics in validation for name in metrics)]
    for name, kind in {"bubble_ratio": BubbleRatio, "mfu": MFU}.items():
        if any(isinstance(callback, kind) for callback in trainer.callbacks):  # type: ignore[attr-defined]
            names.append(name)
    learns = _LOSS in names and any(map(changes_learning, swept_keys()))
    objective = cfg.get("objective") or (_LOSS if learns else "step_seconds")
    if objective not in names:
        raise OptimusError(f"objective={objective} is not measured in this run. Use one of {', '.join(names)}.")
    return objective


def _keep_earlier_metrics(trainer: Trainer) -> None:
    """Rename the metrics file of the run that this one resumes, which CSVLogger would delete."""
    for logger in trainer.loggers:
        if isinstance(logger, CSVLogger):
            _set_aside(Path(logger.log_dir, "metrics.csv"))


def _set_aside(path: Path) -> None:
    if path.exists():
        names = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(1))
        path.rename(next(name for name in names if not name.exists()))


def _overrides() -> list[str]:
    return [*typed_overrides(), *typed_overrides("hydra")]


def restore_command_line(command: str) -> None:
    """Make `sys.argv` a command that Lightning can rerun to start the other ranks.

    It needs the name that the dispatcher took off. Lightning appends overrides, and Hydra accepts only one unbroken
    run of them, so flags such as `--config-dir` go first.
    """
    given = _overrides()
    sys.argv[1:] = [command, *sorted(sys.argv[1:], key=lambda argument: argument in given)]


def _print_change(before: Sequence[Mapping[str, float]], after: Sequence[Mapping[str, float]]) -> None:
    for old, new in zip(before, after, strict=True):
        for name in sorted(old.keys() & new.keys()):
            style = ".1%" if name.endswith("accuracy") else ".4g"
            print(f"Held-out {name.removeprefix('val/')}: {old[name]:{style}} before, {new[name]:{style}} after")
