"""One rank raises, dies, stalls or is told to stop. Each test has ranks of its own, as a fault ends their group."""

import os
import re
import signal
import sys
import time
from datetime import timedelta
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch.distributed as dist
from commands import ROOT, python_path, run
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from support import toy
from support.ranks import Ranks
from support.toy import LAYOUT, Toy, collate
from support.training import assert_close, loader, make_trainer, one_process, windows
from torchdata.stateful_dataloader import StatefulDataLoader

from optimus_lightning import Plan
from optimus_lightning.distributed import watchdog

SAMPLES = toy.mixed_samples(48)


class Faulty(Toy):
    def __init__(self, rank, place, fault):
        super().__init__()
        self.plan = rank, place, fault

    def strike(self, place):
        rank, wanted, fault = self.plan
        if (dist.get_rank(), place, self.global_step) != (rank, wanted, 1):
            return
        self.plan = None, None, None
        if fault == "raise":
            raise KeyError("out of luck")
        if fault == "stall":
            time.sleep(600)
        os.kill(os.getpid(), fault)

    def decode(self, hidden):
        self.strike("step" if self.training else "")
        return super().decode(hidden)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.strike("data")
        return batch

    def on_train_batch_end(self, *args):
        self.strike("hook")

    def on_validation_batch_start(self, *args):
        self.strike("validation")

    def validation_step(self, batch, batch_idx):
        self.log("held_out", self.loss(self(batch), batch), sync_dist=True, batch_size=1)


def fit(rank, place, fault, timeout):
    watchdog._LAST_CHANCE = 3.0  # The stalled rank would only sleep through the rest.
    trainer = make_trainer(
        {"llm": Plan(pp=2), "layout": LAYOUT, "timeout": timedelta(seconds=timeout)}, val_check_interval=1
    )
    trainer.fit(Faulty(rank, place, fault), loader(SAMPLES, collate, 2), loader(SAMPLES[:8], collate, 2))


def endings(rank, place, fault, timeout=600):
    """Each rank's error, or None if its process ended without one. Without the watchdog, this would time out."""
    pool = Ranks(4, timeout=600)
    try:
        return pool.errors(fit, seconds=90, rank=rank, place=place, fault=fault, timeout=timeout)
    finally:
        pool.close()


@pytest.mark.parametrize(("rank", "place"), [(0, "data"), (3, "hook"), (1, "validation")])
def test_an_error_outside_the_step_reaches_all(rank, place):
    for other, error in enumerate(endings(rank, place, "raise")):
        assert "out of luck" in error and (other == rank or f"Rank {rank} failed: KeyError" in error), error


@pytest.mark.parametrize(("rank", "place"), [(3, "step"), (0, "hook")])
def test_a_dead_rank_ends_all(rank, place):
    errors = endings(rank, place, signal.SIGKILL)
    assert errors.pop(rank) is None
    assert all(f"Rank {rank} does not answer" in error for error in errors), errors


SCRIPT = """
import signal
import lightning.pytorch as pl
from optimus_lightning import OptimusStrategy, Plan
from test_faults import LAYOUT, SAMPLES, Faulty, collate, loader

class Doomed(Faulty):
    def train_dataloader(self):
        return loader(SAMPLES, collate, 2)

options = {"limit_val_batches": 0, "use_distributed_sampler": False, "logger": False, "enable_checkpointing": False}
strategy = OptimusStrategy(llm=Plan(pp=2), layout=LAYOUT)
trainer = pl.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_epochs=1, **options)
trainer.fit(Doomed(0, "step", signal.SIGKILL))
"""


def test_no_process_is_left_when_the_launching_rank_dies(tmp_path):
    """Rank 0 has the store, and is the parent that would end the others. The output ends with the last process."""
    (tmp_path / "script.py").write_text(SCRIPT)
    env = {"PYTHONPATH": python_path(ROOT / "tests", ROOT / "tests" / "distributed")}
    output = run(sys.executable, "script.py", cwd=tmp_path, env=env, status=-signal.SIGKILL)
    assert re.search(r"Rank 0\b.* does not answer", output), output


def test_a_stall_ends_at_the_timeout():
    errors = endings(1, "step", "stall", timeout=8)
    assert errors.pop(1) is None, "the stalled process is ended"
    waited = r"Rank 0 waited for rank 1 to finish \w+ (forward|backward) \(.*batch \d.*\)"
    assert re.search(waited, errors[0]), errors[0]
    assert all(re.search(r"Rank 1 is at .*test_faults\.py:\d+, in strike", error) for error in errors), errors


class Slurm(SLURMEnvironment):
    """Requeues as under SLURM, on ranks that the test started."""

    creates_processes_externally = True

    def __init__(self):
        pl.plugins.environments.ClusterEnvironment.__init__(self)
        self.auto_requeue, self.requeue_signal = True, signal.SIGUSR1

    def world_size(self):
        return dist.get_world_size()

    def global_rank(self):
        return dist.get_rank()

    local_rank = global_rank

    def node_rank(self):
        return 0

    def validate_settings(self, num_devices, num_nodes):
        pass


def stop_and_resume(folder, rank, number):
    def fit(module, **arguments):
        strategy = {"llm": Plan(pp=2), "layout": LAYOUT, "cluster_environment": Slurm() if requeue else None}
        options = {"enable_checkpointing": True, "accumulate_grad_batches": 2, "limit_val_batches": 0}
        trainer = make_trainer(strategy, default_root_dir=folder, **options)
        share = SAMPLES[dist.get_rank() :: dist.get_world_size()]
        trainer.fit(module, StatefulDataLoader(share, batch_size=1, collate_fn=collate), **arguments)
        return trainer

    requeue, handler, stopped = number == signal.SIGUSR1, signal.getsignal(number), Faulty(rank, "step", number)
    scontrol = mock.patch("lightning.pytorch.trainer.connectors.signal_connector.call", return_value=0)
    with pytest.raises(SIGTERMException), scontrol as call, mock.patch.dict(os.environ, SLURM_JOB_ID="7"):
        fit(stopped)
    assert stopped.global_step == 2 and signal.getsignal(number) == handler
    assert call.call_count == (requeue and dist.get_rank() == 0)

    trainer = fit(Toy(), ckpt_path="hpc" if requeue else "last")
    assert trainer.ckpt_path and trainer.global_step == 6
    expected = one_process(Toy(), map(collate, windows(SAMPLES, 1, 2))).module.state_dict()
    for name, value in trainer.strategy.full_state_dict().items():
        assert_close(value, expected[name], 2e-4, name)


@pytest.mark.parametrize(("rank", "number"), [(0, signal.SIGTERM), (3, signal.SIGTERM), (1, signal.SIGUSR1)])
def test_a_signal_in_mid_step_saves_at_the_step_boundary(ranks, rank, number, tmp_path):
    ranks(4).run(stop_and_resume, folder=tmp_path, rank=rank, number=number)
