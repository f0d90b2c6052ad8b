"""The whole global batch in one process: the measure of the work, and the losses that every contender must match."""

import torch.distributed as dist

from optimus_lightning.bench.lane import Step, StepDone
from optimus_lightning.bench.model import BenchModule, make_optimizer
from optimus_lightning.bench.workload import Workload, collate


def train_alone(workload: Workload, step_done: StepDone) -> None:
    """Rank 0 trains while the others only keep step."""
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
