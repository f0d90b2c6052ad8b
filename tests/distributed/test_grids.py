"""Every legal pair of LLM and encoder plans gives the gradients of one process."""

import pytest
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
        run = compare(build, toy.mixed_samples(32), collate, strategy, gradient_clip_val=0.5)
        held = [block.qkv.weight for block in run.module.vision.blocks if not block.qkv.weight.is_meta]
        assert [len(weight) for weight in held] == [3 * toy.WIDTH // tp] * (4 // pp)


@pytest.mark.parametrize("llm", LLM_PLANS, ids=str)
def test_every_pair_of_plans_on_four_ranks(ranks, llm):
    ranks(4).run(every_encoder_plan, llm=llm)


def both_ways(strategy, count):
    for check, layout in ((compare, LAYOUT), (compare_unobserved, ENDS_IN_STEP)):
        check(build, toy.mixed_samples(count), collate, {"layout": layout, **strategy}, gradient_clip_val=0.5)


@pytest.mark.parametrize("schedule", ["first_stage", "balanced", "phases", "auto"])
def test_every_preset_with_tensor_parallelism(ranks, schedule):
    ranks(4).run(both_ways, strategy={"llm": Plan(pp=2, tp=2), "schedule": schedule}, count=24)


@pytest.mark.parametrize("schedule", ["phases", "auto"])
def test_an_encoder_pipeline_under_an_interleaved_llm(ranks, schedule):
    llm, encoders = Plan(pp=2, tp=2, interleave=2), {"vision": Plan(pp=2, tp=2, layers=(1, 3))}
    ranks(4).run(both_ways, strategy={"llm": llm, "encoders": encoders, "schedule": schedule}, count=24)


def test_the_papers_example_and_all_three_degrees_on_eight_ranks(ranks):
    paper = {"llm": Plan(pp=4, tp=2), "encoders": Plan(dp=2, pp=2, tp=2), "schedule": "optimus"}
    ranks(8).run(both_ways, strategy=paper, count=48)
    ranks(8).run(both_ways, strategy={"llm": Plan(pp=2, tp=2, dp=2)}, count=48)
    ranks(8).close()


def family(name, strategies):
    def wrapped():
        return families.Wrapper(families.model(name, num_key_value_heads=2))

    for strategy in strategies:
        compare(wrapped, families.mixed_samples(name, 16), families.collate, strategy, tolerance=5e-4)


@pytest.mark.parametrize("name", [*families.FAMILIES, "qwen2_audio"])
def test_each_family_split_and_with_its_encoder_pipelined(ranks, name):
    strategies = [
        {"llm": Plan(tp=2, pp=1), "encoders": Plan(tp=2)},
        {"llm": Plan(pp=2), "encoders": Plan(pp=2)},
        {"llm": Plan(pp=2, tp=2), "encoders": Plan(pp=2, tp=2)},
    ]
    ranks(4).run(family, name=name, strategies=strategies[: 3 if name in ("llava", "qwen3_vl") else 2])
