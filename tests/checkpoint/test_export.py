"""What is exported from a sharded checkpoint gives the trained model's logits."""

import sys

import lightning.pytorch as pl
import peft
import pytest
import torch
import transformers
from commands import run
from lightning.pytorch.strategies import DDPStrategy
from safetensors.torch import load_file
from support import chats, families
from support.training import loader, make_trainer
from tokenizers import Tokenizer, models

from optimus_lightning import Plan, export_checkpoint
from optimus_lightning.zoo import FineTune

pytestmark = pytest.mark.filterwarnings("ignore:The export has no processor")
Model = transformers.AutoModelForImageTextToText


def logits(model, family):
    with torch.no_grad():
        return model.eval()(**families.collate([families.sample(family, seed, seed % 3) for seed in range(3)])).logits


def tokenizer(word):
    return transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"?": 0, word: 1}, "?")))


class Tuned(families.Wrapper):
    family = ""

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 0.01)

    def predict_step(self, batch, batch_idx):
        return logits(self.model, self.family)


class Frugal(Tuned):
    """Leaves frozen weights out of its checkpoints."""

    def on_save_checkpoint(self, checkpoint):
        trained = {name for name, p in self.named_parameters() if p.requires_grad}
        checkpoint["state_dict"] = {key: value for key, value in checkpoint["state_dict"].items() if key in trained}


def build(base, adapter):
    model = Model.from_pretrained(base).train()
    extra = ["multi_modal_projector"] if adapter == "with a projector" else None
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], modules_to_save=extra)
    if adapter == "injected":
        model.add_adapter(config)
    elif adapter:
        model = peft.get_peft_model(model, config)
    if adapter == "and a loose head":
        model.get_output_embeddings().requires_grad_()
    return (Frugal if adapter == "frugal" else Tuned)(model)


def trained(family, base, path, pp=2, epochs=1, resume=None, adapter=None, word=None):
    """Train, save, and return the logits of the model as it is on the ranks."""
    module = build(base, adapter)
    module.family, module.processor = family, word and tokenizer(word)
    strategy = {"llm": Plan(pp=pp)} if pp else DDPStrategy(find_unused_parameters=True)
    trainer = make_trainer(strategy, max_epochs=epochs)
    trainer.fit(module, loader(families.mixed_samples(family, 8), families.collate, 2), ckpt_path=resume)
    trainer.save_checkpoint(path)
    assert trainer.global_step == 2 * epochs
    return trainer.predict(module, [0])[0].numpy()


def pretrained(family, folder):
    families.model(family).save_pretrained(folder / "base")
    return folder / "base"


