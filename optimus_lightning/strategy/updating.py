"""The optimizer step: sharded over each weight's replicas, and clipped and unscaled by the whole model's gradient."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from optimus_lightning import internals
from optimus_lightning.distributed.consensus import gather_objects, together
from optimus_lightning.distributed.lending import Lender
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.patching import Patch
from optimus_lightning.model.state import LIBRARIES, package_of
from optimus_lightning.runtime.engine import Engine
from optimus_lightning.runtime.scaling import LossScale
from optimus_lightning.strategy import hooks, refusals
from optimus_lightning.strategy.optimizers import LocalOptimizer
from optimus_lightning.strategy.precision import HALVES, master_weights
from optimus_lightning.strategy.probing import Reach, probe


class Update:
    """The updates of one fit. ``names`` are those of the hooks that the user has on any rank."""

    def __init__(self, engine: Engine, lender: Lender, trainer: Any, names: frozenset[str], shard: bool) -> None:
        self._engine, self._gradients, self._lender, self._names = engine, engine.gradients, lender, names
        self._plugin, self._during_update = trainer.precision_plugin, ExitStack()
        self._scaler = getattr(self._plugin, "scaler", None)
        self.needs_whole_gradients = self._scaler is not None
        self._is_cut, weights = bool(engine.model_weights.cut_weights), engine.model_weights.weights
        parts = {weight.parameter: weight.part for weight in weights if weight.part.split}
        remote = {weight.parameter for weight in weights if engine.groups.stage not in weight.stages}
        types = {parameter.dtype for each in trainer.optimizers for parameter in _parameters(each)}
        halves = not types.isdisjoint(HALVES)
        with together(engine.groups.host_world):
            probed = trainer.optimizers if shard or self._is_cut or halves else ()
            reaches = [probe(each, engine.tools.device) for each in probed]
            for optimizer, reach in zip(trainer.optimizers, reaches, strict=False):
                self._check(optimizer, reach, split=bool(parts))
        # An optimizer that runs the step again, as LBFGS does, would run it on the masters.
        masters = halves and Reach.MODEL not in reaches and package_of(self._plugin.optimizer_step) in LIBRARIES
        self._mastered, self._gradients.rounded = trainer.optimizers if masters else [], not masters
        if masters and torch.float16 in types and self._scaler is None:
            engine.scaling = LossScale(engine.tools.shortcuts.say)
        shard = shard and all(reach == Reach.VALUE for reach in reaches) and self._is_unwatched(trainer)
        if all(gather_objects(shard, engine.groups.host_world)):
            parts |= self._gradients.shard({p for each in trainer.optimizers for p in _parameters(each)})
        parts = {parameter: part for parameter, part in parts.items() if parameter not in remote}
        self.optimizers = [LocalOptimizer(optimizer, parts, remote) for optimizer in trainer.optimizers]

    def patches(self) -> Iterator[Patch]:
        """Lightning clips and unscales in its precision plugin, which would see this rank's gradients only."""
        plugin, after_closure, unscale = self._plugin, internals.after_closure, internals.unscale_grads
        yield plugin, "clip_grad_by_norm", self._clip_by_norm
        yield plugin, "clip_grad_by_value", self._clip_by_value
        yield plugin, after_closure.name, partial(self._after_closure, after_closure(plugin))
        if self._scaler is not None:
            yield self._scaler, unscale.name, partial(self._unscale, unscale(self._scaler))

    def prepare(self, ends_epoch: bool) -> None:
        """Gradients are reduce-scattered, unless something could read them."""
        read = self._names & hooks.GRADIENTS or (ends_epoch and self._names)
        self._gradients.whole = bool(read) or self.needs_whole_gradients

    @contextmanager
    def visible(self, names: frozenset[str], gradients: bool) -> Iterator[None]:
        """Show the whole model to the hooks that run in here, if the user has any of these ``names``."""
        with ExitStack() as stack:
            if self._is_cut and self._names & names:
                for local in self.optimizers:
                    stack.enter_context(local.unpruned())
                self._lender.open(listening=True, gradients=gradients)
            yield
            self._lender.close()

    @contextmanager
    def stepping(self) -> Iterator[None]:
        with self._during_update:
            yield

    def grad_norm(self, optimizers: list[Optimizer]) -> Tensor:
        with self._lender.closed():
            return self._gradients.norm(parameter for each in optimizers for parameter in _parameters(each))

    def _after_closure(self, real: Callable[..., None], *args: Any) -> None:
        """The step, the hooks and the clipping need whole parameters. What follows is the update itself."""
        with self.visible(hooks.UPDATE, gradients=True):
            real(*args)
        self._during_update.enter_context(self._gradients.narrowed())
        self._during_update.enter_context(master_weights(self._mastered))
        if self._is_cut:
            self._during_update.enter_context(refusals.local_clipping())

    def _clip_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        with self._lender.closed():
            parameters = list(self._plugin.main_params(optimizer))
            scale = (clip_val / (self._gradients.norm(parameters) + 1e-6)).clamp(max=1.0)
            if local := self._gradients.local(parameters):
                internals.foreach_mul_(local, scale)

    def _clip_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        with self._lender.closed():
            for gradient in self._gradients.local(self._plugin.main_params(optimizer)):
                gradient.clamp_(-clip_val, clip_val)

    def _unscale(self, real: Callable[..., Any], *args: Any) -> dict[torch.device, Tensor]:
        """All ranks skip the step and lower the scale if any has an overflow."""
        device = self._engine.tools.device
        found = sum(real(*args).values(), torch.zeros((), device=device))
        dist.all_reduce(found, dist.ReduceOp.MAX)
        return {device: found}

    def _check(self, optimizer: Optimizer, reach: Reach, split: bool) -> None:
        name = type(optimizer).__name__
        if reach == Reach.MODEL and self._is_cut:
            raise OptimusError(
                f"{name} needs the whole model on one rank: on trial tensors, its update of one weight depended on "
                "the others, or did not run. Use llm=Plan(pp=1), or an optimizer such as AdamW."
            )
        if reach == Reach.TENSOR and split:
            cause = f"{name} needs whole matrices, of which each rank has a share under tensor parallelism."
            raise OptimusError(f"{cause} Use tp=1, or an optimizer such as AdamW.")

    def _is_unwatched(self, trainer: Any) -> bool:
        """Whether nothing else steps the optimizers, or is likely to read their state."""
        if package_of(self._plugin.optimizer_step) not in LIBRARIES:
            return False
        if any(internals.step_pre_hooks(each) or internals.step_post_hooks(each) for each in trainer.optimizers):
            return False
        functions = {trainer.lightning_module.training_step: ""}
        functions |= {hook: name for name, hook in hooks.user_hooks(trainer)}
        for function, name in functions.items():
            for used in hooks.names_used([function]):
                reaches = "optimizer" in name or not used.isdisjoint(("optimizers", "optimizer"))
                if reaches and not used.isdisjoint(("state", "state_dict")):
                    return False
        return True


def _parameters(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
