"""What every rank does: warm all contenders up, then let them take turns on the same batches."""

import gc
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from statistics import fmean

import torch.distributed as dist

from optimus_lightning.bench.chat_trainers import train_chats, train_chats_alone
from optimus_lightning.bench.chats import Chats
from optimus_lightning.bench.cuts import best_cut, one_f_one_b
from optimus_lightning.bench.pacing import PacedDevice, PacedLinks
from optimus_lightning.bench.results import Race, Record
from optimus_lightning.bench.settings import BASELINE, OURS, TORCH_PIPELINES, WARMUP_STEPS, Settings
from optimus_lightning.bench.stepping import SteppedLoop, TrainingLoop
from optimus_lightning.bench.torch_pipelines import interleaved_order, train_pipeline
from optimus_lightning.bench.trainers import train_alone, train_ddp, train_fsdp2, train_preset
from optimus_lightning.bench.workload import Workload
from optimus_lightning.distributed.consensus import gather_objects

ONE_PROCESS = "one process"


def run_race(settings: Settings, kind: str, control: dist.ProcessGroup, progress: Callable[[str], None]) -> Race:
    """Race on one kind of image counts. `control` is a gloo group that no contender uses."""
    workload = (Workload if settings.workload == "toy" else Chats)(settings, kind)
    rate, slowdown = workload.dimensions.paced_flops_per_second, settings.slowdown if dist.get_rank() == 1 else 1.0
    paced = PacedDevice(rate / slowdown) if settings.mode == "paced" else None
    names = [ONE_PROCESS, *(name for name in settings.contenders if not settings.skip_reason(name))]
    records = {name: Record() for name in names}
    loops: dict[str, SteppedLoop] = {}

    def take_steps(name: str, steps: int, phase: str) -> None:
        for _ in range(steps):
            progress(f"{kind} counts, {phase}: {name}")
            # The paced bound is calculated, so there the single process only supplies losses, at full speed.
            links = PacedLinks(settings.links)
            with links.installed():
                _step(loops[name], records[name], None if name == ONE_PROCESS else paced, control)
            by_rank = gather_objects(links.busy, control) if settings.links else []
            records[name].link_seconds.append({key: fmean(busy[key] for busy in by_rank) for key in settings.links})

    for name in names:
        records[name].cut = _cut(name, workload)
        loops[name] = SteppedLoop(name, _loop(name, records[name].cut, workload), settings.device(dist.get_rank()))
        take_steps(name, WARMUP_STEPS, "warm-up")
        records[name].peak_bytes = max(gather_objects(loops[name].memory.bytes, control))
    # Otherwise one contender's step would pay for a collection that walks all the others' objects.
    gc.collect()
    gc.freeze()
    for index in range(settings.rounds):
        for name in reversed(names) if index % 2 else names:
            take_steps(name, settings.steps, f"round {index + 1} of {settings.rounds}")
    gc.unfreeze()
    for loop in loops.values():
        loop.finish()

    alone = records.pop(ONE_PROCESS)
    work = [workload.dimensions.step_flops(counts) / rate for counts in workload.counts] if paced else alone.seconds
    llm = workload.dimensions.step_flops([0] * settings.microbatches)
    devices = 1 if settings.shared_gpu else settings.ranks - 1 + 1 / settings.slowdown
    return Race(
        counts=kind,
        images=workload.counts.tolist(),
        bound_seconds=[seconds / devices for seconds in work],
        encoder_shares=[1 - llm / workload.dimensions.step_flops(counts) for counts in workload.counts],
        reference_losses=alone.losses,
        records=records,
    )


def _cut(name: str, workload: Workload) -> tuple[int, ...] | None:
    """The layers per stage with which a contender that has a chain is fastest."""
    settings = workload.settings
    if name in (BASELINE, "torch_1f1b") and not settings.generator_layers and settings.workload == "toy":
        return best_cut(workload, one_f_one_b(settings.pp, settings.microbatches // settings.dp))
    return best_cut(workload, interleaved_order(name, workload)) if name in TORCH_PIPELINES else None


def _loop(name: str, cut: tuple[int, ...] | None, workload: Workload) -> TrainingLoop:
    if isinstance(workload, Chats):
        return partial(train_chats_alone, workload) if name == ONE_PROCESS else partial(train_chats, name, workload)
    if name in OURS:
        return partial(train_preset, name, cut, workload)
    if cut is not None:
        return partial(train_pipeline, name, cut, workload)
    return partial({"ddp": train_ddp, "fsdp2": train_fsdp2, ONE_PROCESS: train_alone}[name], workload)


def _step(loop: SteppedLoop, record: Record, paced: PacedDevice | None, control: dist.ProcessGroup) -> None:
    """Time a step from the first rank's start to the last rank's end. The ranks share a machine, and so a clock."""
    flops_before = paced.flops if paced else 0
    with paced.installed() if paced else nullcontext():
        dist.barrier(control)
        start = time.monotonic()
        step = loop.step()
        end = time.monotonic()
    due = (paced.flops - flops_before) / paced.flops_per_second if paced else 0.0
    starts, ends, losses, dues = zip(*gather_objects((start, end, float(step.loss), due), control), strict=True)
    record.seconds.append(max(ends) - min(starts))
    record.losses.append(fmean(losses))
    record.bubble_ratios.append(None if step.bubble_ratio is None else float(step.bubble_ratio))
    record.hidden.append(None if step.hidden is None else float(step.hidden))
    if paced:
        record.paced_seconds.append(sum(dues))
