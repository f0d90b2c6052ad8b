"""Checkpoints hold the whole model, so they move between plans and strategies."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from support import toy
from support.toy import LAYOUT, Toy, collate
from support.training import assert_close, loader, make_trainer, one_process, windows

from optimus_lightning import Plan

SAMPLES = toy.mixed_samples(16)
FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1.ckpt"


class Warming(Toy):
    def __init__(self):
        super().__init__(depth=4)

    def configure_optimizers(self):
        rest = [p for name, p in self.named_parameters() if not name.startswith("head")]
        optimizer = torch.optim.SGD([{"params": self.head.parameters(), "lr": 0.3}, {"params": rest}], 0.1, 0.9)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.25, total_iters=4)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def train(plan, epochs, folder=None, resume=None):
    """Two steps of 8 samples an epoch. The weights must be those of an unbroken run in one process."""
    callbacks = [ModelCheckpoint(folder, "saved")] if folder else []
    trainer = make_trainer(
        {"llm": plan, "layout": LAYOUT}, max_epochs=epochs, callbacks=callbacks, enable_checkpointing=bool(folder)
    )
    size = 8 // trainer.world_size
    trainer.fit(Warming(), loader(SAMPLES, collate, size), ckpt_path=resume)
    expected = one_process(Warming(), map(collate, windows(SAMPLES, size) * epochs)).module.state_dict()
    for name, value in trainer.strategy.full_state_dict().items():
        assert_close(value, expected[name], 2e-4, name)
    return trainer.global_step


def resume_under_ddp(path):
    trainer = make_trainer(DDPStrategy(find_unused_parameters=True), max_epochs=2)
    trainer.fit(Warming(), loader(SAMPLES, collate, 4), ckpt_path=path)
    return trainer.global_step


def test_a_checkpoint_resumes_under_any_plan(ranks, tmp_path):
    ranks(4).run(train, plan=Plan(pp=2), epochs=1, folder=tmp_path)
    for world, plan in ((4, Plan(pp=4)), (2, Plan(interleave=2)), (2, Plan(pp=1))):
        assert ranks(world).run(train, plan=plan, epochs=2, resume=tmp_path / "saved.ckpt") == [4] * world
    assert ranks(2).run(resume_under_ddp, path=tmp_path / "saved.ckpt") == [4, 4]


def test_format_1_still_resumes(ranks):
    assert torch.load(FORMAT_1, weights_only=True)["optimus_format"] == 1
    assert ranks(2).run(train, plan=Plan(), epochs=2, resume=FORMAT_1) == [4, 4]


def refused(path):
    with pytest.raises(ValueError, match=r"newer\.ckpt has checkpoint format 99"):
        train(Plan(), 2, resume=path)


def test_a_newer_format_is_refused(ranks, tmp_path):
    torch.save(torch.load(FORMAT_1, weights_only=True) | {"optimus_format": 99}, tmp_path / "newer.ckpt")
    ranks(2).run(refused, path=tmp_path / "newer.ckpt")
