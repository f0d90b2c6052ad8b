"""Bad input raises on every rank, before any update, and says what to change."""

import re
from contextlib import closing
from functools import partial

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from support import families, toy
from support.toy import LAYOUT, Toy, collate
from support.training import loader, make_trainer
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset

from optimus_lightning import MFU, Encoder, Layout, OptimusStrategy, Plan


def fit(build=Toy, strategy=None, **options):
    """Return the message of the error that training raises."""
    samples = [toy.sample(n, images=1 + n % 3) for n in range(8 * dist.get_world_size())]
    trainer = make_trainer({"layout": LAYOUT} | (strategy or {}), **options)
    with pytest.raises((ValueError, RuntimeError)) as caught:
        trainer.fit(build(), loader(samples, collate, 4))
    assert trainer.global_step == 0
    return str(caught.value)


def assert_refused(pool, pattern, function=fit, **arguments):
    for message in pool.run(function, **arguments):
        assert re.search(pattern, message, re.DOTALL), message


def layout(**changes):
    return {"layout": Layout(**{"layers": "layers", "encoders": toy.ENCODERS} | changes)}


@pytest.mark.parametrize(
    ("strategy", "pattern"),
    [
        ({"llm": Plan(pp=3)}, r"does not fit 2 devices.*\[1, 2\]"),
        ({"llm": Plan(pp=2, dp=2)}, "does not fit 2 devices"),
        ({"llm": Plan(layers=(3, 4))}, "adds up to 7, but there are 8"),
        ({"llm": Plan(pp=2, layers=(3, 4, 1))}, "pp x interleave counts"),
        ({"llm": Plan(layers=(8, 0))}, "virtual stage 1 without layers"),
        ({"llm": Plan(pp=2, interleave=8)}, r"8 layers.*16 virtual stages.*Lower Plan\(pp="),
        ({"encoders": {"video": Plan()}}, "names 'video'.*'vision', 'audio'"),
        ({"encoders": Plan(tp=2)}, "its tp the LLM's tp. Legal plans"),
        ({"encoders": Plan(pp=1), "schedule": "first_stage"}, "contradicts"),
        ({"encoders": {"vision": Plan(layers=(2, 2))}, "schedule": "optimus"}, "contradicts.*'balanced'"),
        (layout(layers="blocks"), r"Layout\(layers\)='blocks' is not a path"),
        (layout(layers="head"), "must name a ModuleList"),
        (layout(first=("layers",)), "contains the LLM's layers"),
        (layout(split=len), "must return a list"),
    ],
)
def test_impossible_plans_and_layouts(ranks, strategy, pattern):
    assert_refused(ranks(2), pattern, strategy=strategy)


@pytest.mark.parametrize(
    ("build", "pattern"),
    [
        (lambda: Plan(pp=0), r"Plan\(pp=\) must be an integer"),
        (lambda: Plan(layers=4), "a layer count for each stage"),
        (lambda: Plan(layers=(2, -1)), "at least 0"),
        (lambda: OptimusStrategy(batch_scope="node"), "'rank' or 'replica'"),
        (lambda: OptimusStrategy(shard_optimizer="no"), "True or False"),
        (lambda: Layout(layers="layers", column=("up",)), r"all of Layout\(layers=, column=, row=\)"),
        (lambda: Layout(layers="layers", column={"up": 0}, row="down"), "at least 1"),
        (lambda: Layout(layers="layers", column="up", row="up"), "in both"),
        (lambda: OptimusStrategy(llm=2), "takes a Plan"),
        (lambda: OptimusStrategy(schedule="fast"), "auto, first_stage, balanced, phases, optimus"),
        (lambda: OptimusStrategy(microbatch_size=0), "microbatch_size="),
        (lambda: OptimusStrategy(loss_weight="words"), "'tokens', 'samples'"),
        (lambda: OptimusStrategy(evaluation="remote"), "'gathered' or 'pipelined'"),
        (lambda: OptimusStrategy(weights=3), "folder or Hub name"),
        (lambda: OptimusStrategy(timeout=30), "timedelta"),
        (lambda: OptimusStrategy().full_state_dict(), "not set up yet"),
        (lambda: Layout(encoders=toy.ENCODERS), "need layers="),
        (lambda: Layout(layers="a", encoders={"vision": "vision"}), "maps names to Encoders"),
        (lambda: Encoder(module=torch.nn.ReLU()), "attribute paths"),
        (lambda: Encoder(module="vision", counts="counts"), "needs inputs="),
        (lambda: MFU(peak_flops=0), "positive number"),
    ],
)
def test_bad_arguments(build, pattern):
    with pytest.raises(ValueError, match=pattern):
        build()


