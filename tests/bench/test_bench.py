"""The benchmark measures the right thing. How fast anything is belongs in the docs, not here."""

import json
import multiprocessing
import sys
from dataclasses import replace
from itertools import combinations
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from commands import run
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from rich.console import Console
from torch.utils.flop_counter import FlopCounterMode

from optimus_lightning.bench import BenchError, Results, SettingsError, choose_settings, pacing, run_bench
from optimus_lightning.bench import settings as settings_module
from optimus_lightning.bench.cuts import best_cut, one_f_one_b, simulate, split_cut
from optimus_lightning.bench.model import BenchModule, token_loss
from optimus_lightning.bench.pacing import Link, PacedLinks
from optimus_lightning.bench.results import Race, Record
from optimus_lightning.bench.settings import CONTENDERS, SCHEDULES, WARMUP_STEPS
from optimus_lightning.bench.stepping import Step, SteppedLoop
from optimus_lightning.bench.torch_pipelines import ChainStage
from optimus_lightning.bench.workload import SKEWED_COUNTS, SKEWED_WEIGHTS, Dimensions, Workload, collate, draw_counts
from optimus_lightning.cli import CONF_DIR
from optimus_lightning.cli import bench as command
from optimus_lightning.distributed.collectives import Communicator
from optimus_lightning.report import print_standings

pytestmark = pytest.mark.timeout(60)

CPU = torch.device("cpu")


@pytest.fixture
def machine(monkeypatch):
    def pretend(*, cores=2, gpus=0):
        monkeypatch.setattr(settings_module, "usable_cores", lambda: cores)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)

    pretend()
    return pretend


def config(*overrides):
    with initialize_config_dir(CONF_DIR, version_base="1.3"):
        return compose("bench", list(overrides))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("mode=fast", "mode=fast is unknown"),
        ("mode=gpu", "needs a CUDA device"),
        ("mode=real ranks=3", "ranks=3 exceeds the 2 usable cores"),
        ("ranks=1", "ranks=1 is invalid"),
        ("microbatches=6", "try microbatches=8"),
        ("contenders=[ddp,zbv]", "contenders names 'zbv'"),
        ("contenders=[]", r"contenders=\[\] is invalid"),
        ("counts=3", "counts=3 is invalid"),
        ("steps=0", "steps=0 is invalid"),
        ("rounds=1.5", "rounds=1.5 is invalid"),
        ("seed=-1", "seed=-1 is invalid"),
        ("timeout=true", "timeout=True is invalid"),
        ("output=no/such/folder.json", "cannot be written"),
        ("+warmup=1", "no key 'warmup'"),
    ],
)
def test_bad_input_names_the_option(machine, override, message):
    with pytest.raises(SystemExit, match=message):
        command.main(config(*override.split()))


def test_command_and_python_have_the_same_defaults():
    options = OmegaConf.to_container(config())
    assert options.pop("output") is None
    assert choose_settings(**options) == choose_settings()


def test_ranks_get_a_gpu_each_or_share_the_only_one(machine):
    machine(gpus=4)
    settings = choose_settings(mode="gpu")
    assert (settings.ranks, settings.backend, settings.device(3).index) == (4, "nccl", 3)
    assert not any(settings.skip_reason(name) for name in CONTENDERS)
    with pytest.raises(SettingsError, match="exceeds the 4 visible GPUs"):
        choose_settings(mode="gpu", ranks=8)

    machine(gpus=1)
    settings = choose_settings(mode="gpu")
    assert (settings.ranks, settings.backend, settings.device(1).index) == (2, "gloo", 0)
    assert [name for name in CONTENDERS if not settings.skip_reason(name)] == [*SCHEDULES, "ddp"]
    with pytest.raises(SettingsError, match="one GPU per rank"):
        choose_settings(mode="gpu", contenders="torch_zbv")


@pytest.mark.parametrize("ranks", [4, 8])
def test_paced_workload_is_the_reference_one(ranks):
    size = Dimensions.of(choose_settings(ranks=ranks))
    per_image, per_sample = (flops / size.paced_flops_per_second for flops in size.chain_flops())
    encoder = per_image.sum() * np.dot(SKEWED_COUNTS, SKEWED_WEIGHTS)
    assert per_sample.tolist() == pytest.approx([0] * 2 * ranks + [0.008] * 4 * ranks)
    assert encoder / (encoder + per_sample.sum()) == pytest.approx(0.25)
    assert choose_settings(ranks=ranks).microbatches == 2 * ranks


