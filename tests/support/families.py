"""Tiny Hugging Face models of many families, with batches as their processors make them."""

import random

import lightning.pytorch as pl
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

FAMILIES = ("llava", "qwen2_5_vl", "qwen3_vl", "gemma3", "idefics3", "smolvlm")
# One for each further way to lay out pixels or towers.
UNLISTED = ("llava_next", "qwen2_vl", "qwen3_vl_moe", "paligemma", "internvl", "mistral3", "idefics2")
PAD, IMAGE, START, END, VIDEO, VOCABULARY = 0, 3, 4, 5, 6, 40
AUDIO, FRAMES = IMAGE, 24
# The tokens of a LLaVA-NeXT image, with its number of tiles, by its size.
_TILED = {(16, 32): (3, 52), (32, 16): (3, 56), (32, 32): (5, 88), (8, 32): (3, 34)}

_TEXT = {"vocab_size": VOCABULARY, "hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 4}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "pad_token_id": PAD, "initializer_range": 0.2}
_TEXT |= {"bos_token_id": 1, "eos_token_id": 2}
_VIT = {"hidden_size": 16, "intermediate_size": 96, "num_hidden_layers": 4, "num_attention_heads": 2}
_VIT |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.2}
_QWEN_VIT = {"hidden_size": 16, "intermediate_size": 96, "depth": 4, "num_heads": 2, "patch_size": 2}
_QWEN_VIT |= {"out_hidden_size": 24, "temporal_patch_size": 1, "spatial_merge_size": 2, "initializer_range": 0.2}
_QWEN_TOKENS = {"image_token_id": IMAGE, "video_token_id": VIDEO}
_QWEN_TOKENS |= {"vision_start_token_id": START, "vision_end_token_id": END}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 2]}}


def config(family, **text):
    text = _TEXT | text
    if family == "llava":
        text, vision = text | {"model_type": "llama"}, _VIT | {"model_type": "clip_vision_model"}
        return transformers.LlavaConfig(text_config=text, vision_config=vision, image_token_index=IMAGE)
    if family == "qwen2_5_vl":
        vision = _QWEN_VIT | {"window_size": 8, "fullatt_block_indexes": [1, 3]}
        return transformers.Qwen2_5_VLConfig(text_config=text | _MROPE, vision_config=vision, **_QWEN_TOKENS)
    if family == "qwen3_vl":
        vision = _QWEN_VIT | {"deepstack_visual_indexes": [1, 2, 3], "num_position_embeddings": 16}
        text |= _MROPE | {"head_dim": 12}
        return transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **_QWEN_TOKENS)
    if family == "gemma3":
        text |= {"head_dim": 12, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"] * 2}
        tokens = {"image_token_index": IMAGE, "boi_token_index": START, "eoi_token_index": END}
        vision = _VIT | {"vision_use_head": False}
        return transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4, **tokens)
    if family not in ("idefics3", "smolvlm"):
        return _other_config(family, text)
    kind = transformers.Idefics3Config if family == "idefics3" else transformers.SmolVLMConfig
    return kind(text_config=text | {"model_type": "llama"}, vision_config=_VIT, image_token_id=IMAGE, pad_token_id=PAD)


