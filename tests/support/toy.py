"""A small hand-written model with an image and an audio encoder, and data for it."""

import random

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from optimus_lightning import Encoder, Layout

WIDTH, VOCABULARY, PAD, IMAGE, AUDIO, ITEM_TOKENS = 16, 24, 0, 1, 2, 2


class Block(nn.Module):
    def __init__(self, causal, dropout=0.0):
        super().__init__()
        self.heads, self.head_size = 2, WIDTH // 2
        self.causal, self.norm, self.dropout = causal, nn.LayerNorm(WIDTH), nn.Dropout(dropout)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden, keep=1):
        q, k, v = self.qkv(self.norm(hidden)).unflatten(-1, (3, self.heads, self.head_size)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal).transpose(1, 2).flatten(2)
        return hidden + keep * self.dropout(self.out(F.gelu(mixed)))


class Tower(nn.Module):
    """Maps [items, patches, 6] to [items, ITEM_TOKENS, WIDTH]."""

    def __init__(self, depth, dropout=0.0):
        super().__init__()
        self.patch = nn.Linear(6, WIDTH)
        self.blocks = nn.ModuleList(Block(False, dropout) for _ in range(depth))
        self.projector = nn.Linear(WIDTH, WIDTH)

    def forward(self, items):
        hidden = self.patch(items)
        for block in self.blocks:
            hidden = block(hidden)
        return self.projector(hidden[:, :ITEM_TOKENS])


class Toy(pl.LightningModule):
    def __init__(self, depth=8, tied=False, dropout=0.0, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.vision, self.audio = Tower(4, dropout), Tower(2)
        self.layers = nn.ModuleList(Block(True, dropout) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def inputs(self, batch):
        hidden = self.embed(batch["input_ids"])
        for key, token, tower in (("images", IMAGE, self.vision), ("clips", AUDIO, self.audio)):
            if len(batch[key]):
                features = tower(batch[key]).to(hidden.dtype)
                hidden = hidden.masked_scatter((batch["input_ids"] == token).unsqueeze(-1), features)
        return hidden

    def decode(self, hidden):
        for layer in self.layers:
            hidden = layer(hidden)
        return hidden

    def forward(self, batch):
        return self.head(self.norm(self.decode(self.inputs(batch))))

    def loss(self, logits, batch):
        return F.cross_entropy(logits.flatten(0, 1).float(), batch["labels"].flatten())

    def training_step(self, batch, batch_idx):
        loss = self.loss(self(batch), batch)
        self.log("loss", loss, prog_bar=True, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.1, momentum=0.5, weight_decay=0.1)


def with_four_heads(module):
    for block in (block for block in module.modules() if isinstance(block, Block)):
        block.heads, block.head_size = 4, WIDTH // 4
    return module


SPLIT = {"column": {"qkv": 3}, "row": ("out",), "heads": ("heads",)}
ENCODERS = {
    "vision": Encoder(module="vision", layers="vision.blocks", inputs=("images",), counts="image_counts", **SPLIT),
    "audio": Encoder(module="audio", layers="audio.blocks", inputs=("clips",), counts="clip_counts", **SPLIT),
}
LAYOUT = Layout(layers="layers", encoders=ENCODERS, first=("embed",), last=("norm", "head"), **SPLIT)
ENDS_IN_STEP = Layout(layers="layers", encoders=ENCODERS, **SPLIT)  # every rank holds the embedding and the head


def sample(seed, images=0, clips=0, text=5, supervised=None):
    generator = torch.Generator().manual_seed(seed)
    words = torch.randint(3, VOCABULARY, (text,), generator=generator)
    ids = torch.cat([torch.tensor([IMAGE] * ITEM_TOKENS * images + [AUDIO] * ITEM_TOKENS * clips, dtype=int), words])
    labels = torch.randint(3, VOCABULARY, ids.shape, generator=generator)
    labels[: len(ids) - (text if supervised is None else supervised)] = -100
    pixels, sounds = torch.randn(images, 12, 6, generator=generator), torch.randn(clips, 5, 6, generator=generator)
    return {"input_ids": ids, "labels": labels, "images": pixels, "clips": sounds}


def mixed_samples(count, seed=0):
    draw = random.Random(seed)
    return [
        sample(1000 * seed + index, draw.choice([0, 0, 1, 2, 5]), draw.choice([0, 0, 0, 1, 2]), draw.randint(2, 9))
        for index in range(count)
    ]


def collate(samples):
    return {
        "input_ids": pad_sequence([s["input_ids"] for s in samples], batch_first=True, padding_value=PAD),
        "labels": pad_sequence([s["labels"] for s in samples], batch_first=True, padding_value=-100),
        "images": torch.cat([s["images"] for s in samples]),
        "clips": torch.cat([s["clips"] for s in samples]),
        "image_counts": torch.tensor([len(s["images"]) for s in samples]),
        "clip_counts": torch.tensor([len(s["clips"]) for s in samples]),
    }