def test_skewed_counts_follow_their_weights_and_no_step_is_empty():
    generator = np.random.default_rng(0)
    counts = draw_counts("skewed", 1000, 8, generator)
    assert [(counts == count).mean() for count in SKEWED_COUNTS] == pytest.approx(SKEWED_WEIGHTS, abs=0.02)
    assert draw_counts("skewed", 200, 2, generator).any(axis=1).all()


def test_paced_products_are_right_and_oversleep_is_repaid(monkeypatch):
    class LateClock:
        now = 0.0

        def perf_counter(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds + 0.003

    workload = Workload(choose_settings(ranks=2), "skewed")
    module, batch = BenchModule(workload.dimensions, 0), collate(workload.samples[:4])

    def gradients():
        return torch.autograd.grad(module.training_step(batch, 0), list(module.parameters()))

    monkeypatch.setattr(pacing, "time", clock := LateClock())
    device = pacing.PacedDevice(workload.dimensions.paced_flops_per_second)
    with device.installed():
        paced = gradients()
    torch.testing.assert_close(paced, gradients())
    assert device.flops == workload.dimensions.step_flops(workload.counts[0])
    assert clock.now == pytest.approx(device.flops / device.flops_per_second + 0.003)


@pytest.mark.parametrize("count", [0, 1, 8])
def test_padded_stages_compute_only_the_real_images(machine, count):
    workload = Workload(choose_settings(mode="real"), "skewed")
    index = torch.tensor([workload.counts.flatten().tolist().index(count)])
    sample = workload.samples[int(index)]
    module = BenchModule(workload.dimensions, 0)
    with torch.no_grad():
        with FlopCounterMode(display=False) as whole:
            expected = module.training_step(sample, 0)
        with FlopCounterMode(display=False) as staged:
            patches = ChainStage(module, workload, 0, 2, CPU)(index, index=index)
            hidden = ChainStage(module, workload, 2, 4, CPU)(patches, index=index)
            logits = ChainStage(module, workload, 4, 12, CPU)(hidden, index=index)
    assert len(patches) == 8
    assert staged.get_total_flops() == whole.get_total_flops() > 0
    torch.testing.assert_close(token_loss(logits, sample["labels"]), expected)


def test_simulated_1f1b_has_the_textbook_bubble():
    time = simulate(one_f_one_b(4, 8), np.array([[2, 2, 2, 2]]), np.zeros(8), np.ones(8), np.zeros((1, 8)))
    assert time.tolist() == [(8 + 4 - 1) * 3 * 2]


def test_no_cut_beats_the_one_that_baselines_get():
    workload = Workload(choose_settings(ranks=3), "uniform")
    order = one_f_one_b(3, 6)
    cuts = [best_cut(workload, order), *((a, b - a, 18 - b) for a, b in combinations(range(1, 18), 2))]
    times = simulate(order, np.array(cuts), *workload.dimensions.chain_flops(), workload.counts)
    assert times[0] == times.min()
    assert split_cut((5, 6, 7), encoder_layers=6) == ((5, 1, 0), (0, 5, 7))


def test_loops_take_turns_and_count_only_their_own_memory():
    turns = []

    def loop(name, mebibytes):
        def take_steps(step_done):
            torch.empty(64, 2**18)  # set-up, which does not count
            weights = torch.empty(mebibytes, 2**18)
            for step in range(WARMUP_STEPS):
                torch.empty_like(weights)
                turns.append(name)
                step_done(Step(float(step)))

        return SteppedLoop(name, take_steps, CPU)

    loops = [loop("a", 8), loop("b", 1)]
    for stepped in loops:
        assert [stepped.step().loss for _ in range(WARMUP_STEPS)] == list(range(WARMUP_STEPS))
    for stepped in loops:
        stepped.finish()
    assert turns == ["a"] * WARMUP_STEPS + ["b"] * WARMUP_STEPS
    assert [stepped.memory.bytes for stepped in loops] == [16 * 2**20, 2 * 2**20]


def test_a_failing_loop_raises_with_its_name():
    with pytest.raises(RuntimeError, match="broken failed after 0 steps: division by zero"):
        SteppedLoop("broken", lambda step_done: 1 / 0, CPU).step()


def made_up_results(loss_of_ddp=1.0):
    def record(timed, bubble=None, loss=1.0):
        steps = WARMUP_STEPS + len(timed)
        return Record(seconds=[99.0] * WARMUP_STEPS + timed, losses=[loss] * steps, bubble_ratios=[bubble] * steps)

    race = Race(
        counts="skewed",
        images=[],
        bound_seconds=record([0.9, 1.8]).seconds,
        reference_losses=[1.0] * (WARMUP_STEPS + 2),
        records={
            "optimus": record([1.0, 2.0], bubble=0.08),
            "torch_1f1b": record([2.0, 4.0]),
            "torch_zbv": record([1.5, 3.0]),
            "ddp": record([1.0, 8.0], loss=loss_of_ddp),
        },
    )
    return Results(settings=choose_settings(steps=1, rounds=2), machine="", races=[race])


def test_figures_leave_out_warm_up_and_pair_the_rounds():
    (table,) = made_up_results().standings()
    ours, _, zbv, _ = table.rows
    assert table.best_torch == "torch_zbv"
    assert (ours.step_seconds, ours.share_of_bound) == pytest.approx((1.5, 0.9))
    assert (ours.versus_torch.value, ours.versus_torch.standard_error) == pytest.approx((1.5, 0))
    assert (ours.versus_ddp.value, ours.versus_ddp.standard_error) == pytest.approx((2, 2 * np.log(2)))
    assert (ours.bubble_ratio, zbv.bubble_ratio) == pytest.approx((0.08, 0.4))
    assert (ours.bubble_measured, zbv.bubble_measured) == (True, False)


def test_a_shared_gpu_is_labelled_and_skips_are_explained():
    results = made_up_results()
    results = replace(results, settings=replace(results.settings, mode="gpu", shared_gpu=True))
    console = Console(width=120, record=True)
    print_standings(results.standings(), console)
    text = console.export_text()
    assert "sharing one device" in text
    assert "Skipped fsdp2: it is raced on NCCL only" in text


@pytest.mark.parametrize("loss", [1.01, float("nan")])
def test_a_contender_with_another_loss_voids_the_race(monkeypatch, capsys, loss):
    monkeypatch.setattr(command, "run_bench", lambda settings, progress: made_up_results(loss_of_ddp=loss))
    with pytest.raises(SystemExit, match="ddp did not train as one process does"):
        command.main(config())
    assert "WRONG: the loss of ddp" in capsys.readouterr().out


@pytest.mark.timeout(300)
def test_command_races_every_contender_on_the_same_work(tmp_path):
    options = "ranks=2 microbatches=2 counts=skewed steps=1 rounds=1 product_ms=3 output=out.json"
    output = run(sys.executable, "-m", "optimus_lightning.cli", "bench", *options.split(), cwd=tmp_path, timeout=280)
    assert "Trainer" not in output
    assert "paced: 2 ranks, 2 microbatches, skewed counts" in output
    assert [path.name for path in tmp_path.iterdir()] == ["out.json"]

    results = json.loads((tmp_path / "out.json").read_text())
    (race,), (table,) = results["races"], results["standings"]
    assert any(0 in counts for counts in race["images"]), "some rank must be left without an image"
    assert [row["contender"] for row in table["rows"]] == list(CONTENDERS)
    for row in table["rows"]:
        record = race["records"][row["contender"]]
        assert record["losses"] == pytest.approx(race["reference_losses"], rel=1e-4)
        assert record["paced_seconds"][-1] == pytest.approx(2 * race["bound_seconds"][-1])
        assert 0 < row["share_of_bound"] <= 1
        assert row["peak_bytes"] > 0
        assert row["bubble_measured"] == (row["contender"] in SCHEDULES)
        assert row["bubble_ratio"] < 1 - row["share_of_bound"] + 0.1, "the others' turns are no bubble"


@pytest.fixture
def forked(monkeypatch):
    """Ranks come from the test pools' server, which has done the imports."""
    monkeypatch.setattr("optimus_lightning.bench.launch._START_METHOD", "forkserver")


@pytest.mark.timeout(240)
def test_three_degrees_on_paced_links(forked):
    links = {"tp_link": [0.01, 100], "dp_link": [0.01, 100]}
    grid = {"ranks": 4, "tp": 2, "llm_layers": 4, "encoder_layers": 2, "microbatches": 4, "product_ms": 0.2}
    contenders = ["balanced", "optimus_coarse", "optimus", "llm_only", "torch_zbv", "ddp"]
    results = run_bench(choose_settings(**grid, **links, contenders=contenders, counts="skewed", steps=1, rounds=1))
    (table,) = results.standings()
    assert set(table.skipped) == {"torch_zbv", "ddp"} and all(row.loss_agrees for row in table.rows)
    assert [row.hidden is None for row in table.rows] == [False, False, False, True]
    assert all(row.link_shares["tp"] > 0 and row.link_shares["dp"] > 0 for row in table.rows)  # dp: the embedding


@pytest.mark.timeout(180)
def test_a_generator_a_slow_rank_and_the_ablations(forked):
    contenders = ["first_stage", "dip_segments", "dip_unordered", "disttrain_unordered", "auto", "torch_zbv"]
    options = {"llm_layers": 6, "generator_layers": 2, "microbatches": 3, "product_ms": 0.2, "slowdown": 2.0}
    results = run_bench(choose_settings(ranks=3, **options, contenders=contenders, counts="skewed", steps=1, rounds=1))
    (race,), (table,) = results.races, results.standings()
    assert set(table.skipped) == {"torch_zbv"} and len(table.rows) == 5 and all(row.loss_agrees for row in table.rows)
    work = 2.5 * race.bound_seconds[-1]  # at full speed
    assert all(1.01 * work < record.paced_seconds[-1] < 2 * work for record in race.records.values())


def test_a_paced_link_charges_latency_and_bytes():
    links = PacedLinks({"tp": Link(1.0, 1.0), "dp": Link(2.0, 0.1)})
    with links.installed():
        Communicator.link(SimpleNamespace(size=8, neighbours=2), mock.Mock(), 8000)
    assert links.busy == pytest.approx({"tp": 0.001 + 0.004, "dp": 0.002 + 0.03}) and Communicator.link is None


@pytest.mark.timeout(180)
def test_a_dying_rank_ends_the_run(forked):
    others = set(multiprocessing.active_children())

    def kill_a_rank(message):
        for rank in list(set(multiprocessing.active_children()) - others)[:1]:
            rank.kill()

    with pytest.raises(BenchError, match=r"Rank \d failed \(uniform counts"):
        run_bench(choose_settings(ranks=2, contenders="ddp"), kill_a_rank)
    assert set(multiprocessing.active_children()) <= others


def test_a_stall_ends_the_run():
    others = set(multiprocessing.active_children())
    with pytest.raises(BenchError, match="timeout=1 seconds"):  # Importing torch and Lightning takes longer.
        run_bench(choose_settings(ranks=2, contenders="ddp", timeout=1))
    assert set(multiprocessing.active_children()) <= others


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.timeout(600)
def test_contenders_agree_on_gpus():
    settings = choose_settings(mode="gpu", ranks=2, microbatches=4, counts="skewed", steps=1, rounds=1)
    (table,) = run_bench(settings).standings()
    assert table.title.startswith("GPU")
    assert {row.contender for row in table.rows} | set(table.skipped) == set(CONTENDERS)
    assert all(row.loss_agrees and row.peak_bytes > 0 for row in table.rows)


@pytest.mark.timeout(180)
def test_the_llava_s_contenders_train_as_one_process(forked):
    sizes = {"llm_layers": 4, "encoder_layers": 1, "microbatches": 8, "steps": 1, "rounds": 1}
    contenders = ["bare", "expert_ddp", "fsdp2"]
    settings = choose_settings(mode="real", workload="llava", contenders=contenders, counts="skewed", **sizes)
    (table,) = run_bench(settings).standings()
    assert [row.loss_agrees for row in table.rows] == [True] * 3 and table.rows[0].versus_expert.value > 0
