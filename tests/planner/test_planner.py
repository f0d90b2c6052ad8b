"""The search over plans, and the files that it reads."""

import json
import re
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.candidates import candidates, grids
from optimus_lightning.planner.choice import Request
from optimus_lightning.planner.choose import choose
from optimus_lightning.planner.cluster import Cluster, Link
from optimus_lightning.planner.costs import GPU
from optimus_lightning.planner.job import Fixed, Job
from optimus_lightning.planner.mix import Mix, Size
from optimus_lightning.planner.plan import Plan
from optimus_lightning.planner.profile import Profile
from optimus_lightning.planner.ranking import rank
from optimus_lightning.planner.saved import SavedPlan
from optimus_lightning.planner.search import search
from optimus_lightning.planner.transformer import Transformer, shapes_from
from optimus_lightning.planner.trial import play
from optimus_lightning.schedule.lowering import lower
from optimus_lightning.schedule.presets import PRESETS
from optimus_lightning.schedule.validator import validate

FIXTURES = Path(__file__).parents[1] / "fixtures"
CLUSTER = Cluster(
    name="test",
    devices_per_node=4,
    memory_gib=80,
    peak_tflops=1000,
    efficiency=0.5,
    memory_gigabytes_per_second=3000,
    node_link=Link(300, 20),
    network=Link(25, 50),
    task_microseconds=500,
)
LLM = Transformer(layers=16, width=4096, heads=32, vocabulary=32000)
VISION = Transformer(layers=8, width=2048, heads=16)
SKEWED = Mix.of(Size(2048, {"vision": count}, {"vision": 2048}, weight) for count, weight in ((0, 3), (2, 2), (8, 1)))


def make_job(llm=LLM, vision=VISION, mix=SKEWED, devices=4, batch=8, recompute=False, more=None, **cluster):
    shapes, cluster = shapes_from({"llm": llm, "vision": vision, **(more or {})}), replace(CLUSTER, **cluster)
    profile = Profile.analytic(cluster, "bf16-true", shapes)
    return Job(
        shapes=shapes, mix=mix, batch=batch, devices=devices, cluster=cluster, profile=profile, recompute=recompute
    )


def ranked(job, schedules=("auto",), effort=3000, **fixed):
    return rank(job, dict.fromkeys(schedules, Fixed(**fixed)), effort)


def test_one_device_takes_its_flops_over_its_rate():
    job = make_job(mix=Mix((Size(1024),)), devices=1, batch=2, task_microseconds=0, memory_gigabytes_per_second=1e12)
    weights, attention = 16 * 12 * 4096**2 + 4096 * 32000, 16 * 2 * 4096 * 1024
    rows = ranked(job).rows
    assert {row.schedule for row in rows} == {"auto", "ddp", "fsdp"}
    for row in rows:
        assert row.seconds == pytest.approx(2 * 1024 * (6 * weights + 3 * attention) / 500e12, rel=1e-4)
        assert row.mfu == pytest.approx(0.5, rel=1e-4)


@pytest.mark.filterwarnings("ignore:With 2048 tokens")
@settings(max_examples=12)
@given(
    devices=st.sampled_from([2, 3, 4, 8]),
    per_device=st.integers(1, 3),
    layers=st.integers(3, 9),
    memory=st.sampled_from([10, 80]),
    frozen=st.tuples(st.booleans(), st.booleans()),
    other=st.sampled_from([None, False, True]),
    recompute=st.booleans(),
)
def test_every_row_fits_runs_and_can_be_pasted(devices, per_device, layers, memory, frozen, other, recompute):
    more = {} if other is None else {"other": replace(VISION, layers=2, generator=other)}
    modules = replace(LLM, layers=layers, width=2048, frozen=frozen[0]), replace(VISION, width=1024, frozen=frozen[1])
    job = make_job(*modules, SKEWED, devices, devices * per_device, recompute, more, memory_gib=memory)
    ranking = ranked(job, PRESETS, effort=300)
    assert [row.seconds for row in ranking.rows] == sorted(row.seconds for row in ranking.rows)
    assert {*ranking.step_seconds(), *ranking.rejected} >= {*PRESETS, "ddp", "fsdp"}
    for row in ranking.rows:
        assert row.peak_bytes <= job.cluster.usable_bytes and 0 <= sum(row.bubbles.values()) < 1
        if row.trial is not None:
            validate(row.trial.simulations[0].graph, lower(row.trial.simulations[0]))
            saved = SavedPlan.of(job, row.trial)
            request = Request(saved.llm, saved.encoders, saved.schedule)
            assert choose(request, job.shapes, devices, GPU, Cluster.around(GPU, 4, memory * 2**29)) == row.trial.choice
            loaders = devices if saved.batch_scope == "rank" else saved.llm.dp
            assert saved.batch_size * saved.accumulate_grad_batches * loaders == job.batch
            assert saved.batch_size % saved.microbatch_size == 0


