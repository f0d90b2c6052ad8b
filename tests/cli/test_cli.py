import csv
import json
import logging
import os
import pickle
import re
import sys
import warnings
from importlib import metadata
from pathlib import Path

import pytest
import torch
from commands import OPTIMUS, python_path, run
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate
from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy

import optimus_lightning
from optimus_launcher import COMMANDS
from optimus_lightning.cli import CONF_DIR
from optimus_lightning.cli.console import StepBar, without_banners
from optimus_lightning.cli.train import _accelerator, build_trainer

pytestmark = pytest.mark.timeout(150)

RECIPE = Path(__file__).parents[2] / "recipes" / "digits.py"


def options(*groups):
    paths = [(group, path) for group in groups for path in sorted(Path(CONF_DIR, group).glob("*.yaml"))]
    return [(group, path.stem) for group, path in paths if "For `optimus plan`" not in path.read_text()]


@pytest.fixture
def config(tmp_path):
    def build(*overrides):
        with initialize_config_dir(CONF_DIR, version_base="1.3"):
            return compose("train", [f"trainer.default_root_dir='{tmp_path}'", *overrides])

    return build


@pytest.mark.parametrize(
    ("group", "option"),
    # test_finetuning.py has the experiments that need GPUs.
    [each for each in options("strategy", "trainer", "callbacks", "logger", "experiment") if "qwen" not in each[1]],
)
def test_every_trainer_config_builds(config, monkeypatch, group, option):
    if option == "kubeflow":
        monkeypatch.setenv("WORLD_SIZE", "2")
        monkeypatch.setenv("RANK", "0")
    cfg = config(f"{group}={option}", "trainer.devices=2" if option == "finetune" else "seed=0")
    trainer = build_trainer(cfg)
    assert (trainer.world_size, trainer.max_steps) == (2, cfg.trainer.max_steps)
    assert cfg.strategy._target_.endswith(type(trainer.strategy).__name__)
    assert isinstance(trainer.logger, CSVLogger) == (cfg.logger != {})
    built = {type(callback).__name__ for callback in trainer.callbacks}
    assert {callback._target_.rpartition(".")[2] for callback in cfg.callbacks.values()} <= built


# test_check.py runs two_encoders, on tiny models in place of its three downloads. test_finetuning.py runs finetune.
@pytest.mark.parametrize("model", [name for _, name in options("model") if name not in ("two_encoders", "finetune")])
def test_every_model_learns_from_its_data(config, model):
    cfg = config(f"model={model}")
    module, data = instantiate(cfg.model), instantiate(cfg.data)
    loss = module.model(**data.collate([data.val_set[0]])).loss
    loss.backward()

    groups = module.parameter_groups()
    optimised = [parameter for group in groups for parameter in group["params"]]
    assert module.model.training
    assert loss.isfinite()
    assert set(optimised) == {parameter for parameter in module.parameters() if parameter.requires_grad}
    assert all(any(p.grad is not None and p.grad.any() for p in group["params"]) for group in groups)


def test_every_data_config_belongs_to_a_model(config):
    choices = ["experiment=finetune" if model == "finetune" else f"model={model}" for _, model in options("model")]
    used = {config(choice).data._target_ for choice in choices}
    assert {config(f"data={data}").data._target_ for _, data in options("data")} == used


def test_the_default_is_optimus_with_its_callbacks(config):
    trainer = build_trainer(config())
    assert isinstance(trainer.strategy, optimus_lightning.OptimusStrategy)
    assert {optimus_lightning.BubbleRatio, optimus_lightning.MFU} <= {type(callback) for callback in trainer.callbacks}


@pytest.mark.parametrize("experiment", [[], ["experiment=smolvlm_digits"]])
def test_ddp_needs_no_other_override(config, experiment):
    cfg = config(*experiment, "strategy=ddp")
    assert cfg.callbacks == {}
    assert set(cfg.strategy) == {"_target_", "find_unused_parameters"}
    assert isinstance(build_trainer(cfg).strategy, DDPStrategy)


