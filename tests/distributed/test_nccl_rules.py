"""Under NCCL's rules, every first step ends and gradients are right. STEPS=200 in the environment tries more plans."""

import os
import random
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist
from support import toy
from support.cases import train
from support.strict import nccl_rules
from support.training import loader, make_trainer

from optimus_lightning import Plan
from optimus_lightning.distributed import buckets
from optimus_lightning.runtime.engine import Engine
from optimus_lightning.schedule.presets import PRESETS

STEPS = int(os.environ.get("STEPS", 0))
TIMEOUT = timedelta(seconds=40)


def gradients(plan):
    """The second step sums its gradients in the middle of its program, in several buckets."""
    build = lambda: toy.Toy(depth=4)  # noqa: E731
    with nccl_rules() as made, mock.patch.object(buckets, "HOST_BUCKET_BYTES", 4096):
        run = train(build, steps=3, arguments={"llm": plan, "encoders": Plan(pp=1), "timeout": TIMEOUT})
    groups = run.trainer.strategy._engine.groups
    communicators = [*groups.tp_groups.values(), *groups.dp_groups.values()]
    warming = made[: 6 * len(communicators)]
    assert {communicator for communicator, _ in warming} == {communicator for communicator, _ in made}
    for communicator in communicators:
        assert max(size for one, size in warming if one is communicator) >= 4096


@pytest.mark.parametrize("plan", [Plan(pp=2, dp=2), Plan(pp=2, tp=2), Plan(pp=1)], ids=str)
def test_gradients_match_one_process(ranks, plan):
    ranks(4).run(gradients, plan=plan)


def first_step(seed):
    draw, world = random.Random(seed), dist.get_world_size()
    schedule = draw.choice(sorted(PRESETS))
    least = {"disttrain": 3, "auto": 1}.get(schedule, 2)
    grids = [(pp, tp) for pp in (1, 2, 3, 4) for tp in (1, 1, 2) if world % (pp * tp) == 0 and pp >= least]
    schedule, (pp, tp) = (schedule, draw.choice(grids)) if grids else ("auto", (2, 1))
    interleave = draw.choice([1, 2]) if PRESETS[schedule].interleaves and pp > 1 else None
    arguments = {"llm": Plan(pp=pp, tp=tp, interleave=interleave), "schedule": schedule, "timeout": TIMEOUT}
    arguments["layout"], rows = draw.choice([toy.LAYOUT, toy.ENDS_IN_STEP]), draw.randint(1, 3)
    samples = [toy.sample(n, draw.choice([0, 0, 1, 2, 8]), draw.choice([0, 0, 1])) for n in range(world * rows)]
    finish = Engine.finish

    def hopeful(engine, *args):
        engine._one_round = True  # as in a steady step, which starts its sums before its program ends
        return finish(engine, *args)

    trainer = make_trainer(arguments)
    with nccl_rules(), mock.patch.object(Engine, "finish", hopeful):
        trainer.fit(toy.Toy(), loader(samples, toy.collate, rows))
    return trainer.global_step


CASES = sorted(((2, 4, 4, 6, 8)[seed % 5], seed) for seed in range(STEPS)) or [(4, seed) for seed in range(4)]


@pytest.mark.parametrize(("world", "seed"), CASES)
def test_a_first_step_ends(ranks, world, seed):
    assert ranks(world).run(first_step, seed=seed) == [1] * world
