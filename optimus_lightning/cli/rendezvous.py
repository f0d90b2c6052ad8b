"""Gives separately launched ranks one output folder, and checks that they have one config.

Under torchrun, srun or Kubeflow, and on each further node, every process runs Hydra for itself and reads its own clock.
"""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import environments
from omegaconf import DictConfig, OmegaConf, read_write

from optimus_lightning import internals
from optimus_lightning.cli.job import slurm_tasks
from optimus_lightning.errors import OptimusError

_VARIABLE = "_OPTIMUS_RUN"  # what was agreed, for the ranks that Lightning starts from this process
_LAUNCHERS = (
    environments.LightningEnvironment,
    environments.TorchElasticEnvironment,
    environments.SLURMEnvironment,
    environments.KubeflowEnvironment,
)

# The process group later shares this server and its port, so it has to stay up.
_stores: list[dist.TCPStore] = []


class FirstRankSaves(Callback):
    """Keeps the other ranks from writing `.hydra/`, which leaves their own folders empty."""

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        names = ("RANK", "NODE_RANK", "LOCAL_RANK", *(["SLURM_PROCID"] if slurm_tasks() > 1 else []))
        if any(os.environ.get(name, "0") != "0" for name in names):
            config.hydra.output_subdir = None


def join(trainer: Trainer, cfg: DictConfig) -> bool:
    """Take rank 0's output folder and `${now:...}`. Says whether they changed, which makes `trainer` out of date."""
    OmegaConf.to_container(cfg, resolve=True)  # fills the cache of ${now:...}
    now = [[list(arguments), value] for arguments, value in OmegaConf.get_cache(cfg)["now"].items()]
    own = json.dumps({"folder": HydraConfig.get().runtime.output_dir, "now": now})
    inherited = os.environ.get(_VARIABLE) if trainer.local_rank else None
    agreed = os.environ[_VARIABLE] = inherited or _meet(trainer, cfg, own)
    if agreed == own:
        return False
    _adopt(cfg, **json.loads(agreed))
    return True


def _meet(trainer: Trainer, cfg: DictConfig, own: str) -> str:
    environment = getattr(trainer.strategy, "cluster_environment", None)
    if not isinstance(environment, _LAUNCHERS) or internals.start_method.get(trainer.strategy, "popen") != "popen":
        return own
    external = environment.creates_processes_externally
    kind, index, count = "node", trainer.node_rank, trainer.num_nodes
    if external:
        kind, index, count = "rank", trainer.global_rank, trainer.world_size
    if count == 1:
        return own
    address, port = environment.main_address, environment.main_port
    timeout = internals.timeout.get(trainer.strategy) or timedelta(minutes=30)
    serves = index == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    settings, awaited = dict(_leaves(OmegaConf.to_container(cfg))), 0
    try:
        libuv = os.environ.get("USE_LIBUV", "1") == "1"
        _stores.append(dist.TCPStore(address, port, None, serves, timeout, multi_tenant=True, use_libuv=libuv))
        store = dist.PrefixStore("optimus_train", _stores[-1])
        if index == 0:
            store.compare_set("run", "", own)  # After a restart by torchrun, the first attempt's folder stays.
            store.set("settings", json.dumps(settings))
            verdict = b""
            for awaited in range(1, count):
                found = store.get(f"difference/{awaited}")
                verdict = verdict or found
            store.set("verdict", verdict.decode())
            if verdict:  # The server ends with this process, so the others must have read it.
                store.wait([f"told/{other}" for other in range(1, count)])
        else:
            store.set(f"difference/{index}", _difference(json.loads(store.get("settings")), settings, kind, index))
            verdict = store.get("verdict")
            if verdict:
                store.set(f"told/{index}", "")
        if verdict:
            raise OptimusError(verdict.decode())
        return store.get("run").decode()
    except dist.DistError as error:
        raise OptimusError(
            f"{kind.capitalize()} {index} of {count} could not meet {kind} {awaited} at {address}:{port} (timeout "
            f"{timeout}). Check that every {kind} runs, with the same MASTER_ADDR and MASTER_PORT. {error}"
        ) from error


def _leaves(node: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(node, dict) and node:
        for key, value in node.items():
            yield from _leaves(value, f"{prefix}{key}.")
    else:
        yield prefix[:-1], repr(node)


def _difference(first: dict[str, str], own: dict[str, str], kind: str, index: int) -> str:
    for key in first | own:
        if first.get(key) != own.get(key):
            values = f"{first.get(key, 'not set')} on {kind} 0 and {own.get(key, 'not set')} on {kind} {index}"
            return f"{key} is {values}. Start all of them with the same config and overrides."
    return ""


def _adopt(cfg: DictConfig, folder: str, now: list[tuple[list[str], str]]) -> None:
    OmegaConf.get_cache(cfg)["now"].update({tuple(arguments): value for arguments, value in now})
    hydra: Any = HydraConfig.get()
    unused = Path(hydra.runtime.output_dir)
    with read_write(hydra):
        hydra.run.dir = hydra.runtime.output_dir = folder
    Path(folder).mkdir(parents=True, exist_ok=True)
    if hydra.job.chdir:
        os.chdir(folder)
    if unused != Path(folder):
        with suppress(OSError):  # It holds something, or another rank has removed it.
            unused.rmdir()
