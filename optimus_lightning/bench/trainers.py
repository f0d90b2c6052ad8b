"""The whole global batch in one process, and the contenders that use a Trainer: our presets, DDP and FSDP2."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, ParallelStrategy
from torch import Tensor
from torch.distributed.fsdp import fully_shard
from torch.nn import Module
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

from optimus_lightning import BubbleRatio, OptimusStrategy, Plan
from optimus_lightning.bench.cuts import split_cut
from optimus_lightning.bench.model import BenchModule, layout_of, make_optimizer
from optimus_lightning.bench.settings import LLM_ONLY, RECOMPUTED, Settings, preset_of
from optimus_lightning.bench.stepping import Step, StepDone
from optimus_lightning.bench.workload import Workload, collate
from optimus_lightning.schedule.graph import Graph, Schedule
from optimus_lightning.schedule.policies.greedy import Rules, play
from optimus_lightning.schedule.policies.memory import deep_budget
from optimus_lightning.schedule.policies.one_f_one_b import chained
from optimus_lightning.schedule.policies.ordering import as_given
from optimus_lightning.schedule.preset import Encoders
from optimus_lightning.schedule.presets.dip import interleave, segments_of

_OVERLAPS = {"optimus_coarse": (), "optimus_pp": ("pp",), "optimus_dp": ("pp", "dp")}


class StartedRanks(LightningEnvironment):
    """Tells Lightning that the ranks are already running."""

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return dist.get_rank()

    def node_rank(self) -> int:
        return 0


class ReportStep(Callback):
    """Ends the contender's turn after each optimizer step."""

    def __init__(self, step_done: StepDone, name: str = "") -> None:
        self.step_done, self.name = step_done, name
        self._held: list[Callable[[], None]] = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Put off the all-gather of updated weights, so that it is timed in our own turn and not in another's."""
        if isinstance(trainer.strategy, OptimusStrategy):
            if self.name in _ORDERS:
                ablated = replace(preset_of(self.name), name=self.name, candidates=_ORDERS[self.name])
                trainer.strategy._engine.scheduler.presets = [ablated]
            overlap: Any = trainer.strategy._engine.overlap
            share = overlap.share_weights
            overlap.share_weights = lambda profiler: self._held.append(partial(share, profiler))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (batch_idx + 1) % trainer.accumulate_grad_batches:
            return
        # The module keeps its losses, as reading ``outputs`` here would make a window's batches run one by one.
        losses: Any = pl_module.losses
        loss, losses[:] = sum(losses) / len(losses), []
        step = Step(loss, *map(trainer.callback_metrics.get, ("optimus/bubble_ratio", "optimus/encoder_hidden")))
        # The other contenders take their turns in here, which is no bubble of ours.
        profiler = trainer.strategy._engine_run.profiler if isinstance(trainer.strategy, OptimusStrategy) else None
        with profiler.paused() if profiler else nullcontext():
            self.step_done(step)
        while self._held:
            self._held.pop()()


class _Checkpointed(BenchModule):
    def run_layer(self, layer: Module, hidden: Tensor) -> Tensor:
        return checkpoint(layer, hidden, use_reentrant=False)


class _ShardedModule(BenchModule):
    """The model under FSDP2, which Lightning asks the module itself to apply."""

    def configure_model(self) -> None:
        mesh = self.device_mesh["data_parallel"]  # type: ignore[index]
        # Weights stay gathered from forward to backward, which is FSDP2's fastest setting.
        for unit in (*self.vision.blocks, *self.layers, self):
            fully_shard(unit, mesh=mesh, reshard_after_forward=False)


def train_alone(workload: Workload, step_done: StepDone) -> None:
    """Train on rank 0 alone, which gives the work bound and the reference losses. The other ranks only keep step."""
    settings = workload.settings
    if dist.get_rank() != 0:
        for _ in range(settings.total_steps):
            step_done(Step(0.0))
        return
    device = settings.device(0)
    module = BenchModule(workload.dimensions, settings.seed).to(device)
    optimizer = make_optimizer(module.parameters())
    parts = settings.ranks  # A rank's whole share at once, as under DDP, is faster than one sample at a time.
    for step in range(settings.total_steps):
        optimizer.zero_grad()
        losses = []
        for part in range(parts):
            batch = collate([workload.samples[index] for index in workload.indices(step)[part::parts]])
            batch = {key: value.to(device, non_blocking=True) for key, value in batch.items()}
            loss = module.training_step(batch, step) / parts
            loss.backward()
            losses.append(loss.detach())
        optimizer.step()
        step_done(Step(sum(losses) * settings.ranks))


