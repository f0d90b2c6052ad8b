"""What set-up chooses where the arguments leave the plan open, and the reason that it gives."""

import os
import re
from dataclasses import replace

import pytest
import torch

from optimus_lightning.errors import OptimusError
from optimus_lightning.planner import choose as choosing
from optimus_lightning.planner.choice import Request
from optimus_lightning.planner.cluster import Cluster
from optimus_lightning.planner.costs import GPU
from optimus_lightning.planner.plan import Plan
from optimus_lightning.planner.transformer import Transformer, shapes_from
from optimus_lightning.runtime.setup import _device_memory
from optimus_lightning.schedule.placement import Grid

VISION = Transformer(layers=32, width=1280, heads=16)
SMALL = Transformer(layers=8, width=1024, heads=16, vocabulary=32000)
QWEN_7B = Transformer(layers=28, width=3584, heads=28, kv_heads=4, mlp=18944, gated=True, vocabulary=152064)
QWEN_72B = replace(QWEN_7B, layers=80, width=8192, heads=64, kv_heads=8, mlp=29568)


def chosen(model=SMALL, world=4, per_node=8, gib=80, precision="bf16-mixed", lora=False, **arguments):
    shapes = shapes_from({"llm": model, "vision": VISION})
    for name, shape in shapes.items() if lora else ():
        sizes = tuple(each._replace(trained=each.trained / 200) for each in shape.sizes)
        shapes[name] = replace(shape, sizes=sizes, shared=shape.shared._replace(trained=0))
    request = Request(**{"llm": None, "encoders": None, "schedule": "auto"} | arguments)
    return choosing.choose(request, shapes, world, GPU, Cluster.around(GPU, per_node, gib * 2**30), precision)


@pytest.mark.parametrize(
    "arguments", [{}, {"llm": Plan()}, {"llm": Plan(dp=4)}, {"llm": Plan(layers=(8,))}, {"encoders": Plan()}], ids=str
)
def test_a_model_that_fits_gets_no_pipeline_and_no_search(monkeypatch, arguments):
    monkeypatch.delattr(choosing, "search")
    monkeypatch.delattr(choosing, "play")
    choice = chosen(**arguments)
    assert (choice.placement.grid, choice.schedule, choice.gathers) == (Grid(1, 4), "auto", True)
    assert re.fullmatch(r"the whole model fits on each device \(\d+\.\d of 72\.0 GiB\)", choice.reason)


def test_a_given_tp_needs_no_pipeline():
    choice = chosen(llm=Plan(tp=2))
    assert choice.placement.grid == Grid(1, 2, 2) and choice.gathers
    assert choice.reason.startswith("a share of the model at tp=2 fits")


@pytest.mark.parametrize(
    "arguments",
    [
        {"llm": Plan(pp=2)},
        {"llm": Plan(dp=2)},
        {"llm": Plan(layers=(3, 5))},
        {"llm": Plan(interleave=1)},
        {"llm": Plan(v_shape=True)},
        {"encoders": Plan(pp=2)},
        {"encoders": Plan(dp=2)},
        {"schedule": "optimus"},
    ],
    ids=str,
)
def test_arguments_that_speak_of_stages_get_a_pipeline(arguments):
    choice = chosen(**arguments)
    assert choice.placement.grid.pp > 1 and (choice.reason, choice.gathers) == ("asked", True)


def test_an_encoder_plan_that_fits_no_grid_is_refused():
    with pytest.raises(OptimusError, match="Legal plans"):
        chosen(encoders=Plan(pp=3))


def test_pp_1_is_kept_even_if_it_does_not_seem_to_fit():
    assert chosen(llm=Plan(pp=1)).reason == "asked"
    with pytest.warns(UserWarning, match="even the leanest plan"):
        choice = chosen(QWEN_7B, llm=Plan(pp=1))
    assert (choice.placement.grid.pp, choice.reason, choice.gathers) == (1, "asked", True)


def test_7b_needs_a_pipeline_to_train_in_full_and_none_for_lora():
    full = chosen(QWEN_7B, 8)
    assert full.placement.grid.pp > 1 and full.gathers
    assert re.fullmatch(r"the whole model would need 1\d\d\.\d of a device's 72\.0 GiB", full.reason)
    assert chosen(QWEN_7B, 8, lora=True).placement.grid == Grid(1, 8)


def test_72b_is_split_both_ways_and_cannot_be_gathered():
    choice = chosen(QWEN_72B, 64, precision="bf16-true")
    assert choice.placement.grid.pp > 1 and choice.placement.grid.tp > 1 and not choice.gathers


def test_optimizer_state_and_activations_count():
    def stages(**arguments):
        return chosen(QWEN_7B, 8, precision="bf16-true", **arguments).placement.grid.pp

    assert stages(gib=94) == 1 < stages(gib=94, shard_optimizer=False)
    assert stages(memory_limit=2**30) == 1 < stages()


@pytest.mark.parametrize(("gathering", "pp"), [((2, 4, 8), 4), ((2,), 2), ((8,), 4)])
def test_a_pipeline_that_gathers_wins_if_it_is_about_as_fast(monkeypatch, gathering, pp):
    """Four stages are the fastest here. Two take 3% longer, and eight 18%."""
    monkeypatch.setattr(choosing, "_gathers", lambda job, trial: trial.choice.placement.grid.pp in gathering)
    assert chosen(QWEN_7B, 8, gib=76, precision="bf16-true", llm=Plan()).placement.grid.pp == pp


def test_a_faster_pipeline_is_named_only_across_nodes():
    slow = chosen(QWEN_7B, 8, per_node=1, gib=94, precision="bf16-true")
    assert slow.placement.grid == Grid(1, 8)
    assert re.search(r"GiB\), although llm=Plan\(pp=\d\) simulates \d\.\dx as fast", slow.reason)
    assert chosen(QWEN_7B, 8, gib=94, precision="bf16-true").reason.endswith("GiB)")
    assert chosen(QWEN_7B, 8, per_node=1, lora=True).reason.endswith("GiB)")


def test_cpu_ranks_share_the_hosts_memory(monkeypatch):
    monkeypatch.setattr(os, "sysconf", {"SC_PAGE_SIZE": 4096, "SC_PHYS_PAGES": 2**22}.get)
    assert _device_memory(torch.device("cpu"), 4) == 4 * 2**30
