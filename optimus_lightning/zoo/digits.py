"""The recipes' task: "Which digits are shown?", asked of a few of scikit-learn's handwritten digits at a time."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from lightning.pytorch import LightningDataModule
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

IGNORED = -100  # The label of a token that Hugging Face's losses skip.
_QUESTIONS_PER_EPOCH = 100_000


@dataclass(frozen=True)
class Question:
    images: np.ndarray  # (count, 8, 8), from 0 (paper) to 1 (ink)
    digits: list[int]


class Questions(Dataset[Question]):
    """One question for each group of rows of the digits table."""

    def __init__(self, images: np.ndarray, digits: np.ndarray, groups: Sequence[np.ndarray]) -> None:
        self.images, self.digits, self.groups = images, digits, groups

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, index: int) -> Question:
        rows = self.groups[index]
        return Question(self.images[rows], self.digits[rows].tolist())


class DigitsDataModule(LightningDataModule, ABC):
    """Draws the questions; a subclass turns them into one model's batches.

    A fifth of the 1,797 images is held out, the same fifth under every seed. A training question shows 0 to
    `max_images` of the others, at random. Validation questions show 1, 2, ..., `max_images` held-out images in turn,
    and none of them twice.
    """

    def __init__(self, *, batch_size: int = 16, max_images: int = 4, val_questions: int = 144, seed: int = 0) -> None:
        super().__init__()
        for name, value in {"batch_size": batch_size, "max_images": max_images, "val_questions": val_questions}.items():
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} must be a positive integer, not {value!r}.")
        self.batch_size = batch_size

        table = load_digits()
        images, digits = (table.images / 16).astype(np.float32), table.target
        seen, held_out = train_test_split(np.arange(len(digits)), test_size=0.2, stratify=digits, random_state=0)

        counts = np.arange(val_questions) % max_images + 1
        if counts.sum() > len(held_out):
            raise ValueError(
                f"{val_questions} validation questions of up to {max_images} images need {counts.sum()} images, but "
                f"{len(held_out)} are held out. Lower val_questions or max_images."
            )
        self.val_set = Questions(images, digits, _cut(held_out, counts))

        random = np.random.default_rng(seed)
        counts = random.integers(max_images + 1, size=_QUESTIONS_PER_EPOCH)
        self.train_set = Questions(images, digits, _cut(random.choice(seen, size=counts.sum()), counts))

    @abstractmethod
    def collate(self, questions: list[Question]) -> dict[str, Tensor]:
        """The model's keyword arguments, with labels on the answers only."""

    def train_dataloader(self) -> DataLoader:
        return StatefulDataLoader(self.train_set, batch_size=self.batch_size, collate_fn=self.collate)

    def val_dataloader(self) -> DataLoader:
        # Lightning would add the same sampler, and warn that it repeats questions. It does only if the shares differ.
        ranks = self.trainer.distributed_sampler_kwargs if self.trainer and self.trainer.validating else None
        sampler: DistributedSampler | None = None
        if ranks and len(self.val_set) % ranks["num_replicas"] == 0:
            sampler = DistributedSampler(self.val_set, shuffle=False, **ranks)
        return DataLoader(self.val_set, batch_size=self.batch_size, sampler=sampler, collate_fn=self.collate)


def _cut(rows: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, counts.cumsum())[:-1]
