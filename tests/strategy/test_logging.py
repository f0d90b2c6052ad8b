"""``self.log``, returned values and torchmetrics are Lightning's own, as under DDP."""

import csv
import io
import re
from contextlib import redirect_stdout

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from support import steps, toy
from support.toy import LAYOUT, Toy, collate
from support.training import loader, make_trainer

from optimus_lightning import Plan

SAMPLES = [toy.sample(n, images=n % 3, text=2 + n % 7) for n in range(24)]
GRIDS = pytest.mark.parametrize(("world", "pp"), [(2, 2), (4, 2)])


class Chatty(steps.Toy):
    by_targets = True

    def training_step(self, batch, batch_idx):
        hidden = self.inputs(batch)
        self.log("input", hidden[:, 0].mean())
        logits = self.head(self.norm(self.decode(hidden)))
        loss, first = self.loss(logits, batch), logits[:, 0, 0]
        self.log("loss", loss.item(), on_epoch=True, sync_dist=True, prog_bar=True)
        self.log_dict({"mean": first.mean()}, on_epoch=True, sync_dist=True)
        self.log("most", first.max(), reduce_fx="max", sync_dist=True)
        self.log("rows", len(first), reduce_fx=torch.sum, on_step=False, on_epoch=True, sync_dist=True)
        self.log("given", first.min(), on_epoch=True, batch_size=self.targets(batch))
        if self.trainer.is_global_zero:
            self.log("rank zero", loss, rank_zero_only=True)
        return {"loss": loss, "logits": logits.detach()}


class ReadsOutputs(Chatty):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen.append((outputs, dict(self.trainer.callback_metrics)))


class Accumulating(Chatty):
    accumulate, steps = 2, 3


class ReadsAccumulatedOutputs(Chatty):
    accumulate, steps, says = 2, 3, ("one by one, as ReadsAccumulatedOutputs.on_train_batch_end reads its outputs",)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("returned", outputs["loss"] * (1 + batch_idx), on_epoch=True, batch_size=1)


@pytest.mark.parametrize("world", [2, 4])
@steps.cases(ReadsOutputs, Accumulating, ReadsAccumulatedOutputs)
def test_logs_and_outputs_equal_those_under_ddp(ranks, world, case):
    ranks(world).run(steps.check, case=case)


class Still(Toy):
    """Its weights never move, so one pass over the data gives every expected value."""

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def shown_and_written(folder):
    options = {"logger": CSVLogger(folder, version=0), "log_every_n_steps": 1, "enable_progress_bar": True}
    trainer = make_trainer({"llm": Plan(pp=2), "layout": LAYOUT}, callbacks=[TQDMProgressBar()], **options)
    module, data = Still(), loader(SAMPLES, collate, 6)
    with redirect_stdout(screen := io.StringIO()):
        trainer.fit(module, data)
    return screen.getvalue(), [Still().loss(Still()(batch), batch).item() for batch in data]


def test_a_synced_value_reaches_the_bar_and_the_logger(ranks, tmp_path):
    (screen, first), (_, second) = ranks(2).run(shown_and_written, folder=tmp_path)
    means = [sum(pair) / 2 for pair in zip(first, second, strict=True)]
    assert float(re.findall(r"loss=([\d.]+)", screen)[-1]) == pytest.approx(means[-1], abs=0.0051)  # three digits
    with (tmp_path / "lightning_logs/version_0/metrics.csv").open() as file:
        assert [float(row["loss"]) for row in csv.DictReader(file)] == pytest.approx(means, abs=1e-5)


class Measured(Still):
    def __init__(self):
        super().__init__()
        self.mean, self.inputs_seen = torchmetrics.MeanMetric(), torchmetrics.SumMetric()
        self.ranking = torchmetrics.classification.BinaryAUROC()  # its states are lists
        pair = [torchmetrics.classification.BinaryPrecision(), torchmetrics.classification.BinaryRecall()]
        self.collection = torchmetrics.MetricCollection([*pair, torchmetrics.MeanAbsoluteError()])

    def update(self, batch):
        self.inputs_seen.update(len(batch["labels"]))
        logits = self(batch)
        score, target = logits[:, 0, 0].detach().sigmoid(), batch["image_counts"] % 2
        self.mean(score)
        self.ranking.update(score, target)
        self.collection.update(score, target)
        return logits

    def training_step(self, batch, batch_idx):
        logits = self.update(batch)
        self.log("mean", self.mean, on_step=True, on_epoch=True)
        self.log_dict({"ranking": self.ranking, "inputs": self.inputs_seen}, on_step=False, on_epoch=True)
        self.log_dict(self.collection, on_step=False, on_epoch=True)
        return self.loss(logits, batch)


def measured(pp):
    trainer = make_trainer({"llm": Plan(pp=pp), "layout": LAYOUT}, max_epochs=2)
    trainer.fit(Measured(), loader(SAMPLES, collate, 24 // dist.get_world_size()))
    return {name: float(value) for name, value in trainer.callback_metrics.items()}


@GRIDS
def test_metrics_count_each_sample_once(ranks, world, pp):
    module = Measured()
    module.update(collate(SAMPLES))
    expected = {"mean_epoch": module.mean.compute(), "inputs": 24}
    expected |= {"ranking": module.ranking.compute(), **module.collection.compute()}
    for rank, logged in enumerate(ranks(world).run(measured, pp=pp)):
        (own := Measured()).update(collate(SAMPLES[rank::world]))
        expected["mean_step"] = own.mean.compute()
        assert {name: logged[name] for name in expected} == pytest.approx({k: float(v) for k, v in expected.items()})


def mean_of_integers():
    strategy = make_trainer({}).strategy
    return float(strategy.reduce(torch.tensor(dist.get_rank() + 1), reduce_op="mean"))


def test_the_mean_of_integers_is_not_truncated(ranks):
    assert ranks(2).run(mean_of_integers) == [1.5, 1.5]
