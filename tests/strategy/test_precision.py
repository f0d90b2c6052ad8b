"""16-bit weights lose no update and no small gradient, and Lightning's plugins refuse nothing that can work."""

from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
from support import families, toy
from support.training import loader, make_trainer

from optimus_lightning import Plan
from optimus_lightning.runtime.scaling import LossScale
from optimus_lightning.strategy.plain import why_plain

SAMPLES = [toy.sample(0, images=1)] * 4


class Creeping(toy.Toy):
    """Each update is a fifth of the distance between two bfloat16 values near 1."""

    def __init__(self):
        super().__init__(depth=2)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3, fused=True)


def creep(plan, sharded):
    def fit(steps, **options):
        module = Creeping()
        arguments = {"llm": plan, "layout": toy.ENDS_IN_STEP, "sharded_checkpoints": sharded}
        trainer = make_trainer(arguments, precision="bf16-true", max_steps=steps, deterministic=True)
        trainer.fit(module, loader(SAMPLES * 10, toy.collate, 2), **options)
        return trainer, module

    try:
        _, whole = fit(10)
        fit(3)[0].save_checkpoint(f"masters-{sharded}")
        _, resumed = fit(10, ckpt_path=f"masters-{sharded}")
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert whole.norm.weight.dtype == torch.bfloat16
    return float((whole.norm.weight != 1).float().mean())


@pytest.mark.parametrize(("plan", "sharded"), [(Plan(pp=1), True), (Plan(pp=2), False)], ids=str)
def test_small_updates_add_up_and_resume(ranks, plan, sharded):
    assert min(ranks(2).run(creep, plan=plan, sharded=sharded)) > 0.8


class Faint(toy.Toy):
    """Without scaling, its gradients lie below float16's smallest number."""

    def loss(self, logits, batch):
        return super().loss(logits, batch) * 1e-6

    def on_before_optimizer_step(self, optimizer):
        self.norm_seen = float(self.trainer.strategy.grad_norm())


def faint():
    norms = []
    for precision in ("32-true", "16-true"):
        make_trainer({"layout": toy.ENDS_IN_STEP}, precision=precision).fit(
            module := Faint(2), loader(SAMPLES, toy.collate, 2)
        )
        norms.append(module.norm_seen)
    return norms


def test_float16_keeps_small_gradients(ranks):
    for exact, half in ranks(2).run(faint):
        assert half == pytest.approx(exact, rel=0.02)


def test_an_overflow_or_an_unscaled_gradient_skips_the_step():
    scale = LossScale((lines := []).append)
    assert not scale.accepts(finite=False) and scale.accepts(finite=True) and scale.value == 512
    scale.give_up(seeded=True)
    assert not scale.accepts(finite=True) and all(scale.accepts(finite=True) for _ in range(300))
    assert scale.value == 1 and len(lines) == 2


class Frequencies(pl.Callback):
    def on_train_start(self, trainer, module):
        self.seen = module.model.model.language_model.rotary_emb.inv_freq.clone()


def rotary_and_clipping():
    module, seen = families.Wrapper(families.model("llava")), Frequencies()
    exact, data = module.model.model.language_model.rotary_emb.inv_freq.clone(), families.mixed_samples("llava", 4)
    make_trainer("optimus", precision="bf16-true", callbacks=[seen]).fit(module, loader(data, families.collate, 2))
    assert torch.equal(seen.seen, exact)

    module = Creeping()
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 1.0, fused=True)
    before = torch.nn.utils.parameters_to_vector(module.parameters()).clone()
    trainer = make_trainer({"layout": toy.ENDS_IN_STEP}, precision="bf16-mixed", gradient_clip_val=0.01)
    trainer.fit(module, loader(SAMPLES, toy.collate, 2))
    return float((torch.nn.utils.parameters_to_vector(module.parameters()) - before).norm())


def test_rotary_frequencies_stay_exact_and_a_fused_optimizer_is_clipped(ranks):
    assert ranks(2).run(rotary_and_clipping) == pytest.approx([0.01, 0.01], rel=1e-3)


def test_fp8_is_never_cut():
    trainer = SimpleNamespace(lightning_module=toy.Toy(), precision="transformer-engine")
    assert "fp8" in why_plain(trainer, has_layout=True)[0]
