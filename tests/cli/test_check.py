"""`optimus check`, and through it the recipe with two encoders, on tiny random models."""

import re
import sys
from unittest import mock

import pytest
import torch
import transformers
from commands import run
from hydra import compose, initialize_config_dir
from lightning.pytorch import Callback, Trainer
from support import families

from optimus_lightning.cli import CONF_DIR
from optimus_lightning.cli.check import check
from optimus_lightning.cli.reference import measure
from optimus_lightning.zoo import TinyLlava, TwoEncoders, TwoEncodersDigits
from optimus_lightning.zoo.two_encoders import CLIP, IMAGE, TEXT

pytestmark = pytest.mark.timeout(150)


class WithDropout(TinyLlava):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.model.lm_head = torch.nn.Sequential(torch.nn.Dropout(0.5), self.model.lm_head)
        for layer in self.model.model.language_model.layers:
            layer.self_attn.attention_dropout = 0.5


class WithNoise(TinyLlava):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * torch.rand(())


class SpoilOneGradient(Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        if trainer.global_rank == 1:
            module.model.model.language_model.layers[3].input_layernorm.weight.grad *= 0.9


def verdict_of(overrides):
    with initialize_config_dir(CONF_DIR, version_base="1.3"):
        cfg = compose("check", ["trainer.default_root_dir=.", "trainer.accelerator=cpu", "logger=none", *overrides])
    verdict = check(cfg, None)
    return verdict and (verdict.passed, verdict.errors.overall, str(verdict))


@pytest.mark.parametrize(
    ("overrides", "low", "high"),
    [
        ("trainer.accumulate_grad_batches=2 strategy.llm.pp=1", 0, 1e-5),
        ("strategy.llm.tp=2 strategy.encoders.tp=2 strategy.batch_scope=replica", 0, 1e-5),
        ("trainer.precision=bf16-mixed", 1e-4, 5e-2),
        ("model._target_=test_check.WithDropout", 0, 1e-5),
    ],
)
def test_an_exact_step_passes(ranks, overrides, low, high):
    (passed, error, report), other = ranks(2).run(verdict_of, overrides=overrides.split())
    assert passed, report
    assert low < error < high
    assert other is None


def test_one_wrong_parameter_on_one_replica_fails_and_is_named(ranks):
    overrides = ["strategy.llm.pp=1", "+callbacks.spoil._target_=test_check.SpoilOneGradient"]
    (passed, _, report), _ = ranks(2).run(verdict_of, overrides=overrides)
    assert not passed
    assert re.search(r"Worst parameters.*\n +\S+ +\S+layers\.3\.input_layernorm\.weight", report)
    assert "random numbers" not in report


def test_a_random_step_fails_and_says_why(ranks):
    (passed, _, report), _ = ranks(2).run(verdict_of, overrides=["model._target_=test_check.WithNoise"])
    assert not passed
    assert "the step draws random numbers" in report


@pytest.mark.parametrize("actual", [None, torch.tensor([torch.nan, 4.0])])
def test_a_missing_or_nan_gradient_on_one_replica_is_an_error(actual):
    expected = {"weight": torch.tensor([3.0, 4.0]), "frozen": None}
    errors = measure([expected, expected | {"weight": actual}], expected)
    assert errors.overall >= 1
    assert list(errors.parameters) == ["weight"]


@pytest.mark.parametrize(
    ("overrides", "status", "last_words"),
    [
        ("strategy.llm.pp=2", 0, "Passed."),
        # The loss is a mean over tokens, so a mean over ranks gives another gradient.
        ("strategy=ddp", 1, "Failed: the strategy's gradient is not that of one process."),
    ],
)
def test_the_command_ends_with_its_verdict(tmp_path, overrides, status, last_words):
    command = (sys.executable, "-m", "optimus_lightning.cli", "check", "trainer.accelerator=cpu", overrides)
    output = run(*command, "seed=1", cwd=tmp_path, status=status)  # its two batches differ in their tokens
    assert output.count(last_words) == 1
    assert (float(re.search(r"Relative gradient error: (\S+)", output)[1]) > 1e-4) == bool(status)
    assert not list(tmp_path.rglob("*.ckpt"))


# The recipe with two encoders


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """Folders in place of the three downloads."""
    folders = {name: str(tmp_path_factory.mktemp(name)) for name in ("vision", "audio", "llm")}
    torch.manual_seed(0)
    vision = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=28)
    transformers.Dinov2Model(vision).save_pretrained(folders["vision"])
    audio = transformers.WhisperConfig(d_model=12, encoder_layers=2, decoder_layers=1, max_source_positions=60)
    audio.encoder_ffn_dim = audio.decoder_ffn_dim = 16
    transformers.WhisperModel(audio).save_pretrained(folders["audio"])
    text = families.config("llava", tie_word_embeddings=True).text_config
    transformers.LlamaForCausalLM(text).save_pretrained(folders["llm"])
    vocabulary = {word: index for index, word in enumerate(["<end>", ":", *"0123456789"])}
    tokenizer = transformers.GPT2Tokenizer(vocab=vocabulary, merges=[], eos_token="<end>", unk_token="<end>")
    tokenizer.save_pretrained(folders["llm"])
    return folders


