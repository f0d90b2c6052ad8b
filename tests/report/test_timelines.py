"""Pictures and traces of timelines, and the callback that draws them."""

import io
import json
import logging
import sys
import time
import warnings
from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from xml.etree import ElementTree

import fsspec
import lightning.pytorch as pl
import numpy as np
import pytest
import torch.distributed as dist
from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image, ImageColor
from support import toy
from support.training import OWN_SCHEDULE, compare, loader, make_trainer

import optimus_lightning as ol
from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.choice import Request
from optimus_lightning.planner.choose import choose
from optimus_lightning.planner.costs import GPU, CostModel
from optimus_lightning.planner.workload import ModuleShape, Work
from optimus_lightning.report import check_path, write_timelines
from optimus_lightning.report.callback import default_ranks
from optimus_lightning.report.chart import HUES
from optimus_lightning.runtime import profiler
from optimus_lightning.schedule.actions import Kind, Task
from optimus_lightning.schedule.graph import BatchSize, CallSize, Graph
from optimus_lightning.schedule.placement import Grid, Placement
from optimus_lightning.schedule.selection import fastest
from optimus_lightning.schedule.timeline import Span, Timeline


def task(module, backward=False):
    return Task(Kind(module, 0, backward), 0, 0, 0, 1)


def one_row(*spans):
    return Timeline({0: spans}, max(span.end for span in spans))


def read_trace(content):
    """For each title and row, its slices, which must not overlap."""
    events = json.loads(content)["traceEvents"]
    names = {event.get("tid", event["pid"]): event["args"]["name"] for event in events if event["name"][-5:] == "_name"}
    found = defaultdict(lambda: defaultdict(list))
    for event in (event for event in events if event["ph"] == "X"):
        found[names[event["pid"]]][names[event["tid"]]].append(event)
    for row in (row for rows in found.values() for row in rows.values()):
        assert all(before["ts"] + before["dur"] <= after["ts"] for before, after in pairwise(row))
    return {title: dict(rows) for title, rows in found.items()}


def test_the_trace_of_a_simulation_accounts_for_all_its_time(tmp_path):
    shapes = {"llm": ModuleShape((Work(2e9, 4e9),) * 8), "vision": ModuleShape((Work(1e9, 2e9),) * 4)}
    choice = choose(Request(ol.Plan(pp=4), None, "auto"), shapes, 4, GPU)
    calls = [(CallSize("vision", (1024 * (1 + n % 3),)), CallSize("llm", (2048,))) for n in range(8)]
    batches = [BatchSize(n % 4, each, 2048) for n, each in enumerate(calls)]
    graph = Graph(choice.placement, batches, CostModel(shapes, choice.placement, GPU))
    simulation = fastest(graph, choice.presets)
    write_timelines({"auto": simulation.timeline()}, tmp_path / "new" / "step.json")
    rows, seconds = read_trace((tmp_path / "new" / "step.json").read_text())["auto"], Counter()
    assert list(rows) == [f"rank {rank}" for rank in range(4)]
    for row in rows.values():
        assert sum(event["dur"] for event in row) == round(simulation.seconds * 1e6)
        for event in row:
            seconds[event["name"]] += event["dur"] / 1e6
    put_off = sum(graph.weight_time[number] for number in simulation.schedule.slices() if graph.is_llm(number))
    assert 0 < put_off == pytest.approx(seconds["LLM weight gradients"], abs=1e-4)
    for rank, row in enumerate(rows.values()):
        assert {event["args"]["batch"] for event in row if event["name"] == "step backward"} == {rank, rank + 4}
    for cause, idle in simulation.timeline().idle().items():
        assert seconds[f"bubble: {cause}"] == pytest.approx(idle, abs=1e-4)


def test_work_on_two_streams_gets_two_rows_of_a_trace():
    write_timelines({"gpu": one_row(Span(task("llm"), 0, 2), Span(task("vision"), 1, 3))}, "memory://runs/step.json")
    assert list(read_trace(fsspec.filesystem("memory").cat("runs/step.json"))["gpu"]) == ["rank 0", "rank 0, alongside"]


def test_bars_have_their_colours_and_lengths_on_one_axis(tmp_path):
    backward = task("llm", backward=True)
    long = one_row(Span(task("llm"), 0, 4), Span(backward, 5, 7), Span(backward, 7, 8, backward_weight=True))
    write_timelines({"long": long, "short": one_row(Span(task("vision"), 0, 4))}, tmp_path / "step.png")
    pixels = np.asarray(Image.open(tmp_path / "step.png").convert("RGB"))
    widths = [(pixels == ImageColor.getrgb(colour)).all(axis=2).sum(axis=1).max() for colour in (*HUES[0], HUES[1][0])]
    assert np.array(widths) / widths[0] == pytest.approx([1, 1 / 2, 1 / 4, 1], abs=0.01)


