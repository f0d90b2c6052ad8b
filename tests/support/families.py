"""Tiny Hugging Face models of each recognised family, with batches as their processors make them."""

import random

import lightning.pytorch as pl
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

FAMILIES = ("llava", "qwen2_5_vl", "qwen3_vl", "gemma3", "idefics3", "smolvlm")
PAD, IMAGE, START, END, VIDEO, VOCABULARY = 0, 3, 4, 5, 6, 40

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
    kind = transformers.Idefics3Config if family == "idefics3" else transformers.SmolVLMConfig
    return kind(text_config=text | {"model_type": "llama"}, vision_config=_VIT, image_token_id=IMAGE, pad_token_id=PAD)


def model(family, **text):
    torch.manual_seed(0)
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
        if family.startswith("qwen"):
            grids.append([1, draw.choice([2, 4, 6]), draw.choice([4, 8])])
            pixels.append(torch.randn(grids[-1][1] * grids[-1][2], 12, generator=generator))
            tokens = len(pixels[-1]) // 4
        else:
            pixels.append(torch.randn(1, 3, 16, 16, generator=generator))
            tokens = 16 if family == "llava" else 4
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
    if family.startswith("qwen") or family == "gemma3":
        batch["token_type_ids" if family == "gemma3" else "mm_token_type_ids"] = (ids == IMAGE).long()
    pixels = [image for s in samples for image in s["pixels"]]
    if pixels and family in ("idefics3", "smolvlm"):
        rows = [torch.cat([torch.zeros(0, 3, 16, 16), *s["pixels"]]) for s in samples]
        batch["pixel_values"] = pad_sequence(rows, batch_first=True)
        batch["pixel_attention_mask"] = batch["pixel_values"].ne(0).any(dim=2).long()
    elif pixels:
        batch["pixel_values"] = torch.cat(pixels)
        if family.startswith("qwen"):
            batch["image_grid_thw"] = torch.tensor([grid for s in samples for grid in s["grids"]])
    return batch
