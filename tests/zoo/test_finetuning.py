"""FineTune and ChatDataModule through a real Trainer, and through `optimus train`."""

import csv
import json
import os
import re
import shlex
import signal
import time
import warnings
from contextlib import contextmanager
from multiprocessing import current_process
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from commands import OPTIMUS, run, started
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.exceptions import SIGTERMException
from support import chats
from support.training import Observer, assert_close, make_trainer

from optimus_lightning import Plan, export_checkpoint
from optimus_lightning.cli import CONF_DIR
from optimus_lightning.cli.arguments import rewritten
from optimus_lightning.cli.stopping import SaveOnSignal
from optimus_lightning.data.batches import Order
from optimus_lightning.data.processors import load_processor
from optimus_lightning.data.survey import decoded
from optimus_lightning.errors import OptimusError
from optimus_lightning.runtime.scheduler import Scheduler
from optimus_lightning.strategy.lookahead import Lookahead
from optimus_lightning.zoo import FineTune
from optimus_lightning.zoo.parts import part_named

pytestmark = pytest.mark.timeout(150)

PP2, DDP = {"llm": Plan(pp=2)}, "ddp_find_unused_parameters_true"


class Seen(pl.Callback):
    def __init__(self):
        self.numbers = []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.numbers.append(chats.numbers(batch, trainer.datamodule.processor))


class WithSGD(FineTune):
    def configure_model(self):
        torch.manual_seed(0)
        super().configure_model()

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.model.parameters() if p.requires_grad], 0.05)


def compare_gradients(home):
    """The last step has one sample, so one rank has none. One process gets each step's samples as one padded batch."""
    for family, tune, packing, strategy in [
        ("idefics3", "full", False, PP2 | {"weights": str(home / "idefics3"), "evaluation": "pipelined"}),
        ("idefics3", "lora", True, PP2),
        ("qwen2_5_vl", "full", True, PP2 | {"microbatch_size": 1}),
        ("llava", "projector", False, {"llm": Plan(pp=1)}),
        ("qwen2_audio", "full", True, PP2 | {"batch_scope": "replica"}),
        ("smolvlm", "full", False, PP2),
        ("qwen2_5_vl", "full", False, PP2),
    ]:
        rows, held = chats.mixed_rows(family, 13), chats.mixed_rows(family, 3, 50)
        if family in ("smolvlm", "qwen2_5_vl") and not packing:
            rows[::3] = [
                row | {"videos": ["0.mp4" if at % 2 else ["0.png", "1.png"]]} for at, row in enumerate(rows[::3])
            ]
        limit = {"idefics3": 300, "smolvlm": 600}.get(family, 150)
        options = {"val_path": held, "val_size": None, "max_length": limit}
        data = chats.data(
            home, family, rows, batch_size=6 if "batch_scope" in strategy else 3, packing=packing, **options
        )
        logger = mock.MagicMock(CSVLogger, save_dir=".", log_dir=".")
        settings = {"accumulate_grad_batches": 2, "num_sanity_val_steps": 0, "logger": [logger], "log_every_n_steps": 1}
        trainer = make_trainer(strategy, callbacks=[observer := Observer()], **settings)
        trainer.fit(WithSGD(home / family, tune=tune), datamodule=data)
        assert +data.counts == {"samples": 13}
        rows_logged = (call.kwargs["metrics"] for call in logger.log_metrics.call_args_list)
        logged = [row["train/loss"] for row in rows_logged if "train/loss" in row]

        whole, single = chats.data(home, family, rows, batch_size=12, **options), WithSGD(home / family, tune=tune)
        single.configure_model()
        optimizer = single.configure_optimizers()
        for step, gradients in enumerate(observer.gradients):
            optimizer.zero_grad()
            loss = single.model(**whole._train[Order(0, step, 0, 1, 1)].batch).loss
            assert logged[step] == pytest.approx(loss.item(), rel=2e-4), f"{family}, step {step}"
            if loss.requires_grad:
                loss.backward()
            for name, gradient in gradients.items():
                expected = single.get_parameter(name).grad
                assert (gradient is None) == (expected is None), name
                if gradient is not None:
                    assert_close(gradient, expected, 2e-4, f"{family}, step {step}, {name}")
            optimizer.step()
        assert step == 1
        expected = single.model(**whole._val[Order(0, 0, 0, 1, 1)].batch).loss.detach()
        assert_close(trainer.callback_metrics["val/loss"], expected, 2e-4, f"{family}, val/loss")


