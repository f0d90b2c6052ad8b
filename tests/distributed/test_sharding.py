"""Sharded optimizer state, checkpoints that move between plans, and batches that belong to a replica."""

import itertools
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from support import toy
from support.toy import ENDS_IN_STEP, LAYOUT, Toy, collate
from support.training import (
    Observer,
    assert_close,
    assert_same_weights,
    compare_unobserved,
    loader,
    make_trainer,
    one_process,
    windows,
)
from torch.utils.data import DataLoader, DistributedSampler

from optimus_lightning import Plan, internals
from optimus_lightning.checkpoint.loading import Saved
from optimus_lightning.distributed import buckets, wire
from optimus_lightning.distributed.buckets import Bucket
from optimus_lightning.distributed.collectives import Communicator
from optimus_lightning.distributed.consensus import combine
from optimus_lightning.distributed.groups import host_world
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.parts import Part, Split, assemble
from optimus_lightning.runtime.engine import Engine

PLANS = [
    {"llm": Plan(pp=1)},
    {"llm": Plan(pp=2, tp=2), "encoders": Plan(pp=2)},
    {"llm": Plan(pp=1, tp=4), "encoders": Plan(tp=2), "layout": ENDS_IN_STEP},
    {"llm": Plan(pp=4), "encoders": {"vision": Plan(pp=4)}, "shard_optimizer": False},
    {"llm": Plan(pp=1, tp=2), "encoders": Plan(tp=2)},
]


class Tuned(Toy):
    def __init__(self, optimizer="AdamW"):
        super().__init__(depth=4, tied=True)
        self.kind = getattr(torch.optim, optimizer)
        toy.with_four_heads(self)

    def configure_optimizers(self):
        groups = [{"params": [p for p in self.parameters() if (p.ndim > 1) == wide]} for wide in (False, True)]
        groups[0]["lr"] = 3e-2
        # A large epsilon keeps the update in proportion to the gradient, so that a wrong one shows.
        return self.kind(groups, lr=1e-2, **{} if self.kind is torch.optim.Adafactor else {"eps": 1e-2})


def state_and_traffic(optimizer, strategy):
    with mock.patch.object(
        Communicator, "all_reduce", autospec=True, side_effect=Communicator.all_reduce
    ) as all_reduce:
        run = compare_unobserved(
            lambda: Tuned(optimizer),
            toy.mixed_samples(24),
            collate,
            {"layout": LAYOUT, **strategy},
            gradient_clip_val=0.3,
        )
    (used,) = run.trainer.optimizers
    values = sum(entry["exp_avg"].numel() for entry in used.state.values() if "exp_avg" in entry)
    return values, sum(p.numel() for p in run.reference.module.parameters()), all_reduce.call_count


@pytest.mark.parametrize("strategy", [{"llm": Plan(pp=1)}, {"llm": Plan(pp=2), "encoders": Plan(pp=2)}], ids=str)
def test_each_moment_is_kept_once_and_no_gradient_is_all_reduced(ranks, strategy):
    values, totals, all_reduces = zip(
        *ranks(4).run(state_and_traffic, optimizer="AdamW", strategy=strategy), strict=True
    )
    assert sum(values) == totals[0] and max(values) < 0.3 * totals[0] and not any(all_reduces)


def test_sharding_can_be_turned_off(ranks):
    strategy = {"llm": Plan(pp=1), "shard_optimizer": False}
    assert all(
        kept == total for kept, total, _ in ranks(2).run(state_and_traffic, optimizer="AdamW", strategy=strategy)
    )


@pytest.mark.parametrize("optimizer", ["Adagrad", "NAdam", "RMSprop", "Adafactor"])
def test_other_optimizers_match_one_process(ranks, optimizer):
    ranks(2).run(state_and_traffic, optimizer=optimizer, strategy={"llm": Plan(pp=1)})


class Meddling(Toy):
    """Hooks that edit the gradient, read the new weights at once, and replace a parameter's data."""

    def __init__(self):
        super().__init__(depth=2)
        self.seen = []

    def on_before_optimizer_step(self, optimizer):
        self.head.weight.grad = 2 * self.head.weight.grad
        self.norm.bias.grad = None

    def on_train_batch_end(self, *_):
        self.seen.append(torch.cat([p.detach().flatten() for p in self.parameters()]))
        self.head.weight.data = self.head.weight.data.clamp(-0.2, 0.2)