def train_preset(name: str, cut: Sequence[int] | None, workload: Workload, step_done: StepDone) -> None:
    """Train with one of our schedules; `cut` is the chain's, for the preset that has a chain."""
    settings = workload.settings
    llm = Plan(pp=settings.pp, tp=settings.tp)
    preset = preset_of(name)
    encoders: dict[str, Plan] = {}
    if not preset.chained:
        encoders["vision"] = Plan(pp=settings.encoder_pp, tp=settings.encoder_tp)
    if preset.encoders is Encoders.EVERY_STAGE:
        llm = replace(llm, interleave=settings.interleave)
    if cut is not None:
        encoder_layers, llm_layers = split_cut(cut, workload.dimensions.encoder_layers)
        llm, encoders = replace(llm, layers=llm_layers), {"vision": Plan(layers=encoder_layers)}
    strategy = OptimusStrategy(
        llm=llm,
        encoders=encoders,
        schedule=preset.name,
        microbatch_size=1,
        memory_limit=None if name == RECOMPUTED else settings.memory_limit,
        layout=layout_of(workload.dimensions),
        process_group_backend=settings.backend,
        timeout=timedelta(seconds=settings.timeout),
    )
    if name in _OVERLAPS:
        strategy._settings.request = replace(strategy._settings.request, overlaps=_OVERLAPS[name])
    if name == LLM_ONLY:
        workload = workload.without_images()
    module = _Checkpointed if name == RECOMPUTED else BenchModule
    _fit(module, strategy, [BubbleRatio(), ReportStep(step_done, name)], workload)


def train_ddp(workload: Workload, step_done: StepDone) -> None:
    strategy = DDPStrategy(process_group_backend=workload.settings.backend, gradient_as_bucket_view=True)
    _fit(BenchModule, strategy, [ReportStep(step_done)], workload)


def train_fsdp2(workload: Workload, step_done: StepDone) -> None:
    settings = workload.settings
    strategy = ModelParallelStrategy(settings.ranks, tensor_parallel_size=1, process_group_backend=settings.backend)
    _fit(_ShardedModule, strategy, [ReportStep(step_done)], workload)


def _fit(module: type[BenchModule], strategy: ParallelStrategy, callbacks: list[Callback], workload: Workload) -> None:
    settings = workload.settings
    samples: Any = workload.samples
    sampler: Any = DistributedSampler(samples, shuffle=False)
    size = settings.microbatches // settings.ranks // settings.accumulate
    loader = DataLoader(samples, size, sampler=sampler, collate_fn=collate)
    fit(module(workload.dimensions, settings.seed), strategy, callbacks, loader, settings)


def fit(
    module: LightningModule,
    strategy: ParallelStrategy,
    callbacks: list[Callback],
    loader: DataLoader,
    settings: Settings,
) -> None:
    strategy.cluster_environment = StartedRanks()
    strategy.parallel_devices = [settings.device(rank) for rank in range(settings.ranks)]
    trainer = Trainer(
        accelerator=settings.device(0).type,
        strategy=strategy,
        callbacks=callbacks,
        max_epochs=1,
        precision=settings.precision,  # type: ignore[arg-type]
        accumulate_grad_batches=settings.accumulate,
        use_distributed_sampler=False,
        log_every_n_steps=1 if LLM_ONLY in settings.contenders else 50,  # for the share of encoder work that is hidden
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, loader)


def _dip_unordered(graph: Graph) -> Iterator[Schedule]:
    yield interleave(graph, sorted(set(segments_of(graph))))


def _disttrain_unordered(graph: Graph) -> Iterator[Schedule]:
    yield play(graph, Rules(as_given(graph), deep_budget(graph)))


# The ablations that order the tasks in their own way, on their preset's placement.
_ORDERS = {"dip_segments": chained, "dip_unordered": _dip_unordered, "disttrain_unordered": _disttrain_unordered}
