"""Batches and models on which pipelined training tends to go wrong, against one process."""

import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BaseFinetuning
from support import families, toy
from support.toy import LAYOUT, Toy, collate, sample
from support.training import Observer, assert_close, compare, loader, make_trainer, one_process
from torch import nn
from torch.utils.checkpoint import checkpoint

from optimus_lightning import Encoder, Layout, Plan, export_checkpoint

GRIDS = pytest.mark.parametrize(("world", "pp"), [(2, 2), (4, 4), (4, 2)])
PRESETS = pytest.mark.parametrize("schedule", ["first_stage", "balanced", "phases", "optimus"])


def strategy(pp=None, **arguments):
    return {"llm": Plan(pp=pp), "layout": LAYOUT} | arguments


def train(build=Toy, steps=2, batch_size=2, arguments=None, **options):
    samples = toy.mixed_samples(steps * batch_size * dist.get_world_size() * options.get("accumulate_grad_batches", 1))
    return compare(build, samples, collate, strategy(**arguments or {}), batch_size, **options)


def check(**options):
    train(**options)


def sparse_modalities(pp, schedule):
    world = dist.get_world_size()
    steps = [[{"images": 2}], [], [{"images": 1}, {"clips": 2}], []]
    samples = [
        sample(10 * n + r, **(step[r] if r < len(step) else {})) for n, step in enumerate(steps) for r in range(world)
    ]
    run = compare(Toy, samples, collate, strategy(pp, schedule=schedule), batch_size=1)
    assert run.reference.gradients[1]["vision.patch.weight"] is None  # so the comparison required None of ours


@GRIDS
@PRESETS
def test_ranks_without_images(ranks, world, pp, schedule):
    ranks(world).run(sparse_modalities, pp=pp, schedule=schedule)


def varying_lengths(pp):
    lengths = [7, 19, 5, 19, 5, 7, 7, 5, 19, 5, 19, 7]
    seen = set()

    def build():
        module = Toy()
        for layer in module.layers:
            layer.qkv.register_forward_hook(lambda _, args, __: seen.add(args[0].shape[1]) if module._trainer else None)
        return module

    compare(build, [sample(n, text=length) for n, length in enumerate(lengths)], collate, strategy(pp), batch_size=1)
    return seen


@GRIDS
def test_lengths_vary_without_padding(ranks, world, pp):
    assert ranks(world).run(varying_lengths, pp=pp) == [{5, 7, 19}] * world


def eleven_samples(pp, batch_size, microbatch_size):
    compare(Toy, toy.mixed_samples(11), collate, strategy(pp, microbatch_size=microbatch_size), batch_size)


@pytest.mark.parametrize(("world", "pp", "batch_size"), [(2, 2, 4), (4, 4, 3), (4, 2, 3)])
@pytest.mark.parametrize("microbatch_size", [1, 3])
def test_a_smaller_last_batch(ranks, world, pp, batch_size, microbatch_size):
    ranks(world).run(eleven_samples, pp=pp, batch_size=batch_size, microbatch_size=microbatch_size)


def fewer_microbatches_than_stages(schedule):
    """Every rank loads a batch, so it takes a split that keeps only some."""

    def split(batch):
        return [batch] if (batch["labels"] != -100).any() else []

    samples = [sample(n, images=n % 3, supervised=3 if n in (0, 5, 6) else 0) for n in range(8)]
    layout = Layout(layers="layers", encoders=toy.ENCODERS, split=split)
    plan = Plan(pp=4, interleave=2)
    module, observer = Toy(), Observer()
    trainer = make_trainer({"llm": plan, "layout": layout, "schedule": schedule}, callbacks=[observer])
    trainer.fit(module, loader(samples, collate, 1))
    reference = one_process(Toy(), [collate([samples[0]]), collate(samples[5:7])])
    for name, value in trainer.strategy.full_state_dict().items():
        assert_close(value, reference.module.state_dict()[name], 2e-4, name)


@PRESETS
def test_fewer_microbatches_than_stages(ranks, schedule):
    ranks(4).run(fewer_microbatches_than_stages, schedule=schedule)


def uneven_supervision(pp):
    samples = [sample(n, images=n % 2, text=27, supervised=[1, 3, 9, 27, 27, 1, 3][n % 7]) for n in range(16)]
    compare(Toy, samples, collate, strategy(pp), batch_size=1, accumulate_grad_batches=2)


@GRIDS
def test_the_loss_is_the_global_token_mean(ranks, world, pp):
    ranks(world).run(uneven_supervision, pp=pp)


def short_last_window(pp):
    samples = toy.mixed_samples(6 * dist.get_world_size())
    run = compare(Toy, samples, collate, strategy(pp), batch_size=1, accumulate_grad_batches=4)
    assert run.trainer.global_step == 2


@GRIDS
def test_a_short_last_accumulation_window(ranks, world, pp):
    ranks(world).run(short_last_window, pp=pp)


