"""The optimizer step: sharded over each weight's replicas, and clipped by the whole model's gradient."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor, optim
from torch.optim import Optimizer
from typing_extensions import override

from optimus_lightning.model.state import package_of
from optimus_lightning.parallel.consensus import combine
from optimus_lightning.strategy import refusals
from optimus_lightning.strategy.base import EngineStrategy
from optimus_lightning.strategy.optimizers import LocalOptimizer

# Their update of a value depends on no other, so any range of a parameter can be updated by itself.
_ELEMENTWISE = (optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam)
_ELEMENTWISE += (optim.RMSprop, optim.Adagrad, optim.Adadelta)  # type: ignore[assignment]
_GRADIENT_HOOKS = ("on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping", "optimizer_step")


class Updating(EngineStrategy):
    _shard_optimizer = True

    def grad_norm(self) -> Tensor:
        """The 2-norm of the whole model's gradient. All ranks must call it, as in ``on_before_optimizer_step``."""
        return self._engine.gradients.norm(p for o in self.optimizers for g in o.param_groups for p in g["params"])

    @override
    def setup_optimizers(self, trainer: pl.Trainer) -> None:
        super().setup_optimizers(trainer)
        weights = self._engine.residency.weights
        refusals.check_optimizers(self.optimizers, split=any(weight.part.split for weight in weights))
        current = {id(weight.origin()): weight.parameter for weight in weights}
        for group in (group for optimizer in self.optimizers for group in optimizer.param_groups):
            group["params"] = [current.get(id(parameter), parameter) for parameter in group["params"]]

    def _shard_updates(self, trainer: pl.Trainer) -> None:
        """Ranks may differ in their callbacks, so they agree first."""
        own = self._shard_optimizer and all(map(_can_be_sharded, self.optimizers)), _may_read_gradients(trainer)
        able, reading = combine(own, _merge_needs, self._engine.groups.host_world)
        parts = {weight.parameter: weight.part for weight in self._engine.residency.weights if weight.part.split}
        if able:
            trained = {p for optimizer in self.optimizers for group in optimizer.param_groups for p in group["params"]}
            parts |= self._engine.gradients.shard(trained, whole=reading)
        self._local_optimizers = [LocalOptimizer(optimizer, parts) for optimizer in self.optimizers]

    @override
    def setup_precision_plugin(self) -> None:
        super().setup_precision_plugin()
        # Lightning clips in its precision plugin, which would see this rank's gradients only.
        self.precision_plugin.clip_grad_by_norm = self._clip_grad_by_norm  # type: ignore[method-assign]
        self.precision_plugin.clip_grad_by_value = self._clip_grad_by_value  # type: ignore[method-assign]

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        with refusals.local_clipping(self._module, self._engine.groups.grid.seats), ExitStack() as stack:

            def narrow_after_closure(_: Optimizer, args: Any, options: dict[str, Any]) -> Any:
                # The closure runs the step, the hooks and the clipping, all of which need whole parameters.
                def narrowing() -> Any:
                    loss = options["closure"]()
                    stack.enter_context(self._engine.gradients.narrowed())
                    return loss

                return args, options | {"closure": narrowing}

            if self._engine.gradients.buckets:
                stack.enter_context(optimizer.register_step_pre_hook(narrow_after_closure))
            return super().optimizer_step(optimizer, closure, model, **kwargs)

    def _clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        gradients, parameters = self._engine.gradients, list(self.precision_plugin.main_params(optimizer))
        scale = (clip_val / (gradients.norm(parameters) + 1e-6)).clamp(max=1.0)
        if local := gradients.local(parameters):
            torch._foreach_mul_(local, scale)

    def _clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        for gradient in self._engine.gradients.local(self.precision_plugin.main_params(optimizer)):
            gradient.clamp_(-clip_val, clip_val)


def _merge_needs(needs: list[tuple[bool, bool]]) -> tuple[bool, bool]:
    return all(able for able, _ in needs), any(reading for _, reading in needs)


def _can_be_sharded(optimizer: Optimizer) -> bool:
    hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return type(optimizer) in _ELEMENTWISE and not hooked


def _may_read_gradients(trainer: pl.Trainer) -> bool:
    """Whether the module or a callback has a hook that runs while the parameters have their gradients."""
    owners = (trainer.lightning_module, *trainer.callbacks)  # type: ignore[attr-defined]
    blind = dict.fromkeys(_GRADIENT_HOOKS, ("lightning",)) | {"on_train_batch_end": ("lightning", "optimus_lightning")}
    return any(package_of(getattr(o, name)) not in blind[name] for o in owners for name in blind if hasattr(o, name))
