from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer

from optimus_lightning.zoo import SmolVLMDigits, TinyLlava, TinyLlavaDigits
from optimus_lightning.zoo.digits import IGNORED, Question
from optimus_lightning.zoo.tiny_llava import END, IMAGE, PAD, QUESTION

pytestmark = pytest.mark.timeout(120)


@pytest.fixture(scope="module")
def data():
    return TinyLlavaDigits()


@pytest.fixture(scope="module")
def smolvlm_data():
    return SmolVLMDigits()


def question(*digits):
    return Question(np.random.default_rng(0).random((len(digits), 8, 8), dtype=np.float32), list(digits))


def rows(questions):
    return np.concatenate(questions.groups)


def one_device_trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return Trainer(accelerator="cpu", devices=1, enable_model_summary=False, **quiet, **options)


def test_held_out_images_are_never_trained_on_and_count_once(data):
    seen = {data.train_set.images[row].tobytes() for row in np.unique(rows(data.train_set))}
    held_out = [image.tobytes() for question in data.val_set for image in question.images]
    assert (len(seen), len(held_out), len(set(held_out))) == (1437, 360, 360)
    assert seen.isdisjoint(held_out)


def test_the_seed_draws_the_training_questions_but_not_the_split(data):
    same, other = TinyLlavaDigits(seed=0), TinyLlavaDigits(seed=1)
    assert np.array_equal(rows(same.train_set), rows(data.train_set))
    assert not np.array_equal(rows(other.train_set)[:100], rows(data.train_set)[:100])
    assert np.array_equal(rows(other.val_set), rows(data.val_set))


def test_questions_show_up_to_max_images(data):
    assert {len(group) for group in data.train_set.groups} == {0, 1, 2, 3, 4}
    assert {len(group) for group in data.val_set.groups} == {1, 2, 3, 4}


def test_tiny_llava_batches_supervise_only_the_answers(data):
    batch = data.collate([question(7), question()])
    assert batch["input_ids"].tolist() == [[IMAGE] * 4 + [QUESTION, 7, END], [QUESTION, END] + [PAD] * 5]
    assert batch["labels"].tolist() == [[IGNORED] * 5 + [7, END], [IGNORED, END] + [IGNORED] * 5]
    assert batch["attention_mask"].sum(dim=1).tolist() == [7, 2]
    assert batch["pixel_values"].shape == (1, 1, 8, 8)


def test_smolvlm_batches_supervise_only_the_answers(smolvlm_data):
    batch = smolvlm_data.collate([question(), question(5, 8)])
    answers = [smolvlm_data.processor.decode(labels[labels != IGNORED]) for labels in batch["labels"]]
    assert answers == [" None<end_of_utterance>", " 5 8<end_of_utterance>"]
    assert (batch["input_ids"] == smolvlm_data.processor.image_token_id).sum(dim=1).tolist() == [0, 32]
    assert batch["pixel_values"].shape == (2, 2, 3, 256, 256)


@pytest.mark.parametrize("fixture", ["data", "smolvlm_data"])
def test_a_text_only_batch_has_no_pixel_keys(request, fixture):
    batch = request.getfixturevalue(fixture).collate([question(), question()])
    assert set(batch) == {"input_ids", "attention_mask", "labels"}


def test_accuracy_counts_digits_and_nothing_else(data):
    class ReadsAllButSevens(torch.nn.Module):
        def forward(self, input_ids, **_):
            following = input_ids.roll(-1, dims=1)
            wrong = (following == 7) | (following > 9)
            logits = torch.nn.functional.one_hot(following.masked_fill(wrong, IMAGE)).float()
            return SimpleNamespace(logits=logits, loss=0.5)

    module = TinyLlava()
    module.model = ReadsAllButSevens()
    (metrics,) = one_device_trainer().validate(module, datamodule=data, verbose=False)
    assert metrics["val/accuracy"] == pytest.approx((data.val_set.digits[rows(data.val_set)] != 7).mean())
    assert metrics["val/loss"] == 0.5


def test_tiny_llava_learns_to_read():
    torch.manual_seed(0)
    module, data = TinyLlava(text_layers=1, vision_layers=1), TinyLlavaDigits(batch_size=32, max_images=1)
    trainer = one_device_trainer(max_steps=400, gradient_clip_val=1.0)
    (before,) = trainer.validate(module, datamodule=data, verbose=False)
    trainer.fit(module, datamodule=data)
    (after,) = trainer.validate(module, datamodule=data, verbose=False)
    assert before["val/accuracy"] < 0.25
    assert after["val/accuracy"] > 0.75


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (TinyLlavaDigits, {"val_questions": 145}, "need 361 images, but 360 are held out"),
        (TinyLlavaDigits, {"max_images": 0}, "max_images must be a positive integer"),
        (TinyLlava, {"width": 60}, "width must be a multiple of 8"),
        (TinyLlava, {"text_layers": 0}, "text_layers must be a positive integer"),
        (TinyLlava, {"lr": 0}, "lr must be a positive number"),
    ],
)
def test_bad_arguments_are_named(build, options, message):
    with pytest.raises(ValueError, match=message):
        build(**options)
