"""BubbleRatio and MFU. Nothing here depends on how fast the machine is."""

import logging

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from support import families
from support.training import Observer, loader, make_trainer
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from optimus_lightning import MFU, BubbleRatio, Plan
from optimus_lightning.schedule.actions import Kind, Task
from optimus_lightning.schedule.timeline import CAUSES, Span, Timeline

PEAK = 1e9


def build(frozen, checkpointing=False):
    module = families.Wrapper(families.model("llava", num_key_value_heads=2))
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(not any(part in name for part in frozen))
    if checkpointing:
        module.model.gradient_checkpointing_enable({"use_reentrant": False})
        module.model.disable_input_require_grads()
    return module


def independent_count(frozen, samples):
    """PyTorch's own counter, on one process. It knows attention only as plain matrix products."""
    module, total = build(frozen), 0
    for sample in samples:
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            loss = module.model(**families.collate([sample])).loss
            if loss.requires_grad:
                loss.backward()
        passes, layers, width = 1 + 2 * loss.requires_grad, 4, 24
        total += counter.get_total_flops() - passes * layers * 2 * width * len(sample["ids"]) ** 2  # causal: half
    return total


class Flops(pl.Callback):
    """Recovers each step's FLOPs from the logged MFU."""

    def __init__(self):
        self.steps = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        seconds = trainer.strategy._engine_run.finished.profiler.timeline(0).seconds
        seconds = trainer.strategy.reduce(torch.tensor(seconds), reduce_op="sum")
        self.steps.append(float(trainer.callback_metrics["optimus/mfu"] * PEAK * seconds))


def counted(strategy, frozen, steps, checkpointing=False):
    world, flops = dist.get_world_size(), Flops()
    samples = [families.sample("llava", 0, images, text) for images, text in steps for _ in range(world)]
    trainer = make_trainer(strategy, callbacks=[MFU(peak_flops=PEAK), flops])
    trainer.fit(build(frozen, checkpointing), loader(samples, families.collate, 1))
    expected = [world * independent_count(frozen, [sample]) for sample in samples[::world]]
    assert flops.steps == pytest.approx(expected, rel=1e-3), (flops.steps, expected)


SAME_TEXT = [(0, 6), (1, 6), (4, 6), (1, 6)]


TOWER, ALL_BUT_PROJECTOR = ("vision_tower",), ("vision_tower", "language_model", "lm_head")


@pytest.mark.parametrize(
    ("world", "strategy", "frozen"),
    [
        (2, {"schedule": "optimus"}, ALL_BUT_PROJECTOR),
        (2, {"llm": Plan(interleave=2), "schedule": "phases"}, ()),
        (4, {"llm": Plan(pp=2), "schedule": "first_stage"}, TOWER),
        (4, {"llm": Plan(pp=2, tp=2), "encoders": Plan(pp=2, tp=2)}, ()),
        (4, {"llm": Plan(layers=(0, 1, 2, 1)), "encoders": Plan(layers=(1, 3, 0, 0))}, TOWER),
    ],
)
def test_flops_agree_with_an_independent_count(ranks, world, strategy, frozen):
    ranks(world).run(counted, strategy=strategy, frozen=frozen, steps=SAME_TEXT)


def mixture_flops(plan, **text):
    model, flops = families.model("qwen3_vl_moe", **text), Flops()
    samples = [families.sample("qwen3_vl_moe", 0, 0, 60)] * 2
    trainer = make_trainer({"llm": plan}, callbacks=[MFU(peak_flops=PEAK), flops])
    trainer.fit(families.Wrapper(model), loader(samples, families.collate, 1))
    return flops.steps[0]


@pytest.mark.parametrize("heads", [1, 2], ids=["repeated attention", "split attention"])
def test_a_mixture_counts_its_active_experts_and_no_work_twice(ranks, heads):
    """Of eight experts two are active, as both of two are. The larger router adds a little."""
    two, _ = ranks(2).run(mixture_flops, plan=Plan(pp=2), num_key_value_heads=heads, num_experts=2)
    eight, _ = ranks(2).run(mixture_flops, plan=Plan(pp=1, ep=2), num_key_value_heads=heads, num_experts=8)
    assert two < eight < 1.05 * two


def test_recomputation_is_not_counted(ranks):
    ranks(2).run(counted, strategy={}, frozen=(), steps=SAME_TEXT, checkpointing=True)


def test_flops_of_shapes_past_the_counted_ones(ranks):
    ranks(2).run(counted, strategy={}, frozen=(), steps=[(n % 3, 2 + n) for n in range(24)])


def reported():
    lines, observer = [], Observer()
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    log = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        trainer = make_trainer(
            {"llm": Plan(pp=2)},
            callbacks=[BubbleRatio(), MFU(), observer],
            accumulate_grad_batches=2,
            log_every_n_steps=1,
        )
        trainer.fit(build(()), loader(families.mixed_samples("llava", 20), families.collate, 1))
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.ERROR)
    own = [{name: value for name, value in step.items() if name.startswith("optimus/")} for step in observer.metrics]
    return own, "\n".join(lines)


def test_the_callbacks_log_every_step_and_print_a_summary(ranks):
    (steps, printed), (others, silent) = ranks(2).run(reported)
    assert steps == others and len(steps) == 5 and not silent
    for logged in steps:
        assert 0 < logged["optimus/bubble_ratio"] < 1 and logged["optimus/mfu"] > 0
        assert sum(logged[f"optimus/bubble/{cause}"] for cause in CAUSES) == pytest.approx(
            logged["optimus/bubble_ratio"]
        )
    assert "Optimus runs LlavaForConditionalGeneration on 2 devices with llm=Plan(pp=2" in printed
    assert "Bubble ratio" in printed and "measured on a float32 matrix product" in printed


def test_idle_time_is_split_by_cause():
    task = Task(Kind("llm", 0, False), 0, 1, 0, 1)
    spans = [Span(task, 2, 4), Span(task, 7, 8), Span("pipeline", 1, 12), Span("dp_reduce", 12, 17)]
    timeline = Timeline({0: [*spans, Span("optimizer", 18, 20)]}, 20)
    idle = {"dp_gather": 0, "dp_reduce": 5, "pp_warmup": 1, "pp_cooldown": 4, "pp_other": 3, "tp": 0, "host": 2}
    assert timeline.idle() == idle and timeline.bubble_ratio() == 15 / 20
    # An encoder's slice fills a half of a collective, and other collectives explain parts of the other gaps.
    guest = Span(Task(Kind("vision", 0, False), 0, 0, 0, 1), 4, 5)
    spans = [*timeline.spans[0], Span("tp", 4, 6), guest, Span("dp_gather", 0.5, 1.5)]
    changed = {"tp": 1, "pp_other": 1, "dp_gather": 1, "pp_warmup": 0.5, "host": 1.5}
    assert Timeline({0: spans}, 20).idle() == idle | changed


@pytest.mark.parametrize("callback", [BubbleRatio, MFU])
def test_the_callbacks_refuse_other_strategies(callback):
    trainer = pl.Trainer(accelerator="cpu", callbacks=[callback()], logger=False, enable_checkpointing=False)
    with pytest.raises(ValueError, match="strategy='optimus'"):
        trainer.fit(build(()), [families.collate(families.mixed_samples("llava", 2))])
