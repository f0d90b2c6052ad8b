"""Without a pipeline, nothing that DDP runs is refused. Loss scaling and the other package work under every plan."""

import pytest
import pytorch_lightning
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from support import families, steps
from support.habits import BARE, SPLIT, STAGES, Module, Script, as_under_ddp, assert_alike, batches, fit
from support.training import assert_close, compare_unobserved, make_trainer
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, IterableDataset

from optimus_lightning import MFU, BubbleRatio, OptimusStrategy
from optimus_lightning.errors import OptimusError
from optimus_lightning.strategy.probing import Reach, probe

FITS = "the whole model fits on each device"


class Manual(Module):
    says = "manual optimization"

    def build(self):
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(self.model(**batch).loss)
                self.clip_gradients(optimizer, 0.5)
                optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.05) for part in (self.model.model, self.model.lm_head)]


class OwnBackward(Module):
    says = "overrides backward"

    def backward(self, loss):
        (2 * loss).backward()


class TakesIterator(Module):
    says = "dataloader_iter"

    def training_step(self, dataloader_iter):
        return self.model(**next(dataloader_iter)[0]).loss


class Sparse(Module):
    says = "sparse gradient"

    def build(self):
        self.model.get_input_embeddings().sparse = True

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


class NoParts(Module):
    says = "no ModuleList of layers"

    def build(self):
        self.model = nn.Linear(3, 1).apply(lambda module: [nn.init.constant_(p, 0.1) for p in module.parameters()])

    def training_step(self, batch, batch_idx):
        return self.model(batch["pixel_values"].mean((2, 3))).square().mean()


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(2))

    def forward(self, hidden):
        return self.layers[1](self.layers[0](hidden))


class Compiled(NoParts):
    says = "compiled as a whole"

    def build(self):
        self.model = torch.compile(Stack(), backend=lambda graph, inputs: graph.forward)


class Adversarial(Module):
    says = "runs a backward itself"

    def training_step(self, batch, batch_idx):
        pixels = batch["pixel_values"].requires_grad_()
        (direction,) = torch.autograd.grad(self.model(**batch).loss, pixels)
        return self.model(**batch | {"pixel_values": pixels.detach() + direction}).loss


class ReusesCache(Module):
    says = "key-value cache"

    def training_step(self, batch, batch_idx):
        first = self.model(**batch, use_cache=True)
        second = self.model(input_ids=batch["input_ids"][:, -1:], past_key_values=first.past_key_values)
        return first.loss + second.logits.square().mean()


class GathersFeatures(Module):
    """A collective with a gradient, before the step's last call."""

    says = FITS

    def training_step(self, batch, batch_idx):
        features = self.model.model.vision_tower(batch["pixel_values"]).last_hidden_state.mean(1)
        return self.all_gather(features, sync_grads=True).var(0).mean() + self.model(**batch).loss


class Quasi(Module):
    says, count, tolerance = FITS, 1, 2e-3

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), 0.05, max_iter=2)


class Zero(Module):
    says = FITS

    def configure_optimizers(self):
        return ZeroRedundancyOptimizer(self.parameters(), torch.optim.SGD, lr=0.05, momentum=0.9)

    def afterwards(self, trainer):
        trainer.save_checkpoint("zero.ckpt")
        self.seen.append(len(torch.load("zero.ckpt")["optimizer_states"][0]["state"]))
        dist.barrier()


class ReadsOptimizerAfterwards(Module):
    says = FITS

    def afterwards(self, trainer):
        self.seen.append(trainer.optimizers[0].state_dict()["state"])


class ReadsOptimizerInHook(Module):
    says = FITS

    def on_train_epoch_end(self):
        self.seen.append(self.optimizers().state_dict()["state"])


class OwnParameters(Module):
    says = FITS

    def parameters(self):
        return self.model.lm_head.parameters()

    def state_dict(self):
        return {name: value for name, value in super().state_dict().items() if "lm_head" in name}

    def afterwards(self, trainer):
        trainer.save_checkpoint("own.ckpt")
        self.seen.append(dict(torch.load("own.ckpt")["state_dict"]))
        dist.barrier()


CUT_REFUSES = [Manual, OwnBackward, TakesIterator, Sparse, NoParts, Compiled]
OTHERS = [Adversarial, ReusesCache, GathersFeatures, Quasi, Zero, OwnParameters]


@steps.cases(*CUT_REFUSES, *OTHERS, ReadsOptimizerAfterwards, ReadsOptimizerInHook)
def test_the_bare_string_runs_it_and_says_how(ranks, case):
    assert case.says in ranks(2).run(as_under_ddp, case=case, strategy="optimus")[0]


