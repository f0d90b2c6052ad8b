"""What the strategy cannot do exactly, refused by name."""

from contextlib import AbstractContextManager
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.data import sized_len
from torch.distributed import ProcessGroup

from optimus_lightning import internals
from optimus_lightning.distributed.consensus import gather_objects
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.patching import patched


def check_not_empty(batches: Any, group: ProcessGroup) -> None:
    """``batches`` is a loader, or whether this rank's has any."""
    empty = gather_objects(not batches if isinstance(batches, bool) else sized_len(batches) == 0, group)
    if any(empty) and not all(empty):
        raise OptimusError(
            f"The training loader of rank {empty.index(True)} has no batch in this epoch, but that of rank "
            f"{empty.index(False)} has. Give every rank as many batches, or use fewer devices."
        )


def check_replica_samplers(trainer: pl.Trainer, replicas: int) -> None:
    """Only each replica's first rank is heard, so a sampler that divides the data among all ranks would lose most."""
    combined = internals.combined_loader(trainer.fit_loop)
    for loader in combined.flattened if combined else ():
        batches = getattr(loader, "batch_sampler", None)
        for sampler in (getattr(loader, "sampler", None), batches, getattr(batches, "sampler", None)):
            if (shares := getattr(sampler, "num_replicas", replicas)) != replicas:
                raise OptimusError(
                    f"With batch_scope='replica' the training data must be divided among {replicas} replicas, but "
                    f"its sampler has num_replicas={shares}. Let Lightning add the sampler, or build yours in "
                    "train_dataloader() from trainer.distributed_sampler_kwargs. The plan is not known yet in setup()."
                )


def local_clipping() -> AbstractContextManager[None]:
    """Refuse ``clip_grad_norm_`` inside the update: each stage would scale by a norm of its own."""

    def refuse(*args: object, **kwargs: object) -> None:
        cause = "clip_grad_norm_ sees one stage's gradients inside the optimizer."
        raise OptimusError(f"{cause} Call it in on_before_optimizer_step, or set Trainer(gradient_clip_val=).")

    return patched([(torch.nn.utils.clip_grad, internals.total_norm.name, refuse)])
