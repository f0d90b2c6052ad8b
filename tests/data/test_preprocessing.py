"""Batches from producers, on this machine's loopback interface."""

import json
import multiprocessing
import os
import re
import signal
import socket
import time
from contextlib import ExitStack, contextmanager, suppress
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from commands import OPTIMUS, started
from omegaconf import OmegaConf
from support import chats
from support.training import make_trainer

from optimus_lightning import Plan
from optimus_lightning.cli import CONF_DIR
from optimus_lightning.data import wire
from optimus_lightning.data.batches import Batches, Made, Order
from optimus_lightning.data.producer import Producer
from optimus_lightning.data.sources import digest
from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.mix import Size
from optimus_lightning.zoo import FineTune

pytestmark = pytest.mark.timeout(100)

FAMILY = "qwen2_5_vl"
ROWS = chats.mixed_rows(FAMILY, 23)


def data(rows=ROWS, **options):
    return chats.data(chats.folder(), FAMILY, rows, **{"batch_size": 2} | options)


def _serve(module, address, pipe):
    os.setsid()
    producer = Producer(module._train, module._identity, address, workers=2)
    pipe.send(producer.address)
    with suppress(OptimusError):
        producer.serve()


@contextmanager
def producer(module, address="127.0.0.1:0"):
    """Its address and its process."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(module, address, theirs))
    process.start()
    try:
        assert ours.poll(30)
        yield ours.recv(), psutil.Process(process.pid)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


def nothing_local():
    return mock.patch.object(Batches, "__getitem__", side_effect=AssertionError("made by the trainer"))


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def train_from(home, path, address):
    def fit(**options):
        module = chats.data(home, FAMILY, path, batch_size=2, packing=True, max_length=150, **options)
        batches, tuned = [], FineTune(home / FAMILY, tune="projector")
        tuned.on_train_batch_start = lambda batch, index: batches.append(batch)
        make_trainer({"llm": Plan(pp=2)}, accumulate_grad_batches=2, max_epochs=2).fit(tuned, datamodule=module)
        return batches

    local = fit()
    with nothing_local():
        chats.assert_same_batches(fit(producers=address), local)
    with pytest.raises(OptimusError, match="has seed=0, but this trainer has seed=1"):
        fit(producers=address, seed=1)
    return len(local)


def test_the_command_feeds_two_ranks_the_batches_that_they_would_make(ranks, tmp_path):
    home, path = chats.folder(), chats.write_rows(tmp_path / "my.jsonl", ROWS[:11])
    keys = [f"model.name={home / FAMILY}", f"data.path={path}", f"data.media_root={home}", "data.val_size=0"]
    keys += ["data.batch_size=2", "data.packing=true", "data.max_length=150", "workers=2"]
    log = tmp_path / "log"
    with (
        log.open("w") as file,
        started(OPTIMUS, "preprocess", *keys, "address=127.0.0.1:0", cwd=tmp_path, output=file) as process,
    ):
        eventually(lambda: "Listening" in log.read_text() or process.poll() is not None, 60)
        address = re.search(r"Listening on (\S+)", log.read_text())[1]
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
        listening = [each.laddr for member in family for each in member.net_connections() if each.status == "LISTEN"]
        assert set(listening) == {("127.0.0.1", wire.address_of(address)[1])}
        assert ranks(2).run(train_from, home=home, path=path, address=address) == [6, 6]
        process.terminate()
        process.wait(20)
    assert process.returncode == 0 and sorted(os.listdir(tmp_path)) == ["log", "my.jsonl"]


def test_the_default_address_is_loopback():
    assert wire.address_of(OmegaConf.load(f"{CONF_DIR}/preprocess.yaml").address) == ("127.0.0.1", wire.PORT)


@pytest.mark.parametrize("fate", ["killed", "frozen", "loses a worker"])
def test_no_sample_is_lost_or_repeated_when_a_producer_fails(fate):
    local = data()
    expected = list(local.train_dataloader())
    with ExitStack() as stack:
        (first, failing), (second, last) = (stack.enter_context(producer(local)) for _ in range(2))
        remote = data(producers=[first, second], prefetch=2, producer_timeout=3 if fate == "frozen" else 60)
        batches, workers = iter(remote.train_dataloader()), failing.children()
        with nothing_local(), pytest.warns(match=f"Lost the producer at {first}.*the other producers"):
            found = [next(batches)]
            {"killed": failing.kill, "frozen": failing.suspend, "loses a worker": workers[0].kill}[fate]()
            if fate == "loses a worker":
                eventually(lambda: failing.status() == psutil.STATUS_ZOMBIE)
            found += [next(batches) for _ in range(6)]
        last.kill()
        with pytest.warns(match=f"Lost the producer at {second}.*this rank itself"):
            found += batches
        failing.kill()
        for worker in workers:  # They end with their producer.
            with suppress(psutil.NoSuchProcess):
                eventually(lambda worker=worker: worker.status() == psutil.STATUS_ZOMBIE)
    chats.assert_same_batches(found, expected)
    assert remote.counts == local.counts


def test_a_producer_that_comes_back_is_used_again():
    local = data()
    with mock.patch("optimus_lightning.data.feed._RETRY", 0):
        with producer(local) as (address, _):
            remote = data(producers=address, prefetch=1)
            batches = iter(remote.train_dataloader())
            found = [next(batches)]
        with pytest.warns(match="this rank itself"):
            found += [next(batches) for _ in range(3)]
        with producer(local, address):
            (line,) = remote._feed._lines
            line.greeting.join(20)
            found.append(next(batches))
            eventually(lambda: line.up)
            with nothing_local():
                found += batches
    chats.assert_same_batches(found, local.train_dataloader())


def test_a_producer_refuses_other_data_and_holds_one_batch_for_each_worker():
    local = data()
    with producer(local) as (address, _):
        edited = [chats.chat("Which?", "99."), *ROWS[1:]]
        for key, options in {
            "path": {"rows": edited},
            "batch_size": {"batch_size": 3},
            "image_size": {"image_size": 8},
        }.items():
            with pytest.raises(OptimusError, match=f"The producer at {address} has {key}"):
                next(iter(data(producers=address, **options).train_dataloader()))
        with pytest.raises(OptimusError, match=f"Cannot listen on {address}"):
            Producer(local._train, local._identity, address, 1)

        store = dist.TCPStore(*wire.address_of(address))
        store.queue_push(wire.ORDERS, "not JSON")
        for index in range(6):  # as a trainer that orders and never reads
            store.add(f"wanted/{index}", 1)
            request = {"name": index, "identity": digest(local._identity), "order": Order(0, index, 0, 1, 1)}
            store.queue_push(wire.ORDERS, json.dumps(request))
        eventually(lambda: store.check(["answer/0", "answer/1"]))
        time.sleep(0.3)
        assert store.queue_len(wire.ORDERS) == 4
        for index in range(6):
            store.delete_key(f"wanted/{index}")
        eventually(lambda: not store.queue_len(wire.ORDERS) and not [k for k in store.list_keys() if "answer" in k])


def test_a_producers_bad_row_is_reported_and_a_missing_producer_is_named():
    rows = [*ROWS[:3], chats.chat("A?", "1.", images=["gone.png"])]
    with producer(data(rows)) as (address, _):
        remote = data(rows, producers=address)
        with nothing_local(), pytest.raises(OptimusError, match=r"index 3: The image .*gone\.png"):
            list(remote.train_dataloader())
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(OptimusError, match=f"No producer answered at {address} within producer_timeout=0.3"):
            next(iter(data(producers=address, producer_timeout=0.3).train_dataloader()))


def test_a_large_batch_travels_as_json_and_bytes_in_parts():
    batch = {"pixel_values": torch.randn(3, 2**20).T, "use_cache": False, "input_ids": torch.arange(3)}
    made = Made(batch, {"samples": 1}, ["a problem"], None, [[Size(3, {"vision": 1}, {"vision": 4.0})]])
    header, parts = wire.encode(made)
    received = wire.decode(json.loads(header), parts.__getitem__)
    assert len(parts) == 4 and received[1:] == made[1:]
    chats.assert_same_batches([received.batch], [batch])
