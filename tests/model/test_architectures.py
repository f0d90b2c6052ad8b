"""One architecture of each kind, from the sweep of ``recipes/architectures.py``, against one process."""

import architectures
import pytest
import torch
import torch.distributed as dist
import transformers
from support import families
from support.steps import notices
from support.training import compare
from tiny_batches import Batches
from tiny_models import WORDS, tiny_config, tiny_model
from torch.nn.utils.rnn import pad_sequence

from optimus_lightning import Plan
from optimus_lightning.model.sizes import sizes_in
from optimus_lightning.model.spec import ModelSpec
from optimus_lightning.runtime.dispatch import Dispatch

PP2 = Plan(pp=2)
GRIDS = [2, pytest.param(4, marks=pytest.mark.slow)]  # pp=2, and pp=2 x dp=2
OTHERS = [family for family in families.FAMILIES if family != "qwen3_vl"]
KINDS = {
    "gemma4": "layers share keys and values, and each has its own input",
    "qwen3_5": "linear attention",
    "mllama": "cross-attention layers",
    "llama4": "a projector outside the tower",
    "voxtral": "audio alone",
    "minicpmv4_6": "images side by side",
    "molmo2": "crops, with a table that pools them",
    "fuyu": "no tower",
}


@pytest.mark.parametrize("world", GRIDS)
@pytest.mark.parametrize("name", KINDS)
def test_an_architecture_is_exact_on_two_stages(ranks, name, world):
    for outcome, lines in ranks(world).run(with_notices, name=name):
        assert outcome.result == "exact", outcome.details[0]
        assert outcome.media != "text" and not lines


def with_notices(name):
    with notices() as lines:
        return architectures.check(name, PP2), lines


def test_a_decoder_that_loops_is_refused_and_trains_without_a_pipeline(ranks):
    for outcome in ranks(2).run(architectures.check, name="inkling2_loop", plan=PP2):
        assert outcome.result == "refused" and "runs layer 1 again" in outcome.details[0]
    for outcome in ranks(2).run(architectures.check, name="inkling2_loop", plan=Plan(pp=1)):
        assert outcome.result == "exact", outcome.details[0]


def text_alone():
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(tiny_config("llava").text_config)
    batches = Batches(model)
    architectures.compare(model, [[batches([[]] * (2 + rank)) for rank in range(dist.get_world_size())]] * 2, llm=PP2)


@pytest.mark.parametrize("world", GRIDS)
def test_a_model_without_an_encoder(ranks, world):
    ranks(world).run(text_alone)