def test_the_smolvlm_experiment_fills_bubbles_and_writes_no_checkpoint(config):
    cfg = config("experiment=smolvlm_digits")
    assert (cfg.strategy.llm.pp, cfg.strategy.schedule) == (2, "optimus")
    assert (cfg.model._target_, cfg.data._target_) == tuple(
        f"optimus_lightning.zoo.{name}" for name in ("SmolVLM", "SmolVLMDigits")
    )
    assert build_trainer(cfg).checkpoint_callback is None


@pytest.mark.parametrize(
    ("overrides", "pp"),
    [
        ("seed=0", 2),
        ("trainer.devices=8 strategy.llm.tp=2", 2),
        ("trainer.devices=1 trainer.num_nodes=2", 2),
        ("strategy.llm.pp=null", None),
        ("trainer.devices=1", None),
        ("trainer.devices=auto", None),
        ("strategy.llm.tp=2", None),
        ("strategy.llm.dp=2", None),
        ("experiment=finetune", None),
    ],
)
def test_the_default_recipe_asks_for_a_pipeline_and_fine_tuning_does_not(config, overrides, pp):
    assert instantiate(config(*overrides.split()).strategy.llm).pp == pp


def test_a_plan_is_a_plain_override(config):
    plan = instantiate(config("strategy.llm.pp=2", "strategy.llm.layers=[1,3]").strategy.llm, _convert_="all")
    assert plan == optimus_lightning.Plan(pp=2, layers=(1, 3))


@pytest.mark.parametrize(
    ("gpus", "override", "expected"),
    [
        (0, "trainer.devices=2", "cpu"),
        (1, "trainer.devices=2", "cpu"),
        (2, "trainer.devices=2", "cuda"),
        (0, "trainer.devices=auto", "cpu"),
        (1, "trainer.devices=auto", "cuda"),
        (2, "trainer.accelerator=cpu", "cpu"),
    ],
)
def test_gpus_are_used_when_there_are_enough(config, monkeypatch, gpus, override, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert _accelerator(config(override).trainer) == expected


def test_help_names_the_commands(optimus):
    status, output = optimus("--help")
    assert status == 0
    assert re.search(r"^ +train .*^ +bench ", output, re.MULTILINE | re.DOTALL)


_LAUNCH = """
import sys, optimus_launcher
try:
    optimus_launcher.main()
finally:
    assert not {"torch", "lightning", "hydra", "optimus_lightning"} & set(sys.modules)
"""


@pytest.mark.parametrize("arguments", ["--help", "train seed=1 -h", *(f"{command} --help" for command in COMMANDS)])
def test_help_has_an_example_and_imports_nothing_heavy(tmp_path, arguments):
    output = run(sys.executable, "-c", _LAUNCH, *arguments.split(), cwd=tmp_path, cold=True)
    command = arguments.split()[0].replace("--help", "train")
    assert re.search(rf"^  optimus {command} +\S+=", output, re.MULTILINE)
    assert arguments == "--help" or "--cfg job" in output


def test_the_version_imports_nothing_heavy(tmp_path):
    output = run(sys.executable, "-c", _LAUNCH, "--version", cwd=tmp_path, cold=True)
    assert output == f"optimus-lightning {metadata.version('optimus-lightning')}\n"


def test_the_full_listing_is_reached_as_the_help_says(tmp_path):
    output = run(OPTIMUS, "train", "model.name=some/model", "--cfg", "job", cwd=tmp_path)
    assert "lora_rank: 16" in output and "name: some/model" in output


def test_a_run_prints_the_plan_one_bar_and_one_summary(tmp_path):
    output = run(OPTIMUS, "train", "trainer.max_steps=6", "trainer.accelerator=cpu", cwd=tmp_path)
    lines = ("Optimus runs", r"Training .* 6/6 .*train/loss", "Bubble ratio", "MFU", "Step time")
    lines += ("Held-out accuracy:", "Held-out loss:", "Output")
    assert re.fullmatch("".join(f"{line} .*\n" for line in lines), output), output


def test_the_bar_counts_steps_across_epochs_and_validations(capsys):
    class Module(BoringModel):
        def training_step(self, batch, batch_idx):
            self.log("[loss]", 0.5, prog_bar=True)
            return super().training_step(batch, batch_idx)

    bar = pickle.loads(pickle.dumps(StepBar()))  # as under a strategy that spawns its ranks
    options = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False, "accelerator": "cpu"}
    Trainer(callbacks=[bar], max_epochs=2, limit_train_batches=4, accumulate_grad_batches=2, **options).fit(Module())
    assert re.fullmatch(r"Training .* 4/4 .* \[loss\] 0.500\n", capsys.readouterr().out)