def test_gradients_match_one_process_with_and_without_packing(ranks):
    ranks(2).run(compare_gradients, home=chats.folder())


@contextmanager
def workers_allowed():
    with mock.patch.dict(current_process()._config, daemon=False):
        yield


class Interrupt(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if (trainer.current_epoch, batch_idx, trainer.global_rank) == (1, 0, 1):
            signal.raise_signal(signal.SIGINT)


def interrupt_and_resume(home, folder, strategy):
    def fit(*callbacks, workers=0, batch_size=2, accumulate=2, **options):
        data = chats.data(home, "idefics3", chats.mixed_rows("idefics3", 15), batch_size=batch_size, workers=workers)
        saving = [SaveOnSignal(at_end=False), ModelCheckpoint(folder, save_top_k=0)]
        trainer = make_trainer(
            strategy,
            callbacks=[*saving, *callbacks],
            max_epochs=2,
            accumulate_grad_batches=accumulate,
            enable_checkpointing=True,
        )
        torch.manual_seed(0)
        trainer.fit(module := FineTune(home / "idefics3", lr=0.01, lora_rank=2), datamodule=data, **options)
        return module, trainer

    unbroken, _ = fit(whole := Seen())
    with workers_allowed():
        with pytest.raises(SIGTERMException):
            fit(before := Seen(), Interrupt(), workers=1)
        resumed, trainer = fit(after := Seen(), workers=2, ckpt_path="last")
    assert len(before.numbers) == 6 and before.numbers + after.numbers == whole.numbers
    for (name, ours), theirs in zip(resumed.named_parameters(), unbroken.parameters(), strict=True):
        if not ours.is_meta:
            assert_close(ours, theirs, 1e-4, name)

    fit(wider := Seen(), batch_size=4, accumulate=1, ckpt_path="last")
    assert [sorted(each) for each in wider.numbers] == [sorted(whole.numbers[6] + whole.numbers[7])]
    trainer.save_checkpoint(folder / "end.ckpt")
    state = resumed.state_dict() if strategy == DDP else trainer.strategy.full_state_dict()
    with pytest.raises(OptimusError, match="was trained with tune=lora, not full"):
        data = chats.data(home, "idefics3", chats.mixed_rows("idefics3", 4))
        make_trainer(strategy).fit(
            FineTune(home / "idefics3", tune="full"), datamodule=data, ckpt_path=folder / "end.ckpt"
        )
    return whole.numbers, {name: value.numpy() for name, value in state.items()}


@pytest.mark.parametrize("strategy", [PP2, DDP], ids=["optimus", "ddp"])
def test_an_interrupted_run_resumes_exactly_and_exports(ranks, tmp_path, strategy):
    home = chats.folder()
    (first, state), (second, _) = ranks(2).run(interrupt_and_resume, home=home, folder=tmp_path, strategy=strategy)
    for batches in (slice(4), slice(4, 8)):
        assert sorted(number for batch in first[batches] + second[batches] for number in batch) == list(range(15))

    trained = FineTune(home / "idefics3", lora_rank=2)
    trained.configure_model()
    trained.load_state_dict({name: torch.from_numpy(value) for name, value in state.items()})
    load = transformers.AutoModelForImageTextToText.from_pretrained
    merged = export_checkpoint(tmp_path / "end.ckpt", tmp_path / "model")
    adapter = export_checkpoint(tmp_path / "end.ckpt", tmp_path / "adapter", format="peft")
    (batch,) = chats.data(home, "", chats.mixed_rows("idefics3", 4), processor=merged).train_dataloader()
    expected = trained.model(**batch).logits
    assert not torch.allclose(load(home / "idefics3")(**batch).logits, expected, atol=0.01)
    for model in (load(merged), peft.PeftModel.from_pretrained(load(home / "idefics3"), adapter)):
        assert_close(model(**batch).logits, expected, 1e-4, "logits")


@pytest.mark.parametrize("tune", ["projector", "full"])
def test_a_run_without_adapters_exports_its_weights(tmp_path, tune):
    home, trainer = chats.folder(), pl.Trainer(max_steps=1, accelerator="cpu", barebones=True)
    data = chats.data(home, "llava", [chats.chat("A?", "1.", images=["0.png"])])
    trainer.fit(module := WithSGD(home / "llava", tune=tune), datamodule=data)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    load = transformers.AutoModelForImageTextToText.from_pretrained
    exported, base = load(export_checkpoint(tmp_path / "a.ckpt", tmp_path / "model")), load(home / "llava")
    torch.testing.assert_close(exported.state_dict(), module.model.state_dict(), rtol=0, atol=0)
    assert not all(map(torch.equal, exported.parameters(), base.parameters()))


def test_a_saved_file_of_version_1_exports_and_resumes(tmp_path):
    """A full fine-tune on one device, stopped after two batches of two of ``numbered(8)``."""
    path = Path(__file__).parents[1] / "fixtures" / "export-1.ckpt"
    folder, saved = export_checkpoint(path, tmp_path / "model"), torch.load(path)["state_dict"]
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    torch.testing.assert_close({f"model.{name}": value for name, value in model.state_dict().items()}, saved)

    data = chats.data(tmp_path, "model", numbered(8), batch_size=1)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(max_epochs=1, accelerator="cpu", callbacks=[seen := Seen()], **quiet)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The training data has changed")
        trainer.fit(WithSGD(folder, tune="full"), datamodule=data, ckpt_path=path)
    assert seen.numbers == [[row] for row in data._train._rows(0)[4:].tolist()]


def test_a_loader_that_is_passed_directly_resumes_at_its_next_batch(tmp_path):
    def fit(steps, **options):
        data, seen = chats.data(chats.folder(), "llava", numbered(8), batch_size=2), []
        module = FineTune(chats.folder() / "llava")
        module.on_train_batch_start = lambda batch, index: seen.append(chats.numbers(batch, data.processor))
        trainer = pl.Trainer(max_steps=steps, accelerator="cpu", barebones=True)
        trainer.fit(module, train_dataloaders=data.train_dataloader(), **options)
        trainer.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return seen

    assert fit(2) + fit(4, ckpt_path=tmp_path / "2.ckpt") == fit(4)


def numbered(count, question="A?"):
    return [chats.chat(question, f"{number}.") for number in range(count)]


class Idle(pl.LightningModule):
    """For what only the data decides."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def training_step(self, batch, batch_idx):
        return self.weight.sum()

    def validation_step(self, batch, batch_idx):
        self.log("val", 1.0, batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def resume_under_ddp(home, folder):
    processor = load_processor(home / "llava")

    def fit(steps, resume=None, save=None, rows=None, **options):
        options = {"processor": processor, "batch_size": 2, "val_size": 2, "balance": False} | options
        trainer = make_trainer("ddp", callbacks=[seen := Seen()], max_epochs=None, max_steps=steps)
        data = chats.data(home, "", rows or numbered(18), **options)
        trainer.fit(Idle(), datamodule=data, ckpt_path=resume and folder / resume)
        if save:
            trainer.save_checkpoint(folder / save)
        return [number for batch in seen.numbers for number in batch]

    whole = fit(8)
    assert fit(2, save="a") + fit(4, "a", "b") + fit(5, "b", "c") + fit(8, "c") == whole
    assert fit(2, "a", "d", batch_size=1) == []
    assert fit(4, "d", "e", batch_size=1, bad_rows="skip") + fit(9, "e") == whole[4:]

    for options, message in [
        ({"rows": numbered(18 - dist.get_rank())}, r"rows=\[18\], but this run's has rows=\[17\].*data.bad_rows=skip"),
        ({"seed": 1}, "seed=0, but this run's has seed=1"),
        ({"weights": [2]}, "weights=None"),
        ({"val_size": 3}, "held_out=2.*data.val_size"),
    ]:
        with pytest.raises(OptimusError, match=message):
            fit(8, "a", **options)
    with pytest.warns(match="The training data has changed"):
        assert fit(3, "a", rows=numbered(18, "B?")) == whole[4:6]
    other = chats.data(home, "", numbered(5), processor=processor, val_size=2)
    assert make_trainer("ddp").validate(Idle(), datamodule=other, ckpt_path=folder / "a", verbose=False) == [{"val": 1}]
    with pytest.raises(OptimusError, match="data state has version 2"):
        chats.data(home, "", numbered(5), processor=processor).load_state_dict({"version": 2})


def test_ddp_resumes_at_the_next_sample_and_only_with_the_same_rows(ranks, tmp_path):
    ranks(2).run(resume_under_ddp, home=chats.folder(), folder=tmp_path)


def fail_one_header(home):
    rows = [chats.chat("?" * (3 * number + 1), f"{number}.", images=["0.png"]) for number in range(8)]
    headers = [OptimusError("Stale file handle.") if dist.get_rank() else (16, 16), *[(16, 16)] * 7]
    for strategy, module in ((PP2, FineTune(home / "llava")), ("ddp", Idle())):
        trainer, data = make_trainer(strategy, accumulate_grad_batches=2), chats.data(home, "llava", rows, batch_size=2)
        data.setup("fit")  # which reads headers too
        with (
            mock.patch("optimus_lightning.data.sizes.image_size", side_effect=headers),
            pytest.raises(OptimusError, match=r"dealt a row of this step twice.*balance=false"),
        ):
            trainer.fit(module, datamodule=data)
        assert trainer.global_step == 0


def test_ranks_that_disagree_on_the_deal_all_stop_before_the_step(ranks):
    ranks(2).run(fail_one_header, home=chats.folder())


def meet_bad_rows(home, path):
    for strategy in (PP2, DDP):
        with pytest.raises(OptimusError, match=r"my\.jsonl, row 4: .*gone\.png"):
            make_trainer(strategy).fit(
                FineTune(home / "llava"), datamodule=chats.data(home, "llava", path, batch_size=1)
            )
        # Under DDP, some batches then have no labels, and some no image for the projector.
        data, module = (
            chats.data(home, "llava", path, batch_size=1, bad_rows="skip"),
            FineTune(home / "llava", tune="projector"),
        )
        make_trainer(strategy).fit(module, datamodule=data)
        assert +data.counts == {"samples": 4, "bad": 1}
        assert all(parameter.is_meta or parameter.isfinite().all() for parameter in module.parameters())


def test_one_ranks_bad_row_stops_all_ranks_or_is_counted(ranks, tmp_path):
    rows = chats.mixed_rows("llava", 5)
    rows[3]["images"] = ["gone.png"]
    ranks(2).run(meet_bad_rows, home=chats.folder(), path=chats.write_rows(tmp_path / "my.jsonl", rows))


def save_at_a_bad_row(home, folder):
    """The broken image is in the epoch's last batch, which is the second of a step."""
    rows = numbered(8)
    last = chats.data(home, "llava", rows)._train._rows(0)[-1]
    rows[last]["images"] = [str(picture := folder / f"{dist.get_rank()}.png")]

    def fit(strategy, name, **options):
        saving = ModelCheckpoint(folder / name, save_top_k=0)
        trainer = make_trainer(strategy, callbacks=[saving], accumulate_grad_batches=2, enable_checkpointing=True)
        data = chats.data(home, "llava", rows, batch_size=1, balance=False)
        trainer.fit(module := WithSGD(home / "llava", tune="full"), datamodule=data, **options)
        return {name: parameter for name, parameter in module.named_parameters() if not parameter.is_meta}

    for name, strategy in {"optimus": PP2, "ddp": DDP}.items():
        picture.write_bytes((home / "4.png").read_bytes()[:3000])
        with pytest.raises(OptimusError, match=rf"index {last}: The image .* Step 1 is saved as .*{name}/last\.ckpt"):
            fit(strategy, name)
        picture.write_bytes((home / "4.png").read_bytes())
        torch.testing.assert_close(fit(strategy, name, ckpt_path="last"), fit(strategy, "whole"), atol=1e-5, rtol=1e-4)


def test_a_later_bad_row_saves_first_and_no_sample_is_lost(ranks, tmp_path):
    ranks(2).run(save_at_a_bad_row, home=chats.folder(), folder=tmp_path)


def foresee_sizes(home):
    def summary(sizes):
        return [(batch.owner, [(call.module, round(sum(call.tokens))) for call in batch.calls]) for batch in sizes]

    data = chats.data(home, "llava", chats.mixed_rows("llava", 32), batch_size=2)
    with (
        mock.patch.object(Scheduler, "plan", autospec=True, side_effect=Scheduler.plan) as plan,
        mock.patch.object(Scheduler, "foresee") as foresee,
        mock.patch.object(Lookahead, "peek", side_effect=AssertionError("read ahead")),
    ):
        make_trainer(PP2 | {"schedule": "dip"}, accumulate_grad_batches=2).fit(
            FineTune(home / "llava"), datamodule=data
        )
    planned = [summary(call.args[1]) for call in plan.call_args_list]
    told = [summary(call.args[0]) for call in foresee.call_args_list]
    assert len(planned) == 5, "the first window goes batch by batch"
    assert told == [*planned[2:], []], (planned, told)


def test_the_schedule_search_is_told_the_next_steps_sizes(ranks):
    ranks(2).run(foresee_sizes, home=chats.folder())


def test_one_command_tunes_stops_on_ctrl_c_resumes_and_exports(tmp_path):
    home = chats.folder()
    path = chats.write_rows(tmp_path / "my ${oc.env:HOME}, é.jsonl", chats.mixed_rows("idefics3", 12))
    arguments = [f"model.name={home / 'idefics3'}", f"data.path={Path(path).name}", f"data.media_root={home}"]
    arguments += ["data.workers=1", "trainer.max_steps=1000", "trainer.enable_progress_bar=false", "save_every=2"]
    with started(OPTIMUS, "train", *arguments, cwd=tmp_path) as process:
        while not list(tmp_path.glob("outputs/*/*/logs/checkpoints/last.ckpt")) and process.poll() is None:
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGINT)
        output, _ = process.communicate(timeout=60)
    assert process.returncode == 130, output
    step, command = re.search(r"Stopped after step (\d+)\..*To go on: optimus (.*?)\n", output, re.DOTALL).groups()

    assert "0 of 11 measured rows (0.0%) are too long" in output
    assert re.search(
        r"é\.jsonl, row \d+ has .* in «» are trained:\n  user: .*assistant:« \d+\.<end_of_utterance>»", output
    )
    output = run(OPTIMUS, *shlex.split(command), f"trainer.max_steps={int(step) + 2}", cwd=tmp_path)
    (folder,) = tmp_path.glob("outputs/*/*")
    assert "Held-out loss: " in output and f"Exported to {folder / 'model'}" in output
    assert [path.name for path in (folder / "logs" / "checkpoints").iterdir()] == ["last.ckpt"]
    processor = transformers.AutoProcessor.from_pretrained(folder / "model")
    content = [{"type": "image", "path": str(home / "0.png")}, {"type": "text", "text": "Which?"}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template([{"role": "user", "content": content}], **options)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder / "model")
    assert model.generate(**inputs, min_new_tokens=2, max_new_tokens=2).shape[1] == inputs["input_ids"].shape[1] + 2


