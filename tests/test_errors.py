"""Bad input raises on every rank, before any update, and says what to change."""

import re
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import OnExceptionCheckpoint, StochasticWeightAveraging
from support import families, toy
from support.toy import LAYOUT, Toy, collate
from support.training import loader, make_trainer
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset

from optimus_lightning import MFU, Encoder, Layout, OptimusStrategy, Plan


def fit(build=Toy, strategy=None, edit=None, **options):
    """Return the message of the error that training raises."""
    samples = [toy.sample(n, images=1 + n % 3) for n in range(8 * dist.get_world_size())]
    trainer = make_trainer({"layout": LAYOUT} | (strategy or {}), **options)
    with pytest.raises((ValueError, RuntimeError)) as caught:
        trainer.fit(build(), loader(samples, lambda part: (edit or dict)(collate(part)), 4))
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
        ({"llm": Plan(pp=2, layers=(3, 4, 1))}, "pp x interleave entries"),
        ({"llm": Plan(layers=(8, 0))}, "position 1 without layers"),
        ({"llm": Plan(pp=2, interleave=8)}, r"8 layers.*16 pipeline positions.*Lower Plan\(pp="),
        ({"encoders": {"video": Plan()}}, "names 'video'.*'vision', 'audio'"),
        ({"encoders": Plan(tp=2)}, "its tp the LLM's tp. Legal plans"),
        ({"encoders": Plan(pp=1), "schedule": "first_stage"}, "contradicts"),
        ({"encoders": {"vision": Plan(layers=(2, 2))}, "schedule": "optimus"}, "contradicts.*'balanced'"),
        ({"layout": None}, r"LLaVA.*Toy holds none.*Layout\(layers="),
        (layout(layers="blocks"), r"Layout\(layers\)='blocks' is not a path"),
        (layout(layers="head"), "must name a ModuleList"),
        (layout(first=("layers",)), "contains the LLM's layers"),
        (layout(layers="audio.blocks", encoders={}) | {"microbatch_size": 4}, "did not call the llm's layers"),
        (layout(encoders={}), r"cannot be split.*batch\['images'\] has shape.*Encoder\(inputs="),
        (layout(encoders={"vision": Encoder(module="vision", inputs="images")}), r"has \d items.*counts="),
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
        (lambda: OptimusStrategy(microbatch_size=1, layout=Layout(split=list)), "Leave microbatch_size= out"),
        (lambda: OptimusStrategy(loss_weight="words"), "'tokens', 'samples'"),
        (lambda: OptimusStrategy(evaluation="remote"), "'gathered' or 'pipelined'"),
        (lambda: OptimusStrategy(weights=3), "folder or Hub name"),
        (lambda: OptimusStrategy(timeout=30), "timedelta"),
        (lambda: OptimusStrategy().full_state_dict(), "not set up yet"),
        (lambda: Layout(first=("embed",)), "need layers="),
        (lambda: Layout(layers="a", encoders={"vision": "vision"}), "maps names to Encoders"),
        (lambda: Encoder(module=torch.nn.ReLU()), "attribute paths"),
        (lambda: Encoder(module="vision", counts="counts"), "needs inputs="),
        (lambda: MFU(peak_flops=0), "positive number"),
    ],
)
def test_bad_arguments(build, pattern):
    with pytest.raises(ValueError, match=pattern):
        build()


def test_the_other_lightning_package_is_named():
    import pytorch_lightning

    for strategy in ("optimus", OptimusStrategy()):
        with pytest.raises(ValueError, match=r"lightning\.pytorch.*not.*pytorch_lightning"):
            pytorch_lightning.Trainer(strategy=strategy)


class Manual(Toy):
    automatic_optimization = False


class Iterating(Toy):
    def training_step(self, dataloader_iter):
        return super().training_step(*next(dataloader_iter)[:2])


class OwnBackward(Toy):
    def backward(self, loss):
        loss.backward()


class ClipsLocally(Toy):
    def on_before_optimizer_step(self, optimizer):
        torch.nn.utils.clip_grad_norm_(self.parameters(), 0.1)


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
        ({"build": OwnBackward}, "overridden LightningModule.backward"),
        ({"build": ClipsLocally}, "clip_grad_norm_.*gradient_clip_val"),
        ({"build": compiled_whole}, "Compile each of its layers"),
        ({"build": SecondOrder}, "LBFGS"),
        ({"callbacks": [StochasticWeightAveraging(0.1)]}, "weight averaging"),
        ({"plugins": [pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))]}, "16-mixed"),
        ({"callbacks": [OnExceptionCheckpoint(".")], "enable_checkpointing": True}, "saving on an exception"),
        ({"sync_batchnorm": True}, "sync_batchnorm"),
    ],
)
def test_refused_trainer_options(ranks, arguments, pattern):
    assert_refused(ranks(2), pattern, **arguments)


