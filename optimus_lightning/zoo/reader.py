"""The LightningModule that the recipes share."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torchmetrics import MeanMetric
from transformers import get_cosine_schedule_with_warmup


class DigitReader(LightningModule):
    """Trains a Hugging Face vision-language model to name the digits that it is shown.

    `val/accuracy` is the share of the answers' digits for which the likeliest token of the whole vocabulary is the
    right one, given the images, the question and the true answer up to that digit.
    """

    def __init__(self, model: nn.Module, *, digit_tokens: Sequence[int], lr: float) -> None:
        super().__init__()
        if isinstance(lr, str) or not lr > 0:
            raise ValueError(f"lr must be a positive number, not {lr!r}.")
        self.model = model
        self.digit_tokens = list(digit_tokens)
        self.lr = lr
        self.accuracies: Any = nn.ModuleDict({"accuracy": MeanMetric()})
        self.val_loss = MeanMetric()

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        loss = self.model(**batch).loss
        self.log("train/loss", loss, prog_bar=True, sync_dist=True)
        return loss

    def on_validation_start(self) -> None:
        # trainer.validate() leaves inference tensors in the metric, which validation within fit() cannot update.
        for metric in (self.val_loss, *self.accuracies.values()):
            metric.reset()

    def validation_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        output, expected = self.model(**batch), batch["labels"][:, 1:]
        self.val_loss.update(output.loss, (expected >= 0).sum())
        self.log("val/loss", self.val_loss, batch_size=len(expected))
        predicted = output.logits[:, :-1].argmax(dim=-1)
        right = (predicted == expected)[torch.isin(expected, expected.new_tensor(self.digit_tokens))].float()
        for name, scores in self.scores(right, batch).items():
            self.accuracies[name].update(scores)
            self.log(f"val/{name}", self.accuracies[name], prog_bar=name == "accuracy", batch_size=len(expected))

    def scores(self, right: Tensor, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """For each of `accuracies`, the entries of ``right`` that it counts."""
        return {"accuracy": right}

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(self.model.parameters())}]

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return adamw_with_cosine_decay(self.trainer, self.parameter_groups(), self.lr)


def adamw_with_cosine_decay(trainer: Trainer, groups: list[dict[str, Any]], lr: float) -> OptimizerLRScheduler:
    """AdamW whose rate rises to ``lr`` over the first tenth of the steps, and then falls as a cosine."""
    optimizer, steps = torch.optim.AdamW(groups, lr=lr), int(trainer.estimated_stepping_batches)
    scheduler = get_cosine_schedule_with_warmup(optimizer, num_warmup_steps=steps // 10, num_training_steps=steps)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}