def refuse():
    for case in CUT_REFUSES:
        with pytest.raises(OptimusError, match=rf"cannot be cut, as .*{case.says}.*Or leave llm=Plan\(pp=2\) out"):
            fit(case, STAGES)
    with pytest.raises(OptimusError, match="loss_weight= cannot apply"):
        fit(Manual, BARE | {"loss_weight": "tokens"})
    with pytest.raises(OptimusError, match=r"no timeline.*manual optimization"):
        fit(Manual, BARE, callbacks=[BubbleRatio()])


def test_a_pipeline_refuses_it_by_name(ranks):
    ranks(2).run(refuse)


def synchronise():
    """Torch's SyncBatchNorm needs a GPU, so this model has no batch norm for it to replace."""
    assert "sync_batchnorm" in fit(Module, BARE, sync_batchnorm=True).trainer.strategy._described


def test_sync_batchnorm_runs_as_under_ddp(ranks):
    ranks(2).run(synchronise)


class CompiledWrapper(families.Wrapper):
    def __init__(self):
        super().__init__(torch.compile(families.model("llava")))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


@torch.compiler.set_stance("force_eager")
def weigh():
    samples = [families.sample("llava", number, 1, 2 + number * 5 % 11) for number in range(20)]
    for index in (1, 3):  # a whole batch of rank 1
        samples[index]["labels"] = torch.full_like(samples[index]["labels"], -100)
    module, trainer = CompiledWrapper(), make_trainer(BARE, accumulate_grad_batches=2)
    trainer.fit(module, DataLoader(samples[dist.get_rank() :: 2], 2, collate_fn=families.collate))
    reference = CompiledWrapper()
    optimizer = reference.configure_optimizers()
    for start in range(0, 20, 8):
        optimizer.zero_grad()
        reference.model(**families.collate(samples[start : start + 8])).loss.backward()
        optimizer.step()
    for name, value in reference.state_dict().items():
        assert_close(module.state_dict()[name], value, 2e-5, name)


def test_targets_count_alike_also_as_under_ddp(ranks):
    ranks(2).run(weigh)


class Failing(Module):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 2:
            raise ValueError("out of luck")


def save_on_exception(folder):
    saver = ModelCheckpoint(folder, "rescued", save_on_exception=True)
    with pytest.raises(ValueError, match="out of luck"):
        fit(Failing, BARE, callbacks=[saver], enable_checkpointing=True)
    dist.barrier()
    return torch.load(folder / "rescued.ckpt")["global_step"]


def test_a_checkpoint_is_saved_on_an_exception(ranks, tmp_path):
    assert ranks(2).run(save_on_exception, folder=tmp_path) == [2, 2]


class Scaled(Module):
    """At the second step, one weight of the last stage overflows."""

    count, tolerance, fused = 4, 5e-3, False

    def options(self):
        scaler = torch.amp.GradScaler("cpu", init_scale=128.0, growth_interval=2)
        return {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)]}

    def on_after_backward(self):
        weight = self.model.model.language_model.layers[-1].mlp.up_proj.weight
        if self.global_step == 1 and not weight.is_meta:
            weight.grad[0, 0] = torch.inf

    def on_train_batch_end(self, *_):
        self.seen.append(self.trainer.precision_plugin.scaler.get_scale())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.05, eps=1.0, fused=self.fused)

    def afterwards(self, trainer):
        assert self.seen == [128, 64, 64, 128]


class ScaledAndFused(Scaled):
    fused = True


@pytest.mark.parametrize(
    ("case", "strategy"), [(Scaled, BARE), (Scaled, STAGES), (ScaledAndFused, STAGES), (Scaled, SPLIT)]
)
def test_all_ranks_scale_the_loss_and_skip_a_step_alike(ranks, case, strategy):
    ranks(2).run(as_under_ddp, case=case, strategy=strategy)


class Other(Script, pytorch_lightning.LightningModule):
    pass


class OtherManual(Other):
    build, training_step, configure_optimizers = Manual.build, Manual.training_step, Manual.configure_optimizers


