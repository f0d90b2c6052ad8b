"""Two "nodes" are two launches on this machine, with the variables that a scheduler would set."""

import csv
import os
import socket
import sys
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
from commands import LAUNCH_VARIABLES, OPTIMUS, python_path, run_together
from lightning.pytorch.plugins.environments import KubeflowEnvironment
from lightning.pytorch.utilities import rank_zero_only
from support.toy import LAYOUT, Toy, collate, mixed_samples
from support.training import assert_close, one_process

from optimus_lightning import OptimusStrategy, Plan
from optimus_lightning.cli import main
from optimus_lightning.errors import OptimusError
from optimus_lightning.zoo import TinyLlava

TESTS = Path(__file__).parents[1]
RECIPES = TESTS.parent / "recipes"


@pytest.fixture
def meeting(tmp_path):
    """The variables that all launches of a job share."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": python_path(tmp_path, TESTS),
        "PATH": os.pathsep.join([str(tmp_path / "bin"), str(OPTIMUS.parent), os.environ["PATH"]]),
    }


def slurm(rank=0, nodes=1, tasks=2):
    names = ("JOB_ID", "JOB_NAME", "NODELIST", "NNODES", "NTASKS_PER_NODE", "NTASKS", "PROCID", "NODEID", "LOCALID")
    values = (7, "test", "127.0.0.1", nodes, tasks, nodes * tasks, rank, *divmod(rank, tasks))
    return {f"SLURM_{name}": value for name, value in zip(names, values, strict=True)} | {"SLURM_STEP_ID": 0}


def without(variables, name):
    return {key: value for key, value in variables.items() if key != name}


def fake_srun(folder):
    """It runs one task, as the test starts the batch script once for each."""
    (folder / "bin").mkdir()
    (folder / "bin" / "srun").write_text('#!/bin/sh\nwhile [ "${1#--}" != "$1" ]; do shift; done\nexec "$@"\n')
    (folder / "bin" / "srun").chmod(0o755)


SCRIPT = """
import sys, torch
import lightning.pytorch as pl
from lightning.pytorch.plugins.environments import KubeflowEnvironment
from optimus_lightning import OptimusStrategy, Plan
from support.toy import LAYOUT, Toy, collate, mixed_samples

class Module(Toy):
    def train_dataloader(self):
        return torch.utils.data.DataLoader(mixed_samples(12)[self.global_rank :: 2], 2, collate_fn=collate)

launcher, nodes = sys.argv[1], int(sys.argv[2])
trainer = pl.Trainer(
    strategy=OptimusStrategy(llm=Plan(pp=2), layout=LAYOUT),
    plugins=[KubeflowEnvironment()] if launcher == "Kubeflow" else [],
    accelerator="cpu", devices=2 // nodes, num_nodes=nodes, max_epochs=1, use_distributed_sampler=False,
    logger=False, enable_checkpointing=False,
)
trainer.fit(Module())
assert type(trainer.strategy.cluster_environment).__name__ == launcher + "Environment"
if state := trainer.strategy.full_state_dict():
    torch.save(state, "weights.pt")
"""


@pytest.mark.parametrize(("launcher", "nodes"), [("Lightning", 2), ("Kubeflow", 2), ("SLURM", 1), ("TorchElastic", 1)])
def test_a_plain_script_trains_as_one_process_does(tmp_path, meeting, launcher, nodes):
    (tmp_path / "script.py").write_text(SCRIPT)
    address = ("--master-addr=127.0.0.1", f"--master-port={meeting['MASTER_PORT']}")
    torchrun = (OPTIMUS.with_name("torchrun"), "--nproc-per-node=2", *address) if launcher == "TorchElastic" else ()
    command = (sys.executable, *torchrun, "script.py", launcher, nodes)
    variables = {
        "Lightning": [{"NODE_RANK": node} for node in range(2)],
        "Kubeflow": [{"RANK": rank, "WORLD_SIZE": 2} for rank in range(2)],
        "SLURM": [slurm(rank) for rank in range(2)],
        "TorchElastic": [{}],
    }[launcher]
    run_together([(command, meeting | each) for each in variables], cwd=tmp_path, forks=2 if torchrun else 0)

    samples, weights = mixed_samples(12), torch.load(tmp_path / "weights.pt")
    expected = one_process(Toy(), [collate(samples[start : start + 4]) for start in (0, 4, 8)]).module.state_dict()
    assert weights.keys() == expected.keys()
    for name, value in expected.items():
        assert_close(weights[name], value, 2e-4, name)


PROBE = """
import torch
from lightning.pytorch import Callback

