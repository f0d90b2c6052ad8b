"""A cut model is whole wherever the user's hooks and program use it, and is never misread."""

import copy
import os
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import callbacks
from lightning.pytorch.utilities import grad_norm
from support import families
from support.habits import BARE, SPLIT, STAGES, Module, as_under_ddp, assert_alike, batches, fit
from support.training import make_trainer
from torch import nn

from optimus_lightning.distributed import lending
from optimus_lightning.distributed.host import OnHost
from optimus_lightning.errors import OptimusError


def total(state):
    return sum(value.double().abs().sum() for value in state.values())


def generated(model):
    prompt = families.collate([families.sample("llava", 7, 1, 6)])
    return model.generate(**{k: v for k, v in prompt.items() if k != "labels"}, max_new_tokens=2).tolist()


class LooksOnRankZero(Module):
    """The others wait for it in a barrier, or go on."""

    validates = True

    def validation_step(self, batch, batch_idx):
        self.seen.append(self.model(**batch).loss)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.global_rank == 0 and batch_idx == 1:
            self.seen.append(total({name: value.cpu().clone() for name, value in self.state_dict().items()}))

    def on_validation_epoch_end(self):
        self.seen += [total(self.state_dict())] if self.global_rank == 0 else []

    def on_train_epoch_end(self):
        if self.global_rank == 0:
            self.model.save_pretrained("epoch")
            self.seen += [total(type(self.model).from_pretrained("epoch").state_dict()), generated(self.model)]
        dist.barrier()

    def on_fit_end(self):
        self.seen.append(total(copy.deepcopy(self.model).state_dict()))

    def afterwards(self, trainer):
        self.seen.append(generated(self.model))
        if self.global_rank == 0:
            alone = pl.Trainer(devices=1, accelerator="cpu", logger=False, enable_progress_bar=False)
            with mock.patch("torch.distributed.is_initialized", lambda: False):
                alone.validate(self, self.held_out, verbose=False)
            self.trainer = trainer

    def build(self):
        self.held_out = batches(1, start=60)


class EditsWeights(Module):
    """It loads others, decays them through references from before the cut, and keeps an average."""

    def build(self):
        self.decayed = list(self.model.parameters())

    def on_fit_start(self):
        self.load_state_dict({name: 0.9 * value for name, value in Module().state_dict().items()})
        self.mean = {name: parameter.data.clone() for name, parameter in self.named_parameters()}

    def on_train_start(self):
        self.live = self.state_dict()

    def on_before_zero_grad(self, optimizer):
        self.seen.append(total(dict(self.named_parameters())).detach())

    def on_train_batch_start(self, batch, batch_idx):
        for parameter in self.decayed if batch_idx == 1 else ():
            parameter.data.mul_(0.95)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        for name, mean in self.mean.items():
            mean.lerp_(self.live[name], 0.5)

    def on_train_end(self):
        self.seen += [total(self.mean), total(self.live)]
        for name, parameter in self.named_parameters():
            parameter.data.copy_(self.mean[name])


class UsesNorms(Module):
    def on_after_backward(self):
        self.seen.append(grad_norm(self, 2))

    def on_before_optimizer_step(self, optimizer):
        self.seen.append(nn.utils.clip_grad_norm_(self.parameters(), 0.5))
        self.seen.append(sum(p.grad.detach().norm(2) ** 2 for p in self.parameters() if p.grad is not None))

    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        self.seen.append(nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.4))
        self.clip_gradients(optimizer, 0.3, "norm")
        self.seen.append(grad_norm(self, 2)["grad_2.0_norm_total"])

    def afterwards(self, trainer):
        lender = getattr(getattr(trainer.strategy, "_started", None), "_lender", None)
        assert lender is None or lender.loans == 0, "norms must not need the gradients themselves"


class UsesGradients(Module):
    """Rank 0 reads them while the other is already clipping."""

    def on_before_optimizer_step(self, optimizer):
        if self.global_rank == 0:
            self.seen.append(torch.cat([p.grad.flatten() for p in self.parameters() if p.grad is not None]).std())
        self.seen.append(nn.utils.clip_grad_norm_(self.parameters(), 0.5))
        nn.utils.clip_grad_value_(self.parameters(), 0.002)
        self.model.model.language_model.layers[0].mlp.up_proj.weight.grad = None

    def on_train_epoch_end(self):
        self.seen.append(grad_norm(self, 1)["grad_1.0_norm_total"])


