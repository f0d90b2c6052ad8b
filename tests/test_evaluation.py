"""Evaluation runs untouched, on the whole model."""

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from support import families
from support.training import assert_close, loader, make_trainer, one_process, windows

from optimus_lightning import Plan

SAMPLES = families.mixed_samples("llava", 16)
HELD_OUT = [families.sample("llava", 100 + n, images=1) for n in range(4)]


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


def after_training():
    module = Generating()
    make_trainer("optimus", limit_val_batches=0).fit(module, loader(SAMPLES[:4], families.collate, 2))
    with pytest.raises(ValueError, match=r"is on another pipeline stage.*full_state_dict"):
        module.model(**families.collate(HELD_OUT))
    assert not any("forward" in vars(part) for part in module.modules())
    return dist.get_rank()


def test_a_cut_model_refuses_to_run_alone(ranks):
    assert ranks(2).run(after_training) == [0, 1]