def assert_same(model, family, expected, base, tolerance=0.0):
    expected = torch.from_numpy(expected)
    assert (logits(Model.from_pretrained(base), family) - expected).abs().max() > 0.01, "training changed nothing"
    torch.testing.assert_close(logits(model, family), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("family", ["idefics3", "gemma3"])  # Gemma ties its embeddings
def test_saved_under_pp_resumed_under_dp_and_exported(ranks, tmp_path, family):
    options = {"family": family, "base": pretrained(family, tmp_path), "word": "ours"}
    ranks(2).run(trained, path=tmp_path / "a.ckpt", **options)
    expected, _ = ranks(2).run(trained, path=tmp_path / "b.ckpt", pp=1, epochs=2, resume=tmp_path / "a.ckpt", **options)
    folder = export_checkpoint(tmp_path / "b.ckpt", tmp_path / "model")
    model, report = Model.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert_same(model, family, expected, options["base"], 1e-5)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == (family == "gemma3")
    assert (folder / "model.safetensors").exists()
    assert "ours" in transformers.PreTrainedTokenizerFast.from_pretrained(folder).get_vocab()


@pytest.mark.parametrize("adapter", ["wrapped", "injected", "with a projector", "frugal"])
def test_a_lora_run(ranks, tmp_path, adapter):
    base, path = pretrained("llava", tmp_path), tmp_path / "a.ckpt"
    expected, _ = ranks(2).run(trained, family="llava", base=base, path=path, adapter=adapter)
    folder = export_checkpoint(path, tmp_path / "adapter", format="peft")
    stored = peft.load_peft_weights(str(folder), device="cpu")
    for layer in range(4):
        (key,) = (key for key in stored if f"language_model.layers.{layer}.self_attn.q_proj.lora_B" in key)
        assert stored[key].abs().max() > 0
    assert_same(peft.PeftModel.from_pretrained(Model.from_pretrained(base), folder), "llava", expected, base, 1e-5)
    assert peft.PeftConfig.from_pretrained(folder).base_model_name_or_path == str(base)
    assert_same(Model.from_pretrained(export_checkpoint(path, tmp_path / "merged")), "llava", expected, base, 1e-4)


def test_an_adapter_that_would_lose_trained_weights_is_refused(ranks, tmp_path):
    base, path = pretrained("llava", tmp_path), tmp_path / "a.ckpt"
    ranks(2).run(trained, family="llava", base=base, path=path, adapter="and a loose head")
    with pytest.raises(ValueError, match=r"lm_head\.weight was trained but is no part of an adapter"):
        export_checkpoint(path, tmp_path / "adapter", format="peft")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.ckpt", "base"]


def test_a_ddp_checkpoint_takes_its_config_from_the_base(ranks, tmp_path):
    base, path = pretrained("llava", tmp_path), tmp_path / "a.ckpt"
    expected, _ = ranks(2).run(trained, family="llava", base=base, path=path, pp=None)
    with pytest.raises(ValueError, match=r"records no Hugging Face model.*base="):
        export_checkpoint(path, tmp_path / "model")
    folder = export_checkpoint(path, tmp_path / "model", base=base)
    assert_same(Model.from_pretrained(folder), "llava", expected, base, 1e-5)


@pytest.mark.parametrize(
    ("source", "precision", "tune"),
    [("bfloat16", "32-true", "full"), ("bfloat16", "bf16-mixed", "lora"), ("float32", "bf16-mixed", "projector")],
)
def test_an_export_has_the_sources_type_unless_asked(tmp_path, source, precision, tune):
    Model.from_pretrained(chats.folder() / "llava", dtype=source).save_pretrained(base := tmp_path / "base")
    trainer = pl.Trainer(max_steps=1, accelerator="cpu", precision=precision, barebones=True)
    data = chats.data(chats.folder(), "llava", [chats.chat("Q", "A", image="0.png")])
    trainer.fit(FineTune(base, tune=tune, lr=0.1), datamodule=data)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    for asked in (None, "float32", "float16"):
        folder = export_checkpoint(tmp_path / "a.ckpt", tmp_path / str(asked), dtype=asked)
        wanted, saved = getattr(torch, asked or source), load_file(folder / "model.safetensors")
        assert {each.dtype for each in (*saved.values(), *Model.from_pretrained(folder).parameters())} == {wanted}
    before, after = load_file(base / "model.safetensors"), load_file(tmp_path / "None" / "model.safetensors")
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed and (tune == "full" or not any("vision_tower" in name for name in changed))


def test_the_command_and_its_errors(ranks, tmp_path):
    base, path = pretrained("llava", tmp_path), tmp_path / "step=2.ckpt"
    expected, _ = ranks(2).run(trained, family="llava", base=base, path=path)
    command = (sys.executable, "-m", "optimus_lightning.cli", "export", f'checkpoint="{path.name}"', "output=model")
    assert "Wrote model" in run(*command, cwd=tmp_path)
    assert_same(Model.from_pretrained(tmp_path / "model"), "llava", expected, base, 1e-5)

    for options, message in (
        ({"output": tmp_path / "model"}, "already exists"),
        ({"output": path / "manifest.json" / "below"}, "Cannot export to"),
        ({"format": "onnx"}, "format='onnx' is unknown"),
        ({"dtype": "int8"}, "dtype='int8' is unknown"),
        ({"format": "peft"}, "records no peft adapter"),
        ({"format": "lightning", "base": base}, "neither module= nor base="),
        ({"module": "other"}, r"models at \['model'\]"),
    ):
        with pytest.raises(ValueError, match=message):
            export_checkpoint(path, **{"output": tmp_path / "new"} | options)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["base", "model", "step=2.ckpt"]
