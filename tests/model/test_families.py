"""Hugging Face models with other towers and other layouts of their pixels, against one process."""

import re

import pytest
import torch
import torch.distributed as dist
from support import families
from support.steps import Llava, cases, check, notices
from support.training import compare, loader, make_trainer
from torch.nn import functional as F
from transformers import LlavaModel
from transformers.modeling_outputs import BaseModelOutput

from optimus_lightning import Plan
from optimus_lightning.runtime.dispatch import Dispatch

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

    def send(self, bounds, real=Dispatch.send):
        pieces.append(len(bounds) if self.shape.part in ("vision", "audio") else 1)
        return real(self, bounds)

    with pytest.MonkeyPatch.context() as patch, notices() as lines:
        patch.setattr(Dispatch, "send", send)
        run = compare(build, samples_of(family), collate, strategy, batch_size, **options)
    assert not any("not divided" in line for line in lines), lines
    return {name for name, parameter in run.module.named_parameters() if not parameter.is_meta}, max(pieces)


@pytest.mark.parametrize(
    "strategy",
    [
        "optimus",
        PP2,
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
    assert "model.model.audio_tower.conv1.weight" in first & last


@pytest.mark.parametrize("family", families.UNLISTED)
def test_other_families_match_one_process(ranks, family):
    # PaliGemma's many image tokens make the LLM's tasks so long that calls are divided only without padding.
    strategy = PP2 | {"schedule": "phases", "microbatch_size": 1 if family == "paligemma" else 2}
    (first, pieces), (last, _) = ranks(2).run(train, family=family, strategy=strategy)
    assert pieces > 1
    assert any("embed_tokens" in name for name in first)
    assert not any(re.search(r"(language|text)_model\.layers\.3\.", name) for name in first)
    assert any(re.search(r"(language|text)_model\.layers\.3\.", name) for name in last)


@pytest.mark.parametrize("schedule", ["first_stage", "balanced", "auto"])
def test_a_family_under_other_schedules(ranks, schedule):
    options = {"batch_size": 1, "accumulate_grad_batches": 4} if schedule == "auto" else {}
    ranks(2).run(train, family="internvl", strategy={"llm": Plan(pp=2), "schedule": schedule}, **options)


def train_in_bf16():
    trainer = make_trainer(PP2 | {"schedule": "phases"}, precision="bf16-mixed", limit_train_batches=1)
    with notices() as lines:
        trainer.fit(families.Wrapper(families.model("mistral3")), loader(samples_of("mistral3"), families.collate, 4))
    return trainer.global_step, lines


def test_the_check_allows_for_half_precision(ranks):
    assert ranks(2).run(train_in_bf16) == [(1, [])] * 2


class ReversesImages(Llava):
    by_targets = True

    def training_step(self, batch, batch_idx):
        return self.model(**batch | {"pixel_values": batch["pixel_values"].flip(0)}).loss


class SkipsTheShift(Llava):
    by_targets = True

    def build(self):
        self.model.loss_function = lambda logits, labels, **_: F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    def targets(self, batch):
        return int((batch["labels"] != -100).sum())


class FeaturesInAnAttribute(Llava):
    """As several towers of Transformers 5.17 return them."""

    by_targets = True

    def build(self):
        self.model.model.__class__ = WithAnAttribute


class WithAnAttribute(LlavaModel):
    def get_image_features(self, *args, **kwargs):
        real = LlavaModel.get_image_features(self, *args, **kwargs)
        output = BaseModelOutput(last_hidden_state=real.last_hidden_state)
        output.pooler_output = real.pooler_output
        return output


@cases(ReversesImages, SkipsTheShift, FeaturesInAnAttribute)
def test_a_model_that_breaks_a_convention(ranks, case):
    ranks(2).run(check, case=case)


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


def train_onevision():
    def build():
        return families.Wrapper(families.model("llava_onevision"))

    compare(build, onevision_samples(4 * dist.get_world_size()), onevision_collate, PP2, 4)


def test_images_that_are_counted_by_sample(ranks):
    ranks(2).run(train_onevision)