def unsupervised_microbatch(pp):
    samples = [sample(n, images=1, supervised=0 if n % 3 == 0 else 2) for n in range(4 * dist.get_world_size())]
    compare(Toy, samples, collate, strategy(pp))


def unsupervised_step(pp):
    samples = [sample(n, images=1, supervised=0) for n in range(2 * dist.get_world_size())]
    trainer = make_trainer(strategy(pp))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(Toy(), loader(samples, collate, 2))
    for name, value in trainer.strategy.full_state_dict().items():
        assert torch.equal(value, Toy().state_dict()[name])
    return any("no supervised token" in str(warning.message) for warning in caught)


@GRIDS
def test_no_supervised_token(ranks, world, pp):
    ranks(world).run(unsupervised_microbatch, pp=pp)
    assert ranks(world).run(unsupervised_step, pp=pp)[0]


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


@GRIDS
@PRESETS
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


@GRIDS
@PRESETS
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

    run = compare(build, families.mixed_samples(family, 8), families.collate, "optimus")
    trained = {name: gradient for name, gradient in run.observer.gradients[0].items() if gradient is not None}
    assert trained and all("lora_" in name for name in trained)
    return {name: gradient.numpy() for name, gradient in trained.items() if "vision" not in name}


@pytest.mark.parametrize("family", ["llava", "qwen3_vl", "idefics3"])
def test_lora_with_and_without_checkpointing(ranks, family):
    plain, *checkpointed = (ranks(2).run(lora, family=family, reentrant=mode) for mode in (None, False, True))
    for run in checkpointed:
        for expected, actual in zip(plain, run, strict=True):
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)


class CallerCheckpoints(Toy):
    def __init__(self, reentrant, **options):
        super().__init__(**options)
        self.reentrant = reentrant

    def decode(self, hidden):
        for layer in self.layers:
            hidden = checkpoint(layer, hidden, use_reentrant=self.reentrant)
        return hidden


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_in_the_caller(ranks, reentrant):
    ranks(4).run(check, build=partial(CallerCheckpoints, reentrant))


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


def with_dropout(pp, reentrant=None):
    """All ranks load the same samples, so only their masks can differ."""
    module = Toy(dropout=0.3) if reentrant is None else CallerCheckpoints(reentrant, dropout=0.3)
    masks = []
    for layer in module.layers:
        layer.dropout.register_forward_hook(lambda _, __, out: masks.append(tuple((out == 0).flatten().tolist())))
    samples = [sample(0, images=3)] * 4 * dist.get_world_size()
    trainer = make_trainer(strategy(pp), deterministic=True)
    try:
        trainer.fit(module, loader(samples, collate, 2))
    finally:
        torch.use_deterministic_algorithms(False)
    return masks, {name: p.tolist() for name, p in module.named_parameters() if not p.is_meta}


def test_dropout(ranks):
    first = ranks(4).run(with_dropout, pp=2)
    masks = [mask for seen, _ in first for mask in seen]
    assert len(set(masks)) == len(masks) == 16 * 8, "replicas, microbatches, steps and layers each have their own"
    assert [weights for _, weights in first[:2]] == [weights for _, weights in first[2:]]
    assert ranks(4).run(with_dropout, pp=2) == first

    whole = {name: value for _, weights in first for name, value in weights.items()}
    for variant in ({"pp": 2, "reentrant": False}, {"pp": 2, "reentrant": True}, {"pp": 4}, {"pp": 1}):
        for _, weights in ranks(4).run(with_dropout, **variant):
            for name, value in weights.items():
                assert_close(torch.tensor(value), torch.tensor(whole[name]), 1e-4, f"{variant}: {name}")


def bf16(precision, position):
    count = 4 * dist.get_world_size()
    samples = [sample(n, images=2 * (n == range(count)[position])) for n in range(count)]
    module, observer = Toy(depth=4), Observer()
    make_trainer(strategy(), precision=precision, callbacks=[observer]).fit(module, loader(samples, collate, 4))
    expected = one_process(Toy(depth=4), [collate(samples)]).gradients[0]
    for name, gradient in observer.gradients[0].items():
        assert (gradient is None) == (expected[name] is None), name
        if gradient is not None:
            assert gradient.dtype == (torch.bfloat16 if precision == "bf16-true" else torch.float32)
            assert 1e-4 < (gradient - expected[name]).norm() / expected[name].norm() < 0.05, name


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("position", [-1, 0])
def test_bf16_with_one_image(ranks, precision, position):
    ranks(2).run(bf16, precision=precision, position=position)


