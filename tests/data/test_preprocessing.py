"""Batches from producers, on this machine's loopback interface."""

import multiprocessing
import os
import re
import select
import signal
import socket
import stat
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from unittest import mock

import psutil
import pytest
import torch
import zmq
from commands import OPTIMUS, started
from omegaconf import OmegaConf
from support import chats
from support.training import make_trainer

from optimus_lightning import Plan
from optimus_lightning.cli import CONF_DIR
from optimus_lightning.data import wire
from optimus_lightning.data.batches import Batches, Made, Order
from optimus_lightning.data.producer import Producer
from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.mix import Size
from optimus_lightning.zoo import FineTune

pytestmark = pytest.mark.timeout(100)

FAMILY = "qwen2_5_vl"
ROWS = chats.mixed_rows(FAMILY, 23)


def data(rows=ROWS, **options):
    return chats.data(chats.folder(), FAMILY, rows, **{"batch_size": 2, "producer_key": key_file()} | options)


def key_file():
    return chats.folder() / "producer.key"


def _serve(module, address, pipe):
    os.setsid()
    producer = Producer(module._train, module._identity, address, 2, key_file())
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


def train_from(home, path, address, key):
    def fit(**options):
        module = chats.data(home, FAMILY, path, batch_size=2, packing=True, max_length=150, **options)
        batches, tuned = [], FineTune(home / FAMILY, tune="projector")
        tuned.on_train_batch_start = lambda batch, index: batches.append(batch)
        make_trainer({"llm": Plan(pp=2)}, accumulate_grad_batches=2, max_epochs=2).fit(tuned, datamodule=module)
        return batches

    local = fit()
    with nothing_local():
        chats.assert_same_batches(fit(producers=address, producer_key=key), local)
    with pytest.raises(OptimusError, match="has seed=0, but this trainer has seed=1"):
        fit(producers=address, producer_key=key, seed=1)
    return len(local)


def test_the_command_feeds_two_ranks_the_batches_that_they_would_make(ranks, tmp_path):
    home, path = chats.folder(), chats.write_rows(tmp_path / "my.jsonl", ROWS[:11])
    keys = [f"model.name={home / FAMILY}", f"data.path={path}", f"data.media_root={home}", "data.val_size=0"]
    keys += ["data.batch_size=2", "data.packing=true", "data.max_length=150", "workers=2", "data.producer_key=key"]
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
        assert ranks(2).run(train_from, home=home, path=path, address=address, key=tmp_path / "key") == [6, 6]
        process.terminate()
        process.wait(20)
    assert process.returncode == 0 and sorted(os.listdir(tmp_path)) == ["key", "log", "my.jsonl"]
    assert stat.S_IMODE((tmp_path / "key").stat().st_mode) == 0o600
    assert (tmp_path / "key").read_text().strip() not in log.read_text()


def test_the_default_address_is_loopback():
    assert wire.address_of(OmegaConf.load(f"{CONF_DIR}/preprocess.yaml").address) == ("127.0.0.1", wire.PORT)


@pytest.mark.parametrize("fate", ["killed", "frozen", "loses a worker"])
def test_no_sample_is_lost_or_repeated_when_a_producer_fails(fate):
    local = data()
    expected = list(local.train_dataloader())
    with ExitStack() as stack:
        (first, failing), (second, last) = (stack.enter_context(producer(local)) for _ in range(2))
        remote = data(producers=[first, second], prefetch=2, producer_timeout=1.5 if fate == "frozen" else 60)
        batches, workers = iter(remote.train_dataloader()), failing.children()
        with nothing_local(), pytest.warns(match=f"Lost the producer at {first}(?!.*key)"):
            found = [next(batches)]
            {"killed": failing.kill, "frozen": failing.suspend, "loses a worker": workers[0].kill}[fate]()
            if fate == "loses a worker":
                eventually(lambda: failing.status() == psutil.STATUS_ZOMBIE)
            found += [next(batches) for _ in range(6)]
        with pytest.warns(match=f"Lost the producer at {second}"):
            last.kill()
            found += batches
        failing.kill()
        for worker in workers:  # They end with their producer.
            with suppress(psutil.NoSuchProcess):
                eventually(lambda worker=worker: worker.status() == psutil.STATUS_ZOMBIE)
    chats.assert_same_batches(found, expected)
    assert remote.counts == local.counts


def test_a_lost_producer_is_reported_once_and_used_again_when_it_is_back():
    local = data()
    expected = list(local.train_dataloader())
    with producer(local) as (address, _):
        (remote := data(producers=address, prefetch=1)).setup("fit")
    with pytest.warns(match="Lost the producer") as warned:
        chats.assert_same_batches(remote.train_dataloader(), expected)
    assert len(warned) == 1
    with producer(local, address), nothing_local():
        eventually(lambda: time.monotonic() > remote._feed._lost[address])
        chats.assert_same_batches(remote.train_dataloader(), expected)