class Manual(Toy):
    automatic_optimization = False


class Iterating(Toy):
    def training_step(self, dataloader_iter):
        return super().training_step(*next(dataloader_iter)[:2])


class OwnBackward(Toy):
    def backward(self, loss):
        loss.backward()


def compiled_whole():
    module = Toy()
    module.compile()
    return module


class SecondOrder(Toy):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters())


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"build": Manual}, "manual optimization"),
        ({"build": Iterating}, "dataloader_iter"),
        ({"build": OwnBackward}, "overrides backward"),
        ({"build": compiled_whole}, "Compile each of its layers"),
        ({"build": SecondOrder}, "LBFGS"),
        ({"callbacks": [OnExceptionCheckpoint(".")], "enable_checkpointing": True}, "saves on an exception"),
        ({"sync_batchnorm": True}, "sync_batchnorm"),
    ],
)
def test_refused_trainer_options(ranks, arguments, pattern):
    assert_refused(ranks(2), pattern, **arguments)


class Breach(Toy):
    def __init__(self, how):
        super().__init__()
        self.how, total = how, torch.zeros(())
        if how == "collective_in_a_layer":
            self.layers[-1].out.register_forward_hook(lambda *_: dist.all_reduce(torch.zeros(1)))
        if how == "hook_that_edits_a_tensor":
            self.layers[-1].out.register_forward_hook(lambda _, __, output: output + 0 * total.add_(1))

    def training_step(self, batch, batch_idx):
        return getattr(self, self.how)(batch)

    def plain(self, batch):
        return self.loss(self(batch), batch)

    def weight_penalty(self, batch):
        return self.plain(batch) + sum(parameter.square().sum() for parameter in self.parameters())

    def split_weights(self, batch):
        return self.plain(batch) + self.layers[0].qkv.weight.square().sum()

    def other_stage_weights(self, batch):
        return F.linear(self.decode(self.inputs(batch)), self.embed.weight).mean()

    def collective_on_one_rank(self, batch):
        loss = self.plain(batch)
        if dist.get_rank() == 0:
            dist.all_reduce(torch.zeros(1))
        return loss

    def collective_in_a_layer(self, batch):
        return self.plain(batch)

    def hook_that_edits_a_tensor(self, batch):
        return self.plain(batch)

    def hook_from_the_step(self, batch):
        self.layers[-1].out.register_forward_hook(lambda _, __, output: 2 * output)
        return self.plain(batch)

    def checkpoint_across_stages(self, batch):
        return checkpoint(lambda hidden: self.decode(hidden).tanh(), self.inputs(batch), use_reentrant=True).mean()

    def own_backward(self, batch):
        (loss := self.plain(batch)).backward(retain_graph=True)
        return loss

    def no_loss(self, batch):
        self.plain(batch)

    def fails_on_one_rank(self, batch):
        loss = self.plain(batch)
        if dist.get_rank() == dist.get_world_size() - 1:
            raise RuntimeError("out of luck")
        return loss

    def fails_in_backward(self, batch):
        hidden = self.inputs(batch)
        if dist.get_rank() == 0:
            hidden.register_hook(self.explode)
        return self.decode(hidden).mean()

    def explode(self, gradient):
        raise RuntimeError("out of luck")


