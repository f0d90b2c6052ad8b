"""A shortcut that would change the result is not taken, and one line says so."""

import torch
from support import families, toy
from support.steps import UNTRIMMED, Llava, Toy, cases, check
from torch import nn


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


@cases(CoupledRows, CoupledRowsInAChain, CoupledItems, CoupledColumns)
def test_a_part_that_couples_its_units_runs_whole(ranks, case):
    ranks(2).run(check, case=case)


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


@cases(FunctionBetweenLayers, FunctionOnLogits)
def test_a_custom_function_on_a_placeholder_gets_its_gradient(ranks, case):
    ranks(2).run(check, case=case)
