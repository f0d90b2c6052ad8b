"""Every plan and preset, and every recognised family, against one process."""

from itertools import cycle

import pytest
import torch.distributed as dist
from support import families, toy
from support.training import OWN_SCHEDULE, compare

from optimus_lightning import Encoder, Layout, Plan
from optimus_lightning.schedule import presets
from optimus_lightning.schedule.preset import Encoders

# disttrain needs more stages than these grids have, and is in test_auto.py.
PRESETS = [name for name, preset in presets.PRESETS.items() if preset.encoders is not Encoders.UNITS]
GRIDS = {"pp2": (2, 2), "pp4": (4, 4), "pp2-dp2": (4, 2)}


def train_toy(strategy, batch_size=4):
    samples = toy.mixed_samples(2 * batch_size * dist.get_world_size())
    run = compare(toy.Toy, samples, toy.collate, {"layout": toy.LAYOUT} | strategy, batch_size)
    return {name for name, parameter in run.module.named_parameters() if not parameter.is_meta}


def train_family(family, strategy, batch_size=4):
    samples = families.mixed_samples(family, 2 * batch_size * dist.get_world_size())
    compare(lambda: families.Wrapper(families.model(family)), samples, families.collate, strategy, batch_size)


def layers_of(names, prefix="layers."):
    return sorted({int(name.removeprefix(prefix).split(".")[0]) for name in names if name.startswith(prefix)})


@pytest.mark.parametrize("schedule", PRESETS)
@pytest.mark.parametrize("grid", GRIDS)
def test_presets_match_one_process(ranks, grid, schedule):
    world, pp = GRIDS[grid]
    held = ranks(world).run(train_toy, strategy={"llm": Plan(pp=pp), "schedule": schedule, "layout": toy.ENDS_IN_STEP})
    assert sorted(layer for names in held[:pp] for layer in layers_of(names)) == list(range(8))
    towers = [layers_of(names, "vision.blocks.") for names in held[:pp]]
    if presets.PRESETS[schedule].chained:
        assert sorted(layer for layers in towers for layer in layers) == [0, 1, 2, 3]
    else:
        assert towers == [[0, 1, 2, 3]] * pp


@pytest.mark.parametrize(("grid", "schedule"), list(zip(cycle(GRIDS), PRESETS)))
def test_interleaved_presets_match_one_process(ranks, grid, schedule):
    world, pp = GRIDS[grid]
    ranks(world).run(train_toy, strategy={"llm": Plan(pp=pp, interleave=2), "schedule": schedule}, batch_size=3)


# Each family meets a third of the presets, and each preset a third of the families.
@pytest.mark.parametrize(
    ("family", "grid", "schedule"),
    [
        (family, list(GRIDS)[(row + column // 3) % len(GRIDS)], schedule)
        for row, family in enumerate(families.FAMILIES)
        for column, schedule in enumerate(PRESETS)
        if (row + column) % 3 == 0
    ],
)
def test_families_match_one_process(ranks, family, grid, schedule):
    """At pp=4, Qwen3-VL's deepstack features are added on three stages. Both Qwens need M-RoPE on all of them."""
    world, pp = GRIDS[grid]
    strategy = {"llm": Plan(pp=pp), "schedule": schedule, "microbatch_size": 2}
    strategy |= OWN_SCHEDULE if schedule == "auto" else {}
    ranks(world).run(train_family, family=family, strategy=strategy)


@pytest.mark.parametrize("family", families.FAMILIES)
@pytest.mark.parametrize("strategy", ["optimus", {"llm": Plan(pp=2)}], ids=["bare", "pp=2"])
def test_a_family_is_recognised(ranks, family, strategy):
    ranks(2).run(train_family, family=family, strategy=strategy)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_family_with_its_encoder_cut(ranks, family):
    strategy = {"llm": Plan(layers=(0, 1, 2, 1)), "encoders": Plan(layers=(1, 3, 0, 0)), "schedule": "balanced"}
    ranks(4).run(train_family, family=family, strategy=strategy)


def test_each_rank_holds_only_its_own_part(ranks):
    first, last = ranks(2).run(train_toy, strategy={"llm": Plan(layers=(2, 1, 4, 1))})
    assert (layers_of(first), layers_of(last)) == ([0, 1, 3, 4, 5, 6], [2, 7])
    assert "embed.weight" in first - last
    assert {"head.weight", "norm.weight"} <= last - first


@pytest.mark.parametrize(("world", "plan"), [(1, Plan()), (2, Plan(pp=1)), (1, Plan(interleave=2)), (3, Plan())])
def test_other_grids(ranks, world, plan):
    ranks(world).run(train_toy, strategy={"llm": plan})


@pytest.mark.parametrize("schedule", PRESETS)
def test_a_minimal_layout_replicates_the_rest(ranks, schedule):
    """What the layout does not name stays with the step, on every rank."""
    layout = Layout(layers="layers", encoders={"vision": Encoder(module="vision")})
    held = ranks(2).run(train_toy, strategy={"layout": layout, "microbatch_size": 4, "schedule": schedule})
    assert all({"embed.weight", "head.weight", "audio.patch.weight"} <= names for names in held)