def test_only_the_banners_are_hidden(monkeypatch):
    logger, shown = logging.getLogger("lightning.pytorch.utilities.rank_zero"), []
    monkeypatch.setattr(logger, "callHandlers", lambda record: shown.append(record.getMessage()))
    with pytest.warns(UserWarning) as caught, without_banners():
        logger.info("TPU available: False")
        logger.info("Restoring states")
        warnings.warn("'set_vital' is deprecated", stacklevel=1)
        warnings.warn("Skipped a row", stacklevel=1)
    logger.info("GPU available: False")
    assert shown == ["Restoring states", "GPU available: False"]
    assert [str(warning.message) for warning in caught] == ["Skipped a row"]


def test_train_help_names_every_option(optimus):
    status, output = optimus("train", "--help")
    assert status == 0
    for group, option in options("model", "data", "strategy", "trainer", "callbacks", "logger", "experiment"):
        assert re.search(rf"^ +{group}: .*\b{option}\b", output, re.MULTILINE), (group, option)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "usage: optimus COMMAND"),
        ("trian", "invalid choice: 'trian'"),
        ("train ckpt_path=3", "ckpt_path must be a path"),
        ("train strategy.llm.pp=3", "Plan(pp=3) does not fit 2 devices"),
        ("train trainer.num_nodes=2", "num_nodes=2 needs MASTER_ADDR, MASTER_PORT and NODE_RANK"),
        ("train model=llava", "tiny_llava"),
        ("train callbacks=mfu", "Could not find 'callbacks/mfu'"),
        ("train ~model._target_", "needs a model with a _target_"),
        ("train trainer.max_step=3", "Could not override 'trainer.max_step'"),
        ("train +max_steps=3", "has no key 'max_steps'"),
        ("train +trainer.strategy=ddp", "Set strategy=... instead"),
        ("train model.name=some/model", "needs a path and a processor: data.path=FILE"),
        ("train model.name=some/model data.path=gone.jsonl", "gone.jsonl"),
        ("train data.path=a.jsonl model.tune=full export=peft", "export=peft needs adapters"),
        ("train export=onnx", "export must be huggingface, peft or null"),
        ("train save_every=0", "save_every must be a number of steps"),
        ("train val_every=0.5", "val_every must be a number of steps"),
        ("train keep_best=true trainer.enable_checkpointing=false", "needs trainer.enable_checkpointing"),
        ("train export_dtype=bfloat16", "needs an export"),
        ("train resume=gone", "resume=gone is not a run's output folder"),
        ("preprocess", "needs the model.name=NAME and data.path=FILE"),
        ("train seed=-1", "seed must be an integer"),
        ("train strategy.schedule=fastest", "fastest"),
        ("train strategy=ddp +trainer.epochs=3", "unexpected keyword argument 'epochs'"),
        ("train strategy=ddp data.batch_size=0", "batch_size must be a positive integer"),
        ("train strategy=ddp model.lr=fast", "lr must be a positive number"),
    ],
)
def test_bad_input_gets_a_short_message(optimus, arguments, message):
    status, output = optimus(*arguments.split())
    assert status != 0
    assert message in re.sub(r"Error executing job with overrides.*", "", output)
    assert "Traceback" not in output
    assert len(output.splitlines()) < 20


