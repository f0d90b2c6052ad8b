"""Turns `optimus plan`'s config into a job: the model's shapes, the data's mix, the cluster and the costs."""

import os
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from hydra.utils import instantiate
from lightning.pytorch import LightningModule, Trainer, seed_everything
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from optimus_lightning import OptimusStrategy
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.shapes import checkpoints_layers, precision_of, shapes_of
from optimus_lightning.model.sizes import sizes_in
from optimus_lightning.model.spec import ModelSpec
from optimus_lightning.planner.cluster import Cluster
from optimus_lightning.planner.costs import GPU
from optimus_lightning.planner.fields import parse
from optimus_lightning.planner.job import Job, nominal_mix
from optimus_lightning.planner.mix import Mix
from optimus_lightning.planner.plan import check_count
from optimus_lightning.planner.profile import Precision, Profile
from optimus_lightning.planner.transformer import Transformer, shapes_from

_NODE = 8  # devices, where the config takes all that there are
_SAMPLES = 256  # that are read for the mix
_LARGEST = {"devices": 2**20, "batch": 2**16}


def option(cfg: DictConfig, key: str, kind: Any) -> Any:
    return parse(kind, _plain(cfg, key), key)


def _plain(cfg: DictConfig, key: str) -> Any:
    value = cfg.get(key)
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def build_job(cfg: DictConfig) -> tuple[Job, list[str]]:
    """The job, and a line for each thing that had to be assumed."""
    cluster, notes = _cluster(cfg), []
    mix = Mix.load(cfg.mix) if isinstance(cfg.mix, str) else option(cfg, "mix", Mix | None)
    recompute = option(cfg, "recompute", bool | None)
    precision, module, data = option(cfg, "precision", str | None), None, None
    layout = instantiate(cfg.strategy.get("layout"), _convert_="all")
    if cfg.shapes is not None:
        shapes = shapes_from(option(cfg, "shapes", Mapping[str, Transformer]))
    else:
        has_data = cfg.data.get("path", "") is not None and (mix is None or cfg.measure is not None)
        module, data = _module(cfg), _data(cfg) if has_data else None
        spec = ModelSpec(module, layout)
        if (setting := str(cfg.trainer.precision)) == "auto":
            setting = "32-true" if cluster.name.startswith("CPU") else "bf16-mixed"
        Precision.named(setting)
        shapes, precision = shapes_of(spec), precision or precision_of(spec, setting)
        recompute = checkpoints_layers(spec) if recompute is None else recompute
        if mix is None and data is not None:
            sizes = (size for batch in data.train_dataloader() for size in sizes_in(batch, spec))
            mix = Mix.of(islice(sizes, _SAMPLES))
    if mix is None:
        mix = nominal_mix(shapes, GPU.typical_tokens)
        notes.append(f"No mix= is given, so samples are taken to have {GPU.typical_tokens} tokens and 0 to 8 items.")
    per_node = min(_NODE, cluster.devices_per_node) if cfg.trainer.devices in ("auto", -1) else cfg.trainer.devices
    devices = _count(cfg, "devices", per_node, cfg.trainer.num_nodes)
    if cfg.devices is None and cfg.trainer.num_nodes > 1:
        cluster = replace(cluster, devices_per_node=per_node)
    if devices > cluster.devices_per_node and devices % cluster.devices_per_node:
        raise OptimusError(
            f"devices={devices} does not fill nodes of cluster.devices_per_node={cluster.devices_per_node}."
        )
    batch = _count(cfg, "batch", devices, cfg.data.get("batch_size", 1), cfg.trainer.accumulate_grad_batches)
    profile = _profile(cfg, precision) or Profile.analytic(cluster, precision or "bf16-true", shapes)
    counts: Any = {"batch": batch, "devices": devices}
    job = Job(shapes=shapes, mix=mix, cluster=cluster, profile=profile, recompute=bool(recompute), **counts)
    if cfg.measure is not None:
        from optimus_lightning.bench.profiling import measure, measure_stand_ins

        if not torch.cuda.is_available() and "OMP_NUM_THREADS" not in os.environ:
            os.environ["OMP_NUM_THREADS"] = "1"  # or Lightning gives a single rank all cores
            torch.set_num_threads(1)
        if module is None or data is None or any(parameter.is_meta for parameter in module.parameters()):
            job = replace(job, profile=measure_stand_ins(job))
        else:
            weight = instantiate({"weight": cfg.strategy.get("loss_weight")}, _convert_="all")["weight"]
            job = replace(job, profile=measure(job, module, data.train_dataloader(), layout, loss_weight=weight))
        job.profile.save(cfg.measure)
        notes.append(f"Wrote {cfg.measure}")
    return job, notes


def _cluster(cfg: DictConfig) -> Cluster:
    if (path := option(cfg, "cluster_file", str | None)) is None:
        return option(cfg, "cluster", Cluster)
    try:
        return parse(Cluster, OmegaConf.to_container(OmegaConf.load(Path(path).expanduser())), "cluster")
    except (OSError, ValueError, YAMLError, OmegaConfBaseException, RecursionError) as error:
        raise OptimusError(f"{path} cannot be read as a cluster: {error}") from error


def _profile(cfg: DictConfig, precision: str | None) -> Profile | None:
    if (path := option(cfg, "profile", str | None)) is None:
        return None
    if cfg.measure is not None:
        raise OptimusError("profile= reads a profile and measure= makes one. Give only one of them.")
    profile = Profile.load(path)
    if precision not in (None, profile.precision):
        raise OptimusError(f"{path} was measured in {profile.precision}. Plan with precision={profile.precision}.")
    return profile


def _count(cfg: DictConfig, key: str, *factors: Any) -> int:
    """The key's value, or else the product of what `optimus train` would use."""
    value = 1
    for factor in factors if cfg[key] is None else (cfg[key],):
        check_count(f"{key}=", factor)
        value *= factor
    if value > _LARGEST[key]:
        raise OptimusError(f"{key}={value} is more than the {_LARGEST[key]} that can be planned.")
    return value


def _module(cfg: DictConfig) -> LightningModule:
    """The config's module. Under ``weights=`` it builds its model on the meta device, so no weights are read."""
    seed_everything(cfg.seed, verbose=False)
    module, strategy = instantiate(cfg.model, _convert_="all"), OptimusStrategy(weights=_plain(cfg.strategy, "weights"))
    module.trainer = Trainer(strategy=strategy, accelerator="cpu", devices=1, logger=False)
    module.configure_model()
    return module


def _data(cfg: DictConfig) -> Any:
    sampled = {"bad_rows": "skip"} if "bad_rows" in cfg.data else {}  # or every row would be read first
    data = instantiate(cfg.data, **sampled, _convert_="all")
    data.prepare_data()
    data.setup("fit")
    return data
