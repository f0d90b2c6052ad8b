"""The baselines from `torch.distributed.pipelining`: the encoder and the LLM as one chain of stages."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B, ScheduleZBVZeroBubble

from optimus_lightning.bench.cuts import Action, Order
from optimus_lightning.bench.model import BenchModule, make_optimizer, merge, token_loss
from optimus_lightning.bench.stepping import Step, StepDone
from optimus_lightning.bench.workload import Workload


class ChainStage(nn.Module):
    """Layers `start` to `stop` of the chain, with the modules that go before and after them.

    PyTorch fixes the shape of what a stage sends, so patches travel padded to the race's largest image count. Only
    the real images are computed. Every stage reads its sample from the workload, so no data is exchanged.
    """

    def __init__(self, module: BenchModule, workload: Workload, start: int, stop: int, device: torch.device) -> None:
        super().__init__()
        depth = len(module.vision.blocks)
        self.samples = workload.samples
        self.padded_count = int(workload.counts.max())
        self.device = device
        self.stem = module.vision.stem if start == 0 else None
        self.blocks = nn.ModuleList(list(module.vision.blocks)[start:stop])
        self.projector = module.vision.projector if start < depth <= stop else None
        self.embed = module.embed if start < depth <= stop else None
        self.layers = nn.ModuleList(list(module.layers)[max(start - depth, 0) : max(stop - depth, 0)])
        self.head = nn.Sequential(module.norm, module.head) if stop == depth + len(module.layers) else None
        self.to(device)

    def forward(self, hidden: Tensor, *, index: Tensor) -> Tensor:
        sample = self.samples[int(index)]
        if self.blocks:
            count = len(sample["images"])
            if self.stem is not None:
                hidden = self.stem(sample["images"].to(self.device, non_blocking=True))
            elif count < self.padded_count:
                hidden = hidden[:count]
            for block in self.blocks:
                hidden = block(hidden)
            if self.projector is None or self.embed is None:
                return F.pad(hidden, (0, 0, 0, 0, 0, self.padded_count - count))
            input_ids = sample["input_ids"].to(self.device, non_blocking=True)
            hidden = merge(self.embed(input_ids), input_ids, self.projector(hidden))
        for layer in self.layers:
            hidden = layer(hidden)
        return hidden if self.head is None else self.head(hidden)


def interleaved_order(name: str, workload: Workload) -> Order:
    """The order of a schedule that has two stages on each rank."""
    schedule = _schedule(name, [nn.Identity(), nn.Identity()], workload)
    orders = (filter(None, items) for items in schedule.pipeline_order.values())
    return [[Action(i.computation_type.value, i.stage_index, i.microbatch_index) for i in items] for items in orders]


def train_pipeline(name: str, cut: Sequence[int], workload: Workload, step_done: StepDone) -> None:
    settings = workload.settings
    device = settings.device(dist.get_rank())
    module = BenchModule(workload.dimensions, settings.seed)
    ends = [0, *accumulate(cut)]
    own = _own_stages(name)
    stages = [ChainStage(module, workload, ends[stage], ends[stage + 1], device) for stage in own]
    del module
    schedule = _schedule(name, stages, workload)
    optimizer = make_optimizer([parameter for stage in stages for parameter in stage.parameters()])
    for step in range(settings.total_steps):
        indices = workload.indices(step)
        index = torch.tensor(indices)
        labels = None
        if len(cut) - 1 in own:
            labels = torch.cat([workload.samples[sample]["labels"] for sample in indices]).to(device)
        losses: list[Tensor] = []
        optimizer.zero_grad()
        # The first stage must be given an input to split, though it reads its images from the workload.
        inputs = (index,) if 0 in own else ()
        schedule.step(*inputs, index=index, target=labels, losses=losses, return_outputs=False)
        optimizer.step()
        step_done(Step(torch.stack(losses).detach().mean() * settings.ranks if losses else 0.0))


def _own_stages(name: str) -> list[int]:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    second = {"torch_1f1b": [], "torch_interleaved": [ranks + rank], "torch_zbv": [2 * ranks - 1 - rank]}
    return [rank, *second[name]]


def _schedule(name: str, modules: Sequence[nn.Module], workload: Workload) -> Any:
    settings = workload.settings
    device = settings.device(dist.get_rank())
    count, own = len(modules) * settings.ranks, zip(modules, _own_stages(name), strict=True)
    stages: list[Any] = [PipelineStage(module, stage, count, device) for module, stage in own]
    if name == "torch_1f1b":
        return Schedule1F1B(stages[0], settings.microbatches, loss_fn=token_loss)
    kind = ScheduleInterleaved1F1B if name == "torch_interleaved" else ScheduleZBVZeroBubble
    return kind(stages, settings.microbatches, loss_fn=token_loss)