class Probe(Callback):
    def __init__(self, stamp):
        self.report = {"stamp": stamp}

    def on_train_batch_start(self, trainer, module, batch, index):
        self.report["batch"] = dict(batch)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.report |= {"norm": float(trainer.strategy.grad_norm()), "weights": trainer.strategy.full_state_dict()}
        torch.save(self.report, f"{trainer.default_root_dir}/rank{trainer.global_rank}.pt")
"""
OVERRIDES = (
    *("trainer.max_steps=1", "trainer.accelerator=cpu", "trainer.log_every_n_steps=1", "data.val_questions=4"),
    *("strategy.llm.pp=2", "+callbacks.probe._target_=probe.Probe", "+callbacks.probe.stamp=${now:%H-%f}"),
)


# The plain script above meets these launchers in every run.
SLOW = [pytest.param(launcher, 2, marks=pytest.mark.slow) for launcher in ("torchrun", "slurm", "kubeflow")]


@pytest.mark.parametrize(("launcher", "world"), [("lightning", 4), *SLOW])
def test_optimus_train_on_two_nodes_has_one_folder_and_one_gradient(tmp_path, meeting, launcher, world):
    (tmp_path / "probe.py").write_text(PROBE)
    fake_srun(tmp_path)
    launches = []
    for node in range(2):
        command, variables = {
            "lightning": ((OPTIMUS, "train", "trainer.num_nodes=2"), {"NODE_RANK": node}),
            "torchrun": (("sh", RECIPES / "torchrun.sh"), {"NODE_RANK": node, "NODES": 2, "DEVICES": 1}),
            "slurm": (("bash", RECIPES / "train.sbatch"), slurm(node, nodes=2, tasks=1)),
            "kubeflow": ((OPTIMUS, "train", "trainer=kubeflow"), {"RANK": node, "WORLD_SIZE": 2}),
        }[launcher]
        clock = {"TZ": f"UTC+{node}"}  # so that each node would name another folder
        launches.append(((*command, *OVERRIDES), meeting | variables | clock))
    outputs = run_together(launches, cwd=tmp_path, timeout=250)

    (folder,) = tmp_path.glob("outputs/slurm-7" if launcher == "slurm" else "outputs/*/*")
    assert [output.count(f"Output folder: {folder}") for output in outputs] == [1, 0]
    assert (folder / ".hydra" / "config.yaml").exists() and (folder / "logs" / "checkpoints" / "last.ckpt").exists()
    reports = [torch.load(folder / f"rank{rank}.pt", weights_only=False) for rank in range(world)]
    assert len({report["stamp"] for report in reports}) == 1
    assert len({str(report["batch"]["labels"].tolist()) for report in reports}) == world

    module = TinyLlava()
    module.load_state_dict(reports[0]["weights"])
    tokens = [(report["batch"]["labels"][:, 1:] != -100).sum() for report in reports]
    losses = [module.model(**report["batch"]).loss for report in reports]
    loss = sum(count * loss for count, loss in zip(tokens, losses, strict=True))
    (loss / sum(tokens)).backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in module.parameters() if p.grad is not None])
    assert [report["norm"] for report in reports] == pytest.approx([float(norm)] * world, rel=1e-4)
    with (folder / "logs" / "metrics.csv").open() as file:
        logged = [float(row["train/loss"]) for row in csv.DictReader(file) if row["train/loss"]]
    assert logged == pytest.approx([sum(losses).item() / world], rel=1e-4)


def test_nodes_with_different_configs_both_stop(tmp_path, meeting):
    launches = [
        ((OPTIMUS, "train", "trainer.num_nodes=2", f"seed={node}"), meeting | {"NODE_RANK": node}) for node in range(2)
    ]
    for output in run_together(launches, cwd=tmp_path, status=1):
        assert "seed is 0 on node 0 and 1 on node 1" in output


@pytest.fixture
def launched(tmp_path, meeting, monkeypatch):
    """Sets a launcher's variables in this process, where no mistake may get as far as waiting for another."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(rank_zero_only, "rank", 0)
    monkeypatch.setattr(sys, "gettrace", lambda: None)  # Hydra takes a coverage tool for a debugger.
    for name in ("init_process_group", "TCPStore"):
        monkeypatch.setattr(torch.distributed, name, lambda *_, **__: pytest.fail("it waits for other ranks"))
    fake_srun(tmp_path)
    with mock.patch.dict(os.environ):
        for name in ("HYDRA_FULL_ERROR", *LAUNCH_VARIABLES):
            os.environ.pop(name, None)
        yield lambda variables: os.environ.update({name: str(value) for name, value in (meeting | variables).items()})


TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "RANK": 1, "LOCAL_RANK": 1, "WORLD_SIZE": 4}
MISTAKES = [
    (slurm(1, tasks=4), 2, 1, None, "devices=2.*ntasks-per-node=4"),
    (slurm(1, nodes=3), 2, 2, None, "num_nodes=2.*nodes=3"),
    (without(slurm(tasks=1), "SLURM_NTASKS_PER_NODE"), 2, 1, None, "ntasks=1.*devices=2"),
    (slurm(nodes=2) | {"SLURM_NTASKS": 3}, 2, 2, None, "ntasks=3.*need 4 tasks"),
    (without(slurm(), "SLURM_STEP_ID"), 2, 1, None, "2 tasks, but only 1 process.*srun"),
    (slurm(1, nodes=2), 2, 2, 3, r"Plan\(pp=3\) does not fit 4 devices"),
    (TORCHRUN, 2, 1, None, r"devices=2.*world size \(4\)"),
    (TORCHRUN, 4, 1, 8, r"Plan\(pp=8\) does not fit 4 devices"),
    ({"NODE_RANK": 1}, 1, 2, 3, r"Plan\(pp=3\) does not fit 2 devices"),
    ({"NODE_RANK": 2}, 1, 2, None, "NODE_RANK=2.*num_nodes=2"),
    ({"RANK": 1, "WORLD_SIZE": 2}, 1, 2, None, "RANK=1.*KubeflowEnvironment"),
    ({"RANK": 1, "WORLD_SIZE": 3, "KUBEFLOW": 1}, 1, 2, None, "WORLD_SIZE=3.*num_nodes=2"),
    ({"RANK": 1, "WORLD_SIZE": 2, "KUBEFLOW": 1}, 2, 1, None, "WORLD_SIZE=2.*devices=2"),
]


@pytest.mark.parametrize(("variables", "devices", "nodes", "pp", "message"), MISTAKES)
def test_a_script_that_disagrees_with_its_launcher_fails_at_once(launched, variables, devices, nodes, pp, message):
    launched(variables)
    trainer = pl.Trainer(
        strategy=OptimusStrategy(llm=Plan(pp=pp), layout=LAYOUT),
        plugins=[KubeflowEnvironment()] if "KUBEFLOW" in variables else [],
        accelerator="cpu",
        devices=devices,
        num_nodes=nodes,
        logger=False,
    )
    with pytest.raises((OptimusError, ValueError), match=message):  # Lightning makes some of these checks first.
        trainer.fit(Toy(), torch.utils.data.DataLoader(mixed_samples(4), collate_fn=collate))


@pytest.mark.parametrize(("variables", "devices", "nodes", "pp", "message"), MISTAKES)
def test_so_does_optimus_train(launched, monkeypatch, variables, devices, nodes, pp, message):
    launched(variables)
    overrides = [f"trainer.devices={devices}", f"trainer.num_nodes={nodes}", f"strategy.llm.pp={pp or 'null'}"]
    group = ["trainer=kubeflow"] if "KUBEFLOW" in variables else []
    monkeypatch.setattr(sys, "argv", ["optimus", "train", "trainer.accelerator=cpu", *group, *overrides])
    with pytest.raises(SystemExit, match=message):
        main()


@pytest.mark.parametrize("variables", [TORCHRUN, slurm(tasks=4)])
def test_a_sweep_is_not_run_by_every_rank(launched, monkeypatch, variables):
    launched(variables)
    monkeypatch.setattr(sys, "argv", ["optimus", "train", "-m", "seed=0,1"])
    with pytest.raises(SystemExit, match="started on 4 ranks"):
        main()
