"""The toy model with generators behind its LLM, and with an encoder that every layer reads."""

from dataclasses import replace

import torch
from torch import nn

from optimus_lightning import Encoder
from support import toy


class Painter(nn.Module):
    """Returns the error with which it predicts [items, patches, 6] from a condition for each item."""

    def __init__(self):
        super().__init__()
        self.patch, self.out = nn.Linear(6, toy.WIDTH), nn.Linear(toy.WIDTH, 6)
        self.blocks = nn.ModuleList(toy.Block(False) for _ in range(3))

    def forward(self, condition, targets):
        hidden = self.patch(targets.flip(1)) + condition[:, None]
        for block in self.blocks:
            hidden = block(hidden, keep=condition[:, None].tanh())
        return (self.out(hidden) - targets).square().mean()


class Drawing(toy.Toy):
    """Its loss is not linear in what a generator returns, and it calls one of them for some batches only."""

    def __init__(self):
        super().__init__()
        self.bridge, self.painter, self.sketcher = nn.Linear(toy.WIDTH, toy.WIDTH), Painter(), Painter()
        self.trust = nn.Parameter(torch.tensor(0.3))

    def training_step(self, batch, batch_idx):
        hidden = self.norm(self.decode(self.inputs(batch)))
        condition, loss = self.bridge(hidden[:, 1]), self.head(hidden[:, 0]).square().mean()
        painted = self.painter(condition, batch["targets"])
        loss = loss + self.trust.exp() * painted.sqrt()
        if batch["image_counts"].sum() % 2:
            loss = loss + self.sketcher(condition, -batch["targets"])
        self.log("painted", painted.item())
        self.log("loss", loss, sync_dist=True)
        return loss


class RankByRank(Drawing):
    """The reference, which takes the batches of all ranks."""

    def training_step(self, batches, batch_idx):
        return sum(Drawing.training_step(self, batch, batch_idx) for batch in batches) / len(batches)


def collate(samples):
    targets = [torch.arange(24.0).view(4, 6).mul(len(sample["input_ids"])).sin() for sample in samples]
    return toy.collate(samples) | {"targets": torch.stack(targets)}


GENERATORS = {
    "painter": Encoder(module="painter", layers="painter.blocks", inputs=("targets",)),
    "sketcher": "sketcher",
}
LAYOUT = replace(toy.LAYOUT, generators=GENERATORS)


class Attending(toy.Toy):
    def training_step(self, batch, batch_idx):
        context = self.audio(batch["targets"]).mean(1, keepdim=True)
        hidden = self.embed(batch["input_ids"])
        for layer in self.layers:
            hidden = layer(hidden, keep=context.tanh())
        loss = self.loss(self.head(self.norm(hidden)), batch)
        self.log("loss", loss)
        return loss


CONTEXT = Encoder(module="audio", layers="audio.blocks", inputs=("targets",), cross_attention=True)
ATTENDING = replace(toy.LAYOUT, encoders={"audio": CONTEXT})
