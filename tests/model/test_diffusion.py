"""The recipes on diffusers models, against one process."""

import runpy

import lightning.pytorch as pl
import pytest
import torch
from commands import ROOT
from support.training import OWN_SCHEDULE, compare
from torch.utils.data import default_collate

from optimus_lightning import Plan


def matches_one_process(script, name, words, parts):
    recipe = runpy.run_path(str(ROOT / "recipes" / script))

    class Module(recipe[name]):
        def __init__(self):
            torch.manual_seed(0)
            super().__init__()

        def configure_optimizers(self):
            """Adam would magnify the rounding errors of gradients that should be zero."""
            return torch.optim.SGD(self.parameters(), lr=0.05)

    pl.seed_everything(0, verbose=False)
    samples = [recipe["sample"](row, recipe[word]) for row in range(8) for word in words]
    strategy = {"layout": recipe["LAYOUT"], "llm": Plan(pp=2), "microbatch_size": 1, "loss_weight": "samples"}
    run = compare(Module, samples, default_collate, strategy | OWN_SCHEDULE, batch_size=4)
    assert any(parameter.is_meta for parameter in run.module.parameters())
    reached = [key for key, gradient in run.observer.gradients[0].items() if gradient is not None and gradient.any()]
    assert {key.partition(".")[0] for key in reached} == parts


@pytest.mark.parametrize(
    ("script", "name", "words", "parts"),
    [
        ("draw_next_digit.py", "DrawNextDigit", ("SAME", "NEXT"), {"vision", "llm", "head", "painter"}),
        ("text_to_digit.py", "TextToDigit", ("EXACTLY", "AFTER"), {"text", "transformer"}),
    ],
    ids=["generator", "backbone"],
)
def test_recipe_matches_one_process(ranks, script, name, words, parts):
    ranks(2).run(matches_one_process, script=script, name=name, words=words, parts=parts)
