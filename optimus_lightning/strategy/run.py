"""One fit, validation, test or prediction: through the engine, or else as under DDP."""

import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer

from optimus_lightning import internals
from optimus_lightning.checkpoint.saving import Join, collect, in_fragments
from optimus_lightning.distributed.consensus import gather_objects, together
from optimus_lightning.distributed.groups import host_world, retire_all
from optimus_lightning.distributed.lending import Lender, copied
from optimus_lightning.distributed.loading import has_unloaded
from optimus_lightning.errors import OptimusError
from optimus_lightning.model import host_values
from optimus_lightning.model.patching import patched
from optimus_lightning.model.seeding import mix
from optimus_lightning.model.trees import Function
from optimus_lightning.model.watched import RemoteParameter, Watched
from optimus_lightning.runtime.engine import Engine
from optimus_lightning.runtime.logits import GRADIENT_READERS
from optimus_lightning.runtime.profiler import Mark, Profiler
from optimus_lightning.runtime.setup import build_engine
from optimus_lightning.schedule.simulator import Simulation
from optimus_lightning.strategy import checkpoints, hooks, plain, precision
from optimus_lightning.strategy.evaluation import Evaluation
from optimus_lightning.strategy.logs import Logs
from optimus_lightning.strategy.optimizers import LocalOptimizer
from optimus_lightning.strategy.packages import Averagers
from optimus_lightning.strategy.resuming import parameter_names
from optimus_lightning.strategy.sampling import sample_sizes
from optimus_lightning.strategy.settings import Settings
from optimus_lightning.strategy.signals import Signals
from optimus_lightning.strategy.training import Training
from optimus_lightning.strategy.updating import Update

SaveWith = Callable[[dict[str, Any], dict[str, Any]], None]  # takes what a run adds for all ranks, and for this one


class FinishedStep(NamedTuple):
    """This rank's side of the latest optimizer step, for the callbacks."""

    profiler: Profiler
    flops: float
    simulation: Simulation


def start_run(trainer: Any, settings: Settings, signals: Signals | None, stack: ExitStack, as_ddp: Function) -> "Run":
    """``stack`` is closed at the teardown. ``as_ddp`` sets the model up as Lightning's DDP does."""
    strategy, module, group = trainer.strategy, trainer.lightning_module, host_world(settings.timeout)
    checkpoints.unguard_saving(module)
    for _, parameter in module.named_parameters():
        Watched.release(parameter, "cut")
    needing, unloaded = settings.needing_the_engine(trainer.world_size), has_unloaded(module)
    with together(group):
        own = plain.why_plain(trainer, settings.layout is not None)
        if unloaded and any(isinstance(callback, Averagers) for callback in trainer.callbacks):
            cause = "Weight averaging has copied a model that has no values yet."
            raise OptimusError(f"{cause} Build it with real weights.")
    if found := next(filter(None, gather_objects(own, group)), None):
        reason, fix = found
        if needing is not None or any(parameter.is_meta for _, parameter in module.named_parameters()):
            trainer.callbacks = [each for each in trainer.callbacks if not plain.saves_on_exception(each)]
            without = f"Or leave {needing} out, to train" if needing else "Or give every rank all weights, to train"
            raise OptimusError(f"The model cannot be cut, as {reason}. {fix} {without} as under DDP.")
        return Run(trainer, settings, signals, reason, as_ddp)
    with together(group):
        strategy.accelerator.setup(trainer)
        precision.convert(module, strategy.precision_plugin)
    if settings.weights is not None and not unloaded and not strategy._described:
        rank_zero_warn(f"weights={settings.weights!r} is not read, as no parameter waits on the meta device.")
    machine = (strategy.root_device, settings.timeout, strategy.num_processes, str(trainer.precision), bool(signals))
    sources = settings.weights if unloaded else None
    sample = partial(sample_sizes, trainer) if signals is not None else None
    engine = build_engine(
        module, settings.layout, settings.request, settings.microbatch_size, sources, *machine, sample
    )
    whole = not (needing or engine.model_weights.cut_weights)
    if whole and signals is not None and (reason := plain.why_calls_should_stay(module)):
        return Run(trainer, settings, signals, reason, as_ddp)
    return EngineRun(trainer, settings, signals, engine, stack)


