"""Checkpoints hold the whole run, so they move between plans, and a failed save or a damaged file harms nothing."""

import json
import os
import pickle
import random
import resource
import shutil
import signal
import threading
import zlib
from contextlib import contextmanager
from pathlib import Path

import fsspec
import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.distributed as dist
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.callbacks import BaseFinetuning, ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from support import toy
from support.ranks import Ranks
from support.toy import LAYOUT, Toy, collate
from support.training import assert_close, loader, make_trainer, one_process, windows
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from optimus_lightning import Plan, export_checkpoint
from optimus_lightning.parallel.checkpoint import shards
from optimus_lightning.parallel.checkpoint.folder import Draft

SAMPLES = toy.mixed_samples(16)
FIXTURES = Path(__file__).parent / "fixtures"


class Warming(Toy):
    def __init__(self, **options):
        super().__init__(**{"depth": 4} | options)

    def configure_optimizers(self):
        rest = [p for name, p in self.named_parameters() if not name.startswith("head")]
        optimizer = torch.optim.SGD([{"params": self.head.parameters(), "lr": 0.3}, {"params": rest}], 0.1, 0.9)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.25, total_iters=4)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def trainer_for(plan=None, callbacks=(), **options):
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    strategy = {"llm": plan or Plan(pp=2), "layout": LAYOUT}
    return make_trainer(strategy, callbacks=list(callbacks), enable_checkpointing=saves, **options)


def train(plan=None, epochs=2, resume=None, callbacks=(), **options):
    """Two steps of 8 samples an epoch. The weights must be those of an unbroken run in one process."""
    trainer = trainer_for(plan, callbacks, max_epochs=epochs, **options)
    size = 8 // trainer.world_size
    # A resumed run starts from other weights, so that it shows if any is not loaded.
    trainer.fit(Warming(seed=int(bool(resume))), loader(SAMPLES, collate, size), ckpt_path=resume)
    expected = one_process(Warming(), map(collate, windows(SAMPLES, size) * epochs)).module.state_dict()
    for name, value in trainer.strategy.full_state_dict().items():
        assert_close(value, expected[name], 2e-4, name)
    return trainer.global_step


def save_an_epoch(folder, plan=None):
    return train(plan, 1, callbacks=[ModelCheckpoint(folder, "saved")])


def under_ddp(epochs, resume=None, save=None):
    trainer = make_trainer(DDPStrategy(find_unused_parameters=True), max_epochs=epochs)
    module = Warming()
    module.loss = lambda logits, batch: Toy.loss(module, logits, batch) * _share_of_tokens(batch)
    trainer.fit(module, loader(SAMPLES, collate, 4), ckpt_path=resume)
    if save:
        trainer.save_checkpoint(save)
    expected = one_process(Warming(), map(collate, windows(SAMPLES, 4) * epochs)).module.state_dict()
    for name, value in module.state_dict().items():
        assert_close(value, expected[name], 2e-4, name)


def _share_of_tokens(batch):
    """Makes DDP's mean of means a mean over tokens."""
    own = (batch["labels"] != -100).sum().float()
    total = own.clone()
    dist.all_reduce(total)
    return own * dist.get_world_size() / total


@pytest.fixture(scope="module")
def saved(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    ranks(4).run(save_an_epoch, folder=folder)
    return folder / "saved.ckpt"


def step_of(path, scratch):
    whole = export_checkpoint(path, scratch / "whole.ckpt", format="lightning")
    step = torch.load(whole, weights_only=True)["global_step"]
    whole.unlink()
    return step


# Plans and formats


@pytest.mark.parametrize(("world", "plan"), [(4, Plan(pp=4)), (2, Plan(interleave=2)), (2, Plan(pp=1))], ids=str)
def test_a_checkpoint_resumes_under_any_plan(ranks, saved, world, plan):
    assert ranks(world).run(train, plan=plan, resume=saved) == [4] * world


def test_replicas_share_the_writing(saved):
    sizes = [file.stat().st_size for file in saved.glob("shards-*/*.distcp")]
    assert len(sizes) == 4 and max(sizes) < 2 * min(sizes)


def test_a_run_moves_from_ddp_and_back(ranks, saved, tmp_path):
    ranks(2).run(under_ddp, epochs=1, save=tmp_path / "ddp.ckpt")
    assert ranks(4).run(train, resume=tmp_path / "ddp.ckpt") == [4] * 4
    ranks(2).run(under_ddp, epochs=2, resume=export_checkpoint(saved, tmp_path / "whole.ckpt", format="lightning"))


@pytest.mark.parametrize("version", [1, 2])
def test_every_released_format_resumes(ranks, version):
    path = FIXTURES / f"format-{version}.ckpt"
    header = json.loads((path / "manifest.json").read_text()) if path.is_dir() else torch.load(path, weights_only=True)
    assert header["optimus_format"] == version
    assert ranks(2).run(train, plan=Plan(), resume=path) == [4, 4]


class Bucket(LocalFileSystem):
    """Shared between processes, and like an object store in that it renames no folder."""

    protocol = "bucket"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("bucket://"))

    def mv(self, source, target, **options):
        assert not self.isdir(source)
        super().mv(source, target, **options)