def test_resuming_refuses_the_keys_that_a_checkpoint_would_put_back(tmp_path):
    (tmp_path / ".hydra").mkdir()
    (tmp_path / ".hydra" / "overrides.yaml").write_text("[experiment=finetune, model.lr=0.1]")
    for override in ("model.lr=0.5", "+model.warmup=0", "seed=1", "model=tiny_llava", "experiment=other"):
        with pytest.raises(OptimusError, match=f"cannot change {override.strip('+').partition('=')[0]},"):
            rewritten([f"resume={tmp_path}", override])
    free = ["model.lr=0.1", "model.gradient_checkpointing=true", "trainer.max_steps=9", "data.bad_rows=skip"]
    assert rewritten([f"resume={tmp_path}", *free])[-4:] == free


def test_the_best_checkpoint_is_kept_and_exported(tmp_path):
    """The held-out answer contradicts the training rows, so its loss ends higher than it has been."""
    home = chats.folder()
    for name, rows in {"train": [chats.chat("Q", "aaa", id=1)] * 14, "val": [chats.chat("Q", "bbbbbbbbb")]}.items():
        chats.write_rows(tmp_path / name, rows)
    keys = [
        f"model.name={home / 'llava'}",
        "data.path=train",
        "data.val_path=val",
        "data.batch_size=2",
        "data.workers=0",
    ]
    keys += ["model.tune=full", "model.lr=0.03", "model.warmup=0", "model.val_answers=1", "model.answer_tokens=4"]
    keys += ["trainer.accumulate_grad_batches=2", "trainer.max_epochs=2", "val_every=3", "keep_best=true"]
    output = run(OPTIMUS, "train", *keys, "export_dtype=float16", "hydra.run.dir=run", cwd=tmp_path)
    with (tmp_path / "run" / "logs" / "metrics.csv").open() as file:
        _, *losses, _ = [(int(row["step"]), float(row["val/loss"])) for row in csv.DictReader(file) if row["val/loss"]]
    assert [step + 1 for step, _ in losses] == [3, 4, 6, 8]
    lowest = min(loss for _, loss in losses)
    assert lowest < losses[-1][1] - 0.1 and f"The lowest held-out loss was {lowest:.4g}" in output
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["val_loss"] == pytest.approx(lowest)
    assert output.count("not trained on: id.") == 1 and f"Expected:  bbbbbbbbb{chats.END}\n  Generated:  aaa" in output
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "run" / "model")
    (batch,) = chats.data(home, "llava", tmp_path / "val").train_dataloader()
    assert model.dtype == torch.float16 and model.float()(**batch).loss.item() == pytest.approx(lowest, abs=0.02)


