"""A pretrained image encoder and a pretrained speech encoder in front of a pretrained LLM, and their batches.

No library knows this model, so `conf/experiment/two_encoders_digits/optimus.yaml` describes it with a `Layout`.
"""

import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torchmetrics import MeanMetric
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, WhisperFeatureExtractor, WhisperModel

from optimus_lightning.zoo.digits import IGNORED, DigitsDataModule, Question
from optimus_lightning.zoo.reader import DigitReader

VISION, AUDIO, LLM = "facebook/dinov2-small", "openai/whisper-tiny", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT, IMAGE, CLIP = range(3)  # What a position holds, in a batch's `sources`. An image or a clip takes one position.
_PROMPT = "Digits:"
_CALIBRATION_QUESTIONS = 64
_IMAGE_SIZE = 56
_SAMPLING_RATE = 16_000
_CLIP_POSITIONS = 50  # Whisper's for one second, which is the length of a clip.
# A telephone's keys 0 to 9, each a pair of tones in hertz.
_TONES = [(941, 1336), *((low, high) for low in (697, 770, 852) for high in (1209, 1336, 1477))]


class PooledEncoder(nn.Module):
    """A frozen tower, whose mean output a trained projector turns into one token of the LLM."""

    mean: Tensor
    spread: Tensor

    def __init__(self, tower: nn.Module, examples: Tensor, width: int) -> None:
        super().__init__()
        self.tower = tower.requires_grad_(False)
        # All digits look and sound much alike to a tower. Standardising leaves what tells them apart.
        pooled = self._pool(examples)
        self.register_buffer("mean", pooled.mean(dim=0))
        self.register_buffer("spread", pooled.std(dim=0) + 1e-6)
        self.projector = nn.Sequential(nn.Linear(pooled.shape[1], width), nn.GELU(), nn.Linear(width, width))

    def forward(self, items: Tensor) -> Tensor:
        return self.projector((self._pool(items) - self.mean) / self.spread)

    def _pool(self, items: Tensor) -> Tensor:
        return self.tower(items).last_hidden_state.mean(dim=1)


class SeeingAndHearing(nn.Module):
    """An LLM with a vision and an audio encoder."""

    def __init__(self, vision: str, audio: str, llm: str, examples: dict[str, Tensor]) -> None:
        super().__init__()
        self.llm = AutoModelForCausalLM.from_pretrained(llm, dtype=torch.float32)
        for name, parameter in self.llm.named_parameters():
            parameter.requires_grad = ".q_proj." in name or ".v_proj." in name
        width = self.llm.config.hidden_size

        self.vision = PooledEncoder(AutoModel.from_pretrained(vision, dtype=torch.float32), examples["images"], width)

        # Whisper pads every clip to 30 seconds. Keeping only its first positions saves nearly all of that work.
        ears = WhisperModel.from_pretrained(audio, dtype=torch.float32).encoder
        ears.embed_positions = nn.Embedding.from_pretrained(ears.embed_positions.weight[:_CLIP_POSITIONS].clone())
        ears.config.max_source_positions = _CLIP_POSITIONS
        self.audio = PooledEncoder(ears, examples["clips"], width)

    def forward(self, input_ids: Tensor, sources: Tensor, images: Tensor, clips: Tensor, **batch: Tensor) -> Any:
        hidden = self.llm.get_input_embeddings()(input_ids)
        for source, encoder, items in ((IMAGE, self.vision, images), (CLIP, self.audio, clips)):
            if len(items):
                hidden = hidden.masked_scatter((sources == source).unsqueeze(-1), encoder(items).to(hidden.dtype))
        mask, labels = batch["attention_mask"], batch["labels"]
        return self.llm(inputs_embeds=hidden, attention_mask=mask, labels=labels, use_cache=False)