def through_fsspec(url):
    fsspec.register_implementation("bucket", Bucket, clobber=True)
    plan = Plan(pp=dist.get_world_size())
    train(plan, 1, callbacks=[ModelCheckpoint(url, every_n_train_steps=1, save_last=True)])
    assert train(plan, resume=f"{url}/last.ckpt") == 4
    fs, root = fsspec.url_to_fs(url)
    assert sorted(map(os.path.basename, fs.ls(root, detail=False))) == ["epoch=0-step=2.ckpt", "last.ckpt"]
    assert len(fs.ls(f"{root}/last.ckpt")) == 2


def test_any_fsspec_path(ranks, tmp_path):
    ranks(2).run(through_fsspec, url=f"bucket://{tmp_path}")
    ranks(1).run(through_fsspec, url="memory://runs/one")


# Optimizer state


class Thawing(Toy):
    def __init__(self, frozen, apart=False, scheduled=False):
        super().__init__(depth=4)
        self.apart, self.scheduled = apart, scheduled
        self.layers[1].requires_grad_(not frozen)

    def configure_optimizers(self):
        apart = set(self.layers[1].parameters()) if self.apart else set()
        groups = [{"params": [p for p in self.parameters() if p.requires_grad and p not in apart]}]
        optimizer = torch.optim.AdamW(groups + [{"params": self.layers[1].parameters(), "lr": 0.5}] * self.apart)
        return ([optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 5)]) if self.scheduled else optimizer


class Moments(pl.Callback):
    def on_train_start(self, trainer, module):
        self.first = self.of(trainer)

    @staticmethod
    def of(trainer):
        state = trainer.optimizers[0].state
        own = {name: state[p] for name, p in trainer.lightning_module.named_parameters() if p in state}
        parts = [None] * trainer.world_size
        dist.all_gather_object(parts, own)
        return {name: entry for part in parts for name, entry in part.items()}


def thawed(path):
    silent = [toy.sample(index, images=1) for index in range(8)]
    trainer = trainer_for()
    trainer.fit(Thawing(frozen=True), loader(silent, collate, 2))
    trainer.save_checkpoint(path)
    before = Moments.of(trainer)
    assert before and not any(name.startswith(("audio", "layers.1")) for name in before)
    for apart in (False, True):
        trainer = trainer_for(Plan(pp=2, layers=(1, 3)), [moments := Moments()], max_epochs=2)
        trainer.fit(Thawing(False, apart), loader([toy.sample(0, 1, 1)] * 8, collate, 2), ckpt_path=path)
        torch.testing.assert_close(moments.first, before, rtol=0, atol=0)
        steps = {name: int(entry["step"]) for name, entry in Moments.of(trainer).items()}
        assert (steps["head.weight"], steps["layers.1.out.bias"], steps["audio.patch.bias"]) == (4, 2, 2)
        assert [group["lr"] for group in trainer.optimizers[0].param_groups] == [1e-3] + [0.5] * apart

    trainer = trainer_for()
    trainer.fit(Thawing(True, scheduled=True), loader(silent, collate, 4))
    trainer.save_checkpoint(path)
    with pytest.raises(ValueError, match="state for 1 parameter groups, but this optimizer has 2"):
        trainer_for(max_epochs=2).fit(Thawing(False, True, True), loader(silent, collate, 4), ckpt_path=path)


def test_parameters_without_a_gradient_or_newly_unfrozen(ranks, tmp_path):
    ranks(2).run(thawed, path=tmp_path / "a.ckpt")


class Finetuning(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.layers[3])

    def finetune_function(self, module, epoch, optimizer):
        module.layers[3].requires_grad_(epoch >= 1)
        if epoch == 1:
            optimizer.add_param_group({"params": module.layers[3].parameters(), "lr": 0.02})


