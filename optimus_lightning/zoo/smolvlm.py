"""The pretrained SmolVLM, fine-tuned to read the digits, and its batches."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import AutoProcessor, AutoTokenizer, Idefics3ForConditionalGeneration

from optimus_lightning.zoo.digits import IGNORED, DigitsDataModule, Question
from optimus_lightning.zoo.reader import DigitReader

PRETRAINED = "HuggingFaceTB/SmolVLM-256M-Instruct"
_PROMPT = "Which digits are shown?"
_IMAGE_SIZE = 256
_DIGIT_SIZE = 40
_PIXELS_PER_TOKEN = 64  # Along one side: patches of 16 pixels, merged 4 x 4 by the connector.


class SmolVLM(DigitReader):
    """Trains the LLM's query and value projections at `lr` and the connector at a tenth of it; the rest is frozen."""

    def __init__(self, *, pretrained: str = PRETRAINED, lr: float = 3e-4) -> None:
        model = Idefics3ForConditionalGeneration.from_pretrained(pretrained, dtype=torch.float32).train()
        for name, parameter in model.named_parameters():
            parameter.requires_grad = _in_connector(name) or _is_query_or_value(name)
        vocabulary = AutoTokenizer.from_pretrained(pretrained).get_vocab()
        super().__init__(model, digit_tokens=[vocabulary[str(digit)] for digit in range(10)], lr=lr)

    def parameter_groups(self) -> list[dict[str, Any]]:
        parameters = list(self.model.named_parameters())
        return [
            {"params": [parameter for name, parameter in parameters if _is_query_or_value(name)]},
            {"params": [parameter for name, parameter in parameters if _in_connector(name)], "lr": self.lr / 10},
        ]


class SmolVLMDigits(DigitsDataModule):
    """Questions about pictures of digits, as batches for SmolVLM."""

    def __init__(
        self,
        *,
        pretrained: str = PRETRAINED,
        batch_size: int = 2,
        max_images: int = 3,
        val_questions: int = 48,
        seed: int = 0,
        image_size: int = _IMAGE_SIZE,
    ) -> None:
        if not isinstance(image_size, int) or image_size < 1 or image_size % _PIXELS_PER_TOKEN:
            raise ValueError(f"image_size must be a positive multiple of {_PIXELS_PER_TOKEN}, not {image_size!r}.")
        super().__init__(batch_size=batch_size, max_images=max_images, val_questions=val_questions, seed=seed)
        self.processor = AutoProcessor.from_pretrained(
            pretrained,
            do_image_splitting=False,
            size={"longest_edge": image_size},
            max_image_size={"longest_edge": image_size},
            image_seq_len=(image_size // _PIXELS_PER_TOKEN) ** 2,
        )

    def collate(self, questions: list[Question]) -> dict[str, Tensor]:
        prompts = [self._prompt(question) for question in questions]
        answers = [f" {' '.join(map(str, question.digits)) or 'None'}<end_of_utterance>" for question in questions]
        images = [[_draw(image) for image in question.images] for question in questions]
        texts = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
        options = {"padding": True, "padding_side": "right", "return_tensors": "pt"}
        batch = dict(self.processor(text=texts, images=images if any(images) else None, **options))
        batch["labels"] = torch.full_like(batch["input_ids"], IGNORED)
        for row, answer in enumerate(self.processor.tokenizer(answers, add_special_tokens=False).input_ids):
            end = int(batch["attention_mask"][row].sum())
            batch["labels"][row, end - len(answer) : end] = batch["input_ids"][row, end - len(answer) : end]
        return batch

    def _prompt(self, question: Question) -> str:
        content = [*({"type": "image"} for _ in question.digits), {"type": "text", "text": _PROMPT}]
        return self.processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)


def _in_connector(name: str) -> bool:
    return ".connector." in name


def _is_query_or_value(name: str) -> bool:
    return ".text_model." in name and (".q_proj." in name or ".v_proj." in name)


def _draw(image: np.ndarray) -> Image.Image:
    """A dark digit in the middle of a white page."""
    digit = Image.fromarray((255 * (1 - image)).astype(np.uint8))
    page = Image.new("RGB", (_IMAGE_SIZE, _IMAGE_SIZE), "white")
    corner = (_IMAGE_SIZE - _DIGIT_SIZE) // 2
    page.paste(digit.resize((_DIGIT_SIZE, _DIGIT_SIZE), Image.Resampling.BICUBIC), (corner, corner))
    return page
