"""Qwen2-Audio, models that no family lists, and the check of their first batch."""

import re

import pytest
import torch
import torch.distributed as dist
from support import families
from support.training import Observer, compare, loader, make_trainer
from torch.nn import functional as F

from optimus_lightning import Encoder, Layout, Plan
from optimus_lightning.model.families import recognise

pytestmark = pytest.mark.timeout(150)

PP2 = {"llm": Plan(pp=2), "microbatch_size": 2}


def samples_of(family, counts=(2, 0, 1, 4, 0, 1, 3, 2, 0, 0, 0, 0, 1, 2, 0, 1)):
    return [families.sample(family, index, count, 2 + index % 5) for index, count in enumerate(counts)]


def supervise_padding(samples):
    batch = families.collate(samples)
    return batch | {"labels": batch["labels"].masked_fill(batch["attention_mask"] == 0, 9)}


def train(family, strategy, collate=families.collate, batch_size=4, **options):
    """The names of the parameters that this rank holds, and the most pieces that an encoder call was divided into."""
    pieces = [1]

    def build():
        return families.Wrapper(families.model(family))

    items = type(next(iter(recognise(build(), None)[1].encoders.values())).items)

    def join(self, results, real=items.join):
        pieces.append(len(results))
        return real(self, results)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(items, "join", join)
        run = compare(build, samples_of(family), collate, strategy, batch_size, **options)
    return {name for name, parameter in run.module.named_parameters() if not parameter.is_meta}, max(pieces)


@pytest.mark.parametrize(
    "strategy",
    [
        "optimus",
        PP2 | {"schedule": "first_stage"},
        {"llm": Plan(layers=(0, 4)), "encoders": {"audio": Plan(layers=(2, 2))}, "schedule": "balanced"},
    ],
)
def test_qwen2_audio_matches_one_process(ranks, strategy):
    ranks(2).run(train, family="qwen2_audio", strategy=strategy)


def test_qwen2_audio_divides_its_clips_and_skips_padding_as_its_loss_does(ranks):
    strategy = PP2 | {"schedule": "phases"}
    (first, pieces), (last, _) = ranks(2).run(train, family="qwen2_audio", strategy=strategy, collate=supervise_padding)
    assert pieces > 1
    assert "model.model.multi_modal_projector.linear.weight" in first - last
    assert "model.model.audio_tower.conv1.weight" in first & last


@pytest.mark.parametrize("family", families.UNLISTED)
def test_unlisted_families_match_one_process(ranks, family):
    # PaliGemma's many image tokens make the LLM's tasks so long that calls are divided only without padding.
    strategy = PP2 | {"schedule": "phases", "microbatch_size": 1 if family == "paligemma" else 2}
    (first, pieces), (last, _) = ranks(2).run(train, family=family, strategy=strategy)
    assert pieces > 1
    assert any("embed_tokens" in name for name in first)
    assert not any(re.search(r"(language|text)_model\.layers\.3\.", name) for name in first)
    assert any(re.search(r"(language|text)_model\.layers\.3\.", name) for name in last)


@pytest.mark.parametrize("schedule", ["first_stage", "balanced", "auto"])
def test_an_unlisted_family_under_other_schedules(ranks, schedule):
    options = {"batch_size": 1, "accumulate_grad_batches": 4} if schedule == "auto" else {}
    ranks(2).run(train, family="internvl", strategy={"llm": Plan(pp=2), "schedule": schedule}, **options)


def train_in_bf16():
    trainer = make_trainer(PP2 | {"schedule": "phases"}, precision="bf16-mixed", limit_train_batches=1)
    trainer.fit(families.Wrapper(families.model("mistral3")), loader(samples_of("mistral3"), families.collate, 4))
    return trainer.global_step


def test_the_check_allows_for_half_precision(ranks):
    assert ranks(2).run(train_in_bf16) == [1, 1]


# Models that break a convention


def couple_images(module):
    module.model.model.multi_modal_projector.register_forward_hook(lambda _, args, out: out - out.mean(dim=0))


def reverse_images(module):
    real = module.training_step
    module.training_step = lambda batch, batch_idx: real(
        batch | {key: value.flip(0) for key, value in batch.items() if key == "pixel_values"}, batch_idx
    )


def add_noise(module):
    real = module.training_step
    module.training_step = lambda batch, batch_idx: real(
        batch | {key: value + torch.randn(value.shape) for key, value in batch.items() if key == "pixel_values"},
        batch_idx,
    )


