"""``Trainer(strategy="optimus")``."""

from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any, Literal, NamedTuple

import lightning.pytorch as pl
import torch
from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from optimus_lightning.model.layout import Layout
from optimus_lightning.model.patching import patched
from optimus_lightning.model.seeding import mix
from optimus_lightning.model.sizes import Guess
from optimus_lightning.parallel.consensus import together
from optimus_lightning.parallel.groups import host_world, retire_all
from optimus_lightning.parallel.loading import Sources, is_unloaded
from optimus_lightning.parallel.watchdog import Watchdog
from optimus_lightning.plan.plan import Plan, check_count
from optimus_lightning.planner.choice import Request
from optimus_lightning.runtime.loss import LossWeight, check_loss_weight
from optimus_lightning.runtime.profiler import Mark, Profiler
from optimus_lightning.runtime.setup import build_engine
from optimus_lightning.schedule.simulator import Simulation
from optimus_lightning.strategy import refusals
from optimus_lightning.strategy.checkpoints import Checkpointing
from optimus_lightning.strategy.cluster import check_launch
from optimus_lightning.strategy.evaluation import Evaluating
from optimus_lightning.strategy.lookahead import Lookahead, announced
from optimus_lightning.strategy.signals import Signals
from optimus_lightning.strategy.training import Options, Training
from optimus_lightning.strategy.updating import Updating


class FinishedStep(NamedTuple):
    """This rank's side of the latest optimizer step, for the callbacks."""

    profiler: Profiler
    flops: float
    simulation: Simulation


