"""Checkpoints hold the whole run, so they move between plans, formats and file systems."""

import json
import os

import fsspec
import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.callbacks import BaseFinetuning, ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from support import toy
from support.checkpoints import FIXTURES, SAMPLES, Warming, train, trainer_for
from support.checkpoints import saved as saved  # a fixture
from support.toy import Toy, collate
from support.training import assert_close, loader, make_trainer, one_process, windows

from optimus_lightning import Plan, export_checkpoint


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


@pytest.mark.parametrize("version", [1, 2, 3])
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
    trainer = trainer_for(callbacks=[Moments()])  # a hook that reads the state keeps it whole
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