def test_names_are_drawn_as_they_are_whatever_the_settings(tmp_path):
    import matplotlib

    modules = ["_hidden", "step", r"$\nonsense$", "a", "b"]
    spans = [Span(task(module), n, n + 1) for n, module in enumerate(modules)]
    with matplotlib.rc_context({"text.usetex": True}), mock.patch.dict(sys.modules, {"matplotlib.pyplot": None}):
        write_timelines({r"$\bad$": one_row(*spans, Span("dp_reduce", 5, 20))}, tmp_path / "step.SVG")
        assert matplotlib.rcParams["text.usetex"]
    assert ElementTree.parse(tmp_path / "step.SVG").getroot().tag.endswith("svg")
    for text in (r"$\bad$: 20.0 s, 75.0% bubbles", "bubble: dp_reduce", *(f"{name} forward" for name in modules)):
        assert text in (tmp_path / "step.SVG").read_text()


def test_thousands_of_ranks_make_a_picture_of_ordinary_size(tmp_path):
    timeline = Timeline({rank: [Span(task("llm"), 0, 1)] for rank in range(2048)}, 2, Grid(8, 1, 256))
    assert max(Image.open(io.BytesIO(write_timelines({"all": timeline}, tmp_path / "step.png"))).size) < 2000


def test_bad_paths_are_refused_and_good_ones_left_untouched(tmp_path):
    (tmp_path / "file.png").write_text("kept")
    (tmp_path / "folder.png").mkdir()
    for name, message in {"a.pdf": "must end in", "file.png/a.png": "Not a dir", "folder.png": "Is a dir"}.items():
        with pytest.raises(OptimusError, match=message):
            check_path(tmp_path / name)
    with pytest.raises(OptimusError, match="not known"):
        check_path("nonsense://step.png")
    with pytest.raises(OptimusError, match="nothing to draw"):
        write_timelines({}, tmp_path / "file.png")
    check_path(tmp_path / "new" / "step.svg")
    assert (tmp_path / "file.png").read_text() == "kept" and len(list(tmp_path.iterdir())) == 2


def fit(callback, steps, strategy=OWN_SCHEDULE, others=(), **options):
    trainer = make_trainer({"layout": toy.LAYOUT, **strategy}, callbacks=[callback, *others], **options)
    samples = toy.mixed_samples(2 * steps * dist.get_world_size() * trainer.accumulate_grad_batches)
    trainer.fit(toy.Toy(depth=4), loader(samples, toy.collate, 2))
    return trainer


