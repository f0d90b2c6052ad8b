"""``Trainer(strategy="optimus")``."""

from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, Literal

import lightning.pytorch as pl
import torch
from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer

from optimus_lightning import internals
from optimus_lightning.distributed.consensus import add_advice, together
from optimus_lightning.distributed.groups import host_world, timeout_for
from optimus_lightning.distributed.loading import Sources
from optimus_lightning.distributed.watchdog import Watchdog
from optimus_lightning.errors import OptimusError
from optimus_lightning.model import host_values
from optimus_lightning.model.layout import Layout
from optimus_lightning.model.patching import patched
from optimus_lightning.planner.choice import Request
from optimus_lightning.planner.plan import Plan
from optimus_lightning.runtime.engine import Engine
from optimus_lightning.runtime.loss import LossWeight
from optimus_lightning.strategy import packages, precision, refusals
from optimus_lightning.strategy.checkpoints import Saver
from optimus_lightning.strategy.cluster import check_launch
from optimus_lightning.strategy.lookahead import keep_window_ready
from optimus_lightning.strategy.optimizers import LocalOptimizer
from optimus_lightning.strategy.position import Position, shuffle_once
from optimus_lightning.strategy.resuming import Resumer
from optimus_lightning.strategy.run import EngineRun, Run, start_run
from optimus_lightning.strategy.settings import Settings
from optimus_lightning.strategy.signals import Signals