@pytest.mark.parametrize("schedule", ["auto", pytest.param("balanced", marks=pytest.mark.slow)])
def test_the_two_encoder_experiment_is_exact(ranks, pretrained, schedule):
    overrides = ["experiment=two_encoders_digits", f"strategy.schedule={schedule}"]
    overrides += [f"model.{name}='{folder}'" for name, folder in pretrained.items()]
    (passed, _, report), _ = ranks(2).run(verdict_of, overrides=overrides)
    assert passed, report
    assert "and 16 parameters" in report  # four in each projector, and two in each of the LLM's four layers


def test_digits_are_shown_or_played_in_the_order_of_the_answer(pretrained):
    data = TwoEncodersDigits(llm=pretrained["llm"])
    questions = [data.val_set[index] for index in range(24)]
    batch, again = data.collate(questions), data.collate(questions)
    assert all(torch.equal(batch[key], again[key]) for key in batch)
    answers = [data.tokenizer.convert_ids_to_tokens(labels[labels >= 0].tolist()) for labels in batch["labels"]]
    assert answers == [[*map(str, question.digits)] for question in questions]

    sources = batch["sources"][batch["sources"] != TEXT]
    digits = torch.tensor([digit for question in questions for digit in question.digits])
    assert (len(batch["images"]), len(batch["clips"])) == ((sources == IMAGE).sum(), (sources == CLIP).sum())
    # A clip's spectrum is nearest to that of another clip of the same digit, wherever there is one.
    played, spectra = digits[sources == CLIP], batch["clips"][..., 20:80].mean(dim=-1)
    nearest = torch.cdist(spectra, spectra).fill_diagonal_(torch.inf).argmin(dim=1)
    repeated = played.bincount()[played] > 1
    assert repeated.sum() > 10
    assert torch.equal(played[nearest][repeated], played[repeated])


def test_accuracy_is_reported_for_each_encoder(pretrained):
    module, data = TwoEncoders(**pretrained), TwoEncodersDigits(llm=pretrained["llm"], val_questions=12)

    def read_only_images(input_ids, sources, labels, **_):
        following = labels.roll(-1, dims=1)
        following[following > 1] *= sources[sources != TEXT] == IMAGE
        return mock.Mock(logits=torch.nn.functional.one_hot(following.clamp(min=0)).float(), loss=0.5)

    module.model.forward = read_only_images
    trainer = Trainer(accelerator="cpu", devices=1, logger=False, enable_progress_bar=False)
    (metrics,) = trainer.validate(module, datamodule=data, verbose=False)
    assert (metrics["val/image_accuracy"], metrics["val/audio_accuracy"]) == (1, 0)
    assert 0 < metrics["val/accuracy"] < 1
