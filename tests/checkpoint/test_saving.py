"""``ModelCheckpoint``, asynchronous saves, and saves that fail without harming an earlier one."""

import os
import resource
import shutil
import signal
import threading
from contextlib import contextmanager

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from support.checkpoints import FIXTURES, SAMPLES, Warming, step_of, train, trainer_for
from support.checkpoints import saved as saved  # a fixture
from support.ranks import Ranks
from support.toy import collate
from support.training import assert_close, loader, make_trainer, one_process, windows

from optimus_lightning import Plan
from optimus_lightning.checkpoint import saving, shards
from optimus_lightning.checkpoint.folder import Draft

# ModelCheckpoint


class Scored(Warming):
    def validation_step(self, batch, batch_idx):
        self.log("score", float([3, 1, 2, 4][self.current_epoch % 4]), batch_size=1)


def top_k(folder, asynchronous, last, sharded):
    def fit(epochs, resume):
        savers = [
            ModelCheckpoint(folder, "{epoch}", "score", save_top_k=2, save_on_train_epoch_end=False),
            ModelCheckpoint(folder, "newest-{step}", save_last=last),
            ModelCheckpoint(folder, "weights", save_weights_only=True, every_n_epochs=2),
        ]
        trainer = trainer_for(None, savers, sharded, max_epochs=epochs, plugins=[AsyncCheckpointIO()] * asynchronous)
        data = loader(SAMPLES, collate, 4)
        trainer.fit(Scored(), data, data, ckpt_path=resume)
        return trainer, data

    fit(1, "last")
    trainer, data = fit(4, "last")
    names = {"epoch=1.ckpt", "epoch=2.ckpt", "newest-step=8.ckpt", "last.ckpt", "weights.ckpt"}
    assert set(os.listdir(folder)) == names
    assert all((folder / name).is_dir() == bool(sharded) for name in names)
    for resume, epochs in (("best", 2), (folder / "weights.ckpt", 4), ("last", 4)):
        trainer.validate(Scored(seed=1), data, ckpt_path=resume, verbose=False)
        expected = one_process(Warming(), map(collate, windows(SAMPLES, 4) * epochs)).module.state_dict()
        for name, value in trainer.strategy.full_state_dict().items():
            assert_close(value, expected[name], 1e-3, name)
    with pytest.raises(ValueError, match=r"weights\.ckpt: it holds only weights"):
        train(resume=folder / "weights.ckpt")


@pytest.mark.parametrize(
    ("asynchronous", "last", "sharded"),
    [(False, "link", None), (True, True, None), (True, True, True), (False, "link", True)],
)
def test_model_checkpoint(ranks, tmp_path, asynchronous, last, sharded):
    ranks(2).run(top_k, folder=tmp_path, asynchronous=asynchronous, last=last, sharded=sharded)


class Noting(TorchCheckpointIO):
    def __init__(self):
        self.calls = []

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        self.calls.append("save")
        super().save_checkpoint(checkpoint, path, storage_options)

    def load_checkpoint(self, path, **options):
        self.calls.append("load")
        return super().load_checkpoint(path, **options)


def single_files(folder):
    plugin = Noting()
    train(Plan(pp=2), 1, callbacks=[ModelCheckpoint(folder, "plugin")], sharded=None, plugins=[plugin])
    train(Plan(pp=1), resume=folder / "plugin.ckpt", sharded=None, plugins=[plugin])

    trainer = trainer_for(sharded=None)
    trainer.fit(module := Warming(), loader(SAMPLES, collate, 4))
    with replaced(saving, "spare_bytes", lambda device: 1000):
        trainer.save_checkpoint(path := folder / "sized.ckpt")
    assert path.is_dir()
    dist.barrier()
    trainer.save_checkpoint(path)
    torch.testing.assert_close(Warming.load_from_checkpoint(path).state_dict(), module.state_dict(), rtol=0, atol=0)
    resumed = make_trainer("ddp_find_unused_parameters_true", max_epochs=2)
    resumed.fit(Warming(seed=1), loader(SAMPLES, collate, 4), ckpt_path=path)
    return plugin.calls, resumed.global_step, sorted(os.listdir(folder))


def test_a_checkpoint_is_a_file_for_plugins_and_other_strategies_unless_it_is_too_large(ranks, tmp_path):
    names = ["plugin.ckpt", "sized.ckpt"]
    assert ranks(2).run(single_files, folder=tmp_path) == [(["save", "load"], 4, names), (["load"], 4, names)]


@contextmanager
def replaced(owner, name, value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, value)
        yield