def test_paths_reach_the_data_as_they_were_typed():
    names = [
        "a.jsonl",
        "${seed}.csv",
        "a b,c=(d).csv",
        "it's",
        '"x',
        "C:\\new\\",
        "2024",
        "1e3",
        "true",
        "é\\${x}",
        "[a",
    ]
    cases = [(name, name) for name in names]
    cases += [("[a.csv, ${b}.csv,'c,d']", ["a.csv", "${b}.csv", "c,d"]), ("'a b'", "a b")]
    with initialize_config_dir(CONF_DIR, version_base="1.3"):
        for typed, expected in cases:
            arguments = rewritten([f"data.path={typed}", "model.name=${x}"])
            assert rewritten(arguments) == arguments
            built = instantiate(compose("train", arguments).data, _target_="builtins.dict", _convert_="all")
            assert str(built["processor"]) == "${x}"
            assert (list(map(str, built["path"])) if isinstance(expected, list) else str(built["path"])) == expected


def test_only_a_users_own_model_or_data_chooses_the_fine_tuning_recipe():
    for arguments in ([], ["model.lr=1"], ["experiment=mine", "data.path=a.csv"], ["model=mine", "model.name=a/b"]):
        assert rewritten(arguments) == arguments
    assert rewritten(["-m", "data.path=a.csv,b.csv"]) == ["-m", "experiment=finetune", "data.path=a.csv,b.csv"]
    with pytest.raises(OptimusError, match="resume=nowhere is not a run's output folder"):
        rewritten(["resume=nowhere"])