class Run:
    """A run under torch's DDP, with the whole model on every rank. ``stages`` names the cut, for callbacks' state."""

    by_replica = False
    evaluation: Evaluation | None = None
    optimizers: list[LocalOptimizer]

    def __init__(
        self, trainer: Any, settings: Settings, signals: Signals | None, reason: str, as_ddp: Function
    ) -> None:
        self._attach(trainer, settings, signals)
        name, alike = type(self._module).__name__, signals is not None and plain.has_own_backward(self._module)
        if alike and settings.loss_weight is not None:
            raise OptimusError(f"loss_weight= cannot apply, as {reason}. Scale the loss in the step instead.")
        self.description = (
            f"Optimus runs {name} on {trainer.world_size} devices as DDP does, as {reason}. No work moves between "
            f"ranks, padding is not trimmed, {'batches count alike, ' * alike}and the update is not sharded"
        )
        internals.ddp_kwargs.set(trainer.strategy, {"find_unused_parameters": True})
        as_ddp(trainer)
        if signals is not None:
            self.optimizers = [LocalOptimizer(optimizer, {}) for optimizer in trainer.optimizers]
            self._plain = plain.PlainTraining(self._module, settings.loss_weight, self._group, signals)

    def _attach(self, trainer: Any, settings: Settings, signals: Signals | None) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._settings, self._signals = settings, signals
        self._group, self.seed = host_world(settings.timeout), 0
        self.stages: dict[str, Any] = {"cut": 0}
        self._join: Join = in_fragments
        # A save after a later validation still needs those of the fit.
        self.optimizers = [] if signals is not None else trainer.strategy._fitted_optimizers

    def begin(self, seed: int) -> None:
        """The user's hooks may run from here on. With the step's number, ``seed`` seeds the draws inside the parts."""
        self.seed = seed

    def abandon(self) -> None:
        """An error is ending the run."""

    def end(self, interrupted: bool) -> None:
        """Leave the model as the user's program expects it."""

    def without_hooks(self) -> AbstractContextManager[None]:
        return nullcontext()

    def training_step(self, step: Function, args: tuple[Any, ...], last: bool) -> Any:
        return self._plain.step(step, args, last)

    def backward(self, backward: Callable[[], Tensor], loss: Tensor) -> Tensor:
        self._plain.before_backward(loss)
        return backward()

    def optimizer_step(self, step: Callable[[], Any]) -> Any:
        return step()

    def grad_norm(self) -> Tensor:
        parameters = (p for optimizer in self._trainer.optimizers for g in optimizer.param_groups for p in g["params"])
        return torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])

    def full_state_dict(self) -> dict[str, Any]:
        return copied(self._module.state_dict()) if self._trainer.is_global_zero else {}

    def state_dict(self) -> dict[str, Any]:
        return checkpoints.spread_state_dict(self._module, self._group, self._join)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        local = next((each for each in self.optimizers if each.optimizer is optimizer), LocalOptimizer(optimizer, {}))
        return local.state_dict(parameter_names(self._module), self._group, self._join)

    def save(self, save: SaveWith, checkpoint: dict[str, Any]) -> None:
        save({"seed": self.seed}, {})