def meddled(shard):
    module = Meddling()
    strategy = {"layout": LAYOUT, "llm": Plan(pp=1), "shard_optimizer": shard}
    make_trainer(strategy).fit(module, loader(toy.mixed_samples(24), collate, 2))
    assert all(p.untyped_storage().nbytes() == p.nbytes and type(p) is torch.nn.Parameter for p in module.parameters())
    return torch.stack(module.seen)


def test_hooks_see_and_edit_what_they_would_without_sharding(ranks):
    for sharded, plain in zip(*(ranks(2).run(meddled, shard=shard) for shard in (True, False)), strict=True):
        assert_close(sharded, plain, 1e-6, "weights after each step")


def many_small_terms():
    """In bf16, a sum stops growing once it is 256 times its terms."""
    gradients = []
    for count in (1, 400):
        observer, strategy = Observer(), {"layout": LAYOUT, "llm": Plan(pp=1), "microbatch_size": 1}
        trainer = make_trainer(strategy, precision="bf16-true", callbacks=[observer])
        trainer.fit(Toy(depth=1), loader([toy.sample(0)] * 2 * count, collate, count))
        gradients.append(observer.gradients[0]["head.weight"])
    assert gradients[1].dtype == torch.float32
    assert_close(gradients[1], gradients[0], 0.02, "the mean of equal gradients")


def test_bf16_gradients_add_up_in_fp32(ranks):
    ranks(2).run(many_small_terms)


def moved(folder, order):
    """One step under each plan in turn, through a checkpoint."""
    samples, path = toy.mixed_samples(8 * len(order)), None
    for step, index in enumerate(order):
        trainer = make_trainer({"layout": LAYOUT, **PLANS[index]}, max_steps=step + 1)
        trainer.fit(Tuned(), loader(samples, collate, 2), ckpt_path=path)
        trainer.save_checkpoint(path := f"{folder}/{step}.ckpt")
    assert_same_weights(trainer, one_process(Tuned(), map(collate, windows(samples, 2))).module, 1e-4)


def test_checkpoints_move_out_of_and_into_every_plan(ranks, tmp_path):
    ranks(4).run(moved, folder=str(tmp_path), order=[0, 1, 2, 3, 4, 0])


def from_ddp(path):
    samples = toy.mixed_samples(16)
    first = make_trainer({"layout": LAYOUT, "llm": Plan(pp=1), "shard_optimizer": False}, max_steps=1)
    first.fit(Tuned(), loader(samples, collate, 2))
    whole = first._checkpoint_connector.dump_checkpoint()
    del whole["optimizer_states"][0]["parameter_names"]
    if first.is_global_zero:
        torch.save(whole, path)
    dist.barrier()
    trainer = make_trainer({"layout": LAYOUT, **PLANS[1]})
    trainer.fit(Tuned(), loader(samples, collate, 2), ckpt_path=path)
    assert_same_weights(trainer, one_process(Tuned(), map(collate, windows(samples, 2))).module, 1e-4)


def test_an_ordinary_checkpoint_resumes_split_and_sharded(ranks, tmp_path):
    ranks(4).run(from_ddp, path=str(tmp_path / "plain.ckpt"))


def one_model_through_all_plans():
    module, reference, samples = Tuned(), Tuned(), toy.mixed_samples(8)
    for plan in (PLANS[1], PLANS[2], PLANS[0], PLANS[1]):
        trainer = make_trainer({"layout": LAYOUT, **plan})
        trainer.fit(module, loader(samples, collate, 2))
        assert_same_weights(trainer, one_process(reference, [collate(samples)]).module, 1e-4)


def test_a_model_that_was_split_can_be_cut_again(ranks):
    ranks(4).run(one_model_through_all_plans)


class Filtering(Tuned):
    def state_dict(self, *args, **kwargs):
        return {name: value for name, value in super().state_dict().items() if "qkv" in name}


def filtered(path):
    trainer = make_trainer({"layout": LAYOUT, **PLANS[4]})
    trainer.fit(Filtering(), loader(toy.mixed_samples(4), collate, 2))
    trainer.save_checkpoint(path)
    saved = Saved(path)
    weights = saved.fetch(saved.checkpoint)["state_dict"]
    for name, value in trainer.strategy.full_state_dict().items():
        assert torch.equal(weights[name], value) and len(value) == 3 * toy.WIDTH