class TwoEncoders(DigitReader):
    """Trains the two projectors at `lr` and the LLM's query and value projections at a tenth; the rest is frozen.

    Beside `val/accuracy`, it reports the same share for the digits that were shown and for those that were played.
    """

    def __init__(self, *, vision: str = VISION, audio: str = AUDIO, llm: str = LLM, lr: float = 1e-3) -> None:
        data = TwoEncodersDigits(llm=llm)
        examples = data.collate([data.train_set[index] for index in range(_CALIBRATION_QUESTIONS)])
        model = SeeingAndHearing(vision, audio, llm, examples).train()
        super().__init__(model, digit_tokens=data.digit_tokens, lr=lr)
        self.accuracies.update({"image_accuracy": MeanMetric(), "audio_accuracy": MeanMetric()})

    def scores(self, right: Tensor, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        sources = batch["sources"][batch["sources"] != TEXT]
        return {"accuracy": right, "image_accuracy": right[sources == IMAGE], "audio_accuracy": right[sources == CLIP]}

    def parameter_groups(self) -> list[dict[str, Any]]:
        projectors = [*self.model.get_submodule("vision.projector").parameters()]
        projectors += self.model.get_submodule("audio.projector").parameters()
        llm = [parameter for parameter in self.model.get_submodule("llm").parameters() if parameter.requires_grad]
        return [{"params": projectors}, {"params": llm, "lr": self.lr / 10}]


class TwoEncodersDigits(DigitsDataModule):
    """Each digit is either shown, or played as a telephone's key tone, and the text names it right after that.

    `max_images` bounds the images and clips of a question together.
    """

    def __init__(
        self, *, llm: str = LLM, batch_size: int = 8, max_images: int = 3, val_questions: int = 96, seed: int = 0
    ) -> None:
        super().__init__(batch_size=batch_size, max_images=max_images, val_questions=val_questions, seed=seed)
        self.tokenizer = AutoTokenizer.from_pretrained(llm)
        self.digit_tokens: Any = self.tokenizer.convert_tokens_to_ids([str(digit) for digit in range(10)])
        self.spectrogram = WhisperFeatureExtractor(sampling_rate=_SAMPLING_RATE, chunk_length=1)

    def collate(self, questions: list[Question]) -> dict[str, Tensor]:
        prompt, end = self.tokenizer.encode(_PROMPT, add_special_tokens=False), self.tokenizer.eos_token_id
        rows, images, sounds = [], [], []
        for question in questions:
            # The question seeds its own choices, so a batch depends on neither the worker nor the batches before it.
            random = np.random.default_rng(zlib.crc32(question.images.tobytes()))
            kinds = random.choice([IMAGE, CLIP], size=len(question.digits)).tolist()
            images += [image for image, kind in zip(question.images, kinds, strict=True) if kind == IMAGE]
            sounds += [_play(digit, random) for digit, kind in zip(question.digits, kinds, strict=True) if kind == CLIP]
            # Each position as its token, its label and its source. An item's token is only a filler.
            row = [(token, IGNORED, TEXT) for token in prompt]
            for digit, kind in zip(question.digits, kinds, strict=True):
                row += [(end, IGNORED, kind), (self.digit_tokens[digit], self.digit_tokens[digit], TEXT)]
            rows.append(torch.tensor(row if kinds else [*row, (end, end, TEXT)]))
        tokens, labels, sources = ([row[:, column] for row in rows] for column in range(3))
        source = pad_sequence(sources, batch_first=True, padding_value=TEXT)
        return {
            "input_ids": pad_sequence(tokens, batch_first=True, padding_value=end),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in tokens], batch_first=True),
            "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
            "sources": source,
            "images": _enlarge(images),
            "image_counts": (source == IMAGE).sum(dim=1),
            "clips": self._features(sounds),
            "clip_counts": (source == CLIP).sum(dim=1),
        }

    def _features(self, sounds: list[np.ndarray]) -> Tensor:
        if not sounds:
            return torch.zeros(0, self.spectrogram.feature_size, self.spectrogram.nb_max_frames)
        return self.spectrogram(sounds, sampling_rate=_SAMPLING_RATE, return_tensors="pt")["input_features"]


def _enlarge(images: list[np.ndarray]) -> Tensor:
    """Dark digits on white, in three channels and on about the scale of ImageNet's normalisation."""
    small = torch.from_numpy(np.array(images, dtype=np.float32).reshape(-1, 1, 8, 8))
    return (2 - 4 * F.interpolate(small, size=_IMAGE_SIZE, mode="bilinear")).repeat(1, 3, 1, 1)


def _play(digit: int, random: np.random.Generator) -> np.ndarray:
    """One second in which the digit's key is pressed, slightly out of tune, at some time and volume, over noise."""
    time = np.arange(_SAMPLING_RATE) / _SAMPLING_RATE
    tones = sum(np.sin(2 * np.pi * hertz * random.uniform(0.99, 1.01) * time) for hertz in _TONES[digit])
    pressed = (time > random.uniform(0, 0.15)) & (time < random.uniform(0.85, 1))
    return (random.uniform(0.2, 0.4) * tones * pressed + random.normal(0, 0.003, time.shape)).astype(np.float32)