def finetuned(folder):
    weights = []
    for resume in (None, folder / "epoch=1.ckpt"):
        saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
        trainer = trainer_for(callbacks=[Finetuning(), saver], max_epochs=3, deterministic=True)
        trainer.fit(Toy(depth=4), loader(SAMPLES, collate, 8), ckpt_path=resume)
        weights.append(trainer.strategy.full_state_dict())
    torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_group_that_a_callback_added_resumes(ranks, tmp_path):
    ranks(2).run(finetuned, folder=tmp_path)


# The place in the data


class Numbered(torch.utils.data.Dataset):
    def __init__(self, count, noisy=False):
        self.samples, self.noisy = toy.mixed_samples(count), noisy

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        sample = self.samples[index] | {"index": index}
        noise = torch.rand(()) + random.random() + np.random.rand() if self.noisy else 0
        return sample | {"images": sample["images"] + noise}


class Stream(IterableDataset):
    """It has no length, so Lightning reads it one batch ahead."""

    def __init__(self, count):
        self.data, self.next = Numbered(count), 0

    def __iter__(self):
        own = range(dist.get_rank(), len(self.data), dist.get_world_size())
        while self.next < len(own):
            self.next += 1
            yield self.data[own[self.next - 1]]
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def collate_numbered(samples):
    return collate(samples) | {"index": torch.tensor([sample["index"] for sample in samples])}


class Planning(Warming):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # this builds the loader before its state is restored
        return super().configure_optimizers()


class Diary(pl.Callback):
    """Notes each step's epoch, logging step and samples, and saves after the given numbers of batches."""

    def __init__(self, folder=None, saves=()):
        self.folder, self.saves, self.steps, self.window, self.batches = folder, saves, {}, [], 0

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.window += batch["index"].tolist()

    def on_before_optimizer_step(self, trainer, module, optimizer):
        logged = trainer.fit_loop.epoch_loop._batches_that_stepped
        self.steps[trainer.global_step], self.window = (trainer.current_epoch, logged, self.window), []

    def on_train_batch_end(self, trainer, *_):
        self.batches += 1
        if self.batches in self.saves:
            trainer.save_checkpoint(self.folder / f"{self.batches}.ckpt")

    def on_train_epoch_end(self, trainer, module):
        if self.saves:
            trainer.save_checkpoint(self.folder / f"end-{self.batches}.ckpt")


LOADERS = {
    "stateful": lambda size: StatefulDataLoader(Numbered(20, noisy=True), size, True, collate_fn=collate_numbered),
    "workers": lambda size: StatefulDataLoader(Numbered(20), size, True, num_workers=2, collate_fn=collate_numbered),
    "plain": lambda size: DataLoader(Numbered(20), size, True, collate_fn=collate_numbered),
    "own shuffle": lambda size: StatefulDataLoader(Numbered(10), size, True, collate_fn=collate_numbered),
    "stream": lambda size: StatefulDataLoader(Stream(20), size, collate_fn=collate_numbered),
}


@contextmanager
def repeatable(seed):
    """The pool's ranks are daemons, which may start no workers, and outlive a test's settings."""
    config = torch.multiprocessing.current_process()._config
    config["daemon"] = False
    torch.multiprocessing.set_start_method("fork", force=True)
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
    try:
        yield
    finally:
        config["daemon"] = True
        torch.use_deterministic_algorithms(False)


def run_on(kind, diary, resume=None, steps=7, size=2, accumulate=2, plan=None):
    """An epoch is 5 batches on two ranks, which makes 3 steps."""
    options = {"max_epochs": -1, "max_steps": steps, "accumulate_grad_batches": accumulate, "deterministic": True}
    module = Planning(dropout=0.2)
    with repeatable(dist.get_rank() + (10 if resume else 0)):
        trainer = trainer_for(plan, [diary], use_distributed_sampler=kind != "own shuffle", **options)
        trainer.fit(module, LOADERS[kind](size), ckpt_path=resume)
    return trainer.strategy.full_state_dict()


def resumed_in_mid_epoch(kind, folder):
    unbroken = Diary(folder, saves=(1, 5, 6, 7, 8))
    expected = run_on(kind, unbroken)
    run_on(kind, Diary(folder, saves=(0,)), steps=4)
    # In the first window; an epoch's last batch and its end; its next batch; a step; a window; max_steps.
    for name, step in {"1": 0, "5": 3, "end-5": 3, "6": 3, "7": 4, "8": 4, "end-7": 4}.items():
        if step or kind in ("plain", "workers"):  # no loader or random state is kept from before the first step
            weights = run_on(kind, diary := Diary(), folder / f"{name}.ckpt")
            assert diary.steps == {key: value for key, value in unbroken.steps.items() if key >= step}, name
            torch.testing.assert_close(weights, expected, rtol=0, atol=0, msg=name)
    return [samples for _, _, samples in unbroken.steps.values()]


