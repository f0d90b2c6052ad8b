"""Measure the peak tensor memory of a head, its loss and their backward, with whole logits and as a step has them.

python recipes/logits_memory.py
"""

import torch
from torch.nn import functional as F

from optimus_lightning.bench.memory import PeakMemory
from optimus_lightning.runtime.logits import Heads
from optimus_lightning.runtime.loss import LossWatch

VOCABULARY, WIDTH, TOKENS, LABELS = 152_000, 512, 2048, 512


def peak_bytes(deferred: bool) -> int:
    weight, hidden = torch.randn(VOCABULARY, WIDTH, requires_grad=True), torch.randn(TOKENS, WIDTH, requires_grad=True)
    labels, memory = torch.full((TOKENS,), -100), PeakMemory(torch.device("cpu"))
    labels[:LABELS] = 1
    memory.start()
    with LossWatch(Heads(frozenset([VOCABULARY]), []) if deferred else None):
        loss = F.cross_entropy(F.linear(hidden, weight), labels)
    loss.backward()
    memory.stop()
    return memory.bytes


if __name__ == "__main__":
    print(f"Whole logits: {peak_bytes(False) / 2**20:.0f} MiB. Only at labels: {peak_bytes(True) / 2**20:.0f} MiB.")
