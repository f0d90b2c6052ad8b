"""Expert parallelism, and tensor parallelism from a model's own plan, against one process."""

import architectures
import pytest
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from support import families
from support.training import (
    assert_close,
    assert_same_weights,
    compare,
    compare_unobserved,
    loader,
    make_trainer,
    one_process,
    windows,
)
from tiny_batches import Batches
from tiny_models import tiny_model

from optimus_lightning import Plan, export_checkpoint
from optimus_lightning.errors import OptimusError

EP2, BOTH = Plan(pp=1, ep=2), Plan(pp=2, ep=2)
SAMPLES = families.mixed_samples("qwen3_vl_moe", 16)


def with_router_loss(name, plan, asked_by):
    """Returns the experts that this rank held of each fused weight."""
    model = tiny_model(name)
    model.router_aux_loss_coef = model.config.text_config.router_aux_loss_coef = 0.5
    model.config.text_config.output_router_logits = asked_by == "config"
    if plan == BOTH:
        model.gradient_checkpointing_enable()
    batches, asked = Batches(model), {"output_router_logits": True} if asked_by == "call" else {}
    steps = [[batches(rows[rank % 2]) | asked for rank in range(dist.get_world_size())] for rows in architectures.STEPS]
    assert model(**steps[0][0]).aux_loss > 0
    module = architectures.compare(model, steps, llm=plan)
    return {len(gradient) for key, gradient in module.gradients[0].items() if ".experts." in key}


@pytest.mark.parametrize(
    ("name", "plan", "asked_by"),
    [
        ("qwen3_vl_moe", EP2, "config"),
        ("qwen3_vl_moe", BOTH, "call"),
        ("qwen3_5_moe", EP2, "call"),
        pytest.param("qwen3_5_moe", BOTH, "config", marks=pytest.mark.slow),
        ("qwen3_vl_moe", Plan(pp=2), "call"),
    ],
    ids=str,
)
def test_a_mixture_and_its_router_loss_match_one_process(ranks, name, plan, asked_by):
    held = ranks(plan.pp * plan.ep).run(with_router_loss, name=name, plan=plan, asked_by=asked_by)
    assert held == [{4 // plan.ep}] * len(held)


@pytest.mark.slow
def test_a_router_loss_on_two_pipelines(ranks):
    ranks(4).run(with_router_loss, name="qwen3_vl_moe", plan=Plan(pp=2), asked_by="call")


def mixture():
    """Its one key-value head cannot be divided, so each rank computes all of the attention."""
    return families.Wrapper(families.model("qwen3_vl_moe", num_experts=4))


def lopsided():
    module = mixture()
    for layer in module.model.model.language_model.layers:
        layer.mlp.gate.__class__ = FirstTwo
    return module


class FirstTwo(transformers.models.qwen3_vl_moe.modeling_qwen3_vl_moe.Qwen3VLMoeTextTopKRouter):
    def forward(self, hidden):
        logits, weights, chosen = super().forward(hidden)
        return logits, weights, torch.arange(2).expand_as(chosen)


def adapted():
    import peft

    model = families.model("qwen3_vl_moe", num_experts=4, num_key_value_heads=2)
    model.gradient_checkpointing_enable()
    targets = {
        "target_modules": ["q_proj", "o_proj"],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
    }
    return families.Wrapper(
        peft.get_peft_model(model, peft.LoraConfig(r=3, init_lora_weights=False, **targets)).train()
    )


@pytest.mark.parametrize("build", [lopsided, adapted])
def test_a_rank_without_tokens_and_lora_on_the_experts(ranks, build):
    options = {"strategy": {"llm": EP2}, "gradient_clip_val": 0.1}
    ranks(2).run(observed, build=build, samples=SAMPLES[:8], collate=families.collate, **options)


def observed(**arguments):
    compare(**arguments)


def sharded_update():
    compare_unobserved(mixture, SAMPLES, families.collate, {"llm": EP2}, tolerance=2e-4, gradient_clip_val=0.1)


def test_the_update_is_sharded_over_replicas(ranks):
    ranks(4).run(sharded_update)


class WithMomentum(families.Wrapper):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


def an_epoch_under_each(plans, folder):
    samples = SAMPLES[:4]
    for epoch, plan in enumerate(plans):
        options = {"callbacks": [ModelCheckpoint(folder / str(epoch), "saved")], "enable_checkpointing": True}
        trainer = make_trainer({"llm": plan, "sharded_checkpoints": True}, max_epochs=epoch + 1, **options)
        resume = folder / str(epoch - 1) / "saved.ckpt" if epoch else None
        trainer.fit(WithMomentum(mixture().model), loader(samples, families.collate, 2), ckpt_path=resume)
    batches = [families.collate(window) for window in windows(samples, 2)] * len(plans)
    assert_same_weights(trainer, expected := one_process(WithMomentum(mixture().model), batches).module)
    return {name: value.tolist() for name, value in expected.model.state_dict().items()}


def test_a_checkpoint_moves_between_expert_plans_and_exports(ranks, tmp_path):
    expected, _ = ranks(2).run(an_epoch_under_each, plans=[EP2, Plan(pp=2), EP2], folder=tmp_path)
    exported = export_checkpoint(tmp_path / "2" / "saved.ckpt", tmp_path / "exported")
    for name, value in transformers.AutoModelForImageTextToText.from_pretrained(exported).state_dict().items():
        assert_close(value, torch.tensor(expected[name]), 2e-4, name)


def by_its_own_plan(name):
    model = tiny_model(name)
    batches = Batches(model)
    steps = [[batches(rows[rank]) for rank in range(2)] for rows in architectures.STEPS]
    module = architectures.compare(model, steps, llm=Plan(pp=1, tp=2))
    return sum(
        gradient.shape != module.parts[key].shape
        for key, gradient in module.gradients[0].items()
        if gradient is not None
    )


@pytest.mark.parametrize("name", ["glm4v", pytest.param("gemma4", marks=pytest.mark.slow)])
def test_tensor_parallelism_follows_a_models_tp_plan(ranks, name):
    """GLM's MLP has a fused projection, whose outputs are gathered."""
    assert min(ranks(2).run(by_its_own_plan, name=name)) >= 4 * 4


def refused(family, plan, pattern, style=None):
    model = families.model(family, num_key_value_heads=2)
    if style:
        model.config.text_config.base_model_tp_plan = {"layers.*.mlp.up_proj": style}
    with pytest.raises(OptimusError, match=pattern):
        make_trainer({"llm": plan}).fit(families.Wrapper(model), loader(SAMPLES, families.collate, 2))


@pytest.mark.parametrize(
    "case",
    [
        ("llava", Plan(tp=2), r"layers\.\d\.mlp\.up_proj the unknown style 'diagonal'", "diagonal"),
        ("llava", EP2, "no fused experts.*Leave ep out"),
        ("qwen3_vl_moe", Plan(pp=1, ep=4), r"4 ranks do not divide the 2 experts\. Valid sizes: ep in \[1, 2\]"),
    ],
)
def test_refusals(ranks, case):
    ranks(4).run(refused, **dict(zip(("family", "plan", "pattern", "style"), case, strict=False)))