def mixed(model, rows):
    """A batch of Qwen's. An item is "image", "audio", or a video's number of frames."""
    config, tower = model.config, model.config.vision_config
    texts, grids, clips = [], {"image": [], "video": []}, 0
    for number, row in enumerate(rows):
        ids = [1]
        for item in row:
            if item == "audio":
                ids, clips = [*ids, config.audio_start_token_id, *[config.audio_token_id] * 16, 3], clips + 1
                continue
            kind, frames, side = ("image", 1, 4) if item == "image" else ("video", item, 2 + 2 * (item % 2))
            grids[kind].append((frames, side, 4))
            spans = frames if "qwen3" in config.model_type else 1
            token = getattr(config, f"{kind}_token_id")
            ids += [config.vision_start_token_id, *[token] * (frames * side // spans), 3] * spans
        texts.append(torch.tensor(ids + torch.randint(WORDS.start, WORDS.stop, (3 + 2 * number,)).tolist()))
    ids = pad_sequence(texts, batch_first=True)
    batch = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    batch["labels"] = ids.masked_fill((ids < WORDS.start) | (ids >= WORDS.stop), -100)
    if "omni" not in config.model_type:
        batch["mm_token_type_ids"] = (ids == config.image_token_id) + 2 * (ids == config.video_token_id)
    elif grids["video"]:
        batch["video_second_per_grid"] = torch.ones(len(grids["video"]))
    for kind, key in (("image", "pixel_values"), ("video", "pixel_values_videos")):
        if grids[kind]:
            batch[f"{kind}_grid_thw"] = grid = torch.tensor(grids[kind])
            batch[key] = torch.randn(int(grid.prod(1).sum()), 3 * tower.temporal_patch_size * tower.patch_size**2)
    if clips:
        batch["input_features"] = torch.randn(clips, config.audio_config.num_mel_bins, 64)
        batch["feature_attention_mask"] = torch.ones(clips, 64, dtype=torch.long)
    return batch


def several_modalities(name, **options):
    """Returns the most microbatches that one call of videos was divided into."""
    model, most = tiny_model(name), [0]
    sound = ["audio"] * ("omni" in name)
    steps = [[[[], []], [[]]], [[["image", 3, *sound], []], [[2], sound, ["image"]]], [[[12]], [["image"], sound]]]
    steps = [[mixed(model, rows[rank % 2]) for rank in range(dist.get_world_size())] for rows in steps]

    def send(self, bounds, real=Dispatch.send):
        most.append(len(bounds) * self.shape.of_videos)
        return real(self, bounds)

    with pytest.MonkeyPatch.context() as patch, notices() as lines:
        patch.setattr(Dispatch, "send", send)
        architectures.compare(model, steps, llm=PP2, **options)
    return max(most), lines


@pytest.mark.parametrize("world", GRIDS)
@pytest.mark.parametrize(
    "name", ["qwen3_vl", "qwen2_5_omni_thinker", pytest.param("qwen2_5_vl", marks=pytest.mark.slow)]
)
def test_videos_beside_other_media_after_a_step_without_any(ranks, name, world):
    (pieces, lines), *_ = ranks(world).run(several_modalities, name=name, schedule="phases")
    assert pieces > 1 and not lines  # this rank's batches have one video each, so it was divided by frames


def test_the_planner_sees_each_frame_as_an_item():
    model = tiny_model("qwen3_vl")
    sizes = sizes_in(mixed(model, [[6], [], ["image", 3]]), ModelSpec(architectures.Step(model)))
    assert [(size.items.get("vision"), size.encoder_tokens("vision")) for size in sizes] == [
        (6, 48),
        (None, 0),
        (4, 64),
    ]


def test_frames_that_a_tower_mixes_stay_together(ranks):
    (_, lines), _ = ranks(2).run(mixes_frames)
    assert any("not divided by frames" in line for line in lines), lines


def mixes_frames():
    tower = transformers.models.qwen3_vl.modeling_qwen3_vl.Qwen3VLVisionPatchMerger
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tower, "forward", lambda self, x, real=tower.forward: real(self, x + x.roll(8, 0)))
        return several_modalities("qwen3_vl", schedule="phases")


def pad_left(samples):
    batch = families.collate(samples)
    batch["labels"][:, 0] = -100  # or padding would predict it
    shifts = (batch["attention_mask"] == 0).sum(dim=1).tolist()
    per_token = (key for key, value in batch.items() if value.shape == batch["input_ids"].shape)
    return batch | {key: torch.stack([row.roll(n) for row, n in zip(batch[key], shifts)]) for key in per_token}  # noqa: B905


def all_at_once(family):
    def build():
        import peft

        config = families.config(family, tie_word_embeddings=True)
        config.tie_word_embeddings = True
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        assert model.get_input_embeddings().weight is model.get_output_embeddings().weight
        model.gradient_checkpointing_enable()
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
        model.get_input_embeddings().requires_grad_()
        return families.Wrapper(model.train())

    first = 2 * dist.get_world_size()
    samples = [families.sample(family, n, n % 3 * (n >= first), 2 + n % 5) for n in range(2 * first)]
    compare(build, samples, pad_left, {"llm": PP2}, tolerance=5e-4)


@pytest.mark.parametrize("world", GRIDS)
@pytest.mark.parametrize("family", ["qwen3_vl", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def test_left_padding_tied_embeddings_checkpointing_and_lora_after_a_batch_without_media(ranks, family, world):
    ranks(world).run(all_at_once, family=family)