def _other_config(family, text):
    llama, clip = text | {"model_type": "llama"}, _VIT | {"model_type": "clip_vision_model"}
    tiled = {"image_token_index": IMAGE, "image_grid_pinpoints": [[16, 32], [32, 16], [32, 32]]}
    experts = {"head_dim": 12, "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    resampler = {"hidden_size": 24, "resampler_n_latents": 4, "resampler_depth": 1, "resampler_n_heads": 2}
    resampler |= {"resampler_head_dim": 12, "num_key_value_heads": 1}
    whisper = {"num_mel_bins": 6, "d_model": 16, "encoder_layers": 4, "encoder_attention_heads": 2}
    whisper |= {"encoder_ffn_dim": 768, "max_source_positions": FRAMES // 2, "initializer_range": 0.2}
    arguments = {
        "llava_next": {"text_config": llama, "vision_config": clip, **tiled},
        "llava_onevision": {"text_config": llama, "vision_config": _VIT | {"model_type": "siglip_vision_model"}}
        | tiled,
        "qwen2_vl": {"text_config": text | _MROPE, **_QWEN_TOKENS}
        | {"vision_config": _QWEN_VIT | {"embed_dim": 16, "hidden_size": 24}},
        "qwen3_vl_moe": {"text_config": experts | text | _MROPE, **_QWEN_TOKENS}
        | {"vision_config": _QWEN_VIT | {"deepstack_visual_indexes": [1, 2], "num_position_embeddings": 16}},
        "paligemma": {"text_config": text | {"model_type": "gemma", "head_dim": 12}, "image_token_index": IMAGE}
        | {"vision_config": _VIT | {"vision_use_head": False}, "projection_dim": 24, "hidden_size": 24},
        "internvl": {"text_config": llama, "vision_config": _VIT, "image_token_id": IMAGE},
        "mistral3": {"text_config": llama, "image_token_index": IMAGE}
        | {"vision_config": _VIT | {"model_type": "pixtral", "head_dim": 8, "image_size": 32}},
        "idefics2": {"text_config": llama, "vision_config": _VIT, "image_token_id": IMAGE}
        | {"perceiver_config": resampler},
        "qwen2_audio": {"text_config": text, "audio_config": whisper, "audio_token_index": AUDIO},
    }
    return transformers.AutoConfig.for_model(family, **arguments[family])


def model(family, **text):
    torch.manual_seed(0)
    if family == "qwen2_audio":
        return transformers.Qwen2AudioForConditionalGeneration(config(family, **text))
    built = transformers.AutoModelForImageTextToText.from_config(config(family, **text))
    if family == "gemma3":  # its projector starts at zero, which would hide the tower's gradient
        torch.nn.init.normal_(built.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
    return built


class Wrapper(pl.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch, batch_idx):
        loss = self.model(**batch).loss
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.01, weight_decay=0.1)


def sample(family, seed, images, text=4):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    ids, pixels, grids = [draw.randrange(7, VOCABULARY)], [], []
    for _ in range(images):
        if family == "qwen2_audio":
            grids.append(draw.choice([8, 13, FRAMES]))
            pixels.append(torch.randn(1, 6, FRAMES, generator=generator))
            tokens = ((grids[-1] - 1) // 2 + 1) // 2
        elif family == "llava_next":
            grids.append(draw.choice(list(_TILED)))
            tiles, tokens = _TILED[grids[-1]]
            pixels.append(torch.randn(tiles, 3, 16, 16, generator=generator))
        elif family == "mistral3":
            grids.append([draw.choice([8, 16, 32]), draw.choice([16, 24])])
            pixels.append(torch.randn(1, 3, 32, 32, generator=generator))
            tokens = grids[-1][0] * grids[-1][1] // 64
        elif family.startswith("qwen"):
            grids.append([1, draw.choice([2, 4, 6]), draw.choice([4, 8])])
            pixels.append(torch.randn(grids[-1][1] * grids[-1][2], 12, generator=generator))
            tokens = len(pixels[-1]) // 4
        else:
            pixels.append(torch.randn(1, 3, 16, 16, generator=generator))
            tokens = 16 if family in ("llava", "paligemma") else 4
        ids += [START, *[IMAGE] * tokens, END]
    ids = torch.tensor(ids + [draw.randrange(7, VOCABULARY) for _ in range(text)])
    # The first label is supervised too, so a count that ignores the shift goes wrong.
    return {"family": family, "ids": ids, "labels": ids.masked_fill(ids < 7, -100), "pixels": pixels, "grids": grids}


def mixed_samples(family, count):
    draw = random.Random(1)
    return [sample(family, index, draw.choice([0, 0, 1, 2, 4]), draw.randint(1, 7)) for index in range(count)]


def collate(samples):
    family = samples[0]["family"]
    ids = pad_sequence([s["ids"] for s in samples], batch_first=True, padding_value=PAD)
    labels = pad_sequence([s["labels"] for s in samples], batch_first=True, padding_value=-100)
    batch = {"input_ids": ids, "attention_mask": (ids != PAD).long(), "labels": labels}
    if family == "paligemma":  # its prefix, of type 0, attends in both directions
        batch["token_type_ids"] = ((ids >= 7) | (ids == PAD)).long()
    elif "_vl" in family or family == "gemma3":
        batch["token_type_ids" if family == "gemma3" else "mm_token_type_ids"] = (ids == IMAGE).long()
    pixels = [image for s in samples for image in s["pixels"]]
    grids = torch.tensor([grid for s in samples for grid in s["grids"]])
    if pixels and family == "qwen2_audio":
        batch["input_features"] = torch.cat(pixels)
        batch["feature_attention_mask"] = (torch.arange(FRAMES) < grids.unsqueeze(1)).long()
    elif pixels and family in ("llava_next", "mistral3"):
        batch["pixel_values"] = torch.cat(pixels) if family == "mistral3" else pad_sequence(pixels, batch_first=True)
        batch["image_sizes"] = grids
    elif pixels and family in ("idefics2", "idefics3", "smolvlm"):
        rows = [torch.cat([torch.zeros(0, 3, 16, 16), *s["pixels"]]) for s in samples]
        batch["pixel_values"] = pad_sequence(rows, batch_first=True)
        batch["pixel_attention_mask"] = batch["pixel_values"].ne(0).any(dim=2).long()
    elif pixels:
        batch["pixel_values"] = torch.cat(pixels)
        if family.startswith("qwen"):
            batch["image_grid_thw"] = grids
    return batch


def flatten(samples):
    """All the samples as the documents of one row, with everything that the stock collator can add."""
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = collator([{"input_ids": s["ids"], "labels": s["labels"]} for s in samples])
    for key, value in collate(samples).items():
        if key.endswith("token_type_ids"):
            batch[key] = (batch["input_ids"] == IMAGE).long()
        elif key not in ("input_ids", "attention_mask", "labels"):
            batch[key] = value
    return batch


def pack_rows(rows, length=96):
    """Each row is a list of samples. What is left of it becomes a document without labels."""
    documents = []
    for row in rows:
        rest = torch.full((length - sum(len(s["ids"]) for s in row),), PAD)
        documents += [*row, row[0] | {"ids": rest, "labels": rest - 100, "pixels": [], "grids": []}]
    batch = flatten(documents)
    per_token = ("input_ids", "labels", "position_ids", "seq_idx", "token_type_ids", "mm_token_type_ids")
    return batch | {key: batch[key].view(len(rows), length) for key in per_token if key in batch}
