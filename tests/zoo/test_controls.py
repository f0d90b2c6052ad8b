"""FineTune's options decide which weights train, and how fast."""

import re
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import LambdaCallback
from support import chats
from support.training import make_trainer

from optimus_lightning import Plan, export_checkpoint
from optimus_lightning.cli.validating import KeepBest
from optimus_lightning.errors import OptimusError
from optimus_lightning.zoo import FineTune

ENCODER, PROJECTOR = r"(vision_model|_tower|visual(?!\.merger))\.", "projector|connector|merger"


def built(family="llava", **options):
    module = FineTune(chats.folder() / family, **options)
    module.configure_model()
    return module


def optimizer_of(module):
    module.trainer = SimpleNamespace(estimated_stepping_batches=10, ckpt_path=None)
    configured = module.configure_optimizers()
    return configured["optimizer"], configured["lr_scheduler"]["scheduler"]


@pytest.mark.parametrize("family", chats.FAMILIES)
def test_each_way_to_tune_trains_its_own_weights(family):
    for options, pattern in [
        ({"tune": "projector"}, PROJECTOR),
        ({"tune": "full"}, ""),
        ({"tune": "full", "parts": ["encoder", "projector"]}, f"{ENCODER}|{PROJECTOR}"),
        ({}, r"_model\.layers\..*lora_"),
        ({"parts": ["encoder", "projector"]}, f"{ENCODER}.*lora_|({PROJECTOR}).*modules_to_save"),
    ]:
        trains = {name: parameter.requires_grad for name, parameter in built(family, **options).named_parameters()}
        trains.pop("model.model.audio_tower.embed_positions.weight", None)  # fixed sinusoids
        assert any(trains.values()) and trains == {name: bool(re.search(pattern, name)) for name in trains}


def test_adapters_have_their_targets_alpha_and_dropout():
    module = built(lora_rank=2, lora_alpha=3, lora_dropout=0.25, lora_targets=["q_proj", "mlp.up_proj"])
    layers = {name: layer for name, layer in module.named_modules() if hasattr(layer, "lora_A")}
    assert len(layers) == 8 and all(re.search(r"language_model.*(q|up)_proj$", name) for name in layers)
    assert {(layer.scaling["default"], layer.lora_dropout["default"].p) for layer in layers.values()} == {(1.5, 0.25)}