def test_an_overridden_state_dict_saves_whole_weights(ranks, tmp_path):
    ranks(2).run(filtered, path=str(tmp_path / "filtered.ckpt"))


class Blockwise(Tuned):
    def on_train_end(self):
        self.trainer.optimizers[0].state[self.layers[0].qkv.weight]["absmax"] = torch.rand(3)


def odd_state(path):
    trainer = make_trainer({"layout": LAYOUT, **PLANS[4]})
    trainer.fit(Blockwise(), loader(toy.mixed_samples(4), collate, 2))
    with pytest.raises(OptimusError, match=r"'absmax' for layers\.0\.qkv\.weight"):
        trainer.save_checkpoint(path)


def test_state_that_cannot_be_joined_is_not_saved(ranks, tmp_path):
    ranks(2).run(odd_state, path=str(tmp_path / "odd.ckpt"))


def watched_on_one_rank():
    callbacks = [] if dist.get_rank() else [pl.callbacks.LambdaCallback(on_train_batch_end=lambda *_: None)]
    compare_unobserved(Tuned, toy.mixed_samples(8), collate, {"layout": LAYOUT, **PLANS[0]}, callbacks=callbacks)


def test_a_callback_on_one_rank_only(ranks):
    ranks(2).run(watched_on_one_rank)


def divided_among_ranks():
    samples = toy.mixed_samples(8)
    training = DataLoader(samples, 2, sampler=DistributedSampler(samples), collate_fn=collate)
    with pytest.raises(OptimusError, match="among 1 replicas, but its sampler has num_replicas=2"):
        make_trainer({"layout": LAYOUT, "batch_scope": "replica"}).fit(Tuned(), training)


def test_replica_batches_refuse_a_sampler_for_ranks(ranks):
    ranks(2).run(divided_among_ranks)


class Counting(Tuned):
    def validation_step(self, batch, batch_idx):
        self.log("samples", float(len(batch["labels"])), reduce_fx="sum", sync_dist=True)


def small_batches(folder, llm, replicas):
    """A global batch of 2 on 4 ranks, stopped and resumed, with Lightning's own sampler."""
    samples, path = toy.mixed_samples(12), None
    for steps in (2, 6):
        strategy = {"layout": LAYOUT, "llm": llm, "batch_scope": "replica"}
        trainer = make_trainer(strategy, use_distributed_sampler=True, max_steps=steps)
        training = DataLoader(samples, 2 // replicas, collate_fn=collate, shuffle=True)
        trainer.fit(Counting(), training, DataLoader(samples, collate_fn=collate), ckpt_path=path)
        trainer.save_checkpoint(path := f"{folder}/{steps}.ckpt")
    assert trainer.callback_metrics["samples"] == 12
    order = torch.randperm(12, generator=torch.Generator().manual_seed(trainer.train_dataloader.sampler.seed)).tolist()
    batches = [collate([samples[index] for index in order[start : start + 2]]) for start in range(0, 12, 2)]
    assert_same_weights(trainer, one_process(Tuned(), batches).module, 1e-4)


@pytest.mark.parametrize(("llm", "replicas"), [(Plan(pp=2, tp=2), 1), (Plan(pp=2), 2)])
def test_a_global_batch_smaller_than_the_device_count(ranks, tmp_path, llm, replicas):
    ranks(4).run(small_batches, folder=str(tmp_path), llm=llm, replicas=replicas)


class Borrowing(Toy):
    """Its encoder's arguments use a weight of the LLM's, which so gets gradient after the LLM's last task."""

    def inputs(self, batch):
        return super().inputs(batch | {"images": batch["images"] * self.layers[0].norm.weight[:6]})


class Reconsidering(Toy):
    """From its fourth update on, it runs the decoder once more than the schedule has foreseen."""

    def decode(self, hidden):
        first = super().decode(hidden)
        return first if self.updates < 3 else first + super().decode(0.5 * first)

    def configure_optimizers(self):
        self.schedule = torch.optim.lr_scheduler.ConstantLR(optimizer := super().configure_optimizers(), 1.0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self.schedule, "interval": "step"}}

    @property
    def updates(self):
        return self.schedule.last_epoch