@pytest.mark.parametrize("kind", LOADERS)
def test_a_resumed_run_is_bit_identical(ranks, kind, tmp_path):
    order, other = ranks(2).run(resumed_in_mid_epoch, kind=kind, folder=tmp_path)
    assert order != other and (order[:3] != order[3:6] or kind == "stream")


def samples_seen(folder, saves=(), **options):
    run_on("stateful", diary := Diary(folder, saves), **options)
    return {step: samples for step, (_, _, samples) in diary.steps.items()}


def test_another_world_size_goes_on_with_the_same_samples(ranks, tmp_path):
    def merged(parts):
        return {step: sorted(index for part in parts for index in part[step]) for step in parts[0]}

    unbroken = merged(ranks(2).run(samples_seen, folder=tmp_path, saves=(8,)))
    options = {"folder": tmp_path, "resume": tmp_path / "8.ckpt"}
    for world, size, accumulate in ((4, 1, 2), (4, 2, 1), (2, 1, 4)):
        resumed = merged(ranks(world).run(samples_seen, size=size, accumulate=accumulate, **options))
        assert resumed == {step: unbroken[step] for step in (4, 5, 6)}


# ModelCheckpoint


class Scored(Warming):
    def validation_step(self, batch, batch_idx):
        self.log("score", float([3, 1, 2, 4][self.current_epoch % 4]), batch_size=1)


def top_k(folder, asynchronous, last):
    def fit(epochs, resume):
        savers = [
            ModelCheckpoint(folder, "{epoch}", "score", save_top_k=2, save_on_train_epoch_end=False),
            ModelCheckpoint(folder, "newest-{step}", save_last=last),
            ModelCheckpoint(folder, "weights", save_weights_only=True, every_n_epochs=2),
        ]
        trainer = trainer_for(callbacks=savers, max_epochs=epochs, plugins=[AsyncCheckpointIO()] * asynchronous)
        data = loader(SAMPLES, collate, 4)
        trainer.fit(Scored(), data, data, ckpt_path=resume)
        return trainer, data

    fit(1, "last")
    trainer, data = fit(4, "last")
    names = {"epoch=1.ckpt", "epoch=2.ckpt", "newest-step=8.ckpt", "last.ckpt", "weights.ckpt"}
    assert set(os.listdir(folder)) == names
    for resume, epochs in (("best", 2), (folder / "weights.ckpt", 4), ("last", 4)):
        trainer.validate(Scored(seed=1), data, ckpt_path=resume, verbose=False)
        expected = one_process(Warming(), map(collate, windows(SAMPLES, 4) * epochs)).module.state_dict()
        for name, value in trainer.strategy.full_state_dict().items():
            assert_close(value, expected[name], 1e-3, name)
    with pytest.raises(ValueError, match=r"weights\.ckpt: it holds only weights"):
        train(resume=folder / "weights.ckpt")


@pytest.mark.parametrize(("asynchronous", "last"), [(False, True), (True, True), (False, "link")])
def test_model_checkpoint(ranks, tmp_path, asynchronous, last):
    ranks(2).run(top_k, folder=tmp_path, asynchronous=asynchronous, last=last)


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
            trainer.strategy._finish_saving()
            if trainer.global_rank == self.rank:
                self.fault()


def on_a_full_disk(folder, rank, asynchronous, saver):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    failing = Failing(rank, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1])))
    try:
        with pytest.raises(ValueError, match=r"Cannot save .*\.ckpt: OSError.*File too large"):
            callbacks = [failing, ModelCheckpoint(folder, every_n_train_steps=1, **saver)]
            train(epochs=1, callbacks=callbacks, plugins=[AsyncCheckpointIO()] * asynchronous)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(("rank", "asynchronous"), [(0, False), (1, False), (1, True)])
@pytest.mark.parametrize("saver", [{"filename": "{step}"}, {"save_top_k": 0, "save_last": True}], ids=["new", "last"])
def test_a_full_disk_leaves_the_previous_checkpoint_and_nothing_else(ranks, tmp_path, rank, asynchronous, saver):
    ranks(2).run(on_a_full_disk, folder=tmp_path, rank=rank, asynchronous=asynchronous, saver=saver)
    (previous,) = tmp_path.iterdir()
    assert len(list(previous.iterdir())) == 2
    assert step_of(previous, tmp_path) == 1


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


# Damage