def overlapping(path):
    stepped, write = threading.Event(), shards.write

    def write_later(*arguments):
        assert stepped.wait(30)
        return write(*arguments)

    class SaveThenStep(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 1:
                trainer.save_checkpoint(path)
            elif trainer.global_step == 3:
                assert not path.exists()
                stepped.set()

    with replaced(shards, "write", write_later):
        train(callbacks=[SaveThenStep()], plugins=[AsyncCheckpointIO()])
    return train(resume=path)


def test_an_asynchronous_save_holds_its_own_step_while_training_goes_on(ranks, tmp_path):
    assert ranks(2).run(overlapping, path=tmp_path / "a.ckpt") == [4, 4]


def refused_options(folder):
    for plugin in (TorchCheckpointIO(), AsyncCheckpointIO(TorchCheckpointIO())):
        with pytest.raises(ValueError, match=f"cannot use {type(plugin).__name__}"):
            train(plugins=[plugin])
    with pytest.raises(ValueError, match="save_last='link'"):
        train(plugins=[AsyncCheckpointIO()], callbacks=[ModelCheckpoint(folder, save_last="link")])
    trainer = trainer_for(max_steps=1)
    trainer.fit(Warming(), loader(SAMPLES, collate, 4))
    with pytest.raises(ValueError, match="storage_options"):
        trainer.save_checkpoint(folder / "a.ckpt", storage_options={})


def test_options_that_would_be_ignored_are_refused(ranks, tmp_path):
    ranks(2).run(refused_options, folder=tmp_path)


# Failed saves


class Failing(pl.Callback):
    """From the second step on, ``fault`` is in force on one rank."""

    def __init__(self, rank, fault):
        self.rank, self.fault = rank, fault

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 1:
            trainer.strategy._saver.finish()
            if trainer.global_rank == self.rank:
                self.fault()


def on_a_full_disk(folder, rank, asynchronous, saver, sharded=True):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    failing = Failing(rank, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1])))
    try:
        with pytest.raises(ValueError, match=r"Cannot save .*\.ckpt: OSError.*File too large"):
            callbacks = [failing, ModelCheckpoint(folder, every_n_train_steps=1, **saver)]
            train(epochs=1, callbacks=callbacks, sharded=sharded, plugins=[AsyncCheckpointIO()] * asynchronous)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(("rank", "asynchronous"), [(0, False), (1, False), (1, True)])
@pytest.mark.parametrize("saver", [{"filename": "{step}"}, {"save_top_k": 0, "save_last": True}], ids=["new", "last"])
def test_a_full_disk_leaves_the_previous_checkpoint_and_nothing_else(ranks, tmp_path, rank, asynchronous, saver):
    ranks(2).run(on_a_full_disk, folder=tmp_path, rank=rank, asynchronous=asynchronous, saver=saver)
    (previous,) = tmp_path.iterdir()
    assert len(list(previous.iterdir())) == 2
    assert step_of(previous, tmp_path) == 1


def test_a_full_disk_leaves_the_previous_file_and_nothing_else(ranks, tmp_path):
    saver = {"save_top_k": 0, "save_last": True}
    ranks(2).run(on_a_full_disk, folder=tmp_path, rank=0, asynchronous=False, saver=saver, sharded=None)
    assert [torch.load(path)["global_step"] for path in tmp_path.iterdir()] == [1]


def terminate_a_second_run(folder):
    def saver():
        return ModelCheckpoint(folder, every_n_train_steps=1, save_top_k=0, save_last=True)

    train(callbacks=[saver()], sharded=None)
    stop = pl.callbacks.LambdaCallback(on_train_batch_start=lambda *_: signal.raise_signal(signal.SIGTERM))
    for callback in (saver(), ModelCheckpoint(folder, save_top_k=0)):
        with pytest.raises(SystemExit):
            train(callbacks=[stop, callback], sharded=None)


def test_sigterm_spares_the_checkpoint_of_another_run(ranks, tmp_path):
    ranks(2).run(terminate_a_second_run, folder=tmp_path)
    steps = {path.name: torch.load(path)["global_step"] for path in tmp_path.iterdir()}
    assert steps == {"last.ckpt": 4, "last-v1.ckpt": 1, "last-v2.ckpt": 1}


def killed_in_a_save(folder, rank, where, version_counter):
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    owner, name = {"writing": (shards._Planner, "transform_object"), "committing": (Draft, "commit")}[where]
    saver = ModelCheckpoint(folder, every_n_train_steps=1, save_top_k=0, save_last=True)

    def forget(*_):
        saver.last_model_path = ""  # as in a new run in the same folder, which saves to last-v1.ckpt

    forgetting = pl.callbacks.LambdaCallback(on_train_batch_start=forget if version_counter else None)
    train(callbacks=[Failing(rank, lambda: setattr(owner, name, die)), forgetting, saver])


def resume_the_last(folder):
    diary = pl.callbacks.LambdaCallback(on_train_start=lambda trainer, _: starts.append(trainer.global_step))
    starts = []
    train(
        resume="last", callbacks=[diary, ModelCheckpoint(folder, save_top_k=0, save_last=True, every_n_train_steps=1)]
    )
    return starts


@pytest.mark.parametrize(("rank", "where", "version_counter"), [(1, "writing", False), (0, "committing", True)])
def test_a_save_that_a_kill_cuts_short_is_never_chosen(ranks, tmp_path, rank, where, version_counter):
    doomed = Ranks(2)
    with pytest.raises((EOFError, ConnectionError, pytest.fail.Exception)):
        doomed.run(killed_in_a_save, folder=tmp_path, rank=rank, where=where, version_counter=version_counter)
    assert list(tmp_path.glob("*/shards-*/*.distcp"))
    assert [path.name for path in tmp_path.glob("last*")] == ["last.ckpt"]
    assert ranks(2).run(resume_the_last, folder=tmp_path) == [[1], [1]]
    assert len(list((tmp_path / "last.ckpt").iterdir())) == 2


def overwriting(path):
    trainer = trainer_for()
    trainer.fit(Warming(), loader(SAMPLES, collate, 4))
    trainer.save_checkpoint(path)


def test_a_save_replaces_a_file_or_a_link_but_not_what_the_link_points_to(ranks, saved, tmp_path):
    manifest = (saved / "manifest.json").read_text()
    shutil.copy(FIXTURES / "format-1.ckpt", tmp_path / "file.ckpt")
    (tmp_path / "link.ckpt").symlink_to(saved)
    for name in ("file.ckpt", "link.ckpt"):
        ranks(2).run(overwriting, path=tmp_path / name)
        assert step_of(tmp_path / name, tmp_path) == 2
    assert sorted(os.listdir(tmp_path)) == ["file.ckpt", "link.ckpt"]
    assert (saved / "manifest.json").read_text() == manifest
