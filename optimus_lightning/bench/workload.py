"""What the contenders train on: the model's dimensions, their FLOPs, and the samples of every step."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from optimus_lightning.bench.settings import VIDEOS, Settings

Batch = dict[str, Tensor]

IMAGE_TOKEN = 0
UNIFORM_COUNT = 2
SKEWED_COUNTS = (0, 1, 2, 4, 8)
SKEWED_WEIGHTS = (0.25, 0.30, 0.20, 0.15, 0.10)
MAX_IMAGES = max(SKEWED_COUNTS)
MOST_FRAMES, VIDEO_SHARE = 32, 0.25


@dataclass(frozen=True)
class Dimensions:
    """The size of the model. Image features replace tokens, so the LLM's work is the same for every sample."""

    width: int
    vocabulary: int
    tokens: int = 1
    patches: int = 1
    patch_size: int = 1
    tokens_per_image: int = 1
    transformer: bool = True  # Otherwise a layer is a few `nn.Linear`, and nothing else multiplies matrices.
    products: int = 1  # in such a layer: one, or three columns and a row for tensor parallelism
    product_seconds: float = 0.0
    llm_layers: int = 1
    encoder_layers: int = 1
    generator_layers: int = 0

    @classmethod
    def of(cls, settings: Settings) -> "Dimensions":
        # At 2.1 images a sample, 20 patches against 63 tokens make the encoder exactly a quarter of the paced work.
        size = {
            "paced": cls(16, 16, tokens=63, patches=20, patch_size=16, tokens_per_image=4, transformer=False),
            "real": cls(256, 1024, tokens=256, patches=128, patch_size=192, tokens_per_image=16),
            "gpu": cls(1024, 8192, tokens=2048, patches=1024, patch_size=768, tokens_per_image=128),
        }[settings.mode]
        if settings.workload != "toy":  # the head has 8% of the layers' weights
            size = replace(size, tokens=size.tokens // 2, patches=36 if settings.mode == "real" else 256)
            size = replace(size, vocabulary=round(0.08 * 16 * size.width * settings.llm_layers))
        return replace(
            size,
            products=4 if settings.tp > 1 else 1,
            product_seconds=settings.product_ms / 1e3,
            llm_layers=settings.llm_layers,
            encoder_layers=settings.encoder_layers,
            generator_layers=settings.generator_layers,
        )

    def chain_flops(self) -> tuple[np.ndarray, np.ndarray]:
        """Forward FLOPs of each layer of the encoder + LLM chain: those per image, and those per sample."""
        per_image, per_sample = np.zeros((2, self.encoder_layers + self.llm_layers))
        per_image[: self.encoder_layers] = self._layer_flops(self.patches, causal=False)
        per_sample[self.encoder_layers :] = self._layer_flops(self.tokens, causal=True)
        if self.transformer:
            per_image[0] += 2 * self.patches * self.patch_size * self.width
            per_image[self.encoder_layers - 1] += 2 * self.tokens_per_image * self.width**2
            per_sample[-1] += 2 * self.tokens * self.width * self.vocabulary
        return per_image, per_sample

    def step_flops(self, counts: Sequence[int]) -> float:
        """FLOPs of the forward and backward passes over samples with these image counts."""
        per_image, per_sample = self.chain_flops()
        generating = self.generator_layers * self._layer_flops(self.tokens, causal=False)
        return float(3 * (per_image.sum() * sum(counts) + (per_sample.sum() + generating) * len(counts)))

    @property
    def paced_flops_per_second(self) -> float:
        return self._layer_flops(self.tokens, causal=True) / (self.products * self.product_seconds)

    def _layer_flops(self, length: int, *, causal: bool) -> int:
        product = 2 * length * self.width**2
        if not self.transformer:
            return self.products * product
        return 12 * product + (2 if causal else 4) * length**2 * self.width


def draw_counts(kind: str, steps: int, samples: int, generator: np.random.Generator) -> np.ndarray:
    """Image counts, one row a step.

    A step without any image is drawn again: the baselines would then give the encoder a zero gradient where we give it
    none, and AdamW would take the two apart.
    """
    if kind == "uniform":
        return np.full((steps, samples), UNIFORM_COUNT)
    rows: list[np.ndarray] = []
    while len(rows) < steps:
        row = generator.choice(SKEWED_COUNTS, size=samples, p=SKEWED_WEIGHTS)
        if kind == VIDEOS:  # a frame is an item, as an image is
            videos = generator.random(samples) < VIDEO_SHARE
            row = np.where(videos, generator.integers(1, MOST_FRAMES + 1, samples), row)
        if row.any():
            rows.append(row)
    return np.stack(rows)


def collate(samples: Sequence[Batch]) -> Batch:
    """Join samples, each of which is a batch of one."""
    return {key: torch.cat([sample[key] for sample in samples]) for key in samples[0]}


class Workload:
    """The samples of one race, in order. Every rank builds the same ones from the seed, or with given ``counts``."""

    def __init__(self, settings: Settings, kind: str, counts: Sequence[Sequence[int]] | None = None) -> None:
        self.settings = settings
        self.kind = kind
        self.dimensions, self._most = Dimensions.of(settings), MAX_IMAGES
        if kind == VIDEOS:  # their features must fit a row
            pooled = replace(self.dimensions, tokens_per_image=self.dimensions.tokens_per_image // 4)
            self.dimensions, self._most = pooled, MOST_FRAMES
        drawn = draw_counts(kind, settings.total_steps, settings.microbatches, np.random.default_rng(settings.seed))
        self.counts = drawn if counts is None else np.array(counts)
        generator = torch.Generator().manual_seed(settings.seed)
        # Samples take their images from one pool, so that a long race needs no more memory than a short one.
        pool = torch.randn(4 * self._most, self.dimensions.patches, self.dimensions.patch_size, generator=generator)
        self.samples = [self._sample(int(count), pool, generator) for count in self.counts.flat]

    def without_images(self) -> "Workload":
        """The same work for the LLM, and none for the encoder."""
        plain = copy(self)
        no_images = {"images": self.samples[0]["images"][:0], "counts": torch.tensor([0])}
        plain.samples = [
            sample | no_images | {"input_ids": sample["input_ids"].clamp(min=IMAGE_TOKEN + 1)}
            for sample in self.samples
        ]
        return plain

    def indices(self, step: int) -> range:
        """The positions in `samples` of a step's global batch."""
        return range(step * self.settings.microbatches, (step + 1) * self.settings.microbatches)

    def _sample(self, count: int, pool: Tensor, generator: torch.Generator) -> Batch:
        size = self.dimensions
        input_ids = torch.randint(IMAGE_TOKEN + 1, size.vocabulary, (1, size.tokens), generator=generator)
        input_ids[:, : count * size.tokens_per_image] = IMAGE_TOKEN
        first = int(torch.randint(len(pool) - self._most, (), generator=generator))
        return {
            "input_ids": input_ids,
            # Every position is supervised, so a mean of means is the exact mean. The task is easy, so the loss moves
            # with every update and shows a wrong gradient.
            "labels": input_ids // 2,
            "images": pool[first : first + count],
            "counts": torch.tensor([count]),
        }