class Breach(Toy):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def training_step(self, batch, batch_idx):
        return getattr(self, self.how)(batch)

    def plain(self, batch):
        return self.loss(self(batch), batch)

    def model_twice(self, batch):
        return self.plain(batch) + self.plain(batch)

    def llm_twice(self, batch):
        return self.decode(self.decode(self.inputs(batch))).mean()

    def encoder_twice(self, batch):
        return self.vision(batch["images"]).mean() + self.plain(batch)

    def inner_state(self, batch, detach=False):
        states = [self.inputs(batch)]
        for layer in self.layers:
            states.append(layer(states[-1]))
        return states[-1].mean() + (states[2].detach() if detach else states[2]).mean()

    def detached_inner_state(self, batch):
        return self.inner_state(batch, detach=True)

    def features_in_the_loss(self, batch):
        features = self.vision(batch["images"])
        return self.decode(features).mean() + features.mean()

    def mask_from_embeddings(self, batch):
        hidden = self.inputs(batch)
        keep = hidden.abs().sum(dim=-1, keepdim=True) > 0
        for layer in self.layers:
            hidden = layer(hidden, keep)
        return hidden.mean()

    def pixels_in_the_loss(self, batch):
        return self.plain(batch) * batch["images"].mean()

    def branch_on_pixels(self, batch):
        return self.plain(batch) if batch["images"].abs().sum() > 0 else None

    def other_stage_weights(self, batch):
        return F.linear(self.decode(self.inputs(batch)), self.embed.weight).mean()

    def collective(self, batch):
        return self.all_gather(self.plain(batch), sync_grads=True).mean()

    def checkpoint_across_stages(self, batch):
        return checkpoint(self.decode, self.inputs(batch), use_reentrant=True).mean()

    def text_into_encoder(self, batch):
        return self.decode(self.vision(batch["images"] + self.embed(batch["input_ids"]).mean())).mean()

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
        ("model_twice", "must call the LLM once and each encoder at most once"),
        ("llm_twice", "must call the LLM once"),
        ("encoder_twice", "each encoder at most once"),
        ("inner_state", "bypasses a stage boundary.*inner hidden state"),
        ("detached_inner_state", "NaN.*bypasses a stage boundary"),
        ("features_in_the_loss", "bypasses a stage boundary"),
        ("mask_from_embeddings", "bypasses a stage boundary"),
        ("pixels_in_the_loss", "inputs outside that encoder"),
        ("branch_on_pixels", "inputs outside that encoder"),
        ("other_stage_weights", "reads embed.weight, which another pipeline stage owns"),
        ("collective", "no collective calls"),
        ("checkpoint_across_stages", "spans the stage boundary"),
        ("text_into_encoder", r"come from another encoder or from a Layout\(first=\)"),
        ("no_loss", "must return a scalar loss"),
        ("fails_on_one_rank", "out of luck"),
        ("fails_in_backward", "out of luck"),
    ],
)
def test_a_step_that_breaks_a_rule(ranks, world, pp, how, pattern):
    assert_refused(ranks(world), pattern, build=partial(Breach, how), strategy={"llm": Plan(pp=pp)})


def drop_labels(batch):
    return {key: value for key, value in batch.items() if key != "labels"}


def spoil_one_rank(batch):
    return batch | {"extra": torch.zeros(7)} if dist.get_rank() == 1 else batch


def deeper_on_one_rank():
    return Toy(depth=8 + dist.get_rank())


def on_meta():
    with torch.device("meta"):
        return Toy()


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"edit": drop_labels}, "no 'labels'.*loss_weight="),
        ({"edit": spoil_one_rank}, r"cannot be split.*batch\['extra'\]"),
        ({"edit": spoil_one_rank, "accumulate_grad_batches": 2}, "cannot be split"),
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


class InnerLoss(families.Wrapper):
    def training_step(self, batch, batch_idx):
        output = self.model(**batch, output_hidden_states=True)
        return output.loss + output.hidden_states[1].square().mean()


def fit_llava(wrapper=families.Wrapper, truncate=False, video=False):
    def edited(samples):
        batch = families.collate(samples) | ({"pixel_values_videos": torch.zeros(2, 3)} if video else {})
        return batch | {key: batch[key][:, :30] for key in ("input_ids", "labels", "attention_mask") if truncate}

    samples = [families.sample("llava", n, images=1 + n // 2 % 2) for n in range(4)]
    with pytest.raises(ValueError, match=r"\w") as caught:
        make_trainer("optimus").fit(wrapper(families.model("llava")), loader(samples, edited, 2))
    return str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"wrapper": InnerLoss}, "bypasses a stage boundary"),
        ({"truncate": True}, "cannot be split.*truncation"),
        ({"video": True}, "video is not supported"),
    ],
)
def test_a_recognised_model_that_breaks_a_rule(ranks, arguments, pattern):
    assert_refused(ranks(2), pattern, fit_llava, **arguments)
