"""What GPU users turn on works and stays on: FlashAttention, flex attention, compiled layers, Liger and QLoRA."""

from functools import partial

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from support import families, kernels
from support.training import assert_same_weights, compare, loader, make_trainer, one_process, windows
from torch.nn.attention.flex_attention import flex_attention

from optimus_lightning import MFU, Plan
from optimus_lightning.callbacks.mfu import _peak_rate
from optimus_lightning.model.flops import FlopCounter
from optimus_lightning.model.shapes import shapes_of
from optimus_lightning.model.spec import ModelSpec

PLANS = pytest.mark.parametrize("plan", [Plan(pp=1), Plan(pp=2), Plan(tp=2)], ids=str)


def llava():
    return families.model("llava", num_key_value_heads=2, use_cache=False)


def packed(plan):
    def build():
        (model := llava()).set_attn_implementation(kernels.VARLEN)
        return families.Wrapper(model)

    samples = [families.sample("llava", n, 1 + n % 2) for n in range(8)]
    trainer = make_trainer({"llm": plan, "microbatch_size": 1})
    trainer.fit(build(), loader(samples, lambda four: families.pack_rows([four[:2], four[2:]]), 4))
    assert_same_weights(trainer, one_process(families.Wrapper(llava()), [families.flatten(samples)]).module)


@PLANS
def test_a_packed_batchs_boundaries_reach_the_decoders_kernel_alone(ranks, plan):
    ranks(2).run(packed, plan=plan)


def test_attention_kernels_are_counted():
    query = torch.randn(1, 2, 12, 8)
    flat, ends = query[0].transpose(0, 1), torch.tensor([0, 2, 12], dtype=torch.int32)
    for causal, kernel, pairs in (
        (False, lambda: kernels.varlen(flat, flat, flat, ends, False), 2 * 2 + 10 * 10),
        (True, lambda: kernels.varlen(flat, flat, flat, ends, True), (2 * 2 + 10 * 10) / 2),
        (True, lambda: torch.nn.functional.scaled_dot_product_attention(query, query, query), 12 * 12 / 2),
        (False, lambda: flex_attention(query, query, query), 12 * 12),
    ):
        with FlopCounter(causal=causal) as counter:
            counter.counting = True
            kernel()
        assert counter.flops == 4 * pairs * 2 * 8


@pytest.mark.parametrize(("name", "rate"), [("B200", 2250), ("GB200", 2500), ("H20", 148), ("L40S", 362)])
def test_the_peak_of_a_gpu_is_known(monkeypatch, name, rate):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: f"NVIDIA {name}")
    assert _peak_rate(torch.device("cuda"), torch.bfloat16)[0] == rate * 1e12


def flexible():
    """On the CPU the kernel has no backward, so only the head trains."""

    def attention(module, query, key, value, *_, **options):
        causal = lambda score, row, head, at, other: torch.where(at >= other, score, -torch.inf)  # noqa: E731
        return flex_attention(query, key, value, causal).transpose(1, 2), None

    def build():
        (model := llava()).model.requires_grad_(False).language_model.set_attn_implementation("flex_stand_in")
        return families.Wrapper(model)

    transformers.AttentionInterface.register("flex_stand_in", attention)
    samples = [families.sample("llava", n, 1) for n in range(4)]
    compare(build, samples, families.collate, {"llm": Plan(pp=2)}, callbacks=[MFU(peak_flops=1e9)])


def test_flex_attention_runs_beside_mfu(ranks):
    ranks(2).run(flexible)


def compiled(plan):
    runs, flops = [], []

    def backend(graph, inputs):
        return lambda *args: (runs.append(trainer.global_step), graph(*args))[1]

    samples = [families.sample("llava", 0, 1)] * 4
    for wanted in (False, True):
        module = families.Wrapper(llava())
        for layer in module.model.model.language_model.layers if wanted else ():
            layer.compile(backend=backend)
        trainer = make_trainer({"llm": plan}, callbacks=[MFU(peak_flops=1e9)])
        trainer.fit(module, loader(samples, families.collate, 1))
        flops.append(trainer.strategy._engine_run.finished.flops)
    torch.compiler.reset()
    assert_same_weights(
        trainer, one_process(families.Wrapper(llava()), map(families.collate, windows(samples, 1))).module
    )
    assert set(runs) == {0, 1} and flops[1] == pytest.approx(flops[0], rel=0.01), (runs, flops)


@pytest.mark.parametrize("plan", [Plan(pp=2), pytest.param(Plan(pp=1), marks=pytest.mark.slow)], ids=str)
def test_compiled_layers_stay_compiled_beside_mfu(ranks, plan):
    ranks(2).run(compiled, plan=plan)


class Fused(families.Wrapper):
    def training_step(self, batch, batch_idx):
        return self.model(**batch)["loss"]


def liger(plan):
    calls, samples = set(), families.mixed_samples("llava", 8)
    trainer = make_trainer({"llm": plan, "encoders": Plan(pp=1)})
    trainer.fit(Fused(kernels.patch_as_liger(llava(), calls)), loader(samples, families.collate, 2))
    assert_same_weights(trainer, one_process(Fused(llava()), map(families.collate, windows(samples, 2))).module)
    return calls


@PLANS
def test_ligers_patched_modules_run(ranks, plan):
    assert ranks(2).run(liger, plan=plan) == [{"gate", "loss"}] * 2


def quantised(folder):
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=["model.vision_tower", "lm_head"]
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, quantization_config=settings)
    torch.manual_seed(0)
    adapters = peft.LoraConfig(r=2, target_modules=r".*language_model.*q_proj", init_lora_weights=False)
    return families.Wrapper(peft.get_peft_model(model, adapters).train())


def qlora(folder, plan, sharded):
    build, samples = partial(quantised, folder), [families.sample("llava", n, 1) for n in range(8)]
    arguments, data = {"llm": plan, "sharded_checkpoints": sharded}, loader(samples, families.collate, 2)
    (first := make_trainer(arguments, max_steps=1)).fit(build(), data)
    first.save_checkpoint(path := f"{folder}/qlora.ckpt")
    (second := make_trainer(arguments)).fit(build(), data, ckpt_path=path)
    assert_same_weights(second, one_process(build(), map(families.collate, windows(samples, 2))).module)
    if dist.get_rank() == 0:
        assert sum(key.endswith("q_proj.base_layer.weight.absmax") for key in second.lightning_module.state_dict()) == 4
    packed, plain = (shapes_of(ModelSpec(module))["llm"] for module in (build(), families.Wrapper(wide())))
    assert packed.width == 64 and packed.layers[1].forward == pytest.approx(plain.layers[1].forward, rel=0.03)
    assert packed.sizes[1].parameters < plain.sizes[1].parameters / 6


def wide():
    return families.model("llava", hidden_size=64, intermediate_size=64, use_cache=False)


@pytest.mark.parametrize(("plan", "sharded"), [(Plan(pp=2), True), (Plan(pp=1), False)], ids=str)
def test_qlora_trains_saves_and_resumes(ranks, tmp_path, plan, sharded):
    pytest.importorskip("bitsandbytes")
    wide().save_pretrained(tmp_path)
    ranks(2).run(qlora, folder=tmp_path, plan=plan, sharded=sharded)
