"""Losses that are collected across layers, such as a mixture of experts' router balance."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from support import families, toy
from support.training import Observer, assert_close, loader, make_trainer

from optimus_lightning import Layout, Plan


class Experts(families.Wrapper):
    def __init__(self, name, by_config=True, checkpointing=False):
        torch.manual_seed(0)
        shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
        experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 1.0}
        options = {
            "num_hidden_layers": 4,
            "vocab_size": 40,
            "output_router_logits": by_config,
            "initializer_range": 0.3,
        }
        if name == "qwen3_moe":
            options |= {"moe_intermediate_size": 16, "mlp_only_layers": [1]}
        config = transformers.AutoConfig.for_model(name, **shape, **experts, **options)
        super().__init__(transformers.AutoModelForCausalLM.from_config(config))
        self.extra = {} if by_config else {"output_router_logits": True}
        if checkpointing:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})

    def training_step(self, batch, batch_idx):
        output = self.model(**batch, **self.extra)
        assert output.aux_loss > 0
        return output.loss


class Returned(toy.Toy):
    def __init__(self):
        super().__init__()
        for layer in self.layers:
            layer.forward = partial(self.run_layer, layer)

    def run_layer(self, layer, hidden, sink=None):
        hidden = toy.Block.forward(layer, hidden)
        return hidden, hidden.square().mean()

    def training_step(self, batch, batch_idx):
        hidden, total = self.inputs(batch), None
        for layer in self.layers:
            hidden, side = layer(hidden)
            total = side if total is None else total.add_(side)
        return self.loss(self.head(self.norm(hidden)), batch) + total


class Stashed(Returned):
    def run_layer(self, layer, hidden, sink=None):
        hidden = toy.Block.forward(layer, hidden)
        layer.out.side = hidden.square().mean()
        if sink is not None:
            sink.append(layer.out.side)
        return hidden

    def training_step(self, batch, batch_idx):
        return self.loss(self(batch), batch) + sum(getattr(layer.out, "side", 0) for layer in self.layers)


class Appended(Stashed):
    def training_step(self, batch, batch_idx):
        hidden, sink = self.inputs(batch), []
        for layer in self.layers:
            hidden = layer(hidden, sink)
        return hidden.mean() + sum(sink)


def train(build, plan):
    """Such terms couple a microbatch's tokens, so the reference takes the same microbatches: single samples."""
    module, observer, count = build(), Observer(), 4 * dist.get_world_size()
    if isinstance(module, Experts):
        layout = Layout(layers="model.model.layers", first="model.model.embed_tokens", last="model.lm_head")
        samples, collate, shift = [families.sample("llava", n, 0, 3 + n) for n in range(count)], families.collate, 1
    else:
        layout, samples, collate, shift = toy.LAYOUT, toy.mixed_samples(count), toy.collate, 0
    trainer = make_trainer({"llm": plan, "layout": layout}, callbacks=[observer], accumulate_grad_batches=4)
    trainer.fit(module, loader(samples, collate, 1))

    reference, batches = build(), [collate([sample]) for sample in samples]
    weights = [(batch["labels"][:, shift:] != -100).sum() for batch in batches]
    for batch, weight in zip(batches, weights, strict=True):
        (reference.training_step(batch, 0) * weight / sum(weights)).backward()
    for name, gradient in observer.gradients[0].items():
        assert_close(gradient, reference.get_parameter(name).grad, 2e-4, name)


@pytest.mark.parametrize(("world", "plan"), [(2, Plan(interleave=2)), (4, Plan(pp=4))])
@pytest.mark.parametrize(
    "build",
    [
        partial(Experts, "mixtral"),
        partial(Experts, "mixtral", by_config=False, checkpointing=True),
        partial(Experts, "qwen3_moe"),
        Returned,
        Stashed,
    ],
)
def test_side_losses_cross_the_stages(ranks, build, world, plan):
    ranks(world).run(train, build=build, plan=plan)


def refused():
    with pytest.raises(ValueError, match="adds tensors to a list"):
        train(Appended, Plan())


def test_a_side_loss_that_cannot_be_carried_is_refused(ranks):
    ranks(2).run(refused)