def reduce_scattered(build, samples, strategy, **options):
    """Return how often each update summed a bucket, and how many batches its last round had."""
    sums, batches, reduce, finish = [[]], [], Bucket.reduce, Engine.finish

    def counting(bucket, whole):
        assert not whole
        sums[-1].append(bucket)
        return reduce(bucket, whole)

    def finishing(engine, rounds, steps, *rest):
        outcome = finish(engine, rounds, steps, *rest)
        batches.append(len(steps))
        sums.append([])
        return outcome

    with mock.patch.object(Bucket, "reduce", counting), mock.patch.object(Engine, "finish", finishing):
        compare_unobserved(build, samples, collate, strategy, **options)
    return [len(buckets) / len(set(buckets)) for buckets in sums[:-1]], batches


def scattered_windows(build, layout, accumulate):
    samples, strategy = toy.mixed_samples(5 * 8 * accumulate), {"layout": layout, "llm": Plan(pp=2, dp=2)}
    options = {"accumulate_grad_batches": accumulate, "gradient_clip_val": 0.3, "tolerance": 1e-4}
    return reduce_scattered(lambda: build(depth=4), samples, strategy, **options)


@pytest.mark.parametrize(("layout", "accumulate"), [(LAYOUT, 1), (ENDS_IN_STEP, 3)], ids=["one batch", "three"])
def test_reduce_scattered_gradients_match_one_process(ranks, layout, accumulate):
    for sums, batches in ranks(4).run(scattered_windows, build=Toy, layout=layout, accumulate=accumulate):
        assert sums[-1] == 1 and batches == [1] + [accumulate] * 4


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_call_that_was_not_foreseen_has_the_gradients_summed_again(ranks, accumulate):
    for sums, _ in ranks(4).run(scattered_windows, build=Reconsidering, layout=ENDS_IN_STEP, accumulate=accumulate):
        assert sums[2:] == [1, 2, 1]


def borrowed():
    samples = [toy.sample(index, images=1) for index in range(16)]
    return reduce_scattered(lambda: Borrowing(depth=2), samples, {"layout": LAYOUT, "llm": Plan(pp=1)})[0]


def test_a_gradient_that_comes_after_its_sum_counts(ranks):
    assert all(max(sums) == 2 for sums in ranks(2).run(borrowed))


def merged_in_a_tree():
    with mock.patch.object(wire, "to_frames", side_effect=wire.to_frames) as to_frames:
        merged = combine(str(dist.get_rank()) * 3000, "".join, host_world(None))
    return merged, to_frames.call_count


@pytest.mark.parametrize("world", [2, 4])
def test_reports_merge_in_rank_order(ranks, world):
    assert ranks(world).run(merged_in_a_tree) == [("".join(str(rank) * 3000 for rank in range(world)), 1)] * world


@given(st.integers(0, 1), st.integers(1, 3), st.integers(1, 4), st.integers(4, 9), st.integers(1, 5))
def test_parts_assemble_to_the_whole(dim, fused, tp_size, size, replicas):
    whole, pieces = torch.arange(float(fused * size * 3)).view(fused * size, 3).transpose(0, dim), []
    for tp_rank in range(tp_size):
        part = Part(tuple(whole.shape), Split(dim, fused), tp_rank, tp_size)
        count = part.take(whole).numel()
        for span in itertools.pairwise(count * index // replicas for index in range(replicas + 1)):
            pieces.append((part._replace(span=span), part._replace(span=span).take(whole)))
    assert torch.equal(assemble(pieces[::-1]), whole)


def sums_started_in_backward():
    """Whether each bucket's sum of the second step started inside a backward."""
    inside, reduce = [], buckets.Bucket.reduce

    def spy(bucket, whole):
        inside.append((bucket.llm, internals.current_graph_task() >= 0))
        return reduce(bucket, whole)

    strategy = {"layout": toy.ENDS_IN_STEP, "llm": Plan(pp=1)}
    with mock.patch.object(buckets, "HOST_BUCKET_BYTES", 4096), mock.patch.object(buckets.Bucket, "reduce", spy):
        compare_unobserved(toy.Toy, [toy.sample(n, images=1, clips=1) for n in range(16)], toy.collate, strategy)
    return [within for llm, within in inside if llm][-4:]


def test_the_sum_overlaps_the_last_backward(ranks):
    assert ranks(2).run(sums_started_in_backward) == [[True] * 4] * 2
