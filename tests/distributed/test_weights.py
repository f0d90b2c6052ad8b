"""Weights that are tied, frozen, adapted, clipped, grouped or in half precision, against one process."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BaseFinetuning
from support import families, toy
from support.cases import GRIDS, PAIRS, check, strategy, train
from support.toy import Toy, collate, sample
from support.training import Observer, compare, loader, make_trainer, one_process

from optimus_lightning import Plan, export_checkpoint


def tied_embeddings(pp, path):
    run = train(partial(Toy, tied=True), arguments={"pp": pp}, gradient_clip_val=0.1)
    state = run.trainer.strategy.full_state_dict()
    run.trainer.save_checkpoint(path)
    whole = export_checkpoint(path, f"{path}.{run.trainer.global_rank}", format="lightning")
    reloaded = Toy.load_from_checkpoint(whole, tied=True)
    assert reloaded.head.weight is reloaded.embed.weight
    if state:
        assert state["head.weight"] is state["embed.weight"]
        assert torch.equal(reloaded.head.weight, state["head.weight"])
    assert run.module.head.weight is run.module.embed.weight
    return None if run.module.head.weight.is_meta else run.module.head.weight.tolist()


@GRIDS
def test_tied_embeddings(ranks, world, pp, tmp_path):
    copies = [copy for copy in ranks(world).run(tied_embeddings, pp=pp, path=tmp_path / "a.ckpt") if copy]
    assert copies == [copies[0]] * (2 * world // pp)


def clipped(pp, schedule):
    run = train(arguments={"pp": pp, "schedule": schedule}, gradient_clip_val=0.05)
    assert min(run.reference.norms) > 0.1
    return run.observer.norms


@PAIRS
def test_clipping_uses_one_norm(ranks, world, pp, schedule):
    norms = ranks(world).run(clipped, pp=pp, schedule=schedule)
    assert norms == [norms[0]] * world


def projector_only(pp, schedule):
    graphs = []

    def build():
        module = Toy().requires_grad_(False)
        module.vision.projector.requires_grad_(True)
        module.vision.blocks[-1].out.register_forward_hook(lambda _, __, out: graphs.append(out.requires_grad))
        # Five positions make a text-only microbatch here, and its backward would reach no weight.
        for layer in module.layers:
            layer.out.register_forward_hook(lambda _, __, out: graphs.append(out.requires_grad and out.shape[1] == 5))
        return module

    samples = [sample(n, images=(n % 3 == 0) * 2) for n in range(4 * dist.get_world_size())]
    options = {"batch_size": 1, "accumulate_grad_batches": 2, "gradient_clip_val": 0.01}
    compare(build, samples, collate, strategy(pp, schedule=schedule), **options)
    assert graphs and not any(graphs)


@PAIRS
def test_projector_only_training(ranks, world, pp, schedule):
    ranks(world).run(projector_only, pp=pp, schedule=schedule)


def lora(family, reentrant):
    import peft

    def build():
        model = families.model(family)
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        return families.Wrapper(peft.get_peft_model(model, config))

    run = compare(build, families.mixed_samples(family, 8), families.collate, {"llm": Plan(pp=2)})
    trained = {name: gradient for name, gradient in run.observer.gradients[0].items() if gradient is not None}
    assert trained and all("lora_" in name for name in trained)
    return {name: gradient.numpy() for name, gradient in trained.items() if "vision" not in name}


@pytest.mark.parametrize("family", ["llava", "qwen3_vl", "idefics3"])
def test_lora_with_and_without_checkpointing(ranks, family):
    plain, *checkpointed = (ranks(2).run(lora, family=family, reentrant=mode) for mode in (None, False, True))
    for run in checkpointed:
        for expected, actual in zip(plain, run, strict=True):
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)


def seeded_by_rank():
    module = Toy()
    torch.manual_seed(dist.get_rank() + 1)
    module.vision.projector.reset_parameters()
    module.layers[-1].out.reset_parameters()
    module.register_buffer("marker", torch.rand(3))
    return module


def different_starts(pp):
    return train(seeded_by_rank, arguments={"pp": pp}).module.marker.tolist()


@GRIDS
def test_all_ranks_start_from_rank_zero(ranks, world, pp):
    markers = ranks(world).run(different_starts, pp=pp)
    assert markers == [markers[0]] * world


def bf16(precision, position):
    count = 4 * dist.get_world_size()
    samples = [sample(n, images=2 * (n == range(count)[position])) for n in range(count)]
    module, observer = Toy(depth=4), Observer()
    make_trainer(strategy(), precision=precision, callbacks=[observer]).fit(module, loader(samples, collate, 4))
    expected = one_process(Toy(depth=4), [collate(samples)]).gradients[0]
    for name, gradient in observer.gradients[0].items():
        assert (gradient is None) == (expected[name] is None), name
        if gradient is not None:
            assert gradient.dtype == torch.float32
            assert 1e-4 < (gradient - expected[name]).norm() / expected[name].norm() < 0.05, name


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("position", [-1, 0])
def test_bf16_with_one_image(ranks, precision, position):
    ranks(2).run(bf16, precision=precision, position=position)


class EarlyOptimizer(Toy):
    def __init__(self):
        super().__init__()
        self.built, self.example_input_array = super().configure_optimizers(), (collate(toy.mixed_samples(2)),)

    def configure_optimizers(self):
        return self.built


def early_optimizer():
    run = train(EarlyOptimizer, enable_model_summary=True)
    held = [parameter for parameter in run.module.parameters() if not parameter.is_meta]
    assert list(map(id, run.module.built.param_groups[0]["params"])) == list(map(id, held))
    assert run.module.example_input_array is not None


def test_an_optimizer_built_before_the_cut_and_an_example_input(ranks):
    ranks(2).run(early_optimizer)


class Unfreezing(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.layers)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.layers, optimizer, lr=0.1)


def unfreezing():
    observer = Observer()
    trainer = make_trainer(strategy(), callbacks=[Unfreezing(), observer], max_epochs=2)
    trainer.fit(Toy(), loader(toy.mixed_samples(4), collate, 2))
    return [{g is not None for name, g in step.items() if name.startswith("layers")} for step in observer.gradients]


def test_layers_unfreeze_in_mid_run(ranks):
    assert ranks(2).run(unfreezing) == [[{False}, {True}]] * 2


class Scheduled(Toy):
    def configure_optimizers(self):
        named = list(self.named_parameters())
        groups = [{"params": [(n, p) for n, p in named if n.startswith("layers.0")], "lr": 0.3}]
        groups.append({"params": [(n, p) for n, p in named if not n.startswith("layers.0")]})
        optimizer = torch.optim.SGD(groups, 0.1, momentum=0.9, foreach=True)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda n: (n + 1) / 4, lambda n: 0.5**n])
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def test_parameter_groups_and_schedulers(ranks):
    ranks(2).run(check, build=Scheduled, steps=3, accumulate_grad_batches=2)
