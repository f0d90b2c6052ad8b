"""Measures a profile: a few steps of the strategy on one device, to whose tasks rates are fitted."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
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
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.shapes import shapes_of
from optimus_lightning.model.spec import ModelSpec
from optimus_lightning.planner.costs import Footprint
from optimus_lightning.planner.job import Job
from optimus_lightning.planner.layer_costs import LayerCosts
from optimus_lightning.planner.mix import Mix, Size
from optimus_lightning.planner.profile import Pass, Profile, Rates
from optimus_lightning.schedule.actions import Kind
from optimus_lightning.schedule.placement import LLM

STEPS, _WARMUP = 8, 2
_NO_LIMIT = 2.0**60  # under a limit, the strategy measures the memory that each task keeps
_STAND_IN_LAYERS = 4
_FITS = 4


class _Collector(Callback):
    """Collects task times. ``outside`` has each step's seconds that are in neither its tasks nor its update."""

    def __init__(self) -> None:
        self.seconds: dict[tuple[Kind, float], list[float]] = defaultdict(list)
        self.outside: list[float] = []
        self.updates: list[float] = []

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        step = trainer.strategy._engine_run.finished  # type: ignore[attr-defined]
        self.graph = step.simulation.graph
        if trainer.global_step > _WARMUP:
            for task in self.graph.costs.latest:
                self.seconds[task.kind, task.tokens].append(task.seconds)
            timeline = step.profiler.timeline(0)
            spans = {span.what: span.end - span.start for span in timeline.spans[0]}
            self.outside.append(timeline.seconds - spans["pipeline"] - spans["optimizer"])
            self.updates.append(spans["optimizer"])


def measure(job: Job, module: LightningModule, data: Any, layout: Layout | None, **options: Any) -> Profile:
    """The profile of a module, from training it for a few steps. ``options`` go to the strategy."""
    count, cuda = len(job.shapes[LLM].layers), torch.cuda.is_available()
    llm = Plan(pp=1, layers=(1, 1, count - 3, 1) if count > 3 else (1,) * count)
    quiet: Any = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    memory, timed = _Collector(), _Collector()
    for collector, steps, limit in ((memory, _WARMUP, _NO_LIMIT), (timed, STEPS, None)):
        Trainer(
            accelerator="cuda" if cuda else "cpu",
            devices=1,
            strategy=OptimusStrategy(llm=llm, encoders=Plan(pp=1), layout=layout, memory_limit=limit, **options),
            precision=job.profile.precision,  # type: ignore[arg-type]
            callbacks=[collector],
            max_steps=steps,
            limit_val_batches=0,
            **quiet,
        ).fit(module, data)
    if not timed.seconds:
        raise OptimusError("No task was timed. Measuring needs batches with supervised tokens, and deterministic off.")
    trained = sum(size.trained for shape in job.shapes.values() for size in (*shape.sizes, shape.shared))
    rates = {name: _rates(job, name, timed, memory.graph.costs.footprints) for name in job.shapes}
    device, update = torch.cuda.get_device_name() if cuda else "CPU", median(timed.updates) / max(1.0, trained)
    return Profile(device, job.profile.precision, rates, median(timed.outside), update)


def measure_stand_ins(job: Job) -> Profile:
    """The profile of a model too large for one device, from a few plain transformer layers of each module's width."""
    profiles = {name: _measure_stand_in(job, name) for name in job.shapes}
    return replace(profiles[LLM], modules={name: profile.modules[LLM] for name, profile in profiles.items()})


def _measure_stand_in(job: Job, name: str) -> Profile:
    shape, lengths = job.shapes[name], [size.item_tokens.get(name, size.tokens) for size in job.steps[0]]
    tokens, width = max(2, round(median(lengths))), max(1, ceil(shape.width / HEAD_SIZE)) * HEAD_SIZE
    size = Dimensions(width, vocabulary=max(2, shape.vocabulary), llm_layers=_STAND_IN_LAYERS)
    batches = []
    for length in (tokens, tokens // 2) * (STEPS // 2):  # two lengths tell a layer's fixed time from its rate
        ids = torch.full((1, length), IMAGE_TOKEN + 1)
        batches.append({"input_ids": ids, "labels": ids, "images": torch.zeros(0, 1, 1), "counts": torch.tensor([0])})
    module, layout = BenchModule(size, seed=0), layout_of(size)
    shapes = shapes_of(ModelSpec(module, layout))
    profile = Profile.analytic(job.cluster, job.profile.precision, shapes)
    small = replace(job, shapes=shapes, mix=Mix((Size(tokens),)), profile=profile)
    return measure(small, module, DataLoader(batches, batch_size=None), layout)  # type: ignore[arg-type]


def _rates(job: Job, name: str, timed: _Collector, footprints: Mapping[Kind, Footprint]) -> Rates:
    """A module's fitted rates. Those that nothing measured, such as the logits' memory, stay analytic."""
    rates = job.profile.modules[name]
    chunks = [LayerCosts(job, name, 1, chunk.start, chunk.stop) for chunk in timed.graph.placement.chunks[name]]
    passes = [rates.forward, rates.backward]
    for backward in (False, True):
        rows = [
            (1.0, chunks[chunk].layers[backward], chunks[chunk].flops[backward] * tokens, median(seconds))
            for ((module, chunk, back), tokens), seconds in timed.seconds.items()
            if (module, back) == (name, backward)
        ]
        # Where tasks are of one length, nothing tells a layer's fixed time from its rate. The rate then takes it all.
        passes[backward] = Pass(*found) if (found := _fit(rows, penalised=1)) else passes[backward]
    seen = ((costs, footprints.get(Kind(name, chunk, False))) for chunk, costs in enumerate(chunks))
    sizes = [(costs.size.kept, one.kept / one.tokens) for costs, one in seen if one]
    (kept,) = _fit(sizes) or (rates.kept_bytes,)
    return Rates(passes[False], passes[True], kept, rates.logit_bytes)


def _fit(rows: Sequence[Sequence[float]], penalised: int | None = None) -> list[float] | None:
    """Non-negative weights with which the other columns add up to the last, at the least relative error."""
    if not len(table := np.array([row for row in rows if row[-1] > 0])):
        return None
    columns, wanted = table[:, :-1], table[:, -1]
    sizes, count = wanted, columns.shape[1]
    for _ in range(_FITS):  # errors count against the last fit, as against a measurement they would favour low ones
        scales = np.maximum(np.linalg.norm(columns / sizes[:, None], axis=0), 1e-30)
        penalty = np.diag([0.05 * (index == penalised) for index in range(count)])
        matrix = np.vstack([columns / sizes[:, None] / scales, penalty])
        weights = nnls(matrix, np.r_[wanted / sizes, np.zeros(count)])[0] / scales
        sizes = np.maximum(columns @ weights, wanted.min())
    return [float(weight) for weight in weights]