def skip_shift(module):
    module.model.loss_function = lambda logits, labels, **_: F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def attempt(family, change=None, counts=None, collate=families.collate, batch_size=4, **strategy):
    """The error that ended the fit, and the number of updates before it."""
    module, observer = families.Wrapper(families.model(family)), Observer()
    if change:
        change(module)
    samples = samples_of(family, counts) if counts else samples_of(family)
    trainer = make_trainer({"llm": Plan(pp=2), "schedule": "phases"} | strategy, callbacks=[observer])
    try:
        trainer.fit(module, loader(samples, collate, batch_size))
    except ValueError as error:
        return str(error), len(observer.gradients)
    return "", len(observer.gradients)


def assert_refused(results, pattern, updates=0):
    for message, done in results:
        assert re.search(pattern, message), message
        assert done == updates


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"change": couple_images}, "microbatches give the LLM other features"),
        ({"change": reverse_images}, "microbatches give the LLM other features"),
        ({"change": couple_images, "batch_size": 1, "counts": [0, 4]}, "other features apart than together"),
        ({"change": skip_shift}, r"loss averages \d+ tokens.*loss_weight="),
    ],
)
def test_a_wrong_guess_raises_on_every_rank_before_the_first_update(ranks, arguments, pattern):
    assert_refused(ranks(2).run(attempt, family="internvl", **arguments), f"check on its first batch.*{pattern}")


def test_the_check_waits_for_a_batch_with_images(ranks):
    results = ranks(2).run(attempt, family="internvl", change=reverse_images, counts=[0] * 8 + [0, 1] * 4)
    assert_refused(results, "other features", updates=1)


def test_a_step_that_augments_at_random_passes(ranks):
    assert ranks(2).run(attempt, family="internvl", change=add_noise) == [("", 2)] * 2


def test_the_layout_that_a_refusal_suggests_trains(ranks):
    (message, _), _ = ranks(2).run(attempt, family="internvl", change=couple_images)
    layout = eval(re.search(r"layout=(Layout\(.*\}\))", message)[1], {"Layout": Layout, "Encoder": Encoder})
    results = ranks(2).run(attempt, family="internvl", change=couple_images, layout=layout, microbatch_size=4)
    assert results == [("", 2)] * 2


def onevision_samples(count):
    """Two images a sample, which this model does not tile: 16 tokens and a newline each."""
    samples = [families.sample("llava", index, 2, 2 + index) for index in range(count)]
    for sample in samples:
        sample["ids"] = sample["ids"].masked_fill(sample["ids"] == families.END, families.IMAGE)
    return samples


def onevision_collate(samples):
    batch = families.collate(samples)
    images = {"pixel_values": batch["pixel_values"].unsqueeze(1), "batch_num_images": torch.full((len(samples),), 2)}
    return batch | images | {"image_sizes": torch.full((2 * len(samples), 2), 16)}


def train_onevision(batch_size, **options):
    def build():
        return families.Wrapper(families.model("llava_onevision"))

    try:
        compare(
            build, onevision_samples(4 * dist.get_world_size()), onevision_collate, "optimus", batch_size, **options
        )
    except ValueError as error:
        return str(error)
    return ""


def test_an_unknown_pixel_layout_is_refused_with_a_fix_that_works(ranks):
    for message in ranks(2).run(train_onevision, batch_size=4):
        assert re.search("LlavaOnevisionModel is not a listed family.*batch_num_images.*one sample", message)
    assert ranks(2).run(train_onevision, batch_size=1, accumulate_grad_batches=2) == ["", ""]


def one_token_for_each_clip(samples):
    batch = families.collate(samples)
    ids = batch["input_ids"]
    return batch | {"input_ids": ids.masked_fill((ids == families.AUDIO) & (ids.roll(1, 1) == families.AUDIO), 8)}


@pytest.mark.parametrize("batch_size", [1, 4])
def test_unexpanded_audio_tokens_are_refused(ranks, batch_size):
    results = ranks(2).run(attempt, family="qwen2_audio", collate=one_token_for_each_clip, batch_size=batch_size)
    assert_refused(results, "one audio token for each clip.*Qwen2AudioProcessor")


def test_a_model_without_a_decoder_is_not_recognised():
    model = families.model("internvl")
    del model.model.language_model.layers
    with pytest.raises(ValueError, match=r"Qwen2-Audio.*get_image_features.*Wrapper holds none.*Layout\(layers="):
        recognise(families.Wrapper(model), None)