def test_each_part_has_its_rate_and_only_matrices_decay():
    module = built(tune="full", lr=0.1, encoder_lr=0.2, projector_lr=0.3, weight_decay=0.4)
    groups = {parameter: group for group in optimizer_of(module)[0].param_groups for parameter in group["params"]}
    for name, parameter in module.named_parameters():
        rate = 0.3 if re.search(PROJECTOR, name) else 0.2 if re.search(ENCODER, name) else 0.1
        assert (groups[parameter]["initial_lr"], groups[parameter]["weight_decay"]) == (
            rate,
            0.4 * (parameter.ndim > 1),
        )


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({"warmup": 2, "schedule": "linear"}, {0: 0, 1: 0.5, 2: 1, 8: 0.25}),
        ({"warmup": 0.4, "schedule": "constant"}, {1: 0.25, 4: 1, 9: 1}),
        ({}, {0: 0, 1: 1, 4: 0.75, 7: 0.25}),
    ],
)
def test_the_rate_follows_the_warm_up_and_the_schedule(options, rates):
    (factor,) = optimizer_of(built(**options))[1].lr_lambdas
    assert {step: factor(step) for step in rates} == pytest.approx(rates)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parts": ["vit"]}, "parts takes some of encoder, projector, llm, not vit"),
        ({"tune": "projector", "parts": ["llm"]}, "Leave parts out"),
        ({"parts": ["projector"]}, "no layers for adapters in its projector"),
        ({"encoder_lr": 0.1}, "encoder_lr is set, but the encoder does not train"),
        ({"lora_targets": ["qkv"]}, "lora_targets has qkv, but .* k_proj"),
        ({"tune": "full", "lora_alpha": 8}, "lora_alpha needs tune=lora"),
        ({"adapter": "a", "lora_rank": 8}, "The adapter has its own lora_rank"),
        ({"adapter": "/no/such/folder"}, "Cannot load the adapter"),
        ({"lora_dropout": 1}, "lora_dropout must be"),
        ({"warmup": 1.5}, "warmup takes a number of steps or a share"),
        ({"schedule": "step"}, "schedule takes one of cosine, linear, constant"),
        ({"weight_decay": -1}, "weight_decay must be"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(options, message):
    with pytest.raises(OptimusError, match=message):
        built(**options)


def test_a_run_that_would_learn_nothing_or_at_another_rate_is_refused(tmp_path):
    def fit(resume=None, **options):
        trainer = pl.Trainer(max_steps=1, accelerator="cpu", barebones=True)
        data = chats.data(chats.folder(), "llava", [chats.chat("Q", "A")])
        trainer.fit(FineTune(chats.folder() / "llava", **options), datamodule=data, ckpt_path=resume)
        return trainer

    fit().save_checkpoint(path := tmp_path / "a.ckpt")
    for options, message in [
        ({"tune": "projector"}, "Only the projector would train, but no row has an image"),
        ({"val_answers": 1}, "val_answers needs held-out rows"),
        ({"resume": path, "lr": 0.5}, "was trained with lr=0.0002, not 0.5"),
        ({"resume": path, "lora_alpha": 1}, "was trained with lora_alpha=32, not 1"),
    ]:
        with pytest.raises(OptimusError, match=message):
            fit(**options)


def test_settings_that_do_nothing_are_reported():
    with pytest.warns(match="lora_rank=4 has no effect"):
        module = built(tune="full", lora_rank=4, warmup=10)
    with pytest.warns(match="never reaches its learning rate"):
        optimizer_of(module)


def resume_with_larger_batches(home, folder):
    def rates(strategy, batch_size, resume=None, **options):
        found, module = [], FineTune(home / "llava", lr=1, warmup=0, schedule="linear")
        watch = LambdaCallback(on_before_optimizer_step=lambda *given: found.append(given[2].param_groups[0]["lr"]))
        data = chats.data(home, "llava", [chats.chat("Q", "A")] * 16, batch_size=batch_size)
        trainer = make_trainer(strategy, callbacks=[watch], **options)
        trainer.fit(module, datamodule=data, ckpt_path=resume)
        return found, trainer

    for strategy in ("ddp", {"llm": Plan(pp=2)}):
        rates(strategy, 2, max_epochs=2, max_steps=6)[1].save_checkpoint(folder / "a.ckpt")
        assert rates(strategy, 4, folder / "a.ckpt", max_epochs=3)[0] == pytest.approx([3 / 9, 2 / 9, 1 / 9])


def test_a_resumed_schedule_ends_with_the_steps_that_are_left(ranks, tmp_path):
    ranks(2).run(resume_with_larger_batches, home=chats.folder(), folder=tmp_path)


def train_in_bf16(home, folder):
    for sharded in (False, True):
        trainer = make_trainer({"llm": Plan(pp=1), "sharded_checkpoints": sharded}, precision="bf16-true")
        data = chats.data(home, "llava", [chats.chat("Q", "A")] * 4, batch_size=2)
        trainer.fit(FineTune(home / "llava", tune="full", lr=1e-6), datamodule=data)
        trainer.save_checkpoint(folder / f"{sharded}.ckpt")


def test_a_float32_export_keeps_the_steps_that_bfloat16_rounds_away(ranks, tmp_path):
    ranks(2).run(train_in_bf16, home=chats.folder(), folder=tmp_path)
    load = transformers.AutoModelForImageTextToText.from_pretrained
    start = load(chats.folder() / "llava").lm_head.weight.bfloat16().float()
    for name in ("False", "True"):
        end = load(export_checkpoint(tmp_path / f"{name}.ckpt", tmp_path / name, dtype="float32")).lm_head.weight
        assert (end - start).abs().median().item() == pytest.approx(1e-6, rel=0.05)


def test_the_best_checkpoint_is_remembered_in_a_folder_that_has_moved(tmp_path):
    def fit(name, epochs, loss, **options):
        module, best = FineTune(chats.folder() / "llava"), KeepBest(tmp_path / name, "best", "val/loss")
        module.validation_step = lambda batch, batch_idx: module.log("val/loss", loss, batch_size=1)
        trainer = pl.Trainer(max_epochs=epochs, accelerator="cpu", callbacks=[best], logger=False)
        data = chats.data(chats.folder(), "llava", [chats.chat("Q", "A")] * 2, val_size=1)
        trainer.fit(module, datamodule=data, **options)
        return best.best_model_path, float(best.best_model_score)

    fit("old", 1, 1.0)
    path = (tmp_path / "old").rename(tmp_path / "new") / "best.ckpt"
    assert fit("new", 2, 2.0, ckpt_path=path) == (str(path), 1.0) and torch.load(path)["global_step"] == 1