class OptimusStrategy(Evaluating, Checkpointing, Updating):
    """Pipelines the LLM of a multimodal model, and runs its encoders in the pipeline's bubbles.

    Args:
        llm: The LLM's parallel degrees and cut. The planner picks what it leaves out, or with ``"auto"`` all of it.
        encoders: One plan for all encoders and generators, or one for each by name. By default each rank holds a
            whole copy.
        schedule: ``"auto"``, or a preset: ``"first_stage"``, ``"balanced"``, ``"phases"``, ``"optimus"``,
            ``"disttrain"`` or ``"dip"``.
        memory_limit: The bytes of activations that a rank may keep, under ``"auto"`` or ``"dip"``. Layers are
            recomputed as far as that needs.
        microbatch_size: The rows in one task of the decoder. By default a quarter of a call's, rounded up.
        batch_scope: ``"rank"`` gives every rank training batches of its own, as DDP does. With ``"replica"``, the
            loader's batch is that of a whole pipeline, so a global batch may be smaller than the device count.
        shard_optimizer: Whether each replica of a weight updates only a share of it, and keeps only that share's
            optimizer state.
        loss_weight: A batch's weight in the mean loss: ``"tokens"``, ``"samples"``, or a function of the batch. By
            default it is the number of targets if the loss is their mean cross-entropy, and otherwise 1.
        evaluation: ``"gathered"`` lends every rank the whole model for validation, testing and prediction.
            ``"pipelined"`` leaves it cut, for models that one device cannot hold.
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
        evaluation: str = "gathered",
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
        super().__init__(
            accelerator,
            parallel_devices,
            cluster_environment,
            checkpoint_io,
            precision_plugin,
            process_group_backend=process_group_backend,
            timeout=timeout,
        )
        refusals.check_arguments(evaluation, layout, weights, timeout, batch_scope, shard_optimizer)
        self._by_replica, self._shard_optimizer = batch_scope == "replica", shard_optimizer
        self._request = Request(None if llm == "auto" else llm, encoders, schedule, memory_limit=memory_limit)
        check_loss_weight(loss_weight)
        if microbatch_size is not None:
            check_count("microbatch_size=", microbatch_size)
        self._microbatch_size = microbatch_size
        self._options = Options(loss_weight, layout.split if layout else None, self._by_replica)
        self._layout, self._weights, self._pipelined = layout, weights, evaluation == "pipelined"
        self._watchdog: Watchdog | None = None
        self._signals: Signals | None = None
        self._described = ""
        self._until_teardown = ExitStack()
        self._training: Training | None = None
        self._accumulating = False
        self._backward_end: Mark = None
        self._finished: FinishedStep | None = None

    def __repr__(self) -> str:
        # A pytorch_lightning Trainer rejects the strategy with this text in its message.
        return "<OptimusStrategy, for lightning.pytorch and not for pytorch_lightning>"

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register("optimus", cls, description=cls.__doc__.splitlines()[0], override=True)  # type: ignore[union-attr]

    # Set-up

    @override
    def setup_environment(self) -> None:
        super().setup_environment()
        self._watchdog = Watchdog()

    @override
    def setup_distributed(self) -> None:
        check_launch(self, self._request.llm)
        super().setup_distributed()

    @override
    def setup(self, trainer: pl.Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        fitting = trainer.state.fn == TrainerFn.FITTING
        with together(host_world(self._timeout)):
            if fitting:
                refusals.check_fit(trainer, self._module)
            self.precision_plugin.convert_module(self._module)
        unloaded = any(map(is_unloaded, self._module.parameters()))
        if self._weights is not None and not unloaded and self._built is None:
            rank_zero_warn(f"weights={self._weights!r} is not read, as no parameter waits on the meta device.")
        sources, self._built = self._weights if unloaded else None, None
        machine = (self.root_device, self._timeout, self.num_processes, str(trainer.precision))
        self._built = build_engine(self._module, self._layout, self._request, self._microbatch_size, sources, *machine)
        self._signals, self._awaited = Signals(trainer) if fitting else None, not fitting
        self._lookahead = Lookahead(self._built.tools.seeder)
        self._seed = self.broadcast(torch.initial_seed())
        self._training, self._profiler, self._finished = None, None, None
        title = self._built.spec.title
        described = f"Optimus runs {title} on {self.world_size} devices with {self._engine.choice.arguments()}"
        if described != self._described:
            self._described = described
            rank_zero_info(described)
        if fitting:
            with together(self._engine.groups.host_world):
                self.setup_optimizers(trainer)
            self._shard_updates(trainer)
            self._training = Training(self._built, self._options, super().training_step, self._signal)
        self._restore_weights()
        if self._module.example_input_array is not None and self._engine.groups.grid.seats > 1:
            rank_zero_warn("example_input_array is not run, as no rank holds the whole model.")
            self._until_teardown.enter_context(patched([(self._module, "_example_input_array", None)]))
        self.setup_precision_plugin()

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        if self._by_replica and self._built is not None and self._module.trainer.training:
            return {"num_replicas": self._built.groups.grid.dp, "rank": self._built.groups.replica}
        return super().distributed_sampler_kwargs

    @override
    def on_exception(self, exception: BaseException) -> None:
        self._awaited = False
        self._return_weights()
        if self._built is not None:
            self._built.scheduler.close()
        if isinstance(exception, SIGTERMException) and self._signals is not None and self._signals.agreed:
            path = self._signals.save()
            self._finish_saving()
            rank_zero_info(f"Stopped after step {self._module.trainer.global_step}. Saved {path or 'for requeueing'}.")
        elif self._watchdog is not None:
            self._watchdog.fail(exception)
            if self._built is not None and self._built.groups.grid.tp > 1:
                retire_all()

    @override
    def teardown(self) -> None:
        self._join_if_awaited()
        if self._watchdog is not None:
            self._watchdog.stop()
        self._watchdog = self._signals = None
        self._until_teardown.close()
        if self._training is not None:
            self._training.abandon()
        self._training = None
        if self._built is not None:
            self._built.gradients.reset()
            self._built.scheduler.close()
            # The weights' last gather fails if a rank has, which must not hide that rank's error.
            with suppress(RuntimeError) if self._module.trainer.interrupted else nullcontext():
                self._built.gradients.disband()
        # A model that set-up refused for being on the meta device cannot move, which must not hide that error.
        with suppress(NotImplementedError) if self._built is None else nullcontext():
            super().teardown()

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        # The first barrier after Lightning has installed its signal handlers.
        if args == ("run-stage",) and self._signals is not None:
            self._signals.install()
        super().barrier(*args, **kwargs)

    # Training

    @override
    def on_train_start(self) -> None:
        if self._by_replica:
            refusals.check_replica_samplers(self._module.trainer, self._engine.groups.grid.dp)
        super().on_train_start()

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if batch_idx % self._module.trainer.accumulate_grad_batches == 0 and self._training is not None:
            self._training.abandon()  # an epoch that ended early left its last window unfinished
        if batch_idx == 0 or self._profiler is None:
            self._profiler = Profiler(self.root_device)
        self._finished = None

    @contextmanager
    @override
    def block_backward_sync(self) -> Generator[None, None, None]:
        """Lightning enters this for every batch of an accumulation window but the last."""
        self._accumulating = True
        try:
            yield
        finally:
            self._accumulating = False

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Run the step and its backward. Lightning then zeroes the gradients, so they wait until ``backward``."""
        assert self._training is not None and self._profiler is not None and self._signals is not None
        step = self._module.trainer.global_step
        output = self._training.step(args, not self._accumulating, mix(self._seed, step), self._profiler, self._foresee)
        if (outcome := self._training.outcome) is not None:
            if not outcome.weighed:
                rank_zero_warn(
                    f"Optimizer step {step} has no supervised token (every batch has weight 0), so it changes nothing."
                )
            if outcome.signal:
                self._signals.stop(outcome.signal)
        return output

    def _signal(self) -> int:
        return 0 if self._signals is None else self._signals.received

    def _foresee(self) -> list[Guess] | None:
        """The next window's sizes, for a scheduler that searches."""
        engine, trainer = self._engine, self._module.trainer
        if not engine.scheduler.searches:
            return None
        if self._options.split is not None or (self._by_replica and engine.groups.seat):
            return []
        if (told := announced(trainer, engine.spec)) is not None:
            return told
        return [Guess.of(batch, engine.spec) for batch in self._lookahead.peek(trainer)]

    @override
    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        if self._training is None or self._training.outcome is None:
            return closure_loss
        assert self._profiler is not None
        self.precision_plugin.pre_backward(closure_loss, self._module)
        self._engine.gradients.put_back()
        self._backward_end = self._profiler.mark()
        return self.precision_plugin.post_backward(closure_loss, self._module)

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        result = super().optimizer_step(optimizer, closure, model, **kwargs)
        assert self._profiler is not None and self._training is not None and self._training.outcome is not None
        self._profiler.add("optimizer", self._backward_end, self._profiler.mark())
        self._finished = FinishedStep(self._profiler, self._training.outcome.flops, self._training.outcome.simulation)
        self._profiler = Profiler(self.root_device)
        self._engine.overlap.share_weights(self._profiler)
        return result

    @override
    def on_train_end(self) -> None:
        self._engine.residency.share_buffers()

    @override
    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        """As under DDP, except that the mean of integers is not truncated."""
        if isinstance(tensor, Tensor) and not tensor.is_floating_point() and reduce_op in ("mean", "avg"):
            tensor = tensor.to(torch.get_default_dtype())
        return super().reduce(tensor, group, reduce_op)