class Averages(Module):
    validates = True

    def validation_step(self, batch, batch_idx):
        self.seen.append(self.model(**batch).loss)

    def configure_callbacks(self):
        return [callbacks.EMAWeightAveraging(decay=0.5)]


class AveragesByEpoch(Module):
    count, flags = 1, {"max_epochs": 3}

    def configure_callbacks(self):
        return [callbacks.StochasticWeightAveraging(0.02, swa_epoch_start=1, annealing_epochs=1)]


class CountsBackwards(Module):
    count, flags = 6, {"accumulate_grad_batches": 2}

    def on_before_backward(self, loss):
        self.seen.append(loss.detach())


@pytest.mark.parametrize(
    ("case", "strategy"),
    [
        *(
            (case, plan)
            for case in (LooksOnRankZero, EditsWeights, UsesNorms, UsesGradients)
            for plan in (STAGES, SPLIT)
        ),
        *((case, STAGES) for case in (Averages, AveragesByEpoch, CountsBackwards)),
        (Averages, SPLIT),
        (EditsWeights, BARE),
    ],
    ids=lambda value: getattr(value, "__name__", None) or str(value.get("llm")),
)
def test_hooks_see_what_they_see_under_ddp(ranks, case, strategy):
    ranks(2).run(as_under_ddp, case=case, strategy=strategy)


def test_two_replicas_of_a_pipeline(ranks):
    for case in (EditsWeights, UsesNorms):
        ranks(4).run(as_under_ddp, case=case, strategy=STAGES)


class NeverLooks(Module):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("loss", outputs["loss"], sync_dist=True)

    def on_train_epoch_end(self):
        self.seen.append(sum(parameter.numel() for parameter in self.parameters() if parameter.requires_grad))


class EditsOnRankZero(Module):
    def on_train_start(self):
        for parameter in self.parameters() if self.global_rank == 0 else ():
            if parameter is self.model.model.language_model.layers[-1].mlp.up_proj.weight:
                parameter.data.fill_(0.25)

    def on_train_batch_start(self, batch, batch_idx):
        self.seen.append(float(self.model.model.language_model.layers[-1].mlp.up_proj.weight.data.mean()))


def loans():
    return fit(NeverLooks, STAGES).trainer.strategy._run._lender.loans, round(fit(EditsOnRankZero, STAGES).seen[1], 2)


def test_only_a_look_costs_a_transfer_and_an_edit_on_one_rank_reaches_the_owner(ranks):
    assert ranks(2).run(loans) == [(0, 0.25)] * 2


class OwnAverage(pl.Callback):
    """It keeps to the weights of its stage."""

    def __init__(self):
        self.means = []

    def on_train_batch_end(self, trainer, module, *_):
        own = [parameter.detach() for parameter in module.parameters() if not parameter.is_meta]
        self.means = [mean.lerp(now, 0.5) for mean, now in zip(self.means or own, own, strict=True)]

    def state_dict(self):
        return {"means": self.means}

    def load_state_dict(self, state):
        self.means = state["means"]


def resume_averages(folder, sharded):
    strategy = STAGES | {"sharded_checkpoints": sharded}
    saver = callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    unbroken = fit(Averages, strategy, max_epochs=2, callbacks=[saver], enable_checkpointing=True)
    resumed = fit(Averages, strategy, folder / "epoch=0.ckpt", max_epochs=2)
    unbroken.seen, resumed.seen = unbroken.seen[-1], resumed.seen[-1]
    assert_alike(resumed, unbroken)

    saver, ours, theirs = callbacks.ModelCheckpoint(folder, "own{epoch}", save_top_k=-1), OwnAverage(), OwnAverage()
    module = fit(Module, strategy, max_epochs=2, callbacks=[ours, saver], enable_checkpointing=True)
    assert module.trainer.strategy._run._lender.loans == 0
    fit(Module, strategy, folder / "ownepoch=0.ckpt", max_epochs=2, callbacks=[theirs])
    torch.testing.assert_close(theirs.means, ours.means)
    with pytest.raises(OptimusError, match=r"kept its state by stage.*Resume with llm=Plan\(pp=2"):
        fit(Module, BARE, folder / "ownepoch=0.ckpt", max_epochs=2, callbacks=[OwnAverage()])