@pytest.mark.parametrize("schedule", ["auto", "optimus", "balanced"])
def test_a_short_search_comes_close_to_simulating_every_candidate(schedule):
    job, fixed = make_job(mix=Mix((Size(2048, {"vision": 2}, {"vision": 2048}),))), Fixed(microbatch_size=1)
    listed = [one for grid in grids(job, fixed, schedule) for one in candidates(job, fixed, schedule, grid)]
    best = min(play(job, candidate.choice(job), 1).seconds for candidate in listed)
    trials = search(job, fixed, schedule, effort=1200).trials
    assert len(trials) < len(listed) and min(trial.seconds for trial in trials) <= 1.03 * best


def test_data_parallelism_is_named_where_it_wins_and_not_where_it_does_not():
    even = make_job(mix=Mix((Size(2048, {"vision": 2}, {"vision": 2048}),)))
    assert re.match("(DDP|FSDP) is the better choice", ranked(even).verdict())
    assert ranked(make_job()).verdict().startswith("Best: auto")


def test_frozen_parts_and_the_mix_change_the_plan():
    def layers(**changes):
        ranking = ranked(make_job(**changes), ["balanced"], llm=Plan(pp=4, interleave=1), microbatch_size=1)
        return ranking.best.trial.choice.plans()[0].layers[0]

    few = Mix((Size(2048, {"vision": 1}, {"vision": 16}),))
    assert layers() < layers(vision=replace(VISION, frozen=True)) <= layers(mix=few)


def test_every_rank_pays_for_the_embedding_the_head_and_the_logits():
    def trial(vocabulary):
        job = make_job(replace(LLM, vocabulary=vocabulary), mix=Mix((Size(2048),)))
        return ranked(job, llm=Plan(pp=4, interleave=1), free_tp=False, microbatch_size=1).best.trial

    bare, large = trial(0), trial(100_000)
    state, logits = 2 * 4096 * 100_000 * (2 + 4 + 3 * 4 / 4), 3 * 2048 * 100_000 * 4
    for without, needed in zip(bare.estimate.resident, large.estimate.resident, strict=True):
        assert state < needed - without <= state + logits
    simulation = large.simulations[0]
    losses = [steps[-1] for steps in simulation.graph.steps]
    assert sorted(simulation.ranks[task][0] for task in losses) == [0, 0, 1, 1, 2, 2, 3, 3]
    assert simulation.graph.cost[losses[0]] == pytest.approx(2 * 4096 * 100_000 * 2048 / 500e12, rel=0.01)


def test_a_mixture_costs_its_active_experts_and_is_divided_by_ep():
    dense = replace(LLM, mlp=2048)
    sparse = replace(dense, mlp=1024, experts=128, active_experts=2)
    assert make_job(sparse).shapes["llm"].layers == make_job(dense).shapes["llm"].layers
    one, four = (
        ranked(make_job(sparse, memory_gib=900), llm=Plan(pp=1, ep=ep), free_tp=False).best.trial for ep in (1, 4)
    )
    assert four.choice.plans()[0].ep == 4 and "ep=4" in four.choice.arguments()
    assert four.peak_bytes < 0.7 * one.peak_bytes


def test_a_tight_device_gets_a_memory_limit():
    fixed = {"llm": Plan(pp=4), "free_tp": False, "microbatch_size": 1}
    ample = ranked(make_job(), **fixed).best
    job = make_job(memory_gib=0.8 * ample.peak_bytes / 2**30)
    tight = ranked(job, **fixed).best
    assert ample.trial.memory_limit is None and tight.trial.memory_limit > 0
    assert tight.peak_bytes <= job.cluster.usable_bytes and tight.seconds > ample.seconds


def test_when_nothing_fits_each_named_change_does():
    with pytest.raises(OptimusError, match=r"Nothing fits: \d+\.\d GiB a device are missing") as error:
        ranked(make_job(memory_gib=8))
    assert "devices=16" in str(error.value) and "freeze the LLM" in str(error.value)
    assert ranked(make_job(memory_gib=8, devices=16)).best
    assert ranked(make_job(replace(LLM, frozen=True), memory_gib=8)).best


