"""Ways to write a step, against one process."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from support import families, toy
from support.cases import PRESETS, check, strategy
from support.toy import Toy, collate, sample
from support.training import assert_close, compare, loader, make_trainer
from torch import nn
from torch.utils.checkpoint import checkpoint

from optimus_lightning import Encoder, Layout, Plan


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


def with_dropout(pp, reentrant=None):
    """All ranks load the same samples, so only their masks can differ."""
    module = Toy(dropout=0.3) if reentrant is None else CallerCheckpoints(reentrant, dropout=0.3)
    masks = []

    def noting(forward, hidden):
        """A hook would keep the calls whole. The checks of their division run without gradients."""
        output = forward(hidden)
        if torch.is_grad_enabled():
            masks.append(tuple((output == 0).flatten().tolist()))
        return output

    for layer in module.layers:
        layer.dropout.forward = partial(noting, layer.dropout.forward)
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
    for variant in ({"pp": 2, "reentrant": False}, {"pp": 2, "reentrant": True}, {"pp": 4}):
        for _, weights in ranks(4).run(with_dropout, **variant):
            for name, value in weights.items():
                assert_close(torch.tensor(value), torch.tensor(whole[name]), 1e-4, f"{variant}: {name}")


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


class FrozenByContext(families.Wrapper):
    def __init__(self):
        super().__init__(families.model("llava"))

    def training_step(self, batch, batch_idx):
        features = None
        if "pixel_values" in batch:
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
    compare(
        FrozenByContext, samples, lambda part: BatchFeature(families.collate(part)), {"llm": Plan(pp=2)}, tolerance=0.05
    )


def test_the_encoder_obeys_the_context_of_its_call(ranks):
    ranks(2).run(frozen_by_context)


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