@pytest.mark.parametrize("sharded", [None, True])
def test_averages_survive_a_resume(ranks, tmp_path, sharded):
    ranks(2).run(resume_averages, folder=tmp_path, sharded=sharded)


def without_room(strategy):
    folder, other = f"good{dist.get_rank()}", families.model("llava")
    other.config.note = "another model's"
    other.save_pretrained(folder, max_shard_size="20KB", is_main_process=True)
    before = {name: os.stat(f"{folder}/{name}").st_mtime_ns for name in os.listdir(folder)}
    with mock.patch.object(lending, "spare_bytes", lambda device: 0):
        module = fit(Module, strategy)
    layers = module.model.model.language_model.layers
    weight = layers[0 if dist.get_rank() else -1].mlp.up_proj.weight
    for use in (
        lambda: module.model.save_pretrained(folder),
        module.state_dict,
        lambda: generated(module.model),
        lambda: weight.data.mul_(0.5),
        lambda: torch.zeros(1).add_(weight.sum()),
        lambda: copy.deepcopy(weight),
        weight.clone,
    ):
        with pytest.raises(OptimusError, match=r"is not whole on this rank.*optimus export"):
            use()
    assert before == {name: os.stat(f"{folder}/{name}").st_mtime_ns for name in os.listdir(folder)}
    # Nothing is lost: the ranks can still put it together.
    state, reference = module.trainer.strategy.full_state_dict(), fit(Module, "ddp_find_unused_parameters_true")
    torch.testing.assert_close(state, {} if dist.get_rank() else dict(reference.state_dict()), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("strategy", [STAGES, SPLIT], ids=["pp", "tp"])
def test_a_model_too_large_for_the_host_raises_before_a_file_is_touched(ranks, strategy):
    ranks(2).run(without_room, strategy=strategy)


def with_room_for_one(strategy, path):
    class Saves(Module):
        def on_train_epoch_end(self):
            self.seen += [total(self.state_dict())] if self.global_rank == 0 else []

    def room(self, device):
        return None if dist.get_rank() else device

    with mock.patch.object(lending.Lender, "_find_device", room):
        module = fit(Saves, strategy)
    reference = fit(Saves, "ddp_find_unused_parameters_true")
    module.trainer.save_checkpoint(path)
    if dist.get_rank() == 0:
        assert_alike(module, reference)
    else:
        with pytest.raises(OptimusError, match="optimus export"):
            module.state_dict()
    loaded = Saves.load_from_checkpoint(path)
    loaded.seen = reference.seen
    assert_alike(loaded, reference)
    make_trainer(strategy).fit(module, batches(1))


@pytest.mark.parametrize("strategy", [STAGES, SPLIT], ids=["pp", "tp"])
def test_rank_zero_alone_gets_the_model_if_the_host_has_room_for_one(ranks, tmp_path, strategy):
    ranks(2).run(with_room_for_one, strategy=strategy, path=tmp_path / "after.ckpt")


def test_a_weight_on_the_host_acts_as_one_on_the_device(tmp_path):
    """The meta device stands for the accelerator."""
    weight = nn.Parameter(torch.ones(2, 3))
    weight.__class__ = OnHost
    assert nn.functional.linear(torch.ones(5, 3, device="meta"), weight).is_meta
    snapshot, live = weight.detach().cpu(), weight.detach()
    weight.data.mul_(2)
    assert (float(snapshot.sum()), float(live.sum())) == (6, 12)
    torch.save({"weight": live}, tmp_path / "saved.pt")
    assert torch.equal(torch.load(tmp_path / "saved.pt", weights_only=True)["weight"], torch.full((2, 3), 2.0))