_PROBE = """
import json, pathlib, torch
from lightning.pytorch import Callback

class Probe(Callback):
    def on_train_end(self, trainer, module):
        report = {"threads": torch.get_num_threads(), "steps": trainer.global_step}
        pathlib.Path(trainer.default_root_dir, f"rank{trainer.global_rank}.json").write_text(json.dumps(report))
"""


@pytest.mark.parametrize("strategy", ["optimus", pytest.param("ddp", marks=pytest.mark.slow)])
def test_train_runs_two_ranks_from_another_folder(tmp_path, strategy):
    (tmp_path / "probe.py").write_text(_PROBE)
    (tmp_path / "mine" / "experiment").mkdir(parents=True)
    (tmp_path / "mine" / "experiment" / "short.yaml").write_text(
        "# @package _global_\ntrainer: {max_steps: 30}\ncallbacks: {probe: {_target_: probe.Probe}}\n"
    )
    output = run(
        *(OPTIMUS, "train", f"strategy={strategy}", "experiment=short", "trainer.accelerator=cpu"),
        *("--config-dir", "mine"),  # Last, where Lightning appends the overrides of the other ranks.
        cwd=tmp_path,
        env={"PYTHONPATH": python_path(tmp_path)},
    )

    (folder,) = tmp_path.glob("outputs/*/*")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for rank in range(2):
        assert json.loads((folder / f"rank{rank}.json").read_text()) == {"threads": max(1, cores // 2), "steps": 30}

    with (folder / "logs" / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    before, after = (float(row["val/accuracy"]) for row in rows if row["val/accuracy"])
    losses = [float(row["train/loss"]) for row in rows if row["train/loss"]]
    assert output.count(f"Held-out accuracy: {before:.1%} before, {after:.1%} after") == 1
    assert losses[-1] < losses[0]
    assert ({"optimus/bubble_ratio", "optimus/mfu"} <= set(rows[0])) == (strategy == "optimus")


def test_last_resumes_the_run_in_the_same_folder(tmp_path):
    common = ("hydra.run.dir=run", "trainer.devices=1", "trainer.accelerator=cpu", "trainer.log_every_n_steps=1")
    first = run(OPTIMUS, "train", *common, "trainer.max_steps=2", "ckpt_path=last", cwd=tmp_path)
    second = run(OPTIMUS, "train", *common, "trainer.max_steps=4", "ckpt_path=last", cwd=tmp_path)

    assert re.search(r"before, (\S+) after", first)[1] == re.search(r"(\S+) before,", second)[1]
    for name, steps in {"metrics-1.csv": ["0", "1"], "metrics.csv": ["2", "3"]}.items():
        with (tmp_path / "run" / "logs" / name).open() as file:
            assert [row["step"] for row in csv.DictReader(file) if row["train/loss"]] == steps
    assert [path.name for path in (tmp_path / "run" / "logs" / "checkpoints").iterdir()] == ["last.ckpt"]


def test_an_impossible_plan_ends_every_rank_with_a_short_message(tmp_path):
    arguments = ("train", "strategy.llm.layers=[1,1]", "trainer.accelerator=cpu")
    output = run(OPTIMUS, *arguments, cwd=tmp_path, env={"HYDRA_FULL_ERROR": "0"}, status=1)
    assert re.search(r"optimus train: .*layers=.*\b4\b", output)
    assert "Traceback" not in output


@pytest.mark.parametrize(
    "strategy", ["optimus", pytest.param("ddp_find_unused_parameters_true", marks=pytest.mark.slow)]
)
def test_the_plain_script_runs_under_both_strategies(tmp_path, strategy):
    output = run(sys.executable, RECIPE, "--strategy", strategy, "--steps", 3, cwd=tmp_path)
    assert len(re.findall(r"Held-out accuracy: \d+\.\d%", output)) == 1