def test_a_busy_producer_is_waited_for_while_it_delivers():
    def slowly(batches, order, make=Batches.__getitem__):
        time.sleep(0.6)
        return make(batches, order)

    with ExitStack() as stack:
        with mock.patch.object(Batches, "__getitem__", slowly):
            address, _ = stack.enter_context(producer(data()))
        with nothing_local():  # Two workers need 3.6 s for the 12 batches, which are all ordered at once.
            assert len(list(data(producers=address, producer_timeout=2.5, prefetch=500).train_dataloader())) == 12


def test_leaving_an_epoch_does_not_wait_for_a_frozen_producer():
    with producer(data()) as (address, process):
        batches, before = iter(data(producers=address).train_dataloader()), set(threading.enumerate())
        next(batches)
        for worker in process.children():
            worker.suspend()
        batches.close()
        eventually(lambda: set(threading.enumerate()) <= before)


def request(address, identity, server=None, own=None):
    """What a client with this public key of the server, and this key pair, gets when it orders a batch."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as client:
        client.linger = client.sndtimeo = 0
        if server is not None:
            client.curve_serverkey, (client.curve_publickey, client.curve_secretkey) = server, own
        client.connect(f"tcp://{address}")
        with suppress(zmq.Again):
            client.send_json([wire.VERSION | identity, Order(0, 0, 0, 1, 1)])
        return client.recv_multipart() if client.poll(20_000 if own and own[0] == server else 300) else []


def test_a_client_without_the_key_gets_nothing(tmp_path):
    local = data()
    with producer(local) as (address, _):
        keys, other = wire.key_pair(key_file()), wire.key_pair(tmp_path / "other", create=True)
        assert request(address, local._identity) == []
        assert request(address, local._identity, keys[0], other) == []
        assert request(address, local._identity, keys[0], keys)[0] == wire.DONE
        (tmp_path / "text").write_text("not a key")
        for name, message in {
            "other": "no producer with this trainer's key.*data.producer_key",
            "gone": "data.producer_key.*No such file",
            "text": "data.producer_key must be the key",
        }.items():
            with pytest.raises(OptimusError, match=message):
                next(iter(data(producers=address, producer_key=tmp_path / name).train_dataloader()))


def relay(listener, address, seen, sent):
    """Pass on two connections to the producer, and flip a bit in the batch that the second one brings."""
    with listener:
        for _ in range(2):
            with (
                listener.accept()[0] as near,
                socket.create_connection(wire.address_of(address)) as far,
                suppress(OSError),
            ):
                while (ready := select.select([near, far], [], [], 20)[0]) and (block := bytearray(ready[0].recv(256))):
                    if ready[0] is far:
                        seen += block
                        block[0] ^= len(seen) - len(block) < 1500 <= len(seen)
                    else:
                        sent += block
                    (near if ready[0] is far else far).sendall(block)


def test_what_is_on_the_wire_can_be_neither_read_nor_changed():
    local, seen, sent, listener = data(), bytearray(), bytearray(), socket.create_server(("127.0.0.1", 0))
    with producer(local) as (address, _):
        remote = data(producers=f"127.0.0.1:{listener.getsockname()[1]}", prefetch=1)
        threading.Thread(target=relay, args=(listener, address, seen, sent), daemon=True).start()
        with pytest.warns(match="Lost the producer"), mock.patch.object(wire, "decode") as decode:
            chats.assert_same_batches(remote.train_dataloader(), local.train_dataloader())
    assert len(seen) >= 1500 and b"input_ids" not in seen and not decode.called
    assert len(sent) > len(str(local._identity)) and b"batch_size" not in sent


def test_a_producer_refuses_other_data():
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
            Producer(local._train, local._identity, address, 1, key_file())
        keys = wire.key_pair(key_file())
        assert request(address, {}, keys[0], keys)[0] == wire.DIFFERS


def test_a_producers_bad_row_is_reported_and_a_missing_producer_is_named():
    rows = [*ROWS[:3], chats.chat("A?", "1.", images=["0.wav"])]
    with producer(data(rows)) as (address, _):
        remote = data(rows, producers=address)
        with nothing_local(), pytest.raises(OptimusError, match=r"index 3: The image .*0\.wav"):
            list(remote.train_dataloader())
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(OptimusError, match=f"No producer answered at {address} within producer_timeout=0.3"):
            next(iter(data(producers=address, producer_timeout=0.3).train_dataloader()))


def test_a_large_batch_travels_whole():
    batch = {"pixel_values": torch.randn(3, 2**20).T, "use_cache": False, "input_ids": torch.arange(3)}
    made = Made(batch, {"samples": 1}, ["a problem"], None, [[Size(3, {"vision": 1}, {"vision": 4.0})]])
    received = wire.decode(*wire.encode(made))
    assert received[1:] == made[1:]
    chats.assert_same_batches([received.batch], [batch])
