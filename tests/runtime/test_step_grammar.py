"""Steps and plans drawn from a grammar. Each run equals its reference, or is refused before the update.

``DRAWS=100:400 pytest tests/runtime/test_step_grammar.py`` tries the seeds from 100 to 399.
"""

import os

import lightning.pytorch as pl
import pytest
import torch
from support import grammar
from support.recording import History, Skipping
from support.training import Observer, assert_close, make_trainer

from optimus_lightning.errors import OptimusError

SEEDS = range(*map(int, os.environ.get("DRAWS", "0:12").split(":")))
CLOSE = {"rtol": 5e-4, "atol": 1e-5, "equal_nan": True}


class Outputs(pl.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.seen.append(dict(outputs))


def prepare(drawn, strategy, *callbacks):
    outputs = Outputs()
    callbacks = [*callbacks, outputs] if "outputs" in drawn.effects else list(callbacks)
    options = {"accumulate_grad_batches": drawn.accumulate, "logger": History(), "log_every_n_steps": 1}
    return make_trainer(strategy, callbacks=callbacks, **options), outputs


def assert_alike(actual, expected, what):
    """Padding that is trimmed spreads no NaN, so a tensor may have fewer of them. It must not have none, or others."""
    lost, wanted = actual.isnan(), expected.isnan()
    assert lost.any() == wanted.any() and not (lost & ~wanted).any(), f"{what}: {lost.sum()} NaN, not {wanted.sum()}"
    assert_close(actual.masked_fill(wanted, 0), expected.masked_fill(wanted, 0), 5e-4, what)


def run(drawn):
    """Return the refusal, or None if the run equals its reference."""
    module, reference, observer = grammar.module_of(drawn), grammar.module_of(drawn), Observer()
    ddp, wanted = prepare(drawn, Skipping([reference.weight(batch) for batch in reference.batches()]))
    ddp.fit(reference)
    trainer, outputs = prepare(drawn, drawn.strategy(), *[observer] * drawn.observed)
    refusal, expected = None, reference.state_dict()
    try:
        trainer.fit(module)
    except OptimusError as error:
        if not drawn.may_be_refused:
            raise
        refusal, expected = str(error), ddp.strategy.states[drawn.at[0] // drawn.accumulate]

    for step, held in enumerate(observer.gradients):
        for name, gradient in held.items():
            right = ddp.strategy.gradients[step][name]
            assert (gradient is None) == (right is None), f"step {step}: {name} has grad {gradient}"
            if gradient is not None:
                assert_alike(gradient, observer.parts[name].take(right), f"step {step}, gradient of {name}")
    state = trainer.strategy.full_state_dict()
    for name in expected if trainer.is_global_zero else ():
        assert_alike(state[name], expected[name], f"final {name}")
    if refusal is None:
        torch.testing.assert_close(
            *(
                {
                    "updates": fit.global_step,
                    "count": fit.lightning_module.count,
                    "list": fit.lightning_module.seen,
                    "outputs": seen,
                    "logged": fit.logger.rows,
                    "metrics": dict(fit.callback_metrics),
                }
                for fit, seen in ((trainer, outputs.seen), (ddp, wanted.seen))
            ),
            **CLOSE,
        )
    return refusal


@pytest.mark.parametrize("seed", SEEDS)
def test_a_drawn_step_equals_its_reference_or_is_refused(ranks, seed):
    print(drawn := grammar.draw(seed))
    refusals = ranks(2).run(run, drawn=drawn)
    assert all(refusals) or not any(refusals), refusals
