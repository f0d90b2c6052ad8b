"""A LLaVA small enough to learn the digits from scratch on a CPU, and its batches. Nothing is downloaded."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import CLIPVisionConfig, LlamaConfig, LlavaConfig, LlavaForConditionalGeneration

from optimus_lightning.zoo.digits import IGNORED, DigitsDataModule, Question
from optimus_lightning.zoo.reader import DigitReader

# Tokens 0 to 9 are the digits. One token stands for the whole question.
PAD, IMAGE, QUESTION, END = range(10, 14)
_IMAGE_SIZE, _PATCH_SIZE = 8, 4
_TOKENS_PER_IMAGE = (_IMAGE_SIZE // _PATCH_SIZE) ** 2
_HEADS = 4


class TinyLlava(DigitReader):
    """A small LLaVA with random weights, as a LightningModule that reads digits."""

    def __init__(self, *, width: int = 64, vision_layers: int = 2, text_layers: int = 4, lr: float = 2e-3) -> None:
        for name, value in {"width": width, "vision_layers": vision_layers, "text_layers": text_layers}.items():
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} must be a positive integer, not {value!r}.")
        if width % (2 * _HEADS):
            raise ValueError(f"width must be a multiple of {2 * _HEADS}, for {_HEADS} rotary heads, not {width}.")
        shape: dict[str, Any] = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": _HEADS}
        pixels: dict[str, Any] = {"num_channels": 1, "image_size": _IMAGE_SIZE, "patch_size": _PATCH_SIZE}
        tokens: dict[str, Any] = {"pad_token_id": PAD, "bos_token_id": None, "eos_token_id": END}
        config = LlavaConfig(
            vision_config=CLIPVisionConfig(**shape, **pixels, num_hidden_layers=vision_layers),
            text_config=LlamaConfig(**shape, **tokens, num_hidden_layers=text_layers, vocab_size=END + 1),
            image_token_index=IMAGE,
            image_seq_length=_TOKENS_PER_IMAGE,
            vision_feature_layer=-1,
        )
        super().__init__(LlavaForConditionalGeneration(config), digit_tokens=range(10), lr=lr)


class TinyLlavaDigits(DigitsDataModule):
    """Questions about pictures of digits, as batches for ``TinyLlava``."""

    def collate(self, questions: list[Question]) -> dict[str, Tensor]:
        tokens, labels = [], []
        for question in questions:
            prompt = [IMAGE] * (_TOKENS_PER_IMAGE * len(question.digits)) + [QUESTION]
            answer = [*question.digits, END]
            tokens.append(torch.tensor(prompt + answer))
            labels.append(torch.tensor([IGNORED] * len(prompt) + answer))
        input_ids = pad_sequence(tokens, batch_first=True, padding_value=PAD)
        batch = {"input_ids": input_ids, "attention_mask": (input_ids != PAD).long()}
        batch["labels"] = pad_sequence(labels, batch_first=True, padding_value=IGNORED)
        images = np.concatenate([question.images for question in questions])
        if len(images):
            batch["pixel_values"] = torch.from_numpy(2 * images - 1).unsqueeze(1)
        return batch
