"""Logits are computed only where there is a label, and whatever else a step does with them gives the plain result."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from optimus_lightning.errors import OptimusError
from optimus_lightning.runtime import logits as logits_module
from optimus_lightning.runtime.deferred import resolve
from optimus_lightning.runtime.logits import Heads
from optimus_lightning.runtime.loss import LossWatch

VOCABULARY, WIDTH = 37, 4
LABELS = torch.randint(VOCABULARY, (3, 20), generator=torch.Generator().manual_seed(0))
LABELS[:, :12] = LABELS[1, 15:] = -100
TARGETS = int((LABELS != -100).sum())


class MostLogits(TorchDispatchMode):
    """The most positions for which one product has made logits."""

    rows = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if "mm" in func.__name__ and result.shape[-1] == VOCABULARY and args[-1].shape[0] == WIDTH:
            self.rows = max(self.rows, len(result))
        return result


def flat(logits, labels=LABELS, **options):
    return F.cross_entropy(logits.reshape(-1, VOCABULARY), labels.reshape(-1), **options)


def run(step, watched):
    torch.manual_seed(1)
    head, hidden = torch.nn.Linear(WIDTH, VOCABULARY), torch.randn(3, 20, WIDTH, requires_grad=True)
    heads = Heads(frozenset([VOCABULARY] * watched), [])
    with MostLogits() as most:
        with LossWatch(heads):
            inner = hidden * 2
            loss = resolve(step(head(inner), head, inner))
        loss.backward()
    return [loss, hidden.grad, head.weight.grad, head.bias.grad], most.rows


SPARING = {
    "mean": lambda logits, *_: flat(logits.float()),
    "shifted": lambda logits, *_: flat(logits[..., :-1, :].contiguous(), LABELS[:, 1:]),
    "sum": lambda logits, *_: flat(logits, reduction="sum"),
    "by token": lambda logits, *_: (flat(logits, reduction="none") * torch.arange(60)).sum(),
    "transposed": lambda logits, *_: F.cross_entropy(logits.transpose(1, 2), LABELS, reduction="none")[1].sum(),
    "class weights": lambda logits, *_: flat(logits, weight=torch.linspace(1, 2, VOCABULARY), label_smoothing=0.1),
    "capped": lambda logits, *_: flat(torch.tanh(logits / 3) * 3),
    "hidden state edited": lambda logits, _, hidden: hidden.mul_(0).sum() + flat(logits),
}


@pytest.mark.parametrize("sliced", [False, True])
@pytest.mark.parametrize("name", SPARING)
def test_a_cross_entropy_needs_only_the_labelled_positions(name, sliced, monkeypatch):
    if sliced:
        monkeypatch.setattr(logits_module, "_SLICE", 5 * VOCABULARY)
    step = SPARING[name]
    # Plain autograd refuses the edit, and the loss does not depend on it.
    expected, _ = run(SPARING["mean"] if name == "hidden state edited" else step, watched=False)
    found, rows = run(step, watched=True)
    torch.testing.assert_close(found, expected)
    assert rows == (5 if sliced else TARGETS)


def edited(logits, *_):
    shifted = logits[:, 1:]
    logits[..., 3] = -5.0
    return flat(shifted, LABELS[:, 1:])


READING = {
    "z-loss": lambda logits, *_: flat(logits) + logits.logsumexp(-1).square().mean(),
    "accuracy": lambda logits, *_: flat(logits) * (logits.argmax(-1) != LABELS).float().mean(),
    "part of the vocabulary": lambda logits, *_: F.cross_entropy(logits[..., :9].flatten(0, 1), LABELS.flatten() % 9),
    "soft targets": lambda logits, *_: F.cross_entropy(logits.flatten(0, 1), torch.ones(60, VOCABULARY).softmax(1)),
    "scaled by class": lambda logits, *_: flat(logits * torch.linspace(1, 2, VOCABULARY)),
    "edited in place": edited,
}


@pytest.mark.parametrize("name", READING)
def test_any_other_use_gets_the_whole_logits(name):
    (expected, _), (found, rows) = run(READING[name], watched=False), run(READING[name], watched=True)
    torch.testing.assert_close(found, expected)
    assert rows == LABELS.numel()


def test_a_batch_without_labels_has_the_plain_loss():
    (loss, *_), _ = run(lambda logits, *_: flat(logits, torch.full_like(LABELS, -100)), watched=True)
    assert loss.isnan()


def test_a_gradient_hook_that_comes_too_late_is_refused():
    with pytest.raises(OptimusError, match="retain_grad"):
        run(lambda logits, *_: (flat(logits), logits.retain_grad())[0], watched=True)