class EngineRun(Run):
    """A run in which the model's calls travel through the engine.

    Attributes:
        profiler: It times the step under way. None restarts it at the next batch.
        finished: The optimizer step that the latest batch has ended, if it has.
        keeps_twins: Whether the host keeps a batch's integers. A hook's edit through ``.data`` would not show in them.
    """

    evaluation: Evaluation

    def __init__(
        self, trainer: Any, settings: Settings, signals: Signals | None, engine: Engine, stack: ExitStack
    ) -> None:
        self._attach(trainer, settings, signals)
        self.engine, self.by_replica, choice, groups = engine, settings.by_replica, engine.choice, engine.groups
        plan = f"{choice.arguments()}, as {choice.reason}"
        self.description = f"Optimus runs {engine.spec.title} on {trainer.world_size} devices with {plan}"
        cut = [(weight.name, sorted(weight.stages), weight.part.tp_size) for weight in engine.model_weights.cut_weights]
        checksum = zlib.crc32(repr(cut).encode())
        self.stages = {"cut": checksum, "ranks": len(groups.replica_ranks), "plan": choice.arguments()}
        self._hooks = frozenset().union(*gather_objects({name for name, _ in hooks.user_hooks(trainer)}, self._group))
        self._join = collect if "on_save_checkpoint" in self._hooks else in_fragments
        editing = hooks.names_used(hook for name, hook in hooks.user_hooks(trainer) if name == "on_train_batch_start")
        self.keeps_twins = engine.tools.device.type in host_values.DEVICES and not any("data" in n for n in editing)
        self._lender = Lender(engine.model_weights, engine.gradients, trainer.strategy.num_processes)
        self.evaluation = Evaluation(engine, self._lender, trainer, logs := Logs(self._module), settings.evaluation)
        self.profiler: Profiler | None = None
        self.finished: FinishedStep | None = None
        self.training: Training | None = None
        self._backward_end: Mark = None
        self._has_gradients, self._loans, self._batches_with_loans = False, 0, 0
        if signals is not None:
            with together(self._group), RemoteParameter.tolerated():
                trainer.strategy.setup_optimizers(trainer)
            self.update = Update(engine, self._lender, trainer, self._hooks, settings.request.shard_optimizer)
            self.optimizers, self.training = self.update.optimizers, Training(engine, settings, logs, signals.pending)
            stack.enter_context(patched(self.update.patches()))
            used = hooks.names_used([self._module.training_step, *hooks.forwards(self._module.modules())])
            if not all(map(GRADIENT_READERS.isdisjoint, used)):  # these need the very tensors that the loss is made of
                engine.tools.shortcuts.defers_logits = engine.tools.shortcuts.trims = False
        trainer.strategy.setup_precision_plugin()
        stack.callback(engine.install([logs.route()]).remove)
        if engine.model_weights.cut_weights:
            self._prepare_hooks(stack)

    def _prepare_hooks(self, stack: ExitStack) -> None:
        epochs = self._trainer.fit_loop.epoch_loop

        def run_epoch(run: Function, *args: Any) -> None:
            run(*args)
            self._show_model(self._hooks)

        def validate(run: Function) -> Any:
            self._show_model(self._hooks)
            return run()

        loops = [(epochs, "run", partial(run_epoch, epochs.run))]
        stack.enter_context(patched([*loops, (epochs.val_loop, "run", partial(validate, epochs.val_loop.run))]))
        checkpoints.guard_saving(self._module)
        stack.callback(self._lender.guard)
        if self._module.example_input_array is not None:
            rank_zero_warn("example_input_array is not run, as no rank holds the whole model.")
            stack.enter_context(patched([(self._module, internals.example_input.name, None)]))

    def _show_model(self, names: frozenset[str]) -> None:
        """Let the hooks that follow fetch the weights, if the user has any of these."""
        self._lender.open(listening=bool(self._hooks & names), gradients=self._has_gradients)

    def begin(self, seed: int) -> None:
        super().begin(seed)
        self._show_model(self._hooks)

    def abandon(self) -> None:
        self.evaluation.awaited = False
        self._lender.abandon()
        self.engine.scheduler.close()
        if self.engine.groups.grid.tp > 1:
            retire_all()

    def end(self, interrupted: bool) -> None:
        engine = self.engine
        if interrupted:
            self._lender.abandon()
        else:
            self.evaluation.join_if_awaited()
            self._lender.end(whole=self._settings.used_afterwards or "on_fit_end" in self._hooks)
        if self.training is not None:
            self.training.abandon()
        engine.gradients.reset()
        engine.scheduler.close()
        # The weights' last gather fails if a rank has, which must not hide that rank's error.
        with suppress(RuntimeError) if interrupted else nullcontext():
            engine.gradients.disband()
        if self._settings.used_afterwards and not (interrupted or engine.model_weights.cut_weights):
            for local in self.optimizers:
                local.make_whole(self._group)
        if self._lender.is_whole:
            checkpoints.unguard_saving(self._module)

    def without_hooks(self) -> AbstractContextManager[None]:
        return self._lender.closed()

    # Training

    def start_batch(self, index: int) -> None:
        assert self.training is not None
        if index % self._trainer.accumulate_grad_batches == 0:
            self.training.abandon()  # an epoch that ended early left its last window unfinished
        if index == 0 or self.profiler is None:
            self.profiler = Profiler(self.engine.tools.device)
        self.finished = None
        self._batches_with_loans += index > 0 and self._lender.loans > self._loans
        self._loans = self._lender.loans
        if self._batches_with_loans == 3:
            self._batches_with_loans += 1
            rank_zero_info("Optimus: A hook uses the whole model between batches, so each rank fetches it each time.")

    def training_step(self, step: Function, args: tuple[Any, ...], last: bool) -> Any:
        """Run the step and its backward. Lightning then zeroes the gradients, so they wait until ``backward``."""
        assert self.training is not None and self.profiler is not None and self._signals is not None
        number, self._has_gradients = self._trainer.global_step, False
        self._lender.close()
        self.update.prepare(ends_epoch=self._trainer.is_last_batch or number + 1 == self._trainer.max_steps)
        output = self.training.step(step, args, last, mix(self.seed, number), self.profiler)
        if (outcome := self.training.outcome) is not None:
            if not outcome.has_weight:
                cause = f"Optimizer step {number} has no supervised token (every batch has weight 0)"
                rank_zero_warn(f"{cause}, so it changes nothing.")
            if outcome.signal:
                self._signals.stop(outcome.signal)
        if self._hooks & hooks.BACKWARD:
            self._show_model(hooks.BACKWARD)
        return output

    def backward(self, backward: Callable[[], Tensor], loss: Tensor) -> Tensor:
        assert self.training is not None and self.profiler is not None
        plugin, gradients = self._trainer.precision_plugin, self.engine.gradients
        last = self.training.outcome is not None
        plugin.pre_backward(loss, self._module)
        self._lender.close()
        if shown := last or "on_after_backward" in self._hooks:
            gradients.put_back()
        self._backward_end = self.profiler.mark()
        with self.update.visible(frozenset({"on_after_backward"}), gradients=True):
            loss = plugin.post_backward(loss, self._module)
        if not last:
            if shown:
                gradients.take_off()
            self._show_model(hooks.BATCH)
        return loss

    def optimizer_step(self, step: Callable[[], Any]) -> Any:
        self._lender.close()
        with self.update.stepping():
            result = step()
        assert self.profiler is not None and self.training is not None and self.training.outcome is not None
        self.profiler.add("optimizer", self._backward_end, self.profiler.mark())
        self.finished = FinishedStep(self.profiler, self.training.outcome.flops, self.training.outcome.simulation)
        self.profiler, self._has_gradients = Profiler(self.engine.tools.device), self.engine.gradients.whole
        self.engine.overlap.share_weights(self.profiler)
        self._show_model(hooks.BATCH)
        return result

    def grad_norm(self) -> Tensor:
        return self.update.grad_norm(self._trainer.optimizers)

    def share_buffers(self) -> None:
        with self._lender.unobserved():
            self.engine.model_weights.share_buffers()

    # Checkpoints

    def full_state_dict(self) -> dict[str, Any]:
        return self._lender.state_dict()

    def state_dict(self) -> dict[str, Any]:
        if self._hooks & hooks.SAVING:
            self._lender.lend()
        self.share_buffers()
        with self._lender.unobserved():
            self.engine.gradients.await_weights()
            return super().state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        with self._lender.unobserved():
            return super().optimizer_state(optimizer)

    def save(self, save: SaveWith, checkpoint: dict[str, Any]) -> None:
        ours: dict[str, Any] = {"seed": self.seed}
        own: dict[str, Any] = {}
        with self._lender.unobserved():
            states, asked = checkpoint.get("callbacks", {}), bool(self.engine.model_weights.cut_weights and self._hooks)
            by_stage = asked and any(gather_objects(self._lender.by_stage, self._group))
            if by_stage and checkpoints.differs_by_rank(states, self._group):
                ours["stages"], own["callbacks"] = self.stages, None if self.engine.groups.replica else states
            save(ours, own)
        self.profiler = None
