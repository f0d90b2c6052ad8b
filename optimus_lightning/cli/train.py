"""`optimus train`: validate, fit and validate again, with everything built from `conf/train.yaml`."""

import os
import sys
from collections.abc import Mapping, Sequence

import hydra
import torch
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from hydra.utils import instantiate
from lightning.pytorch import Trainer, seed_everything
from omegaconf import DictConfig

from optimus_lightning.cli import CONF_DIR
from optimus_lightning.plan.errors import OptimusError

_KEYS = ("seed", "ckpt_path", "model", "data", "strategy", "trainer", "callbacks", "logger")


@hydra.main(config_path=CONF_DIR, config_name="train", version_base="1.3")
def main(cfg: DictConfig) -> None:
    _check(cfg)
    _restore_command_line()
    try:
        _train(cfg)
    except OptimusError as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        sys.exit(f"optimus train: {error}\nSet HYDRA_FULL_ERROR=1 for a stack trace.")


def _train(cfg: DictConfig) -> None:
    seed_everything(cfg.seed, workers=True, verbose=False)
    trainer = build_trainer(cfg)
    data = instantiate(cfg.data, _convert_="all")
    model = instantiate(cfg.model, _convert_="all")

    before = trainer.validate(model, datamodule=data, verbose=False)
    trainer.fit(model, datamodule=data, ckpt_path=cfg.get("ckpt_path"))
    after = trainer.validate(model, datamodule=data, verbose=False)

    if trainer.is_global_zero:
        _print_change(before, after)
        print(f"Output folder: {HydraConfig.get().runtime.output_dir}")


def build_trainer(cfg: DictConfig) -> Trainer:
    callbacks = instantiate(cfg.callbacks, _convert_="all") if cfg.get("callbacks") else {}
    return instantiate(
        cfg.trainer,
        accelerator=_accelerator(cfg.trainer),
        strategy=instantiate(cfg.strategy, _convert_="all"),
        callbacks=list(callbacks.values()),
        logger=instantiate(cfg.logger, _convert_="all") if cfg.get("logger") else False,
        _convert_="all",
    )


def _accelerator(trainer: DictConfig) -> str:
    """Resolve `auto`. Lightning's own choice fails on a machine with fewer GPUs than ranks, or with Apple's MPS."""
    if trainer.accelerator != "auto":
        return trainer.accelerator
    needed = max(trainer.devices, 1) if isinstance(trainer.devices, int) else 1
    return "cuda" if torch.cuda.device_count() >= needed else "cpu"


def _check(cfg: DictConfig) -> None:
    if HydraConfig.get().mode == RunMode.MULTIRUN:
        sys.exit(
            "optimus train does not support --multirun: every rank that Lightning starts would rerun the whole sweep. "
            "Run one command for each setting."
        )
    for key in cfg:
        if key not in _KEYS:
            sys.exit(f"optimus train has no key {key!r}. Keys begin with one of: {', '.join(_KEYS)}.")
    for key in ("model", "data", "strategy", "trainer"):
        if not isinstance(cfg.get(key), DictConfig) or "_target_" not in cfg[key]:
            sys.exit(f"optimus train needs a {key} with a _target_. `optimus train --help` lists the options.")
    for key in ("strategy", "callbacks", "logger"):
        if key in cfg.trainer:
            sys.exit(f"optimus train does not read trainer.{key}. Set {key}=... instead.")
    if not isinstance(cfg.get("seed"), int) or not 0 <= cfg.seed < 2**32:
        sys.exit(f"seed must be an integer from 0 to {2**32 - 1}, not {cfg.get('seed')!r}.")
    if not isinstance(cfg.get("ckpt_path"), str | None):
        sys.exit(f"ckpt_path must be a path, last or null, not {cfg.ckpt_path!r}.")


def _restore_command_line() -> None:
    """Make `sys.argv` a command that Lightning can rerun to start the other ranks.

    It needs the name that the dispatcher took off. Lightning appends overrides, and Hydra accepts only one unbroken
    run of them, so flags such as `--config-dir` go first.
    """
    overrides = HydraConfig.get().overrides
    given = {*overrides.task, *overrides.hydra}
    sys.argv[1:] = ["train", *sorted(sys.argv[1:], key=lambda argument: argument in given)]


def _print_change(before: Sequence[Mapping[str, float]], after: Sequence[Mapping[str, float]]) -> None:
    for old, new in zip(before, after, strict=True):
        for name in sorted(old.keys() & new.keys()):
            style = ".1%" if name.endswith("accuracy") else ".4g"
            print(f"Held-out {name.removeprefix('val/')}: {old[name]:{style}} before, {new[name]:{style}} after")
