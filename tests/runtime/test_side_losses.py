"""Terms beside the language loss: from other heads, from inside the parts, and collected across layers."""

from functools import partial

import pytest
import torch
import transformers
from support import families, toy
from support.steps import DECODER_HOOKS, UNTRIMMED, Case, Llava, Toy, cases, check, equals_ddp
from torch import nn
from torch.nn import functional as F

from optimus_lightning import Plan


class ClassHead(Llava):
    def build(self):
        self.classifier = nn.Linear(24, 3)

    def last_states(self, batch):
        output, ends = self.model(**batch, output_hidden_states=True), batch["attention_mask"].sum(dim=1) - 1
        return output.loss, output.hidden_states[-1][torch.arange(len(ends)), ends]

    def training_step(self, batch, batch_idx):
        loss, states = self.last_states(batch)
        return loss + F.cross_entropy(self.classifier(states), batch["input_ids"][:, 0] % 3)


class Contrastive(ClassHead):
    """A cross-entropy whose targets are the batch's rows."""

    def training_step(self, batch, batch_idx):
        states = F.normalize(self.last_states(batch)[1])
        keys = torch.arange(states.numel()).view_as(states).sin()
        return F.cross_entropy(states @ keys.T, torch.arange(len(states)))


class EncoderFeatures(Llava):
    def training_step(self, batch, batch_idx):
        output = self.model(**batch)
        return output.loss + torch.cat(output.image_hidden_states).square().mean()


class InnerHiddenState(Llava):
    says = (UNTRIMMED,)

    def training_step(self, batch, batch_idx):
        output = self.model(**batch, output_hidden_states=True)
        return output.loss + output.hidden_states[1].square().mean()


class StatesOfAChain(Toy):
    def training_step(self, batch, batch_idx):
        states = [self.inputs(batch)]
        for layer in self.layers:
            states.append(layer(states[-1]))
        return (states[-1] * states[1]).mean() + (states[3] * states[2].detach()).mean()


class ProjectorHook(Llava):
    says = ("Calls of 'vision' stay with their step, as it has hooks",)

    def hooked(self):
        return [self.projector]

    def build(self):
        self.terms = []
        for module in self.hooked():
            module.register_forward_hook(lambda _, __, output: self.terms.append(output.square().mean()))

    def training_step(self, batch, batch_idx):
        self.terms.clear()
        return self.model(**batch).loss + sum(self.terms)


class LayerHooks(ProjectorHook):
    says = (DECODER_HOOKS,)

    def hooked(self):
        return [layer.mlp for layer in self.layers]


class Teacher(Llava):
    by_targets = True

    def build(self):
        self.teacher = families.model("llava", num_hidden_layers=2).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        used = batch["labels"][:, 1:] != -100
        with torch.no_grad():
            target = self.teacher(**batch).logits[:, :-1][used].softmax(dim=-1)
        return F.cross_entropy(self.logits(batch)[:, :-1][used], target)


class Inject(torch.autograd.Function):
    """Adds a term's gradient in the backward, as DeepSeek's routers do."""

    @staticmethod
    def forward(ctx, hidden, term):
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch.ones(())


class Injecting(nn.Module):
    def forward(self, hidden):
        return Inject.apply(F.silu(hidden), hidden.square().mean())


class InjectedGradient(Llava):
    says = ("Calls of the decoder run whole, as its backward adds a gradient",)

    def build(self):
        for layer in self.layers:
            layer.mlp.act_fn = Injecting()

    def training_step(self, batch, batch_idx):
        return self.model(**batch).loss / 2


@cases(
    ClassHead,
    Contrastive,
    EncoderFeatures,
    InnerHiddenState,
    StatesOfAChain,
    ProjectorHook,
    LayerHooks,
    Teacher,
    InjectedGradient,
)
def test_auxiliary_losses(ranks, case):
    ranks(2).run(check, case=case)


class Mixtral(Case, families.Wrapper):
    """The router's term couples all of a batch's tokens, and is part of the model's own loss."""

    by_targets, name, options, arguments = True, "mixtral", (("output_router_logits", True),), ()
    targets = Llava.targets

    def __init__(self):
        torch.manual_seed(0)
        shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
        shape |= {"num_hidden_layers": 4, "vocab_size": 40, "initializer_range": 0.3}
        experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 1.0}
        config = transformers.AutoConfig.for_model(self.name, **shape, **experts, **dict(self.options))
        super().__init__(transformers.AutoModelForCausalLM.from_config(config))

    def collate(self, numbers):
        return families.collate([families.sample("llava", n, 0, 3 + n * 5 % 11) for n in numbers])

    def training_step(self, batch, batch_idx):
        output = self.model(**batch, **dict(self.arguments))
        self.seen.append(output.aux_loss.detach())
        return output.loss


class CheckpointedMixtral(Mixtral):
    options, arguments = (), Mixtral.options

    def build(self):
        self.model.gradient_checkpointing_enable({"use_reentrant": False})


class SparseQwen(Mixtral):
    name, options = "qwen3_moe", (*Mixtral.options, ("moe_intermediate_size", 16), ("mlp_only_layers", [1]))


class Returned(Toy):
    def build(self):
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
        return self.plain(batch) + sum(layer.out.side for layer in self.layers)


class Appended(Stashed):
    def training_step(self, batch, batch_idx):
        hidden, sink = self.inputs(batch), []
        for layer in self.layers:
            hidden = layer(hidden, sink)
        return hidden.mean() + sum(sink)


@pytest.mark.parametrize(("world", "plan"), [(2, Plan(pp=2, interleave=2)), (4, Plan(pp=4))], ids=str)
@cases(Mixtral, CheckpointedMixtral, SparseQwen, Returned, Stashed, Appended)
def test_side_losses_cross_the_stages(ranks, case, world, plan):
    ranks(world).run(equals_ddp, case=case, llm=plan)
