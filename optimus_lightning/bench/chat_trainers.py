"""The contenders on the LLaVA: one process, the bare string, DDP, the expert's DDP and FSDP2."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, ParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from optimus_lightning import BubbleRatio, OptimusStrategy, Plan
from optimus_lightning.bench.chats import Chats
from optimus_lightning.bench.llava import PackedLlava, PaddedLlava
from optimus_lightning.bench.settings import BARE, CHAT_BATCH, EXPERT, LLM_ONLY, OURS, preset_of
from optimus_lightning.bench.stepping import Step, StepDone
from optimus_lightning.bench.trainers import ReportStep, fit


class _ShardedLlava(PackedLlava):
    def configure_model(self) -> None:
        """The frozen tower and its projector are in the root's unit, so a batch without images skips no collective."""
        mesh = self.device_mesh["data_parallel"]  # type: ignore[index]
        for unit in (*self.model.model.language_model.layers, self.model):
            fully_shard(unit, mesh=mesh, reshard_after_forward=False)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        last = (batch_idx + 1) % self.trainer.accumulate_grad_batches == 0
        self.model.set_requires_gradient_sync(last)  # type: ignore[operator]
        self.model.set_reshard_after_backward(last)  # type: ignore[operator]


def train_chats_alone(workload: Chats, step_done: StepDone) -> None:
    """The expert's batches of all ranks on rank 0, which gives the work bound and the reference losses."""
    settings, device, first = workload.settings, workload.settings.device(0), dist.get_rank() == 0
    module = PackedLlava(workload.dimensions, settings.seed, scaled=True).to(device)
    optimizer, count = module.configure_optimizers(), settings.microbatches // CHAT_BATCH
    batches = [
        each
        for ranks in zip(*(workload.batches(r, True) for r in range(settings.ranks)), strict=True)
        for each in ranks
    ]
    for step in range(settings.total_steps):
        optimizer.zero_grad()
        for batch in batches[step * count : (step + 1) * count] if first else ():
            with torch.autocast(device.type, torch.bfloat16, enabled=settings.precision == "bf16-mixed"):
                loss = module.training_step({key: value.to(device) for key, value in batch.items()}, step)
            (loss / count).backward()
        optimizer.step()
        step_done(Step(sum(module.losses) / count * settings.ranks))
        module.losses.clear()


def train_chats(name: str, workload: Chats, step_done: StepDone) -> None:
    settings, kind, callbacks = workload.settings, PaddedLlava, list[Callback]()
    options: dict[str, Any] = {
        "process_group_backend": settings.backend,
        "timeout": timedelta(seconds=settings.timeout),
    }
    strategy: ParallelStrategy
    if name in (BARE, LLM_ONLY):
        strategy = OptimusStrategy(**options)
    elif name in OURS:
        strategy = OptimusStrategy(llm=Plan(pp=settings.pp, tp=settings.tp), schedule=preset_of(name).name, **options)
        callbacks.append(BubbleRatio())
    elif name in ("ddp", EXPERT):
        # The projector is unused in a batch without images.
        strategy = DDPStrategy(gradient_as_bucket_view=True, find_unused_parameters=True, **options)
        kind = PackedLlava if name == EXPERT else PaddedLlava
    else:
        strategy, kind = ModelParallelStrategy(settings.ranks, 1, **options), _ShardedLlava
    module = kind(workload.dimensions, settings.seed, scaled=not isinstance(strategy, OptimusStrategy))

    samples = workload.without_images() if name == LLM_ONLY else workload
    batches: Any = samples.batches(dist.get_rank(), packed=kind is not PaddedLlava)
    fit(module, strategy, [*callbacks, ReportStep(step_done)], DataLoader(batches, batch_size=None), settings)
