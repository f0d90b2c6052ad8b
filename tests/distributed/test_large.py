"""What matters only for large models and clusters, on small ones: traffic, memory, and the hosts' connections."""

import gc
import os
import socket
import threading
import time
import weakref
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from support import toy
from support.training import assert_same_weights, loader, make_trainer, staying_cut
from torch.utils.data import DataLoader

from optimus_lightning import Plan
from optimus_lightning.distributed import collectives, groups, lending, network
from optimus_lightning.distributed.consensus import combine
from optimus_lightning.distributed.transport import Transport
from optimus_lightning.distributed.weights import ModelWeights, checksum
from optimus_lightning.errors import OptimusError
from optimus_lightning.runtime import setup
from optimus_lightning.strategy.logs import Entry
from optimus_lightning.strategy.lookahead import keep_window_ready

SAMPLES = toy.mixed_samples(8)


class Validated(toy.Toy):
    def validation_step(self, batch, batch_idx):
        self.log("held_out", self.loss(self(batch), batch), batch_size=1)


def moved(plan):
    """The weights that travel in each run's set-up. The ranks' models differ in one at first."""
    module, data, counts = Validated(depth=2), loader(SAMPLES, toy.collate, 2), []
    module.layers[1].out.bias.data += dist.get_rank()
    trainer = staying_cut(make_trainer({"llm": plan, "layout": toy.LAYOUT, "evaluation": "pipelined"}))
    for run in (trainer.validate, trainer.fit, trainer.validate):
        with mock.patch.object(ModelWeights, "_fetch", autospec=True, side_effect=ModelWeights._fetch) as fetch:
            run(module, data)
        counts.append(fetch.call_count)
    return counts


@pytest.mark.parametrize("plan", [Plan(pp=2), Plan(tp=2)], ids=str)
def test_only_weights_that_differ_are_sent(ranks, plan):
    assert ranks(2).run(moved, plan=plan) == [[1, 0, 0]] * 2


def test_a_checksum_sees_signs_and_order():
    values = torch.randn(7, 6, dtype=torch.float64)
    others = (values, -values, values.flip(0), values.T, values.bfloat16()[1:], values.bfloat16()[1:].neg())
    assert len({tuple(checksum(tensor).tolist()) for tensor in others}) == len(others)


def saved(plan, asynchronous):
    """The bytes that the main thread sends from host to host in a save."""
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins import AsyncCheckpointIO

    arguments = {"llm": plan, "layout": toy.LAYOUT, "sharded_checkpoints": not asynchronous}
    saver, sent = ModelCheckpoint(f"saved-{asynchronous}", save_last=True, save_top_k=0), []
    options = {"callbacks": [saver], "enable_checkpointing": True, "plugins": [AsyncCheckpointIO()] * asynchronous}
    trainer, send = staying_cut(make_trainer(arguments, **options)), groups._COLLECTIVES["send"]

    def spy(group, tensors, peer, tag):
        sent.extend(t.nbytes for t in tensors if tag == 7 and threading.current_thread() is threading.main_thread())
        return send(group, tensors, peer, tag)

    with mock.patch.dict(groups._COLLECTIVES, send=spy), mock.patch.object(dist.ProcessGroup, "send", spy):
        trainer.fit(toy.Toy(depth=2), loader(SAMPLES, toy.collate, 1), ckpt_path=None)
    data, ends = loader(SAMPLES, toy.collate, 1), []
    for plan_after in (plan, Plan(pp=2)):
        ends.append(make_trainer(arguments | {"llm": plan_after}, max_epochs=2))
        ends[-1].fit(module := toy.Toy(depth=2), data, ckpt_path=f"saved-{asynchronous}/last.ckpt")
    assert_same_weights(ends[0], module)
    return sum(sent)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_save_sends_no_tensor_on_the_main_thread(ranks, asynchronous):
    assert ranks(4).run(saved, plan=Plan(tp=2, dp=2), asynchronous=asynchronous) == [0] * 4


def short_of_memory():
    data = loader(SAMPLES, toy.collate, 2)
    with mock.patch.object(lending, "spare_bytes", lambda device: 1e12 * dist.get_rank()):
        with pytest.raises(OptimusError, match="evaluation='pipelined'"):
            make_trainer({"layout": toy.LAYOUT, "evaluation": "gathered"}).validate(Validated(depth=2), data)
        with mock.patch.object(lending, "Loan", side_effect=AssertionError):
            return staying_cut(make_trainer({"layout": toy.LAYOUT})).validate(Validated(depth=2), data)[0]["held_out"]


def test_a_model_is_gathered_for_evaluation_only_if_it_fits(ranks):
    assert min(ranks(2).run(short_of_memory)) > 0