def refused(path, message, module=Warming):
    module = module(seed=1)
    before = {name: value.clone() for name, value in module.state_dict().items()}
    with pytest.raises(ValueError, match=message):
        trainer_for(max_epochs=2).fit(module, loader(SAMPLES, collate, 4), ckpt_path=path)
    assert all(value.is_meta or torch.equal(value, before[name]) for name, value in module.state_dict().items())


def flip_a_value(file):
    """Inside the first tensor of an archive, where only a checksum can see it."""
    data = bytearray(file.read_bytes())
    start = data.index(b"/data/0")
    data[start + 7 + int.from_bytes(data[data.rindex(b"PK\x03\x04", 0, start) + 28 :][:2], "little")] ^= 1
    file.write_bytes(data)


def halve(file):
    os.truncate(file, file.stat().st_size // 2)


def from_the_future(file):
    file.write_text(json.dumps({"optimus_format": 99}))


DAMAGE = {
    "no manifest": ("manifest.json", Path.unlink, r"a\.ckpt: it has no manifest\.json"),
    "half a manifest": ("manifest.json", halve, r"manifest\.json: it is damaged"),
    "newer": ("manifest.json", from_the_future, r"a\.ckpt has checkpoint format 99"),
    "no shard": ("*/__3_0.distcp", Path.unlink, r"__3_0\.distcp: it is missing"),
    "half a shard": ("*/__3_0.distcp", halve, r"__3_0\.distcp: it has \d+ bytes instead of"),
    "a bit of a shard": ("*/__3_0.distcp", flip_a_value, r"__3_0\.distcp: it is damaged \(the checksum of"),
    "a bit of the rest": ("*/trainer.pt", flip_a_value, r"trainer\.pt: it is damaged"),
}


@pytest.mark.parametrize(("pattern", "damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_checkpoint_is_refused_on_every_rank(ranks, saved, tmp_path, pattern, damage, message):
    path = shutil.copytree(saved, tmp_path / "a.ckpt")
    damage(*path.glob(pattern))
    ranks(2).run(refused, path=path, message=message)


def deeper(seed):
    return Warming(depth=5, seed=seed)


def test_other_checkpoints_that_are_refused(ranks, saved, tmp_path):
    path = tmp_path / "a.ckpt"
    ranks(2).run(refused, path=path, message=r"a\.ckpt: there is no such file")
    for damage in (halve, flip_a_value, lambda file: file.write_text("text")):
        damage(shutil.copy(FIXTURES / "format-1.ckpt", path))
        ranks(2).run(refused, path=path, message=r"a\.ckpt: it is damaged")
    torch.save(torch.load(FIXTURES / "format-1.ckpt", weights_only=True) | {"optimus_format": 99}, path)
    ranks(2).run(refused, path=path, message=r"a\.ckpt has checkpoint format 99")
    ranks(2).run(refused, path=saved, message=r"saved\.ckpt: it lacks layers\.4", module=deeper)


class Noting(Warming):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["note"] = Path("a class of its own")
        checkpoint["state_dict"]["old name"] = checkpoint["state_dict"].pop("norm.bias")

    def on_load_checkpoint(self, checkpoint):
        self.note = checkpoint["note"]
        checkpoint["state_dict"]["norm.bias"] = checkpoint["state_dict"].pop("old name")


def with_objects(path):
    data, first = loader(SAMPLES, collate, 4), trainer_for()
    first.fit(Noting(), data)
    first.save_checkpoint(path)
    refused(path, r"trainer\.pt: it holds a pathlib\S*Path.*weights_only=False", Noting)
    second = trainer_for()
    second.fit(module := Noting(seed=1), data, ckpt_path=path, weights_only=False)
    assert module.note == Path("a class of its own")
    torch.testing.assert_close(second.strategy.full_state_dict(), first.strategy.full_state_dict(), rtol=0, atol=0)


def test_hooks_may_rename_weights_and_objects_need_consent(ranks, tmp_path):
    ranks(2).run(with_objects, path=tmp_path / "a.ckpt")


def test_the_index_may_hold_no_other_objects(saved, tmp_path):
    path = shutil.copytree(saved, tmp_path / "a.ckpt")
    manifest, data = json.loads((path / "manifest.json").read_text()), pickle.dumps(Path("."))
    (path / manifest["shards"] / ".metadata").write_bytes(data)
    manifest["files"][".metadata"] = {"bytes": len(data), "crc32": zlib.crc32(data)}
    (path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=r"\.metadata: .*Path is no part of an index"):
        step_of(path, tmp_path)
