"""Evaluation, on the gathered model and through the pipeline."""

from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from support import families, toy
from support.training import assert_close, loader, make_trainer, one_process, windows
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from optimus_lightning import Plan

SAMPLES = families.mixed_samples("llava", 16)
HELD_OUT = [families.sample("llava", 100 + n, images=1) for n in range(4)]
EVEN = [toy.sample(n, images=n % 3) for n in range(8)]
PIPELINED = {"llm": Plan(pp=2), "evaluation": "pipelined"}


class Generating(families.Wrapper):
    def __init__(self):
        super().__init__(families.model("llava"))

    def validation_step(self, batch, batch_idx):
        self.log("held_out", self.model(**batch).loss, sync_dist=True, batch_size=1)

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        inputs = {key: value for key, value in batch.items() if key != "labels"}
        return self.model.generate(**inputs, max_new_tokens=4, do_sample=False).tolist()


class Absentees(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        assert any(parameter.is_meta for parameter in module.parameters()), "evaluation kept the weights it was lent"

    def on_validation_epoch_end(self, trainer, module):
        assert bool(trainer.strategy.full_state_dict()) == trainer.is_global_zero
        assert not any(parameter.is_meta for parameter in module.parameters())


def held_out_loss(module):
    with torch.no_grad():
        return pytest.approx(float(module.model(**families.collate(HELD_OUT)).loss), rel=1e-4)


def all_entry_points(pp):
    module, held_out = Generating(), loader(HELD_OUT, families.collate, 1)
    trainer = make_trainer(
        {"llm": Plan(pp=pp)}, callbacks=[Absentees()], val_check_interval=1, accumulate_grad_batches=2
    )
    before = trainer.validate(module, held_out, verbose=False)[0]["held_out"]
    trainer.fit(module, loader(SAMPLES, families.collate, 1), held_out)
    after = trainer.test(module, held_out, verbose=False)[0]["held_out"]
    generated = trainer.predict(module, held_out)

    trained = one_process(Generating(), map(families.collate, windows(SAMPLES, 1, 2))).module
    assert (before, after) == (held_out_loss(Generating()), held_out_loss(trained))
    assert generated == [trained.predict_step(batch, 0) for batch in held_out]


@pytest.mark.parametrize(("world", "pp"), [(2, 2), (4, 2)])
def test_validate_fit_test_and_predict_on_one_trainer(ranks, world, pp):
    ranks(world).run(all_entry_points, pp=pp)


class Scoring(toy.Toy):
    def __init__(self):
        super().__init__()
        self.ranking = torchmetrics.classification.BinaryAUROC()
        self.collection = torchmetrics.MetricCollection([torchmetrics.MeanAbsoluteError(), torchmetrics.R2Score()])

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("length", float(batch["labels"].shape[1]), batch_size=1)
        logits = self(batch)
        self.log("held_out", self.loss(logits, batch), sync_dist=True, prog_bar=True, batch_size=len(logits))
        if dataloader_idx == 0:
            score, target = logits[:, :2, 0].flatten().sigmoid(), batch["input_ids"][:, :2].flatten() % 2
            self.log("batch_ranking", self.ranking(score, target), batch_size=1)
            self.collection.update(score, target.float())
            self.log_dict({"ranking": self.ranking, **self.collection}, add_dataloader_idx=False, batch_size=1)

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return {"index": batch_idx, "logits": self(batch)}


def evaluate_all(evaluation, pp, schedule):
    """Validation before, within and after a fit, with two loaders. Ranks get unequal numbers of batches, or none."""
    module, world = Scoring(), dist.get_world_size()
    module.allow_zero_length_dataloader_with_multiple_devices = True
    held_out = [loader(toy.mixed_samples(count, seed=count), toy.collate, 2) for count in (4 * world, 2 * world + 1)]
    arguments = {"llm": Plan(pp=pp), "layout": toy.LAYOUT, "evaluation": evaluation, "schedule": schedule}
    trainer, cut = make_trainer(arguments, val_check_interval=1), []
    module.on_validation_batch_end = lambda *_: cut.append(any(p.is_meta for p in module.parameters()))
    results = [trainer.validate(module, held_out, verbose=False)]
    trainer.fit(module, loader(toy.mixed_samples(4 * world), toy.collate, 2), held_out)
    results += [dict(trainer.callback_metrics), trainer.test(module, held_out, verbose=False)]
    results += [
        trainer.predict(module, loader(toy.mixed_samples(count), toy.collate, 2)) for count in (1, 2 * world + 1)
    ]
    assert set(cut) == {evaluation == "pipelined"}
    return results


def both_ways(pp, schedule):
    gathered, pipelined = (evaluate_all(evaluation, pp, schedule) for evaluation in ("gathered", "pipelined"))
    assert {"ranking", "R2Score", "held_out/dataloader_idx_1"} <= gathered[1].keys()
    torch.testing.assert_close(pipelined, gathered, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("world", "pp", "schedule"), [(2, 2, "balanced"), (4, 2, "auto")])
def test_pipelined_evaluation_equals_gathered(ranks, world, pp, schedule):
    ranks(world).run(both_ways, pp=pp, schedule=schedule)


class WholeOutput(Generating):
    def predict_step(self, batch, batch_idx):
        return self.model(**batch, output_hidden_states=True).hidden_states


def pipelined_llava():
    trainer, held_out = make_trainer(PIPELINED), loader(HELD_OUT, families.collate, 1)
    assert trainer.validate(Generating(), held_out, verbose=False)[0]["held_out"] == held_out_loss(Generating())
    with pytest.raises(ValueError, match=r"generate\(\).*evaluation='gathered'"):
        trainer.predict(Generating(), held_out)
    with torch.no_grad():
        expected = [WholeOutput().eval().predict_step(batch, 0) for batch in held_out]
    torch.testing.assert_close(trainer.predict(WholeOutput(), held_out), expected, rtol=1e-4, atol=1e-5)


def test_pipelined_evaluation_gives_inner_states_but_cannot_generate(ranks):
    ranks(2).run(pipelined_llava)


class Worsening(Scoring):
    """Samples with as many targets each make the mean over ranks that of one big batch."""

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.02, maximize=True)