def files(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def by_default(folder):
    fit(ol.Timeline(), 11, default_root_dir=folder / "long")
    fit(ol.Timeline(), 2, logger=TensorBoardLogger(folder, "short", ""), accumulate_grad_batches=2)


def test_by_default_it_draws_the_tenth_step_or_the_last(ranks, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    ranks(2).run(by_default, folder=tmp_path)
    assert files(tmp_path / "long" / "timelines") == ["step-10.json", "step-10.png"]
    short = tmp_path / "short" / "timelines"
    assert files(short) == ["step-2.json", "step-2.png"]
    ((title, rows),) = read_trace((tmp_path / "long" / "timelines" / "step-10.json").read_text()).items()
    assert title == "Step 10, auto, measured" and list(rows) == ["rank 0", "rank 1"]
    for row in rows.values():
        assert {event["args"]["batch"] for event in row if event["name"] == "LLM forward"} == {0, 1}
        assert len({event["args"]["batch"] for event in row if event["name"] == "step backward"}) == 1
    (image,) = EventAccumulator(str(tmp_path / "short")).Reload().Images("optimus/timeline")
    logged, written = Image.open(io.BytesIO(image.encoded_image_string)), Image.open(short / "step-2.png")
    assert image.step == 2 and np.array_equal(logged, written.convert("RGB"))


class Late(pl.Callback):
    """Rank 1 starts its step after the others."""

    def on_train_start(self, trainer, module):
        time.sleep(0.3 * trainer.global_rank)


def on_unrelated_clocks(folder):
    clock = SimpleNamespace(perf_counter=lambda: time.perf_counter() + 1000 * dist.get_rank())
    with mock.patch.object(profiler, "time", clock):
        fit(ol.Timeline(folder), 1, {"schedule": "first_stage", "llm": ol.Plan(interleave=1)}, [Late()])


def test_ranks_are_aligned_without_a_shared_clock(ranks, tmp_path):
    ranks(2).run(on_unrelated_clocks, folder=tmp_path)
    (rows,) = read_trace((tmp_path / "step-1.json").read_text()).values()

    def start(row, name):
        return next(event["ts"] for event in rows[row] if event["name"] == name) / 1e6

    # A microbatch goes down the stages and back up, which an error of 0.3 s in either direction would upset.
    assert start("rank 0", "LLM forward") < start("rank 1", "LLM forward") + 0.05
    assert start("rank 1", "LLM backward") < start("rank 0", "LLM backward") + 0.05 < 500


class OnlyAuto(pl.Callback):
    """Which preset wins depends on measured times, and only ``auto`` splits backwards."""

    def on_train_start(self, trainer, module):
        del trainer.strategy._engine.scheduler.presets[1:]


def chosen(folder):
    callback = ol.Timeline(folder, steps=[1], every_n_steps=3, ranks=[3, 1], format="svg", predicted=True)
    strategy = {"layout": toy.LAYOUT, "llm": ol.Plan(pp=2), **OWN_SCHEDULE}
    compare(lambda: toy.Toy(depth=4), toy.mixed_samples(32), toy.collate, strategy, callbacks=[callback, OnlyAuto()])


def test_chosen_steps_and_ranks_beside_their_prediction_leave_training_exact(ranks, tmp_path):
    ranks(4).run(chosen, folder=tmp_path)
    assert files(tmp_path) == ["step-1.json", "step-1.svg", "step-3.json", "step-3.svg"]
    found = read_trace((tmp_path / "step-3.json").read_text())
    measured, predicted = found["Step 3, auto, measured"], found["Step 3, auto, predicted"]
    assert list(measured) == list(predicted) == ["rank 1, stage 1", "rank 3, stage 1"]

    def llm_work(row):
        return [(event["name"], event["args"]) for event in row if event["name"].startswith("LLM")]

    for name in measured:
        assert llm_work(measured[name]) == llm_work(predicted[name])
    assert any(event["name"] == "LLM weight gradients" for row in measured.values() for event in row)


class Blocker(pl.Callback):
    """Puts a folder where a picture is to go, and notes which steps start their clock afresh."""

    def __init__(self, folder):
        self.folder, self.restarted = folder, []

    def on_train_batch_start(self, trainer, *args):
        (self.folder / "step-1.png").mkdir(exist_ok=True)
        self.restarted.append(trainer.strategy._engine_run.profiler is None)


def troubles(folder):
    for callback, message in (
        (ol.Timeline(folder / "file" / "inside"), r"Timeline\(dirpath=\).*Not a directory"),
        (ol.Timeline(ranks=[0, 2]), "names rank 2, but the ranks are 0 to 1"),
    ):
        with pytest.raises(OptimusError, match=message):
            fit(callback, 1)
    with mock.patch.object(logging.getLogger("optimus_lightning.report.callback"), "warning") as logged:
        assert fit(ol.Timeline(folder, steps=1), 3, others=[blocker := Blocker(folder)]).global_step == 3
    assert blocker.restarted == [True, True, False]  # so the drawing is in no step's bubbles
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        fit(ol.Timeline(folder / "never", steps=5), 1)
    return str(logged.call_args_list), " ".join(str(warning.message) for warning in warned)


def test_bad_places_stop_all_ranks_early_but_a_failed_write_stops_none(ranks, tmp_path):
    (tmp_path / "file").touch()
    (logged, warned), _ = ranks(2).run(troubles, folder=tmp_path)
    assert "skips the png file of step 1" in logged and "Timeline drew nothing" in warned
    assert files(tmp_path) == ["file", "step-1.json", "step-1.png"]


def test_the_default_ranks_are_bounded():
    for grid, expected in {(4, 8, 2): range(32), (8, 48, 8): range(64), (16, 8, 8): range(0, 128, 8)}.items():
        assert default_ranks(Placement(Grid(*grid), 1, {}, balance_replicas=4)) == expected


def test_bad_arguments_and_other_strategies_are_refused():
    bad = {"dirpath": [3], "steps": [0, [], "5", [1.5]], "every_n_steps": [0], "ranks": [-1, "all"], "format": ["pdf"]}
    for name, values in (bad | {"predicted": ["yes"]}).items():
        for value in values:
            with pytest.raises(OptimusError, match=rf"Timeline\({name}=\)"):
                ol.Timeline(**{name: value})
    trainer = pl.Trainer(accelerator="cpu", callbacks=[ol.Timeline()], logger=False, enable_checkpointing=False)
    with pytest.raises(OptimusError, match="strategy='optimus'"):
        trainer.fit(toy.Toy(), [toy.collate(toy.mixed_samples(2))])
