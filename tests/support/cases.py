"""The grids and presets that a case is tried on, and a short run of the toy model against one process."""

import pytest
import torch.distributed as dist

from optimus_lightning import Plan
from support import toy
from support.toy import LAYOUT, Toy, collate
from support.training import compare

GRIDS = pytest.mark.parametrize(("world", "pp"), [(2, 2), (4, 4), (4, 2)])
PRESETS = pytest.mark.parametrize("schedule", ["first_stage", "balanced", "phases", "optimus"])
# Each grid and each preset at least once.
PAIRS = pytest.mark.parametrize(
    ("world", "pp", "schedule"), [(2, 2, "first_stage"), (4, 4, "balanced"), (2, 2, "phases"), (4, 2, "optimus")]
)
ENDS = pytest.mark.parametrize("layout", [toy.ENDS_IN_STEP, LAYOUT], ids=["ends in the step", "ends on stages"])


def strategy(pp=None, **arguments):
    """Without ``pp``, ``make_trainer`` asks for a pipeline over all ranks."""
    return {"llm": Plan(pp=pp), "layout": LAYOUT} | arguments


def train(build=Toy, steps=2, batch_size=2, arguments=None, **options):
    samples = toy.mixed_samples(steps * batch_size * dist.get_world_size() * options.get("accumulate_grad_batches", 1))
    return compare(build, samples, collate, strategy(**arguments or {}), batch_size, **options)


def check(**options):
    train(**options)
