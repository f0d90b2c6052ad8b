"""Trains one module under a strategy and under DDP. All rows have as many targets, so the two must agree."""

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from optimus_lightning import Plan
from support import families
from support.training import assert_close, make_trainer

BARE, STAGES, SPLIT = {"llm": "auto"}, {"llm": Plan(pp=2)}, {"llm": Plan(pp=1, tp=2)}


def batches(count, start=0, rows=2):
    firsts = ((start + index * dist.get_world_size() + dist.get_rank()) * rows for index in range(count))
    made = [[families.sample("llava", number, 1, 6) for number in range(first, first + rows)] for first in firsts]
    return DataLoader(made, batch_size=None, collate_fn=families.collate)


class Script:
    """What a test varies. It is mixed into a LightningModule. ``seen`` must equal that of the same rank under DDP."""

    count, flags, tolerance = 3, {}, 2e-4

    def __init__(self):
        super().__init__()
        self.model, self.seen = families.model("llava", num_key_value_heads=2), []
        self.build()

    def build(self):
        pass

    def training_step(self, batch, batch_idx):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)

    def options(self):
        return dict(self.flags)

    def afterwards(self, trainer):
        pass


class Module(Script, pl.LightningModule):
    pass


def fit(case, strategy, ckpt_path=None, **options):
    module = case()
    trainer = make_trainer(strategy, **module.options() | options)
    validation = batches(1, start=50) if hasattr(case, "validates") else None
    trainer.fit(module, batches(module.count), validation, ckpt_path=ckpt_path)
    module.afterwards(trainer)
    return module


def assert_alike(module, reference):
    expected = reference.state_dict()
    assert list(module.state_dict()) == list(expected)
    for name, value in module.state_dict().items():
        assert_close(value, expected[name], module.tolerance, name)
    torch.testing.assert_close(module.seen, reference.seen, rtol=5 * module.tolerance, atol=module.tolerance / 10)


def as_under_ddp(case, strategy):
    module = fit(case, strategy)
    assert_alike(module, fit(case, "ddp_find_unused_parameters_true"))
    return module.trainer.strategy._described
