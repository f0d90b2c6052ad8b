"""Measures a profile: a few steps of the strategy on one device, to whose tasks rates are fitted."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import ceil
from statistics import median
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from scipy.optimize import nnls
from torch.utils.data import DataLoader

from optimus_lightning import Layout, OptimusStrategy, Plan
from optimus_lightning.bench.model import HEAD_SIZE, BenchModule, layout_of
from optimus_lightning.bench.workload import IMAGE_TOKEN, Dimensions
from optimus_lightning.model.anatomy import Anatomy
from optimus_lightning.model.shapes import shapes_of
from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.plan.mix import Mix, Size
from optimus_lightning.plan.placement import LLM
from optimus_lightning.plan.profile import Pass, Profile, Rates
from optimus_lightning.planner.job import Job
from optimus_lightning.planner.prices import Prices, Run
from optimus_lightning.schedule.graph import Task
from optimus_lightning.schedule.timeline import Timeline

STEPS, _WARMUP = 8, 3
_NO_LIMIT = 2.0**60  # under a limit, the strategy weighs what each task keeps
_STAND_IN_LAYERS = 4


class _Collector(Callback):
    def __init__(self) -> None:
        self.steps: list[tuple[Any, Timeline]] = []

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        step = trainer.strategy._finished  # type: ignore[attr-defined]
        if step is not None and trainer.global_step > _WARMUP:
            self.steps.append((step.simulation.graph, step.profiler.timeline(0)))


def measure(job: Job, module: LightningModule, data: Any, layout: Layout | None, **options: Any) -> Profile:
    """``job`` describes the module, which this trains for a few steps. ``options`` go to the strategy."""
    count, collector = len(job.shapes[LLM].layers), _Collector()
    cut = (1, 1, count - 3, 1) if count > 3 else (1,) * count
    cuda = torch.cuda.is_available()
    Trainer(
        accelerator="cuda" if cuda else "cpu",
        devices=1,
        strategy=OptimusStrategy(llm=Plan(pp=1, layers=cut), layout=layout, memory_limit=_NO_LIMIT, **options),
        precision=job.profile.precision,  # type: ignore[arg-type]
        callbacks=[collector],
        max_steps=STEPS,
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, data)
    if not collector.steps:
        raise OptimusError(f"Measuring takes {STEPS} steps, but the data ended after fewer than {_WARMUP + 1}.")
    prices, outside, updates = Prices(replace(job, recompute=False)), [], []
    for _, timeline in collector.steps:
        spans = {span.what: span.end - span.start for span in timeline.spans[0] if not isinstance(span.what, Task)}
        outside.append(timeline.seconds - spans["pipeline"] - spans["optimizer"])
        updates.append(spans["optimizer"])
    trained = sum(bulk.trained for shape in job.shapes.values() for bulk in (*shape.bulk, shape.shared))
    rates = {name: _rates(prices, name, [graph for graph, _ in collector.steps]) for name in job.shapes}
    device = torch.cuda.get_device_name() if cuda else "CPU"
    return Profile(device, job.profile.precision, rates, median(outside), median(updates) / max(1.0, trained))


def measure_stand_ins(job: Job) -> Profile:
    """For a model that one device cannot hold: a few plain transformer layers of each module's width."""
    profiles = {name: _measure_stand_in(job, name) for name in job.shapes}
    return replace(profiles[LLM], modules={name: profile.modules[LLM] for name, profile in profiles.items()})


def _measure_stand_in(job: Job, name: str) -> Profile:
    shape, lengths = job.shapes[name], [size.item_tokens.get(name, size.tokens) for size in job.steps[0]]
    tokens, vocabulary = max(2, round(median(lengths))), max(2, shape.vocabulary)
    size = Dimensions(
        transformer=True,
        products=1,
        product_seconds=0.0,
        llm_layers=_STAND_IN_LAYERS,
        encoder_layers=1,
        generator_layers=0,
        width=max(1, ceil(shape.width / HEAD_SIZE)) * HEAD_SIZE,
        vocabulary=vocabulary,
        **dict.fromkeys(("tokens", "patches", "patch_size", "tokens_per_image"), 1),
    )
    batches = []
    for length in (tokens, tokens // 2) * (STEPS // 2):  # two lengths tell a layer's fixed time from its rate
        ids = torch.full((1, length), IMAGE_TOKEN + 1)
        batches.append({"input_ids": ids, "labels": ids, "images": torch.zeros(0, 1, 1), "counts": torch.tensor([0])})
    module, layout = BenchModule(size, seed=0), layout_of(size)
    shapes = shapes_of(Anatomy(module, layout))
    profile = Profile.analytic(job.cluster, job.profile.precision, shapes)
    small = replace(job, shapes=shapes, mix=Mix((Size(tokens),)), profile=profile)
    return measure(small, module, DataLoader(batches, batch_size=None), layout)  # type: ignore[arg-type]


def _rates(prices: Prices, name: str, graphs: Sequence[Any]) -> Rates:
    """A module that no sample reached keeps its analytic rates."""
    rates, shape = prices.job.profile.modules[name], prices.job.shapes[name]
    times: tuple[list[Any], list[Any]] = [], []
    sizes = []
    for graph in graphs:
        for task, seconds, size in zip(graph.tasks, graph.cost, graph.size, strict=True):
            if task.kind.module == name:
                chunk, backward = graph.placement.chunks[name][task.kind.chunk], task.kind.backward
                run = Run(name, chunk.start, chunk.stop)
                flops = prices.flops(run, backward) * task.tokens
                times[backward].append((1.0, prices.layers(run, backward), flops, seconds))
                logits = shape.vocabulary * (chunk.start < chunk.stop == len(shape.layers))
                sizes.append((prices.bulk(run).kept * task.tokens, logits * task.tokens, size))
    if not sizes:
        return rates
    # Where all tasks are of one length, nothing tells a layer's fixed time from its rate. The rate then takes it all.
    forward, backward = (Pass(*_fit(rows, shunned=1)) for rows in times)
    return Rates(forward, backward, *_fit(sizes))


def _fit(rows: Iterable[Sequence[float]], shunned: int | None = None) -> list[float]:
    """Non-negative weights with which the other columns add up to the last, at the least relative error."""
    table = np.array([row for row in rows if row[-1] > 0] or [[*(0.0 for _ in next(iter(rows))[:-1]), 1.0]])
    columns = table[:, :-1] / table[:, -1:]
    scales = np.maximum(np.linalg.norm(columns, axis=0), 1e-30)
    penalty = np.diag([0.05 if index == shunned else 0.0 for index in range(len(scales))])
    weights, _ = nnls(np.vstack([columns / scales, penalty]), np.r_[np.ones(len(table)), np.zeros(len(scales))])
    return [float(weight) for weight in weights / scales]
