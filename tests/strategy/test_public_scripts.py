"""The habits of five public scripts give the weights, the files and the logs that they give under DDP."""

import csv
import json
import os
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from optimus_lightning import OptimusStrategy, Plan
from optimus_lightning.errors import OptimusError

SCRIPTS = ("molecules", "recommender", "recurrent", "pages", "speech", "speech+adapters")


def read(path):
    """What a file holds that a user would read, or None."""
    assert path.is_file(), f"{path.name} is not a file"
    if path.suffix == ".ckpt":
        saved = torch.load(path, weights_only=False)
        moments = [optimizer["state"] for optimizer in saved.get("optimizer_states", ())]
        return {"weights": dict(saved["state_dict"]), "moments": moments, "step": saved["global_step"]}
    if path.suffix == ".csv":
        rows = csv.DictReader(path.read_text().splitlines())
        return [{name: float(value) for name, value in row.items() if value} for row in rows]
    if path.suffix == ".json" and "config" not in path.name:
        return list(json.dumps(json.loads(path.read_text())).encode())
    return {".pth": torch.load, ".safetensors": load_file}.get(path.suffix, lambda path: None)(path)


@cache
def outcome(script, way, root):
    name, *options = script.split("+")
    module, folder, before = import_module(f"support.public.{name}"), root / script / way, Path.cwd()
    strategy = {"ddp": module.DDP, "bare": "optimus", "pp=2": OptimusStrategy(llm=Plan(pp=2))}[way]
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    try:
        torch.manual_seed(0)
        trainer = module.main(strategy, **dict.fromkeys(options, True))
    finally:
        os.chdir(before)
    dist.barrier()
    files = {str(path.relative_to(folder)): read(path) for path in folder.rglob("*.*")}
    weights = dict(trainer.lightning_module.state_dict())
    return {"weights": weights, "metrics": dict(trainer.callback_metrics), "files": files}


def compare(script, way, root):
    expected = outcome(script, "ddp", root)
    torch.testing.assert_close(outcome(script, way, root), expected, rtol=2e-4, atol=2e-6)


def is_refused(script, way, root):
    with pytest.raises(OptimusError, match=r"Plan\(pp=1\)"):
        outcome(script, way, root)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("scripts")


@pytest.mark.parametrize("way", ["bare", "pp=2"])
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_public_script_runs_as_under_ddp(ranks, root, script, way):
    refused = (script, way) == ("speech+adapters", "pp=2")  # its train() unmerges the adapters of other stages
    ranks(2).run(is_refused if refused else compare, script=script, way=way, root=root)
