"""Batches and loss weights on which pipelined training tends to go wrong, against one process."""

import warnings

import pytest
import torch
import torch.distributed as dist
from support import toy
from support.cases import GRIDS, PAIRS, PRESETS, check, strategy
from support.toy import Toy, collate, sample
from support.training import Observer, assert_close, compare, loader, make_trainer, one_process

from optimus_lightning import Layout, Plan


def sparse_modalities(pp, schedule):
    world = dist.get_world_size()
    steps = [[{"images": 2}], [], [{"images": 1}, {"clips": 2}], []]
    samples = [
        sample(10 * n + r, **(step[r] if r < len(step) else {})) for n, step in enumerate(steps) for r in range(world)
    ]
    run = compare(Toy, samples, collate, strategy(pp, schedule=schedule), batch_size=1)
    assert run.reference.gradients[1]["vision.patch.weight"] is None  # so the comparison required None of ours


@PAIRS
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


@pytest.mark.parametrize(("world", "pp", "batch_size", "microbatch_size"), [(2, 2, 4, 3), (4, 4, 3, 1), (4, 2, 3, 3)])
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


class SampleMean(Toy):
    def loss(self, logits, batch):
        return logits[:, 0].square().mean()


def count_rows(microbatch):
    return len(microbatch["input_ids"])


@pytest.mark.parametrize("loss_weight", ["samples", count_rows])
def test_other_loss_weights(ranks, loss_weight):
    ranks(2).run(check, build=SampleMean, batch_size=3, arguments={"loss_weight": loss_weight, "microbatch_size": 2})


def test_phases_recomputes_what_it_cannot_keep(ranks):
    ranks(2).run(check, batch_size=16, steps=1, arguments={"schedule": "phases", "microbatch_size": 1})