@pytest.mark.parametrize(("world", "pp"), [(2, 2), (4, 2)])
@pytest.mark.parametrize(
    ("how", "pattern"),
    [
        ("weight_penalty", r"reads \S+, which another pipeline stage owns"),
        ("other_stage_weights", "reads embed.weight, which another pipeline stage owns"),
        ("collective_on_one_rank", "allreduce is called by the steps of only some ranks"),
        ("collective_in_a_layer", "allreduce is called inside the decoder"),
        ("hook_that_edits_a_tensor", "edits a tensor in place"),
        ("hook_from_the_step", "registered during the step"),
        ("checkpoint_across_stages", r"One checkpoint\(\) call"),
        ("own_backward", r"calls backward\(\).*Return the loss"),
        ("no_loss", "must return a scalar loss"),
        ("fails_on_one_rank", "out of luck"),
        ("fails_in_backward", "out of luck"),
    ],
)
def test_a_step_that_breaks_a_rule(ranks, world, pp, how, pattern):
    assert_refused(ranks(world), pattern, build=partial(Breach, how), strategy={"llm": Plan(pp=pp)})


def test_a_step_that_reads_a_split_weight(ranks):
    with closing(ranks(2)) as pool:  # an error under tensor parallelism ends the ranks' connections
        pattern = r"reads layers.0.qkv.weight.*only a share"
        assert_refused(pool, pattern, build=partial(Breach, "split_weights"), strategy={"llm": Plan(tp=2)})


def negative(batch):
    return -1


def deeper_on_one_rank():
    return Toy(depth=8 + dist.get_rank())


def on_meta():
    with torch.device("meta"):
        return Toy()


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"strategy": {"loss_weight": negative}}, "loss_weight= returned -1.0"),
        ({"build": deeper_on_one_rank}, "Ranks 0 and 1 planned differently"),
        ({"build": on_meta}, r"is on the meta device.*weights="),
    ],
)
def test_bad_batches_and_models(ranks, arguments, pattern):
    assert_refused(ranks(2), pattern, **arguments)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(toy.mixed_samples(3 - dist.get_rank()))


def uneven_streams(accumulate):
    with pytest.raises(ValueError, match="batches") as caught:
        trainer = make_trainer({"layout": LAYOUT}, accumulate_grad_batches=accumulate)
        trainer.fit(Toy(), DataLoader(Stream(), collate_fn=collate))
    return str(caught.value)


@pytest.mark.parametrize("accumulate", [1, 4])
def test_ranks_with_different_numbers_of_batches(ranks, accumulate):
    assert_refused(ranks(2), "Rank 1 has 2 batches.*rank 0 has at least 3", uneven_streams, accumulate=accumulate)


class Generating(families.Wrapper):
    def training_step(self, batch, batch_idx):
        self.model.generate(batch["input_ids"][:1, -2:].clamp(min=7), min_new_tokens=2, max_new_tokens=2)
        return super().training_step(batch, batch_idx)


def fit_llava(wrapper=families.Wrapper, truncate=False):
    def edited(samples):
        batch = families.collate(samples)
        return batch | {key: batch[key][:, :30] for key in ("input_ids", "labels", "attention_mask") if truncate}

    samples = [families.sample("llava", n, images=1 + n // 3) for n in range(4)]
    with pytest.raises((ValueError, RuntimeError, AttributeError)) as caught:
        make_trainer({"llm": Plan(pp=2)}).fit(wrapper(families.model("llava")), loader(samples, edited, 2))
    return str(caught.value)


def test_generating_through_a_cut_decoder(ranks):
    assert_refused(ranks(2), r"key-value cache.*generate\(\)", fit_llava, wrapper=Generating)


def test_the_models_own_error_on_one_rank_reaches_all(ranks):
    assert_refused(ranks(2), "Image features and image tokens do not match", fit_llava, truncate=True)
