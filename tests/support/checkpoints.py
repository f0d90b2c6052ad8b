"""A short run with two learning rates and a warm-up, for the tests of saving and resuming."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from optimus_lightning import Plan, export_checkpoint
from support import toy
from support.toy import LAYOUT, Toy, collate
from support.training import assert_close, loader, make_trainer, one_process, windows

SAMPLES = toy.mixed_samples(16)
FIXTURES = Path(__file__).parents[1] / "fixtures"


class Warming(Toy):
    def __init__(self, **options):
        super().__init__(**{"depth": 4} | options)

    def configure_optimizers(self):
        rest = [p for name, p in self.named_parameters() if not name.startswith("head")]
        optimizer = torch.optim.SGD([{"params": self.head.parameters(), "lr": 0.3}, {"params": rest}], 0.1, 0.9)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.25, total_iters=4)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def trainer_for(plan=None, callbacks=(), sharded=True, **options):
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    strategy = {"llm": plan or Plan(pp=2), "layout": LAYOUT, "sharded_checkpoints": sharded}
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


@pytest.fixture(scope="module")
def saved(ranks, tmp_path_factory):
    """One epoch under pp=2 x dp=2. Tests copy it before they change it."""
    folder = tmp_path_factory.mktemp("saved")
    ranks(4).run(save_an_epoch, folder=folder)
    return folder / "saved.ckpt"


def step_of(path, scratch):
    whole = export_checkpoint(path, scratch / "whole.ckpt", format="lightning")
    step = torch.load(whole, weights_only=True)["global_step"]
    whole.unlink()
    return step
