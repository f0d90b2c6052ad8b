"""``self.log``, returned values and torchmetrics in a replayed step."""

import csv
import io
import re
from contextlib import redirect_stdout

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from support import toy
from support.toy import LAYOUT, Toy, collate
from support.training import Observer, loader, make_trainer

from optimus_lightning import Plan

SAMPLES = [toy.sample(n, images=n % 3, text=2 + n % 7) for n in range(24)]
GRIDS = pytest.mark.parametrize(("world", "pp"), [(2, 2), (4, 2)])


class Still(Toy):
    """Its weights never move, so one pass over the data gives every expected value."""

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


class Chatty(Still):
    def training_step(self, batch, batch_idx):
        hidden = self.inputs(batch)
        self.log("input", hidden[:, 0].mean())
        logits = self.head(self.norm(self.decode(hidden)))
        loss, first = self.loss(logits, batch), logits[:, 0, 0]
        self.log("loss", loss.item(), on_epoch=True, sync_dist=True, prog_bar=True)
        self.log_dict({"mean": first.mean()}, on_epoch=True, sync_dist=True)
        self.log("most", first.max(), reduce_fx="max", sync_dist=True)
        self.log("seen", len(first), reduce_fx=torch.sum, on_step=False, on_epoch=True, sync_dist=True)
        self.log("local", len(first), reduce_fx="sum")
        images = int(batch["image_counts"].sum())
        self.log("given", batch["image_counts"].square().sum() / max(1, images), batch_size=images)
        return {"loss": loss, "mean": first.mean(), "logits": logits}


class Outputs(pl.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.seen.append({name: float(value) for name, value in outputs.items()})


def chatty(pp, folder):
    observer, outputs, screen = Observer(), Outputs(), io.StringIO()
    options = {"logger": CSVLogger(folder, version=0), "log_every_n_steps": 1, "enable_progress_bar": True}
    strategy = {"llm": Plan(pp=pp), "layout": LAYOUT, "microbatch_size": 2}
    trainer = make_trainer(strategy, callbacks=[observer, outputs, TQDMProgressBar()], **options)
    with redirect_stdout(screen):
        trainer.fit(Chatty(), loader(SAMPLES, collate, 12 // dist.get_world_size()))
    final = {name: float(value) for name, value in trainer.callback_metrics.items()}
    return observer.metrics, final, outputs.seen, screen.getvalue()


def expected_values(samples):
    module, batch = Still(), collate(samples)
    with torch.no_grad():
        logits, counts = module(batch), batch["image_counts"]
        first = logits[:, 0, 0]
        values = {"loss": module.loss(logits, batch), "mean": first.mean(), "most": first.max()}
        values |= {"input": module.inputs(batch)[:, 0].mean(), "given": counts.square().sum() / counts.sum()}
    return {name: pytest.approx(float(value), abs=1e-5) for name, value in values.items()}


@GRIDS
def test_logged_values_are_those_of_the_whole_step(ranks, world, pp, tmp_path):
    results = ranks(world).run(chatty, pp=pp, folder=tmp_path)
    by_step, whole = [expected_values(SAMPLES[:12]), expected_values(SAMPLES[12:])], expected_values(SAMPLES)
    for steps, final, outputs, _ in results:
        for logged, output, expected in zip(steps, outputs, by_step, strict=True):
            assert {name: logged[name] for name in expected} == expected
            assert logged["local"] == 12
            assert output == {"loss": expected["loss"], "mean": expected["mean"]}
        assert (final["loss_epoch"], final["mean_epoch"], final["seen"]) == (whole["loss"], whole["mean"], 24)
    shown = re.findall(r"loss_step=([\d.]+)", results[0][3])
    assert float(shown[-1]) == pytest.approx(by_step[-1]["loss"].expected, abs=0.0051)  # the bar shows three digits
    with (tmp_path / "lightning_logs/version_0/metrics.csv").open() as file:
        written = [float(row["loss_step"]) for row in csv.DictReader(file) if row["loss_step"]]
    assert written == [expected["loss"] for expected in by_step]


def accumulated_outputs():
    outputs = Outputs()
    trainer = make_trainer({"layout": LAYOUT}, callbacks=[outputs], accumulate_grad_batches=2)
    trainer.fit(Still(), loader(SAMPLES, collate, 3))
    return [2 * output["loss"] for output in outputs.seen]  # Lightning divides by the window's length


def test_earlier_batches_of_a_window_repeat_the_previous_loss(ranks):
    first, second = expected_values(SAMPLES[:12])["loss"], expected_values(SAMPLES[12:])["loss"]
    assert ranks(2).run(accumulated_outputs) == [[0, first, first, second]] * 2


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
    expected = {"mean_step": module.mean.compute(), "mean_epoch": module.mean.compute(), "inputs": 24}
    expected |= {"ranking": module.ranking.compute(), **module.collection.compute()}
    for logged in ranks(world).run(measured, pp=pp):
        assert {name: logged[name] for name in expected} == pytest.approx({k: float(v) for k, v in expected.items()})


def mean_of_integers():
    strategy = make_trainer({}).strategy
    return float(strategy.reduce(torch.tensor(dist.get_rank() + 1), reduce_op="mean"))


def test_the_mean_of_integers_is_not_truncated(ranks):
    assert ranks(2).run(mean_of_integers) == [1.5, 1.5]