def planned(text, rows):
    samples, state = [toy.sample(n, text=text) for n in range(2 * rows)], torch.get_rng_state()
    trainer, module = make_trainer({"llm": "auto", "layout": toy.ENDS_IN_STEP}, limit_train_batches=0), toy.Toy()
    torch.set_rng_state(state)
    with mock.patch.object(setup, "_device_memory", lambda *_: 1.2e6):
        trainer.fit(module, loader(samples, toy.collate, rows))
    return trainer.strategy._engine.groups.grid.pp


def test_set_up_plans_for_the_datas_own_lengths(ranks):
    assert [ranks(2).run(planned, text=20, rows=rows)[0] for rows in (1, 16)] == [1, 2]


def out_of_memory():
    module, kept = toy.Toy(depth=2), []

    def forward(hidden):
        kept.append(weakref.ref(activation := hidden * 2))
        if torch.is_grad_enabled() and len(activation):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return hidden

    module.layers[1].dropout.forward = forward
    with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory.*memory_limit=") as caught:
        make_trainer({"llm": Plan(pp=2), "layout": toy.LAYOUT}).fit(module, loader(SAMPLES, toy.collate, 1))
    gc.collect()
    assert caught.value and not any(reference() is not None for reference in kept)


def test_running_out_of_memory_raises_torchs_error_everywhere_and_frees_activations(ranks):
    ranks(2).run(out_of_memory)


def test_the_transport_passes_a_devices_error_on():
    for error in (torch.OutOfMemoryError("full"), torch.AcceleratorError("device-side assert")):
        with pytest.raises(type(error)) as caught, Transport.awaiting(None, 0, str):
            raise error
        assert caught.value is error


def test_a_logged_batch_size_travels_from_the_host():
    with mock.patch.object(torch.Tensor, "cpu", lambda tensor: "on the host"):
        entry = Entry("loss", 1.0, {"batch_size": torch.tensor(3)}).for_others()
    assert entry.options == {"batch_size": "on the host"}


def test_a_loaders_workers_keep_a_window_ready():
    keep_window_ready(data := DataLoader(SAMPLES, num_workers=2), 16)
    assert data.prefetch_factor == 8


def test_a_slurm_job_asks_for_its_signal():
    assert "\n#SBATCH --signal=SIGUSR1@" in (Path(__file__).parents[2] / "recipes" / "train.sbatch").read_text()


def interfaces():
    """The master's name stands for the loopback on its own node. No packet goes to the other address."""
    address = ("127.0.0.1", "192.0.2.1")[dist.get_rank()]
    with mock.patch.dict(os.environ, MASTER_ADDR=address), mock.patch.object(network, "interface_towards", str):
        return network.find_interface()


def test_the_hosts_use_the_interface_that_reaches_the_master(ranks):
    assert ranks(2).run(interfaces) == ["192.0.2.1"] * 2
    name = network.interface_towards("127.0.0.1")
    assert any(one.family == socket.AF_INET and one.address == "127.0.0.1" for one in psutil.net_if_addrs()[name])
    with mock.patch.dict(os.environ):
        os.environ.pop("GLOO_SOCKET_IFNAME", None)
        with network.gloo_settings(name, 2):
            assert os.environ["GLOO_SOCKET_IFNAME"] == name
        assert "GLOO_SOCKET_IFNAME" not in os.environ


def connections():
    count = lambda: sum(one.status == "ESTABLISHED" for one in psutil.Process().net_connections("tcp"))  # noqa: E731
    before = count()
    with mock.patch.object(network, "_FULL_MESH", 2):
        group = groups.group_of((0, 1, 2, 3), "gloo", timedelta(seconds=30), "a large world")
    assert combine(1, sum, group) == 4
    return count() - before


def test_a_large_group_connects_only_the_ranks_that_talk(ranks):
    assert ranks(4).run(connections) == [2, 1, 2, 1]


def test_aborts_are_one_call_to_nccl_and_cannot_hang():
    calls, release = [], threading.Event()
    backend = SimpleNamespace(_group_start=lambda: calls.append("start"), _group_end=lambda: calls.append("end"))
    stuck = mock.Mock(spec=dist.ProcessGroup, abort=lambda: (calls.append("abort"), release.wait()))
    stuck._get_backend = lambda device: backend
    with (
        mock.patch.multiple(groups, _made={1: stuck, 2: stuck}, _SEVERING=0.05),
        mock.patch.object(collectives, "is_gloo", lambda group: False),
    ):
        assert not groups.sever_all()
        release.set()
        while "end" not in calls:
            time.sleep(0.01)
    assert calls == ["start", "abort", "abort", "end"]
    assert not dist.is_nccl_available() or {"_group_start", "_group_end"} <= set(dir(dist.ProcessGroupNCCL))
    assert groups.timeout_for("nccl", minute := timedelta(minutes=1)) > groups.timeout_for("gloo", minute)
