"""A resumed run goes on with the samples and random draws of an unbroken one."""

import random
from contextlib import contextmanager

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import toy
from support.checkpoints import Warming, trainer_for
from support.toy import collate
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader


class Numbered(torch.utils.data.Dataset):
    def __init__(self, count, noisy=False):
        self.samples, self.noisy = toy.mixed_samples(count), noisy

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        sample = self.samples[index] | {"index": index}
        noise = torch.rand(()) + random.random() + np.random.rand() if self.noisy else 0
        return sample | {"images": sample["images"] + noise}


class Stream(IterableDataset):
    """It has no length, so Lightning reads it one batch ahead."""

    def __init__(self, count):
        self.data, self.next = Numbered(count), 0

    def __iter__(self):
        own = range(dist.get_rank(), len(self.data), dist.get_world_size())
        while self.next < len(own):
            self.next += 1
            yield self.data[own[self.next - 1]]
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def collate_numbered(samples):
    return collate(samples) | {"index": torch.tensor([sample["index"] for sample in samples])}


class Planning(Warming):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # this builds the loader before its state is restored
        return super().configure_optimizers()


class Diary(pl.Callback):
    """Notes each step's epoch, logging step and samples, and saves after the given numbers of batches."""

    def __init__(self, folder=None, saves=()):
        self.folder, self.saves, self.steps, self.window, self.batches = folder, saves, {}, [], 0

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.window += batch["index"].tolist()

    def on_before_optimizer_step(self, trainer, module, optimizer):
        logged = trainer.fit_loop.epoch_loop._batches_that_stepped
        self.steps[trainer.global_step], self.window = (trainer.current_epoch, logged, self.window), []

    def on_train_batch_end(self, trainer, *_):
        self.batches += 1
        if self.batches in self.saves:
            trainer.save_checkpoint(self.folder / f"{self.batches}.ckpt")

    def on_train_epoch_end(self, trainer, module):
        if self.saves:
            trainer.save_checkpoint(self.folder / f"end-{self.batches}.ckpt")


LOADERS = {
    "stateful": lambda size: StatefulDataLoader(Numbered(20, noisy=True), size, True, collate_fn=collate_numbered),
    "workers": lambda size: StatefulDataLoader(Numbered(20), size, True, num_workers=2, collate_fn=collate_numbered),
    "plain": lambda size: DataLoader(Numbered(20), size, True, collate_fn=collate_numbered),
    "own shuffle": lambda size: StatefulDataLoader(Numbered(10), size, True, collate_fn=collate_numbered),
    "stream": lambda size: StatefulDataLoader(Stream(20), size, collate_fn=collate_numbered),
}
# Before the first step no loader or random state is kept, so only loaders without either resume from there.
RESUMED = {
    "stateful": ("5", "end-5", "6", "7", "8", "end-7"),
    "workers": ("1", "8"),
    "plain": ("1", "5", "7"),
    "own shuffle": ("end-5", "7"),
    "stream": ("5", "end-5", "8"),
}


@contextmanager
def repeatable(seed):
    """The pool's ranks are daemons, which may start no workers, and outlive a test's settings."""
    config = torch.multiprocessing.current_process()._config
    config["daemon"] = False
    torch.multiprocessing.set_start_method("fork", force=True)
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
    try:
        yield
    finally:
        config["daemon"] = True
        torch.use_deterministic_algorithms(False)


def run_on(kind, diary, resume=None, steps=7, size=2, accumulate=2, plan=None):
    """An epoch is 5 batches on two ranks, which makes 3 steps."""
    options = {"max_epochs": -1, "max_steps": steps, "accumulate_grad_batches": accumulate, "deterministic": True}
    module = Planning(dropout=0.2)
    with repeatable(dist.get_rank() + (10 if resume else 0)):
        trainer = trainer_for(plan, [diary], use_distributed_sampler=kind != "own shuffle", **options)
        trainer.fit(module, LOADERS[kind](size), ckpt_path=resume)
    return trainer.strategy.full_state_dict()


def resumed_in_mid_epoch(kind, folder):
    unbroken = Diary(folder, saves=(1, 5, 6, 7, 8))
    expected = run_on(kind, unbroken)
    if "end-7" in RESUMED[kind]:
        run_on(kind, Diary(folder, saves=(0,)), steps=4)
    # In the first window; an epoch's last batch and its end; its next batch; a step; a window; max_steps.
    for name, step in {"1": 0, "5": 3, "end-5": 3, "6": 3, "7": 4, "8": 4, "end-7": 4}.items():
        if name in RESUMED[kind]:
            weights = run_on(kind, diary := Diary(), folder / f"{name}.ckpt")
            assert diary.steps == {key: value for key, value in unbroken.steps.items() if key >= step}, name
            torch.testing.assert_close(weights, expected, rtol=0, atol=0, msg=f"{name}: {{}}".format)
    return [samples for _, _, samples in unbroken.steps.values()]


@pytest.mark.parametrize("kind", LOADERS)
def test_a_resumed_run_is_bit_identical(ranks, kind, tmp_path):
    order, other = ranks(2).run(resumed_in_mid_epoch, kind=kind, folder=tmp_path)
    assert order != other and (order[:3] != order[3:6] or kind == "stream")


def samples_seen(folder, saves=(), **options):
    run_on("stateful", diary := Diary(folder, saves), **options)
    return {step: samples for step, (_, _, samples) in diary.steps.items()}


def test_another_world_size_goes_on_with_the_same_samples(ranks, tmp_path):
    def merged(parts):
        return {step: sorted(index for part in parts for index in part[step]) for step in parts[0]}

    unbroken = merged(ranks(2).run(samples_seen, folder=tmp_path, saves=(8,)))
    options = {"folder": tmp_path, "resume": tmp_path / "8.ckpt"}
    for world, size, accumulate in ((4, 1, 2), (4, 2, 1), (2, 1, 4)):
        resumed = merged(ranks(world).run(samples_seen, size=size, accumulate=accumulate, **options))
        assert resumed == {step: unbroken[step] for step in (4, 5, 6)}
