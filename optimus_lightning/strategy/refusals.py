"""What the strategy cannot do exactly, refused by name at set-up."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from datetime import timedelta

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.optim import Optimizer

from optimus_lightning.model.layout import Layout
from optimus_lightning.model.patching import patched
from optimus_lightning.plan.errors import OptimusError

_OPTIMIZERS = {
    "LBFGS": "It needs the whole model's gradient on one rank. Use a first-order optimizer, such as AdamW.",
    "ZeroRedundancyOptimizer": "It assumes that all ranks hold the same weights. Use the optimizer that it wraps.",
}
_WHOLE_MATRICES = re.compile("adafactor|muon|lamb$|lars$|novograd|shampoo|soap", re.IGNORECASE)


def _refuse(what: str, fix: str) -> OptimusError:
    return OptimusError(f"strategy='optimus' does not support {what}. {fix}")


def check_arguments(
    evaluation: object, layout: object, weights: object, timeout: object, batch_scope: object, sharding: object
) -> None:
    if batch_scope not in ("rank", "replica"):
        raise OptimusError(f"batch_scope= takes 'rank' or 'replica', not {batch_scope!r}.")
    if not isinstance(sharding, bool):
        raise OptimusError(f"shard_optimizer= takes True or False, not {sharding!r}.")
    if evaluation not in ("gathered", "pipelined"):
        raise OptimusError(f"evaluation= takes 'gathered' or 'pipelined', not {evaluation!r}.")
    sources = weights.values() if isinstance(weights, Mapping) else [weights]
    if weights is not None and not all(isinstance(source, str | os.PathLike) for source in sources):
        raise OptimusError(f"weights= takes a folder or Hub name, or one for each module path, not {weights!r}.")
    if not isinstance(layout, Layout | None):
        raise OptimusError(f"layout= takes a Layout, not {layout!r}.")
    if not isinstance(timeout, timedelta | None):
        raise OptimusError(f"timeout= takes a timedelta, such as timedelta(minutes=10), not {timeout!r}.")


def check_fit(trainer: pl.Trainer, module: pl.LightningModule) -> None:
    if not module.automatic_optimization:
        raise _refuse("manual optimization", "Set automatic_optimization = True and return the loss from the step.")
    if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
        raise _refuse("training_step(dataloader_iter)", "Take (batch, batch_idx) instead.")
    if trainer.precision == "16-mixed":
        raise _refuse("precision='16-mixed'", "Use 'bf16-mixed', which needs no loss scaling.")
    if is_overridden("backward", module):
        raise _refuse("an overridden LightningModule.backward", "Remove it: the schedule runs the backward passes.")
    if getattr(trainer.strategy, "_layer_sync", None) is not None:
        raise _refuse("Trainer(sync_batchnorm=True)", "Leave it off: batch norm sees each rank's batch.")
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, StochasticWeightAveraging | WeightAveraging):
            raise _refuse(f"weight averaging ({type(callback).__name__})", "Remove it from Trainer(callbacks=).")
        if getattr(callback, "save_on_exception", False) or isinstance(callback, OnExceptionCheckpoint):
            trainer.callbacks.remove(callback)  # type: ignore[attr-defined]  # or it would try to save on this error
            raise _refuse(
                f"saving on an exception ({type(callback).__name__})",
                "A checkpoint needs every rank, so remove it or set save_on_exception=False. SIGTERM saves by itself.",
            )
    if is_overridden("configure_gradient_clipping", module):
        rank_zero_warn(
            "configure_gradient_clipping is overridden, but each rank holds only its own stage's gradients. "
            "Clip with self.clip_gradients(), or take the norm from self.trainer.strategy.grad_norm()."
        )


def check_optimizers(optimizers: Iterable[Optimizer], split: bool) -> None:
    for kind in (kind for optimizer in optimizers for kind in type(optimizer).__mro__):
        if kind.__name__ in _OPTIMIZERS:
            raise _refuse(kind.__name__, _OPTIMIZERS[kind.__name__])
        if split and _WHOLE_MATRICES.search(kind.__name__):
            raise _refuse(
                f"{kind.__name__} under tensor parallelism",
                "It needs whole matrices, of which each rank has a share. Use tp=1, or an optimizer such as AdamW.",
            )


def check_replica_samplers(trainer: pl.Trainer, replicas: int) -> None:
    """Only each replica's first rank is heard, so a sampler that divides the data among all ranks would lose most."""
    combined = trainer.fit_loop._combined_loader
    for loader in combined.flattened if combined else ():
        batches = getattr(loader, "batch_sampler", None)
        for sampler in (getattr(loader, "sampler", None), batches, getattr(batches, "sampler", None)):
            if (shares := getattr(sampler, "num_replicas", replicas)) != replicas:
                raise OptimusError(
                    f"With batch_scope='replica' the training data must be divided among {replicas} replicas, but "
                    f"its sampler has num_replicas={shares}. Let Lightning add the sampler, or build yours in "
                    "train_dataloader() from trainer.distributed_sampler_kwargs. The plan is not known yet in setup()."
                )


def local_clipping(module: pl.LightningModule, seats: int) -> AbstractContextManager[None]:
    """Refuse ``clip_grad_norm_`` in a hook: each stage would scale by a norm of its own, and replicas drift apart."""

    def refuse(*args: object, **kwargs: object) -> None:
        raise _refuse(
            "clip_grad_norm_, which sees one stage's gradients",
            "Set Trainer(gradient_clip_val=), or scale the gradients by self.trainer.strategy.grad_norm().",
        )

    allowed = seats == 1 or is_overridden("configure_gradient_clipping", module)  # set-up has warned of the latter
    return patched([] if allowed else [(torch.nn.utils.clip_grad, "_get_total_norm", refuse)])