def other_package(folder):
    def train(case, strategy, callbacks=(), **options):
        module, quiet = case(), {"logger": False, "enable_progress_bar": False, "use_distributed_sampler": False}
        saver = pytorch_lightning.callbacks.ModelCheckpoint(folder)
        trainer = pytorch_lightning.Trainer(
            accelerator="cpu", devices=2, strategy=strategy, max_epochs=2, callbacks=[saver, *callbacks], **quiet
        )
        trainer.fit(module, batches(module.count), **options)
        return module, saver.best_model_path

    reference, manual = (fit(case, "ddp_find_unused_parameters_true", max_epochs=2) for case in (Module, Manual))
    assert_alike(train(Other, "optimus")[0], reference)
    assert_alike(train(OtherManual, "optimus")[0], manual)
    module, path = train(Other, OptimusStrategy(**STAGES), [BubbleRatio(), MFU(1e12)])
    assert_alike(module, reference)
    assert_alike(Other.load_from_checkpoint(path), reference)
    assert "optimus/mfu" in module.trainer.callback_metrics and isinstance(module.trainer.strategy, OptimusStrategy)


def test_the_pytorch_lightning_package(ranks, tmp_path):
    ranks(2).run(other_package, folder=tmp_path)


def empty_loader(strategy, epoch):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(batches(0 if dist.get_rank() and trainer.current_epoch == epoch else 1))

    trainer = make_trainer(strategy, max_epochs=2)
    loader = batches(1 - dist.get_rank()) if epoch is None else DataLoader(Stream(), None)
    with pytest.raises(OptimusError, match="loader of rank 1 has no batch"):
        trainer.fit(Module(), loader)


@pytest.mark.parametrize(("strategy", "epoch"), [(BARE, 0), (STAGES, 1), (STAGES, None)])
def test_a_loader_that_is_empty_on_one_rank_raises_on_all(ranks, strategy, epoch):
    ranks(2).run(empty_loader, strategy=strategy, epoch=epoch)


class Trust(torch.optim.Optimizer):
    """Each step is scaled by the norm of its weight, or of all gradients, or is only its sign."""

    def __init__(self, parameters, by):
        super().__init__(parameters, {"lr": 0.01})
        self.by = by

    def step(self, closure=lambda: None):
        loss = closure()
        found = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        whole = torch.stack([p.grad.norm() for p in found]).norm()
        for p in found:
            scale = {"weight": p.data.norm() + 1, "all": 1 / whole.clamp(min=1), "nothing": 1}[self.by]
            p.data -= self.param_groups[0]["lr"] * p.grad * scale
        return loss


@pytest.mark.parametrize(
    ("make", "reach"),
    [
        *((kind, Reach.VALUE) for kind in (torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad, torch.optim.NAdam)),
        (lambda found: torch.optim.AdamW(found, lr=0.0, fused=True), Reach.VALUE),
        (lambda found: Trust(found, "nothing"), Reach.VALUE),
        (lambda found: Trust(found, "weight"), Reach.TENSOR),
        (torch.optim.Adafactor, Reach.TENSOR),
        (lambda found: torch.optim.Muon(found[:1]), Reach.TENSOR),
        (lambda found: Trust(found, "all"), Reach.MODEL),
        (torch.optim.LBFGS, Reach.MODEL),
    ],
)
def test_a_probe_finds_what_an_update_depends_on_and_changes_nothing(make, reach):
    parameters = list(nn.Linear(3, 2).parameters())
    optimizer, before, random = make(parameters), [p.clone() for p in parameters], torch.get_rng_state()
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    state = repr(optimizer.state_dict())
    assert probe(optimizer, torch.device("cpu")) == reach
    assert repr(optimizer.state_dict()) == state and torch.equal(torch.get_rng_state(), random)
    assert all(map(torch.equal, parameters, before))


def optimise():
    samples = [families.sample("llava", number, 1, 2 + number * 5 % 11) for number in range(8)]

    def train(by, strategy):
        class Trusting(families.Wrapper):
            def __init__(self):
                super().__init__(families.model("llava", num_key_value_heads=2))

            def configure_optimizers(self):
                return Trust(self.parameters(), by)

        compare_unobserved(Trusting, samples, families.collate, strategy)

    for by, strategy in (("all", BARE), ("weight", STAGES), ("nothing", SPLIT)):
        train(by, strategy)
    for by, strategy, message in (("all", STAGES, "whole model on one rank"), ("weight", SPLIT, "whole matrices")):
        with pytest.raises(OptimusError, match=f"Trust needs.* {message}"):
            train(by, strategy)


def test_an_optimizer_gives_the_result_of_one_process_or_is_refused(ranks):
    ranks(2).run(optimise)


def skip_a_batch():
    class Skipping(Module):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 1 else super().training_step(batch, batch_idx)

    assert_alike(fit(Skipping, BARE), fit(Skipping, "auto"))


def test_one_device_may_skip_a_batch(ranks):
    ranks(1).run(skip_a_batch)
