"""`optimus plan`, and training with what it saves."""

import json
import re
from pathlib import Path

import pytest
import torch.distributed as dist
from commands import OPTIMUS, run
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate
from support import families, toy
from support.training import compare, loader
from transformers import Qwen2_5_VLConfig

from optimus_lightning.bench.profiling import measure, measure_stand_ins
from optimus_lightning.cli import CONF_DIR
from optimus_lightning.cli.arguments import rewritten
from optimus_lightning.cli.subject import build_job
from optimus_lightning.model.shapes import shapes_of
from optimus_lightning.model.sizes import sizes_in
from optimus_lightning.model.spec import ModelSpec
from optimus_lightning.planner.cluster import Cluster
from optimus_lightning.planner.costs import CPU
from optimus_lightning.planner.job import Fixed, Job
from optimus_lightning.planner.mix import Mix, Size
from optimus_lightning.planner.profile import Profile
from optimus_lightning.planner.ranking import rank
from optimus_lightning.planner.saved import SavedPlan
from optimus_lightning.planner.search import search
from optimus_lightning.schedule.presets import PRESETS

FIXTURES = Path(__file__).parents[1] / "fixtures"
SHAPES = "shapes={llm:{layers:8,width:4096,heads:32},vision:{layers:4,width:1024,heads:8}}"
PAPERS = [
    path.stem
    for path in sorted(Path(CONF_DIR, "experiment").glob("*.yaml"))
    if "For `optimus plan`" in path.read_text()
]


def config(name, *arguments):
    with initialize_config_dir(CONF_DIR, version_base="1.3"):
        return compose(name, rewritten(arguments))


def test_the_command_ranks_draws_and_saves_what_training_takes(tmp_path):
    arguments = ("cluster=cpu", "data.batch_size=4", "effort=500", "measure=profile.json", "save=plan.json")
    printed = run(OPTIMUS, "plan", *arguments, "output=all.json", "chart=step.svg", cwd=tmp_path)
    found = json.loads((tmp_path / "all.json").read_text())
    assert set(found["step_seconds"]) == {*PRESETS, "ddp", "fsdp"} - {"gpipe"} and found["verdict"] in printed
    for name, seconds in found["step_seconds"].items():
        assert seconds == min(row["step_seconds"] for row in found["rows"] if row["schedule"] == name)
    assert "balanced" in (tmp_path / "step.svg").read_text()
    assert "costs measured on" in printed and set(Profile.load(tmp_path / "profile.json").modules) == {"llm", "vision"}

    plan = SavedPlan.load(tmp_path / "plan.json")
    trained = run(OPTIMUS, "train", "plan=plan.json", "trainer.max_steps=2", "data.val_questions=4", cwd=tmp_path)
    assert f"llm={plan.llm}" in trained and f"schedule={plan.schedule!r}" in trained


def test_a_saved_plan_becomes_the_strategys_arguments_unless_overridden():
    plan = SavedPlan.load(FIXTURES / "plan-1.json")
    cfg = config("train", f"plan={FIXTURES / 'plan-1.json'}")
    strategy = instantiate(cfg.strategy, _convert_="all")
    assert (strategy._settings.request.llm, strategy._settings.request.encoders) == (plan.llm, plan.encoders)
    assert (strategy._settings.request.memory_limit, strategy._settings.microbatch_size, cfg.data.batch_size) == (
        1e8,
        2,
        4,
    )
    assert cfg.trainer.precision == "bf16-mixed"
    cfg = config("train", "strategy.encoders.vision.tp=2", f"plan={FIXTURES / 'plan-1.json'}")
    assert (cfg.strategy.encoders.vision.pp, cfg.strategy.encoders.vision.tp) == (2, 2)
    cfg = config("train", "strategy.encoders.pp=1", f"plan={FIXTURES / 'plan-1.json'}", "data.batch_size=6")
    assert (cfg.strategy.encoders.pp, cfg.data.batch_size, cfg.strategy.llm.v_shape) == (1, 6, True)


@pytest.mark.parametrize("choice", [*(f"experiment={name}" for name in PAPERS), "cluster=h200", "cluster=cpu"])
def test_every_experiment_and_cluster_is_a_job(choice):
    job, _ = build_job(config("plan", choice, *[SHAPES] * choice.startswith("cluster")))
    assert len(job.shapes) > 1 and all(job.mean_tokens.values())
    if "optimus_3072" in choice:
        assert sum(size.parameters for size in job.shapes["llm"].sizes) == pytest.approx(175e9, rel=0.01)


def test_a_hugging_face_folder_is_planned_from_its_config_alone(tmp_path):
    model = families.model("llava")
    model.config.save_pretrained(tmp_path)
    jobs = [
        build_job(config("plan", f"model.name={tmp_path}", f"model.tune={tune}"))[0] for tune in ("full", "projector")
    ]
    sizes = [[size for shape in job.shapes.values() for size in (*shape.sizes, shape.shared)] for job in jobs]
    assert sum(size.trained for size in sizes[0]) == sum(p.numel() for p in model.parameters())
    assert sum(size.trained for size in sizes[1]) == sum(
        p.numel() for p in model.model.multi_modal_projector.parameters()
    )
    assert jobs[0].profile.precision == "bf16-mixed" and not jobs[0].recompute
    changes = (
        "trainer.precision=bf16-true",
        "trainer.devices=4",
        "trainer.num_nodes=4",
        "model.gradient_checkpointing=true",
    )
    job, _ = build_job(config("plan", f"model.name={tmp_path}", *changes))
    assert (job.profile.precision, job.devices, job.cluster.devices_per_node, job.recompute) == (
        "bf16-true",
        16,
        4,
        True,
    )


