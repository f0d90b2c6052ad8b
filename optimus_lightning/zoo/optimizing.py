"""The optimizer and learning-rate schedule of all recipes."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from transformers import get_cosine_schedule_with_warmup


def adamw_with_cosine_decay(trainer: Trainer, groups: list[dict[str, Any]], lr: float) -> OptimizerLRScheduler:
    """The rate rises to ``lr`` over the first tenth of the steps."""
    optimizer, steps = torch.optim.AdamW(groups, lr=lr), int(trainer.estimated_stepping_batches)
    scheduler = get_cosine_schedule_with_warmup(optimizer, num_warmup_steps=steps // 10, num_training_steps=steps)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}