def test_set_up_splits_only_as_far_as_memory_asks():
    shapes = make_job(replace(LLM, layers=4), replace(VISION, width=4096, layers=16)).shapes

    def placement(gib, llm=None):
        cluster = Cluster.around(GPU, 8, gib * 2**30)
        return choose(Request(llm, None, "optimus"), shapes, 8, GPU, cluster, "bf16-true").placement

    ample, tight = placement(200), placement(19)
    assert ample.grid.pp > 1 and (len(ample.chunks["vision"]), ample.tp_size("vision")) == (1, 1)
    assert len(tight.chunks["vision"]) * tight.tp_size("vision") > 1
    with pytest.warns(UserWarning, match="even the leanest plan"):  # the sizes are a guess, so it is tried all the same
        assert len(placement(0.01, Plan(pp=2)).chunks["vision"]) == 2


def test_tensor_parallelism_stays_within_a_node():
    job = make_job(replace(LLM, heads=48, width=3072), devices=24, batch=24, devices_per_node=8)
    assert {grid.tp for grid in grids(job, Fixed(), "auto")} == {1, 2, 4, 8}


@pytest.mark.parametrize(("world", "pp"), [(2, 2), (3, 3), (29, 1)])
def test_a_preset_pipelines_where_it_can(world, pp):
    assert choose(Request(Plan(), None, "optimus"), make_job().shapes, world, GPU).placement.grid.pp == pp


def test_a_mix_is_drawn_in_proportion_and_stays_small():
    assert sorted(size.items.get("vision", 0) for size in SKEWED.draw(12, seed=1)) == [0] * 6 + [2] * 4 + [8] * 2
    many = Mix.of(Size(tokens) for tokens in range(1, 10_001))
    assert len(many.samples) == 4096 and sum(s.tokens for s in many.samples) / 4096 == pytest.approx(5000, rel=1e-3)


FILES = {"plan-2.json": SavedPlan, "profile-1.json": Profile, "mix-1.json": Mix}


@pytest.mark.parametrize("name", FILES)
def test_saved_files_open_whole(name, tmp_path):
    FILES[name].load(FIXTURES / name).save(tmp_path / name)
    assert json.loads((tmp_path / name).read_text()) == json.loads((FIXTURES / name).read_text())
    (tmp_path / name).write_text((FIXTURES / name).read_text(), encoding="utf-16", newline="\r\n")
    assert asdict(FILES[name].load(tmp_path / name)) == asdict(FILES[name].load(FIXTURES / name))


def test_a_plan_of_version_1_opens_without_expert_parallelism():
    old, new = (SavedPlan.load(FIXTURES / f"plan-{version}.json") for version in (1, 2))
    assert old == replace(new, devices=2, llm=replace(new.llm, ep=1))


def paths(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [path, *(inner for key, each in items for inner in paths(each, (*path, key)))]


@pytest.mark.parametrize("name", FILES)
def test_a_bad_value_anywhere_is_refused_by_its_field(name, tmp_path):
    text = (FIXTURES / name).read_text()
    for *parents, last in paths(json.loads(text))[1:]:
        for bad in (-1, float("nan"), 1e400, [[]]):
            inner = whole = json.loads(text)
            for key in parents:
                inner = inner[key]
            inner[last] = bad
            (tmp_path / name).write_text(json.dumps(whole))
            field = next(key for key in (last, *reversed(parents)) if isinstance(key, str))
            with pytest.raises(OptimusError, match=f"{name}.*{field}"):
                FILES[name].load(tmp_path / name)


@pytest.mark.parametrize(
    ("old", "new", "pattern"),
    [
        ('"version": 1', '"version": 2', "newer release"),
        ("optimus-profile", "optimus-mix", "format must be"),
        ('"step_seconds"', '"step"', "step is not a field"),
        ('"device": "CPU",', "", "device is missing"),
        ("{", "[" * 100_000, "cannot be read"),
        ("32-true", "8-true", "precision="),
    ],
)
def test_other_bad_profiles(tmp_path, old, new, pattern):
    (path := tmp_path / "profile.json").write_text((FIXTURES / "profile-1.json").read_text().replace(old, new, 1))
    with pytest.raises(OptimusError, match=pattern):
        Profile.load(path)