@pytest.mark.parametrize(
    ("size", "layers", "width", "heads", "kv_heads", "mlp"),
    [("7b", 28, 3584, 28, 4, 18944), ("72b", 80, 8192, 64, 8, 29568)],
)
def test_the_large_recipes_fit_their_devices(tmp_path, size, layers, width, heads, kv_heads, mlp):
    text = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": mlp, "vocab_size": 152064}
    text |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    vision = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3456, "num_heads": 16, "out_hidden_size": width}
    Qwen2_5_VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=False).save_pretrained(tmp_path)
    lengths = enumerate((600, 1500, 2800, 4096))
    Mix.of(Size(tokens, {"vision": images}, {"vision": 4096}) for images, tokens in lengths).save(tmp_path / "mix.json")
    arguments = (f"experiment=qwen2_5_vl_{size}", f"model.name={tmp_path}")
    job, _ = build_job(config("plan", *arguments, f"mix={tmp_path / 'mix.json'}"))
    assert job.recompute and job.shapes["llm"].shared.trained >= 2 * width * 152064

    strategy = config("train", *arguments, "data.path=a.jsonl").strategy
    llm, vision = (instantiate(strategy[key], _convert_="all") for key in ("llm", "encoders"))
    fixed = Fixed(llm=llm, free_tp=False, encoders={"vision": vision}, microbatch_size=1, may_recompute=False)
    (trial,) = search(job, fixed, strategy.schedule, effort=1).trials
    assert trial.peak_bytes <= job.cluster.usable_bytes


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (["cluster.network.gigabytes_per_second=0"], "cluster.network.gigabytes_per_second must be above 0"),
        (["cluster.efficiency=55"], "cluster.efficiency must be above 0 and at most 1"),
        (["cluster=mine.yaml"], "mine.yaml.*cluster.devices_per_node is missing"),
        (["cluster=none.yaml"], "none.yaml cannot be read"),
        (["profile=mine.yaml"], "mine.yaml cannot be read as an optimus-profile"),
        (["+shapes.llm.depth=3"], "shapes.llm.depth is not a field"),
        (["devices=12"], "does not fill nodes"),
        (["devices=8", "llm.pp=3"], "does not fit 8 devices"),
        (["devices=8", "batch=64", "microbatch_size=3"], "No plan is possible.*whole microbatches"),
        (["trainer.precision=32-true"], "not read beside shapes="),
        (["precision=16-mixed"], "cannot be planned for"),
        (["schedules=[fast]"], "names 'fast'"),
        (["strategy.llm.pp=2"], "no effect on a plan"),
        (["data.batch_size=2"], "not read beside shapes="),
        (["chart=step.jpg"], "must end in"),
        (["output=missing/all.json"], "cannot be written"),
        (["cluster.memory_gib=4", "devices=2", "batch=2"], "(?s)GiB a device are missing.*devices="),
        (["mix={samples:[{tokens:9,items:{audio:1},item_tokens:{audio:5}}]}"], "items.audio"),
    ],
)
def test_bad_input_is_named(optimus, tmp_path, arguments, pattern):
    (tmp_path / "mine.yaml").write_text("name: mine\n")
    status, output = optimus("plan", SHAPES, *arguments)
    assert status == 1 and re.search(pattern, output), output


def job_of(module, layout, batch):
    spec, world = ModelSpec(module, layout), dist.get_world_size()
    shapes, cluster = shapes_of(spec), Cluster.around(CPU, world, None)
    profile, mix = Profile.analytic(cluster, "32-true", shapes), Mix.of(sizes_in(batch, spec))
    return Job(shapes=shapes, mix=mix, batch=2 * world, devices=world, cluster=cluster, profile=profile)


def train_as_planned():
    samples, trained = toy.mixed_samples(8), set()
    job = job_of(toy.Toy(), toy.LAYOUT, toy.collate(samples))
    rows = rank(job, dict.fromkeys(PRESETS, Fixed(microbatch_size=1)), effort=300).rows
    for trial in {row.schedule: row.trial for row in reversed(rows) if row.trial}.values():
        plan = SavedPlan.of(job, trial)
        strategy, window = {"layout": toy.LAYOUT, **plan.arguments()}, plan.accumulate_grad_batches
        done = compare(toy.Toy, samples, toy.collate, strategy, plan.batch_size, accumulate_grad_batches=window)
        assert done.trainer.strategy._engine.choice == trial.choice
        trained.add(plan.schedule)
    compare(toy.Toy, samples, toy.collate, {"layout": toy.LAYOUT, "llm": "auto"})
    return trained


@pytest.mark.slow
def test_each_schedules_best_plan_matches_one_process(ranks):
    assert ranks(4).run(train_as_planned)[0] == set(PRESETS)


def profiles():
    samples = families.mixed_samples("llava", 16)
    module = families.Wrapper(families.model("llava"))
    job = job_of(module, None, families.collate(samples))
    return job, measure(job, module, loader(samples, families.collate, 2), None), measure_stand_ins(job)


def test_a_profile_is_measured_on_the_model_or_on_stand_ins(ranks):
    ((job, *measured),) = ranks(1).run(profiles)
    assert len({size.items.get("vision", 0) for size in job.mix.samples}) > 1
    for profile in measured:
        assert profile.step_seconds > 0 and profile.update_seconds > 0
        for name, rates in profile.modules.items():
            assert rates != job.profile.modules[name] and 2 < rates.kept_bytes < 12  # about one float32 a value