def decisions(evaluation, folder):
    best = ModelCheckpoint(folder, "{epoch}-{loss:.3f}-{held_out:.3f}", monitor="held_out", save_top_k=2)
    callbacks = [best, EarlyStopping("held_out", patience=2), EarlyStopping("loss", patience=9)]
    options = {"callbacks": callbacks, "enable_checkpointing": True, "max_epochs": 9, "log_every_n_steps": 1}
    strategy = {"llm": Plan(pp=2), "layout": toy.LAYOUT, "evaluation": evaluation}
    trainer = make_trainer(strategy, logger=TensorBoardLogger(folder / "board", "", ""), **options)
    data = loader(EVEN, toy.collate, 2)
    trainer.fit(Worsening(), data, data)
    return trainer.current_epoch, sorted(Path(path).name for path in best.best_k_models)


@pytest.mark.parametrize("evaluation", ["gathered", "pipelined"])
def test_all_ranks_stop_early_and_keep_the_same_checkpoints(ranks, evaluation, tmp_path):
    results = ranks(4).run(decisions, evaluation=evaluation, folder=tmp_path)
    epochs, kept = results[0]
    assert results == [(3, kept)] * 4 and sorted(path.name for path in tmp_path.glob("*.ckpt")) == kept
    losses = one_process(Worsening(), [toy.collate(EVEN)] * epochs).losses
    assert [name.split("-held_out")[0] for name in kept] == [f"epoch={n}-loss={losses[n]:.3f}" for n in (0, 1)]
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx(losses, rel=1e-4)


class Disagreeing(toy.Toy):
    """Every rank sees a better second epoch. After that, only the last rank goes on improving."""

    def __init__(self):
        super().__init__(depth=2)
        self.mean = torchmetrics.MeanMetric()

    def validation_step(self, batch, batch_idx):
        last = self.global_rank == self.trainer.world_size - 1
        value = float([9, 5, 4, 3, 2][self.current_epoch] if last else [8, 4, 6, 7, 8][self.current_epoch])
        self.mean.update(value)
        self.log_dict({"own": value, "metric": self.mean}, batch_size=1)
        self.log("synced", value, sync_dist=True, batch_size=1)


def monitored(monitor, folder):
    best = ModelCheckpoint(folder, "{epoch}", monitor=monitor, save_top_k=1)
    options = {"callbacks": [best, EarlyStopping(monitor, patience=2)], "enable_checkpointing": True, "max_epochs": 5}
    trainer = make_trainer({"llm": Plan(pp=2), "layout": toy.LAYOUT}, **options)
    data = loader(toy.mixed_samples(4), toy.collate, 2)
    trainer.fit(Disagreeing(), data, data)
    return trainer.current_epoch, Path(best.best_model_path).name, float(trainer.callback_metrics[monitor])


@pytest.mark.parametrize(("monitor", "values"), [("own", [7, 3]), ("synced", [5, 5]), ("metric", [5, 5])])
def test_ranks_that_see_different_values_take_one_decision(ranks, monitor, values, tmp_path):
    assert ranks(2).run(monitored, monitor=monitor, folder=tmp_path) == [(4, "epoch=1.ckpt", value) for value in values]
    assert [path.name for path in tmp_path.iterdir()] == ["epoch=1.ckpt"]


def two_trainers():
    module = Generating()
    for plan, samples in ((Plan(pp=4), SAMPLES[:8]), (Plan(layers=(1, 3)), SAMPLES[8:])):
        trainer = make_trainer({"llm": plan}, limit_val_batches=0)
        trainer.fit(module, loader(samples, families.collate, 2))
    expected = one_process(Generating(), map(families.collate, windows(SAMPLES, 2))).module.state_dict()
    for name, value in trainer.strategy.full_state_dict().items():
        assert_close(value, expected[name], 2e-4, name)


def test_a_module_moves_on_to_a_trainer_with_another_plan(ranks):
    ranks(4).run(two_trainers)
