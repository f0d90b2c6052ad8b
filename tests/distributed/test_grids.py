"""Every legal pair of LLM and encoder plans gives the gradients of one process."""

import pytest
import torch.distributed as dist
from support import families, toy
from support.toy import ENDS_IN_STEP, LAYOUT, Toy, collate
from support.training import compare, compare_unobserved

from optimus_lightning import Plan

DEGREES = (1, 2, 4)
LLM_PLANS = [Plan(pp=pp, tp=tp) for pp in DEGREES for tp in DEGREES if pp * tp <= 4]


def build():
    return toy.with_four_heads(Toy(depth=4))


def every_encoder_plan(llm):
    for pp, tp in ((pp, tp) for pp in DEGREES for tp in DEGREES if pp <= llm.pp and tp <= llm.tp):
        # The audio encoder has two layers, and takes the opposite corner of the plans.
        encoders = {"vision": Plan(pp=pp, tp=tp), "audio": Plan(pp=min(2, llm.pp // pp), tp=llm.tp // tp)}
        layout = LAYOUT if pp == tp else ENDS_IN_STEP
        strategy = {"layout": layout, "llm": llm, "encoders": encoders, "schedule": "optimus"}
        run = compare(build, toy.mixed_samples(16), collate, strategy, gradient_clip_val=0.5)
        held = [block.qkv.weight for block in run.module.vision.blocks if not block.qkv.weight.is_meta]
        assert [len(weight) for weight in held] == [3 * toy.WIDTH // tp] * (4 // pp)


@pytest.mark.parametrize("llm", LLM_PLANS, ids=str)
def test_every_pair_of_plans_on_four_ranks(ranks, llm):
    ranks(4).run(every_encoder_plan, llm=llm)


def clipped(strategy, count, observed):
    check, layout = (compare, LAYOUT) if observed else (compare_unobserved, ENDS_IN_STEP)
    check(build, toy.mixed_samples(count), collate, {"layout": layout, **strategy}, gradient_clip_val=0.5)


@pytest.mark.parametrize(
    ("schedule", "observed"), [("first_stage", True), ("balanced", False), ("phases", True), ("auto", False)]
)
def test_every_preset_with_tensor_parallelism(ranks, schedule, observed):
    ranks(4).run(clipped, strategy={"llm": Plan(pp=2, tp=2), "schedule": schedule}, count=24, observed=observed)


@pytest.mark.parametrize(("schedule", "observed"), [("phases", False), ("auto", True)])
def test_an_encoder_pipeline_under_an_interleaved_llm(ranks, schedule, observed):
    llm, encoders = Plan(pp=2, tp=2, interleave=2), {"vision": Plan(pp=2, tp=2, layers=(1, 3))}
    ranks(4).run(
        clipped, strategy={"llm": llm, "encoders": encoders, "schedule": schedule}, count=16, observed=observed
    )


def test_the_papers_example_and_all_three_degrees_on_eight_ranks(ranks):
    paper = {"llm": Plan(pp=4, tp=2), "encoders": Plan(dp=2, pp=2, tp=2), "schedule": "optimus"}
    ranks(8).run(clipped, strategy=paper, count=32, observed=True)
    ranks(8).run(clipped, strategy={"llm": Plan(pp=2, tp=2, dp=2)}, count=32, observed=False)
    ranks(8).close()


def family(name, strategies):
    def wrapped():
        return families.Wrapper(families.model(name, num_key_value_heads=2))

    for strategy in strategies:
        compare(
            wrapped, families.mixed_samples(name, 4 * dist.get_world_size()), families.collate, strategy, tolerance=5e-4
        )


@pytest.mark.parametrize("name", [*families.FAMILIES, "qwen2_audio"])
def test_each_family_split_and_with_its_encoder_pipelined(ranks, name):
    strategies = [
        {"llm": Plan(tp=2, pp=1), "encoders": Plan(tp=2)},
        {"llm": Plan(pp=2), "encoders": Plan(pp=2)},
        {"llm": Plan(pp=2, tp=2), "encoders": Plan(pp=2, tp=2)},
    ]
    both = name in ("llava", "qwen3_vl")
    ranks(4 if both else 2).run(family, name=name, strategies=strategies[2:] if both else strategies[:2])
