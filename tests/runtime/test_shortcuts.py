"""A shortcut that would change the result is not taken, and one line says so."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import families, toy
from support.steps import UNTRIMMED, Llava, Toy, cases, check
from torch import nn

from optimus_lightning import Plan
from optimus_lightning.model.grouping import group_rows
from optimus_lightning.runtime import setup
from optimus_lightning.runtime.engine import Engine


class Centred(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.dim = dim

    def forward(self, hidden):
        return hidden - hidden.mean(dim=self.dim, keepdim=True)


class CoupledRows(Llava):
    by_targets, says = True, ("Calls of the decoder are not divided by rows",)
    strategy = Llava.strategy | {"schedule": "optimus"}

    def build(self):
        self.layers[2].mlp.act_fn = Centred(0)


class CoupledRowsInAChain(Toy):
    by_targets, says = True, CoupledRows.says

    def build(self):
        self.layers[0].dropout = Centred(0)


class CoupledItems(Llava):
    by_targets, says = True, ("Calls of 'vision' are not divided by items",)
    strategy = Llava.strategy | {"schedule": "phases", "microbatch_size": 1}

    def build(self):
        self.projector.act = Centred(0)

    def collate(self, numbers):
        return families.collate([families.sample("llava", n, 3 if n % 8 < 4 else n % 2) for n in numbers])


class CoupledColumns(Llava):
    by_targets, says = True, ("Padding is not trimmed, as the decoder's result would change",)

    def build(self):
        self.layers[2].mlp.act_fn = Centred(1)


class Ragged(Llava):
    """Its rows differ so much that none is worth padding to another's length."""

    by_targets, strategy = True, {"llm": Plan(pp=2)}

    def collate(self, numbers):
        return families.collate([families.sample("llava", n, n % 2, [60, 5, 170, 110][n % 4]) for n in numbers])


class LeftPadded(Ragged):
    def collate(self, numbers):
        batch = super().collate(numbers)
        shifts = (batch["attention_mask"] == 0).sum(dim=1).tolist()
        for key in ("input_ids", "attention_mask", "labels"):
            batch[key] = torch.stack([row.roll(shift) for row, shift in zip(batch[key], shifts, strict=True)])
        batch["labels"][range(len(shifts)), shifts] = -100  # or the last padding would predict it
        return batch


class ByColumn(nn.Module):
    def forward(self, hidden):
        return hidden + torch.arange(hidden.shape[1])[:, None].sin()


class AbsolutePositions(LeftPadded):
    says = CoupledColumns.says

    def build(self):
        self.layers[2].mlp.act_fn = ByColumn()


class LabelAfterPadding(LeftPadded):
    says = (UNTRIMMED,)

    def collate(self, numbers):
        batch = super().collate(numbers)
        return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


@cases(CoupledRows, CoupledRowsInAChain, CoupledItems, CoupledColumns, AbsolutePositions, LabelAfterPadding)
def test_a_part_that_couples_its_units_runs_whole(ranks, case):
    ranks(2).run(check, case=case)


def padded_share(case, pp):
    """The decoder's tokens in the last step, over those of its batches that are not padding."""
    found, finish = [], Engine.finish

    def spy(engine, *args):
        found.append(finish(engine, *args))
        return found[-1]

    with mock.patch.object(Engine, "finish", spy), mock.patch.object(setup, "_microbatch_overhead", lambda *_: 20):
        check(case, llm=Plan(pp=pp))
    graph = found[-1].simulation.graph
    tokens = sum(graph.tasks[chain[0]].tokens for rows in graph.llm for chain in rows)
    return tokens / (2 * int(case().batches()[-1]["attention_mask"].sum()))


@pytest.mark.parametrize(("case", "pp"), [(Ragged, 1), (LeftPadded, 1), (LeftPadded, 2)])
def test_no_work_is_spent_on_padding(ranks, case, pp):
    assert ranks(2).run(padded_share, case=case, pp=pp) == [1.0, 1.0]


@given(st.lists(st.integers(1, 500), min_size=1, max_size=80), st.integers(0, 200), st.integers(1, 8))
def test_groups_cover_the_rows(lengths, overhead, most):
    groups = group_rows(tuple(sorted(lengths, reverse=True)), overhead, 1000.0, most)
    assert len(groups) <= most and [row for ends in groups for row in range(*ends)] == list(range(len(lengths)))


class Reversal(torch.autograd.Function):
    """PyTorch shows the arguments of such a function to no tensor subclass."""

    @staticmethod
    def forward(ctx, tensor):
        return tensor * 2

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class FunctionBetweenLayers(Toy):
    by_targets = True

    def decode(self, hidden):
        for index, layer in enumerate(self.layers):
            hidden = Reversal.apply(layer(hidden)) if index in (0, 3) else layer(hidden)
        return hidden


class FunctionOnLogits(Llava):
    by_targets, says = True, (UNTRIMMED,)

    def training_step(self, batch, batch_idx):
        logits = Reversal.apply(self.logits(batch))
        return toy.Toy.loss(self, logits[:, :-1], {"labels": batch["labels"][:, 1:]})


class FunctionOnAnInnerState(Llava):
    says = (UNTRIMMED,)

    def training_step(self, batch, batch_idx):
        output = self.model(**batch, output_hidden_states=True)
        return output.loss + REVERSE(output.hidden_states[1]).square().mean()


REVERSE = Reversal.apply


@cases(FunctionBetweenLayers, FunctionOnLogits, FunctionOnAnInnerState)
def test_a_custom_function_on_a_placeholder_gets_its_gradient(ranks, case):
    ranks(2).run(check, case=case)
