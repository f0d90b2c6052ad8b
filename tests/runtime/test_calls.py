"""Each batch's step, and the code around the decoder, run once and on one rank."""

from collections import Counter

import pytest
import torch.distributed as dist
from support import families
from support.training import make_trainer
from torch.utils.data import DataLoader

from optimus_lightning import Plan
from optimus_lightning.runtime.executor import Executor

PRESETS = ("auto", "first_stage", "balanced", "phases", "optimus", "disttrain", "dip")
PLACES = ("step", "model", "inner model", "embedding", "head", "end of step")
CALLS = []  # A list on the module would make its batches run one by one.


class Counting(families.Wrapper):
    """A batch is known by its width, which no other batch has."""

    def __init__(self):
        super().__init__(families.model("llava", num_key_value_heads=2))
        CALLS.clear()
        inner = self.model.model
        modules = {"model": self.model, "inner model": inner, "embedding": inner.get_input_embeddings()}
        for place, module in (modules | {"head": self.model.lm_head}).items():
            module.forward = self.counted(place, module.forward)

    def counted(self, place, forward):
        def call(*args, **kwargs):
            CALLS.append((place, (args[0] if args else kwargs["input_ids"]).shape[1]))
            return forward(*args, **kwargs)

        return call

    def training_step(self, batch, batch_idx):
        CALLS.append(("step", batch["input_ids"].shape[1]))
        loss = self.model(**batch).loss
        CALLS.append(("end of step", batch["input_ids"].shape[1]))
        return loss


def batch_of(number):
    samples = [families.sample("llava", number, 1, 3 + number), families.sample("llava", number, number % 2, 2)]
    return families.collate(samples)


def count(strategy, accumulate=1):
    by_replica, rank, world = strategy.get("batch_scope") == "replica", dist.get_rank(), dist.get_world_size()
    share, shares = (rank // strategy["llm"].pp, world // strategy["llm"].pp) if by_replica else (rank, world)
    batches = [batch_of(index * shares + share) for index in range(1 if accumulate == 1 else 2 * accumulate)]
    make_trainer(strategy, accumulate_grad_batches=accumulate).fit(Counting(), DataLoader(batches, batch_size=None))
    own = [] if by_replica and rank % strategy["llm"].pp else [batch["input_ids"].shape[1] for batch in batches]
    assert Counter(CALLS) == Counter((place, width) for place in PLACES for width in own), strategy


def under_every_schedule(llm, accumulate=1, schedules=PRESETS, **strategy):
    for schedule in schedules:
        count({"llm": llm, "schedule": schedule} | strategy, accumulate)


@pytest.mark.parametrize(
    ("world", "llm", "options"),
    [
        (2, Plan(pp=2), {}),
        (2, Plan(pp=2), {"accumulate": 2, "schedules": PRESETS[::3]}),
        (4, Plan(pp=4), {"schedules": PRESETS[1::2]}),
        (4, Plan(pp=2, dp=2), {"batch_scope": "replica", "schedules": PRESETS[::2]}),
        (4, Plan(pp=2, tp=2), {"schedules": PRESETS[::4]}),
    ],
    ids=str,
)
def test_under_every_schedule(ranks, world, llm, options):
    ranks(world).run(under_every_schedule, llm=llm, **options)


@pytest.mark.parametrize(
    ("world", "strategy"),
    [
        (2, {"llm": Plan(pp=1)}),
        (2, {"llm": Plan(tp=2)}),
        (2, {"llm": Plan(pp=2, interleave=2)}),
        (2, {"llm": Plan(pp=2, v_shape=True)}),
        (2, {"llm": Plan(pp=2), "encoders": Plan(pp=2)}),
        (2, {"llm": Plan(pp=2), "memory_limit": 4e5}),
        (4, {"llm": Plan(pp=2, dp=2)}),
    ],
    ids=str,
)
def test_under_other_plans(ranks, world, strategy):
    ranks(world).run(count, strategy=strategy, accumulate=2)


def windows():
    """For each window, the places in the order of their calls, and how many task graphs ran."""
    module, rounds, execute = Counting(), Counter(), Executor.execute
    trainer = make_trainer({"llm": Plan(pp=2), "schedule": "optimus"}, accumulate_grad_batches=3)

    def counted(*args, **kwargs):
        rounds[trainer.global_step] += 1
        return execute(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Executor, "execute", counted)
        trainer.fit(module, DataLoader([batch_of(index % 3) for index in range(9)], batch_size=None))
    order = [place for place, _ in CALLS if "step" in place]
    return [(order[6 * window : 6 * window + 6], rounds[window]) for window in range(3)]


def test_the_batches_of_a_steady_window_overlap_in_one_round(ranks):
    for (first, _), _, steady in ranks(2).run(windows):
        assert first == ["step", "end of step"] * 3
        assert steady == (["step"] * 3 + ["end of step"] * 3, 1)