@pytest.mark.parametrize(("size", "devices", "samples"), [("7b", 8, 128), ("72b", 64, 256)])
def test_the_large_experiments_load_by_shard(size, devices, samples):
    with initialize_config_dir(CONF_DIR, version_base="1.3"):
        cfg = compose("train", rewritten([f"experiment=qwen2_5_vl_{size}", "data.path=a.jsonl"]))
    assert cfg.trainer.devices * cfg.trainer.num_nodes == devices
    assert devices * cfg.data.batch_size * cfg.trainer.accumulate_grad_batches == samples
    assert cfg.data.processor == instantiate(cfg.strategy)._settings.weights
    assert cfg.data.processor == f"Qwen/Qwen2.5-VL-{size.upper()}-Instruct"
    assert instantiate(cfg.model).tune == "full"


def answer_and_go_on(home, folder):
    """Under a pipeline whose ranks read their own weights: generate answers, and go on from an adapter."""
    rows, base = chats.mixed_rows("idefics3", 8), home / "idefics3"
    strategy = PP2 | {"weights": str(base), "evaluation": "pipelined"}
    data = chats.data(home, "idefics3", rows, val_path=[chats.chat("Q", "A", image="1.png")], val_size=None)
    trainer = make_trainer(strategy)
    trainer.fit(FineTune(base, parts=["encoder", "projector", "llm"], lr=0.01, warmup=0, lora_rank=2), datamodule=data)
    trainer.save_checkpoint(folder / "a.ckpt")
    if not dist.get_rank():
        export_checkpoint(folder / "a.ckpt", folder / "adapter", format="peft")
        export_checkpoint(folder / "a.ckpt", folder / "model")
    dist.barrier()
    merged = transformers.AutoModelForImageTextToText.from_pretrained(folder / "model")
    ((inputs, _),) = data.val_prompts(1)
    answer = merged.generate(**inputs, max_new_tokens=3, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    for plan in (Plan(pp=2), Plan(pp=1)):
        module = FineTune(base, adapter=folder / "adapter", val_answers=1, answer_tokens=3)
        with mock.patch("optimus_lightning.zoo.finetune.rank_zero_info") as say:
            (metrics,) = make_trainer(strategy | {"llm": plan}).validate(module, datamodule=data, verbose=False)
        assert metrics["val/loss"] == pytest.approx(trainer.callback_metrics["val/loss"].item(), rel=1e-4)
        said = [call.args[0].rpartition("Generated: ")[2] for call in say.call_args_list]
        assert said == ([] if dist.get_rank() else [decoded(answer, data.processor)])
    trained = {name for name, parameter in module.named_parameters() if parameter.requires_grad}
    assert set(map(part_named, trained)) == {"encoder", "projector", "llm"}
    assert all(re.search("lora_|modules_to_save", name) for name in trained)


def test_an_adapter_goes_on_and_answers_are_generated_under_any_plan(ranks, tmp_path):
    ranks(2).run(answer_and_go_on, home=chats.folder(), folder=tmp_path)
    with pytest.raises(OptimusError, match="adapter"):
        FineTune(chats.folder() / "llava", adapter=tmp_path / "adapter").configure_model()


def train_without_held_out_rows(home):
    modes, module = [], FineTune(home / "llava")
    watch = pl.callbacks.LambdaCallback(
        on_train_batch_start=lambda *_: modes.extend(m.training for m in module.modules())
    )
    trainer, data = make_trainer({"llm": Plan(pp=1)}, callbacks=[watch]), chats.data(home, "llava", numbered(2))
    assert trainer.validate(module, datamodule=data, verbose=False) == []
    trainer.fit(module, datamodule=data)
    assert set(modes) == {True}


def test_a_run_without_held_out_rows_trains_in_train_mode(ranks):
    ranks(2).run(train_without_held_out_rows, home=chats.folder())