class OptimusStrategy(DDPStrategy):
    """Pipelines the LLM of a multimodal model, and runs its encoders in the pipeline's bubbles.

    Args:
        llm: The LLM's parallel sizes and cut. The planner picks what it leaves out, or with ``"auto"`` all of it.
            It picks no pipeline if the whole model fits each device.
        encoders: One plan for all encoders and generators, or one for each by name. By default each rank holds a
            whole copy.
        schedule: ``"auto"``, or a preset: ``"first_stage"``, ``"balanced"``, ``"phases"``, ``"optimus"``,
            ``"disttrain"``, ``"dip"`` or ``"gpipe"``.
        memory_limit: The bytes of activations that a rank may keep, under ``"auto"`` or ``"dip"``. Layers are
            recomputed as far as that needs.
        microbatch_size: The rows in one task of the decoder. By default, rows of like length share one.
        batch_scope: ``"rank"`` gives every rank training batches of its own, as DDP does. With ``"replica"``, the
            loader's batch is that of a whole pipeline, so a global batch may be smaller than the device count.
        shard_optimizer: Whether each replica of a weight updates only a share of it, and keeps only that share's
            optimizer state.
        loss_weight: A batch's weight in the mean loss: ``"tokens"``, ``"samples"``, or a function of the batch. By
            default it is the number of targets if the loss is their mean cross-entropy, and otherwise 1.
        evaluation: ``"gathered"`` lends every rank the whole model for validation, testing and prediction.
            ``"pipelined"`` leaves it cut. ``"auto"`` gathers it if the devices have the memory.
        sharded_checkpoints: Whether a checkpoint is a folder to which each rank writes its share. By default it is
            Lightning's single file, unless it is too large for one.
        layout: Where the model's parts are. It is needed only if they cannot be found.
        weights: For a model built on the meta device, the safetensors folder or Hub name from which each rank reads
            its own part. With several such models, a source for each by its path.
        timeout: How long a rank waits for another.
        process_group_backend: By default NCCL on CUDA and gloo on the CPU.
        accelerator, parallel_devices, cluster_environment, checkpoint_io, precision_plugin: As in any strategy.
    """

    strategy_name = "optimus"

    def __init__(
        self,
        *,
        llm: Plan | Literal["auto"] | None = "auto",
        encoders: Plan | Mapping[str, Plan] | None = None,
        schedule: str = "auto",
        memory_limit: float | None = None,
        microbatch_size: int | None = None,
        batch_scope: str = "rank",
        shard_optimizer: bool = True,
        loss_weight: LossWeight = None,
        evaluation: str = "auto",
        sharded_checkpoints: bool | None = None,
        layout: Layout | None = None,
        weights: Sources | None = None,
        timeout: timedelta | None = default_pg_timeout,
        process_group_backend: str | None = None,
        accelerator: "pl.accelerators.Accelerator | None" = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: "pl.plugins.ClusterEnvironment | None" = None,
        checkpoint_io: "pl.plugins.CheckpointIO | None" = None,
        precision_plugin: "pl.plugins.Precision | None" = None,
    ) -> None:
        plugins = accelerator, parallel_devices, cluster_environment, checkpoint_io, precision_plugin
        super().__init__(*plugins, process_group_backend=process_group_backend, timeout=timeout)
        plan = None if llm == "auto" else llm
        request = Request(plan, encoders, schedule, memory_limit=memory_limit, shard_optimizer=shard_optimizer)
        request = replace(request, pipeline=batch_scope == "replica")  # or each rank would be a replica
        options = microbatch_size, batch_scope, loss_weight, evaluation, sharded_checkpoints, layout, weights, timeout
        self._settings = Settings(request, *options)
        self._position, self._until_teardown = Position(), ExitStack()
        self._started: Run | None = None
        self._fitted_optimizers: list[LocalOptimizer] = []
        self._saver: Saver | None = None
        self._watchdog: Watchdog | None = None
        self._signals: Signals | None = None
        self._accumulating, self._described = False, ""

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        description = "Pipelines multimodal LLMs, and runs their encoders in the bubbles"
        strategy_registry.register("optimus", OptimusStrategy, description=description, override=True)

    @DDPStrategy.accelerator.setter  # type: ignore[attr-defined]
    def accelerator(self, accelerator: Any) -> None:
        """A Trainer sets it first, which shows the package that the Trainer is from."""
        self._accelerator = accelerator
        is_other = isinstance(accelerator, packages.other.accelerators.Accelerator)
        if is_other and packages.OtherDDPStrategy not in type(self).__mro__:
            self.__class__ = type(type(self).__name__, (type(self), packages.OtherDDPStrategy), {})
            internals.forward_redirection.set(self, internals.redirection_class(packages.other.strategies.ddp)())

    def full_state_dict(self) -> dict[str, Any]:
        """A copy of the whole weights, on the CPU. All ranks must call it. Rank 0 gets it, and the others ``{}``."""
        return self._run.full_state_dict()

    def grad_norm(self) -> Tensor:
        """The 2-norm of the whole model's gradient. All ranks must call it, as in ``on_before_optimizer_step``."""
        return self._run.grad_norm()

    @property
    def _run(self) -> Run:
        if self._started is None:
            raise OptimusError("The model is not set up yet. Call this during or after trainer.fit or validate.")
        return self._started

    @property
    def _engine_run(self) -> EngineRun:
        if not isinstance(self._run, EngineRun):
            cause = f"This run has no timeline for BubbleRatio, MFU or Timeline. {self._described}."
            raise OptimusError(f"{cause} Remove those callbacks.")
        return self._run

    @property
    def _engine(self) -> Engine:
        return self._engine_run.engine

    @property
    def _trainer(self) -> Any:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    # Set-up and teardown

    def setup_environment(self) -> None:
        trainer, self._started = self._trainer, None
        if trainer.state.fn == "fit":
            self._position = Position()
        self._saver = Saver(trainer, self._checkpoint_io, self._settings.sharded_checkpoints, internals.timeout(self))
        super().setup_environment()
        self._watchdog = Watchdog()
        self._resumer = Resumer(trainer, self._position, host_world(internals.timeout(self)))

    def setup_distributed(self) -> None:
        check_launch(self, self._settings.request.llm)
        timeout = timeout_for(internals.backend_name(self)(), internals.timeout(self))
        with patched([(self, internals.timeout.name, timeout)]):
            super().setup_distributed()

    def setup(self, trainer: pl.Trainer) -> None:
        self._signals = Signals(trainer) if trainer.state.fn == "fit" else None
        run = self._started = start_run(trainer, self._settings, self._signals, self._until_teardown, super().setup)
        self._until_teardown.enter_context(patched(precision.clipping(self.precision_plugin)))
        self._fitted_optimizers = run.optimizers
        if run.description != self._described:
            self._described = run.description
            rank_zero_info(run.description)
        self._resumer.finish(run.optimizers, run.stages)
        run.begin(self.broadcast(torch.initial_seed()) if self._resumer.seed is None else self._resumer.seed)
        epochs = trainer.fit_loop.epoch_loop
        start = partial(self._start_epoch, epochs.on_run_start)
        self._until_teardown.enter_context(patched([(epochs, "on_run_start", start)]))

    def _start_epoch(self, start: Callable[[Any], None], fetcher: Any) -> None:
        start(fetcher)
        refusals.check_not_empty(not fetcher.done, host_world(internals.timeout(self)))

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        if self._started is not None and self._started.by_replica and self._trainer.training:
            return {"num_replicas": self._engine.groups.grid.dp, "rank": self._engine.groups.replica}
        return super().distributed_sampler_kwargs

    def process_dataloader(self, dataloader: object) -> object:
        if self._trainer.training:
            refusals.check_not_empty(dataloader, host_world(internals.timeout(self)))
            if isinstance(self._started, EngineRun):
                keep_window_ready(dataloader, self._trainer.accumulate_grad_batches)
        if internals.combined_loader(self._trainer.fit_loop) is None and not self._trainer.sanity_checking:
            self._position.note_loader(dataloader)
        shuffle_once(dataloader)
        return dataloader

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        # The first barrier after Lightning has installed its signal handlers.
        if args == ("run-stage",) and self._signals is not None:
            self._signals.install()
        if not (args == ("Trainer.save_checkpoint",) and self._has_failed()):
            super().barrier(*args, **kwargs)

    def _has_failed(self) -> bool:
        """Whether the run is ending on an error, which the other ranks may not have."""
        return self._watchdog is not None and self._trainer.interrupted and not (self._signals and self._signals.agreed)

    def on_exception(self, exception: BaseException) -> None:
        if isinstance(exception, packages.SIGTERMExceptions) and self._signals is not None and self._signals.agreed:
            assert self._saver is not None
            path = self._signals.save()
            self._saver.finish()
            rank_zero_info(f"Stopped after step {self._trainer.global_step}. Saved {path or 'for requeueing'}.")
            return
        add_advice(exception)
        if self._started is not None:
            self._started.abandon()
        if self._watchdog is not None:
            self._watchdog.fail(exception)

    def teardown(self) -> None:
        interrupted = self._saver is None or self._trainer.interrupted  # without one, no Trainer is attached
        try:
            if self._saver is not None:
                self._saver.fitting = False
                self._saver.finish()
        except Exception as error:
            if not interrupted:
                raise
            rank_zero_warn(str(error))  # it must not hide the error that ends the run
        if self._started is not None:
            self._started.end(interrupted)
        if self._watchdog is not None:
            self._watchdog.stop()
        self._watchdog = self._signals = None
        # A model that set-up refused for being on the meta device cannot move, which must not hide that error.
        with self._until_teardown, suppress(NotImplementedError) if self._started is None else nullcontext():
            super().teardown()

    # Training

    def on_train_start(self) -> None:
        if self._run.by_replica:
            refusals.check_replica_samplers(self._trainer, self._engine.groups.grid.dp)
        with together(host_world(internals.timeout(self))):
            self._position.start(self._trainer)

    def batch_to_device(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self._started, EngineRun) and self._started.keeps_twins and self._trainer.training:
            host_values.remember(batch)
        with host_values.reading():
            return super().batch_to_device(batch, *args, **kwargs)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if isinstance(self._run, EngineRun):
            self._run.start_batch(batch_idx)

    @contextmanager
    def block_backward_sync(self) -> Generator[None, None, None]:
        """Lightning enters this for every batch of an accumulation window but the last."""
        with patched([(self, "_accumulating", True)]), super().block_backward_sync():
            yield

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run.training_step(super().training_step, args, last=not self._accumulating)

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        return self._run.backward(partial(super().backward, closure_loss, optimizer, *args, **kwargs), closure_loss)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        result = self._run.optimizer_step(partial(super().optimizer_step, optimizer, closure, model, **kwargs))
        self._position.note_step(self._trainer)
        return result

    def on_train_end(self) -> None:
        if isinstance(self._run, EngineRun):
            self._run.share_buffers()

    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        """As under DDP, except that the mean of integers is not truncated."""
        if isinstance(tensor, Tensor) and not tensor.is_floating_point() and reduce_op in ("mean", "avg"):
            tensor = tensor.to(torch.get_default_dtype())
        return super().reduce(tensor, group, reduce_op)

    # Evaluation

    def _start_evaluation(self) -> None:
        if self._run.evaluation is not None:
            self._run.evaluation.start()

    def _end_evaluation(self) -> None:
        if isinstance(run := self._run, EngineRun):
            run.evaluation.end()
            run.profiler = None  # an evaluation is no part of a training step

    def _evaluate(self, step: Callable[[], Any], batch: Any) -> Any:
        return step() if self._run.evaluation is None else self._run.evaluation.step(step, batch, self._run.seed)

    on_validation_start = on_test_start = on_predict_start = _start_evaluation
    on_validation_end = on_test_end = on_predict_end = _end_evaluation

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(partial(super().validation_step, *args, **kwargs), args[0])

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(partial(super().test_step, *args, **kwargs), args[0])

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(partial(super().predict_step, *args, **kwargs), args[0])

    # Checkpoints

    @property
    def checkpoint_io(self) -> Any:
        # Lightning's own getter stores its default, which could then not be told from a user's plugin.
        return self._checkpoint_io or pl.plugins.TorchCheckpointIO()

    @checkpoint_io.setter
    def checkpoint_io(self, io: Any) -> None:
        self._checkpoint_io = io

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return super().lightning_module_state_dict() if self._has_failed() else self._run.state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        optimizer = internals.wrapped_optimizer.get(optimizer, optimizer)
        if self._has_failed() or hasattr(optimizer, "consolidate_state_dict"):
            return super().optimizer_state(optimizer)
        return self._run.optimizer_state(optimizer)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        assert self._saver is not None
        if self._has_failed():  # only a run as under DDP gets here, in which rank 0 has everything
            super().save_checkpoint(checkpoint, filepath, storage_options)
        else:
            self._run.save(partial(self._saver.save, checkpoint, filepath, storage_options, self._position), checkpoint)

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero and self._saver is not None:
            self._saver.remove(filepath)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        assert self._saver is not None
        self._saver.finish()
        return self._resumer.open(checkpoint_path, weights_only, self._saver.plugin)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        with nullcontext() if self._started is None else self._started.without_hooks():
            self._resumer.load_weights(checkpoint, strict)
            if self._started is not None:  # as when a tuner restores the model
                self._resumer.finish(self._started.optimizers, self._started.stages)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if any(hasattr(optimizer, "consolidate_state_dict") for optimizer in self.optimizers):
            return super().load_optimizer_state_dict(checkpoint)
        with self._run.without_hooks():
            self._resumer.load_optimizers(checkpoint, self._run.optimizers)


OptimusStrategy.register_strategies(StrategyRegistry)
OptimusStrategy.register_strategies(packages.other.strategies.StrategyRegistry)
packages.other.strategies.ParallelStrategy.register(OptimusStrategy)  # so that its Trainer takes the object too
