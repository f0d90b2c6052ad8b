"""The LLaVA's samples, and their batches: padded as they come, or dealt to the ranks by length and packed."""

from collections.abc import Callable, Sequence
from copy import copy
from itertools import accumulate
from typing import TypeVar

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from optimus_lightning.bench.llava import IGNORED, PATCH
from optimus_lightning.bench.settings import CHAT_BATCH, Settings
from optimus_lightning.bench.workload import IMAGE_TOKEN, UNIFORM_COUNT, Batch, Dimensions, Workload
from optimus_lightning.data.encoding import even_out

_Sample = TypeVar("_Sample")

_MOST_IMAGES = 4
_TEXT_SPREAD, _SHORTEST, _LONGEST = 0.8, 1 / 8, 3  # of the lognormal lengths, the last two in typical lengths


class Chats(Workload):
    """``uniform`` rows are equal, and all their text is supervised. ``skewed`` ones vary, and a quarter of it is."""

    def __init__(self, settings: Settings, kind: str) -> None:
        self.settings, self.kind, self.dimensions = settings, kind, Dimensions.of(settings)
        size, draws = self.dimensions, np.random.default_rng(settings.seed)
        shape, generator = (settings.total_steps, settings.microbatches), torch.Generator().manual_seed(settings.seed)
        self.counts, lengths = np.full(shape, UNIFORM_COUNT), np.full(shape, 1.0)
        if kind != "uniform":
            self.counts = draws.integers(_MOST_IMAGES + 1, size=shape)
            lengths = draws.lognormal(-(_TEXT_SPREAD**2) / 2, _TEXT_SPREAD, shape).clip(_SHORTEST, _LONGEST)
            # A long run soon meets its extremes, each of which costs a check. Here every rank's first batch has them.
            first = slice(settings.ranks * CHAT_BATCH)
            self.counts[0, first] = [_MOST_IMAGES, *[0] * (CHAT_BATCH - 1)] * settings.ranks
            lengths[0, first] = [_LONGEST, *[_SHORTEST] * (CHAT_BATCH - 1)] * settings.ranks
        side = round(size.patches**0.5) * PATCH
        pool, self.samples = torch.randn(_MOST_IMAGES, 3, side, side, generator=generator), []
        for count, length in zip(self.counts.flat, (lengths * size.tokens).astype(int).flat, strict=True):
            text = torch.randint(IMAGE_TOKEN + 1, size.vocabulary, (length,), generator=generator)
            ids = torch.cat([torch.full((int(count) * size.patches,), IMAGE_TOKEN), text])
            labels = (ids // 2).index_fill(
                0, torch.arange(len(ids) - length // (1 if kind == "uniform" else 4)), IGNORED
            )
            self.samples.append({"input_ids": ids, "labels": labels, "pixel_values": pool[:count]})

    def without_images(self) -> "Chats":
        plain = copy(self)
        plain.samples = [
            one | {"input_ids": one["input_ids"].clamp(min=IMAGE_TOKEN + 1), "pixel_values": one["pixel_values"][:0]}
            for one in self.samples
        ]
        return plain

    def batches(self, rank: int, packed: bool) -> list[Batch]:
        """Those of one rank, for all steps."""
        ranks, batches = self.settings.ranks, []
        count = self.settings.microbatches // CHAT_BATCH  # of a step, on all ranks
        for step in range(self.settings.total_steps):
            samples = [self.samples[index] for index in self.indices(step)]
            groups = [samples[start : start + CHAT_BATCH] for start in range(0, len(samples), CHAT_BATCH)][rank::ranks]
            if packed:
                groups = deal(deal(samples, ranks, self._cost)[rank], count // ranks, self._cost)
            for group in groups:
                images = torch.cat([one["pixel_values"] for one in group])
                batch = (_pack if packed else _pad)(group) | ({"pixel_values": images} if len(images) else {})
                batches.append(batch | {"share": torch.tensor(count * _targets(group) / _targets(samples))})
        return batches

    def _cost(self, sample: Batch) -> float:
        """In passes of a layer over a token. A frozen layer makes one, and it has three quarters of the weights."""
        size, tokens = self.dimensions, len(sample["input_ids"])
        llm = 3 * size.llm_layers * tokens * (1 + tokens / (16 * size.width))
        return llm + 0.75 * size.encoder_layers * size.patches * len(sample["pixel_values"])


def deal(
    samples: Sequence[_Sample], count: int, cost: Callable[[_Sample], float], most: int | None = None
) -> list[list[_Sample]]:
    """The samples as ``count`` groups of about equal cost. A group takes ``most`` at most."""
    groups = even_out(list(map(cost, samples)), [most or len(samples)] * count)
    return [[samples[index] for index in group] for group in groups]


def _targets(samples: Sequence[Batch]) -> int:
    return sum(int((one["labels"] != IGNORED).sum()) for one in samples)


def _pad(samples: Sequence[Batch]) -> Batch:
    ids, labels = ([one[key] for one in samples] for key in ("input_ids", "labels"))
    return {
        "input_ids": pad_sequence(ids, True, IMAGE_TOKEN + 1),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], True, 0),
        "labels": pad_sequence(labels, True, IGNORED),
    }


def _pack(samples: Sequence[Batch]) -> Batch:
    lengths = [len(one["input_ids"]) for one in samples]
    rows = {key: torch.cat([one[key] for one in samples])[None] for key in ("input_ids", "labels")}
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    return rows | {"position_ids": positions, "ends": torch.tensor([0, *accumulate(lengths)])}