class Stem(Toy):
    """Trainable code and a random draw before the encoder, and in-place edits after it."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(6, 6)
        self.layers[3].register_forward_pre_hook(lambda _, args: (args[0] * 0.5,))

    def training_step(self, batch, batch_idx):
        batch["labels"] -= (batch["labels"] > 0).long()
        images = batch.pop("images")
        loss = super().training_step(batch | {"images": self.stem(images / 2)}, batch_idx)
        return {"loss": loss}


class TupleLayers(Toy):
    def __init__(self):
        super().__init__()
        for layer in self.layers:
            layer.forward = lambda hidden, layer=layer: (toy.Block.forward(layer, hidden), None)

    def decode(self, hidden):
        for layer in self.layers:
            hidden, _ = layer(hidden=hidden)
            hidden += 0.1
        return hidden


class AlwaysEncodes(Toy):
    def inputs(self, batch):
        features = self.vision(batch["images"])
        features *= 2
        hidden = self.embed(batch["input_ids"])
        hidden[batch["input_ids"] == toy.IMAGE] = features.flatten(0, 1)
        return hidden


class EncoderMethod(Toy):
    def encode(self, images, counts):
        """Its second argument is by sample, so its calls cannot be divided."""
        return self.vision(images) * counts.repeat_interleave(counts).view(-1, 1, 1)

    def inputs(self, batch):
        hidden = self.embed(batch["input_ids"])
        if len(batch["images"]):
            features = self.encode(batch["images"], batch["image_counts"])
            hidden = hidden.masked_scatter((batch["input_ids"] == toy.IMAGE).unsqueeze(-1), features)
        return hidden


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


class FrozenByContext(families.Wrapper):
    def __init__(self):
        super().__init__(families.model("llava"))

    def training_step(self, batch, batch_idx):
        features = None
        if batch["pixel_values"] is not None:
            with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
                features = self.model.model.get_image_features(batch["pixel_values"]).pooler_output
            assert features[0].dtype == torch.bfloat16
        embeddings = self.model.get_input_embeddings()(batch["input_ids"])
        if features:
            mask = (batch["input_ids"] == families.IMAGE).unsqueeze(-1)
            embeddings = embeddings.masked_scatter(mask, torch.cat(features).float())
        return super().training_step({"inputs_embeds": embeddings, "labels": batch["labels"]}, batch_idx)


def frozen_by_context():
    from transformers import BatchFeature

    samples = [families.sample("llava", n, images) for n, images in enumerate([4, 3, 0, 0])]
    compare(FrozenByContext, samples, lambda part: BatchFeature(families.collate(part)), "optimus", tolerance=0.05)


def test_the_encoder_obeys_the_context_of_its_call(ranks):
    """The batch is a BatchFeature, whose text-only microbatches still answer to the pixels' key."""
    ranks(2).run(frozen_by_context)


class Normalising(Toy):
    def __init__(self):
        super().__init__()
        self.before, self.after = (nn.BatchNorm1d(toy.WIDTH, momentum=None) for _ in range(2))

    def decode(self, hidden):
        return self.after(super().decode(self.before(hidden.mT).mT).mT).mT


def running_statistics():
    samples, reference = toy.mixed_samples(8), Normalising()
    trainer = make_trainer({"llm": Plan(interleave=2), "layout": LAYOUT}, accumulate_grad_batches=4)
    module = Normalising()
    trainer.fit(module, loader(samples, collate, 1))
    for one in samples:
        reference(collate([one]))
    for name, buffer in module.named_buffers():
        assert_close(buffer, reference.get_buffer(name), 2e-4, name)


def test_replicated_batch_norms_see_each_microbatch_once(ranks):
    ranks(2).run(running_statistics)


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


def compiled():
    module = Toy(depth=2)
    module.layers[0] = torch.compile(module.layers[0], backend="eager")
    module.layers[1].compile(backend="eager")
    return module


@pytest.mark.parametrize("build", [Stem, TupleLayers, AlwaysEncodes])
@PRESETS
def test_other_ways_to_write_a_step(ranks, build, schedule):
    ranks(2).run(check, build=build, batch_size=4, arguments={"schedule": schedule})


def test_an_encoder_that_is_a_method(ranks):
    encoders = toy.ENCODERS | {"vision": Encoder(module="encode", inputs="images", counts="image_counts")}
    arguments = {"layout": Layout(layers="layers", encoders=encoders), "microbatch_size": 2}
    ranks(2).run(check, build=EncoderMethod, batch_size=4, arguments=arguments)


def test_compiled_layers(ranks):
    ranks(2).run(check, build=compiled, steps=1)


class SampleMean(Toy):
    def loss(self, logits, batch):
        return logits[:, 0].square().mean()


def count_rows(microbatch):
    return len(microbatch["input_ids"])


@pytest.mark.parametrize("loss_weight", ["samples", count_rows])
def test_other_loss_weights(ranks, loss_weight):
    ranks(2).run(check, build=SampleMean, batch_size=3, arguments={"loss_weight": loss_weight, "microbatch_size": 2})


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


def test_phases_recomputes_what_it_cannot_keep(ranks):
    ranks(2).run(check, batch_size=16, steps=1, arguments={"schedule": "phases", "microbatch_size": 1})
