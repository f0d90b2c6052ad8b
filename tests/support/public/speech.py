"""An LLM over text and sound codes, with the habits of fishaudio/fish-speech.

A slow stack of layers runs over time, and a fast one over the codebooks, with rows and time as its batch. The model
loops over both, with a re-entrant checkpoint around each layer and masks cut from a buffer, and returns a dataclass.
The second half of a batch holds the rejected takes, and the loss adds a preference term to two cross-entropies. The
step calls train(). Adapters are an option: they merge into their weights through .data in eval(), train() takes them
out, and checkpoints keep nothing else.
"""

from dataclasses import dataclass
from functools import partial

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from support.public.common import PAD, VOCABULARY, WIDTH, adamw, encoded, make_trainer, words

DDP, BOOKS = "ddp", 2


class Merging(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.lora_down, self.lora_up = (nn.Parameter(torch.randn(shape) / 4) for shape in ((2, inputs), (outputs, 2)))
        self.merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += (-1 if mode else 1) * (self.lora_up @ self.lora_down)
            self.merged = not mode
        return super().train(mode)

    def forward(self, hidden):
        return super().forward(hidden) + (0 if self.merged else hidden @ self.lora_down.T @ self.lora_up.T)


class Layer(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.norm, self.inward, self.outward = nn.RMSNorm(WIDTH), linear(WIDTH, 3 * WIDTH), linear(WIDTH, WIDTH)

    def forward(self, hidden, phases, mask):
        query, key, value = self.inward(self.norm(hidden))[:, None].chunk(3, -1)
        return hidden + self.outward(F.scaled_dot_product_attention(query * phases, key * phases, value, mask)[:, 0])


@dataclass
class Logits:
    text: Tensor
    codes: Tensor


class TwoSpeeds(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.embed, self.embed_code = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(VOCABULARY, WIDTH)
        self.lora_shift = nn.Parameter(torch.zeros(WIDTH))
        self.slow, self.fast = (nn.ModuleList(Layer(linear) for _ in range(depth)) for depth in (3, 2))
        self.text_head, self.code_head = linear(WIDTH, VOCABULARY), linear(WIDTH, VOCABULARY)
        self.register_buffer("phases", torch.rand(16, WIDTH), persistent=False)
        self.register_buffer("earlier", torch.ones(16, 16, dtype=torch.bool).tril(), persistent=False)

    def through(self, layers, hidden, visible=True):
        length = hidden.shape[1]
        arguments = self.phases[:length], self.earlier[None, None, :length, :length] & visible
        for layer in layers:
            run = partial(checkpoint, layer, use_reentrant=True) if self.training else layer
            hidden = run(hidden, *arguments)
        return hidden

    def forward(self, tracks, padding):
        slow = self.through(self.slow, self.embed(tracks).mean(2) + self.lora_shift, ~padding[:, None, None])
        fast = torch.cat([slow[:, :, None], self.embed_code(tracks[..., 1:-1])], 2)
        fast = self.through(self.fast, fast.flatten(0, 1)).view_as(fast)
        return Logits(self.text_head(slow), self.code_head(fast))


class Speaker(pl.LightningModule):
    def __init__(self, adapters):
        super().__init__()
        self.model, self.adapters = TwoSpeeds(Merging if adapters else nn.Linear), adapters
        for name, parameter in self.named_parameters():
            parameter.requires_grad = "lora_" in name or not adapters

    def losses(self, batch, stage):
        logits, labels = self.model(batch["tracks"], batch["padding"]), batch["labels"]
        good, training = slice(len(labels) // 2), stage == "train"
        costs = F.cross_entropy(logits.codes.movedim(-1, 1), labels[..., 1:], reduction="none").sum((1, 2))
        terms = {
            "text": F.cross_entropy(logits.text[good].flatten(0, 1), labels[good, :, 0].flatten()),
            "codes": F.cross_entropy(logits.codes[good].flatten(0, 2), labels[good, :, 1:].flatten()),
            "preference": F.softplus(0.2 * torch.sub(*costs.chunk(2))).mean(),
        }
        found = (logits.codes.topk(5).indices == labels[..., 1:, None]).sum() / (labels[..., 1:] >= 0).sum()
        for name, value in (terms | {"top 5": found}).items():
            self.log(f"{stage}/{name}", value, on_step=training, on_epoch=not training, sync_dist=not training)
        return sum(terms.values())

    def training_step(self, batch, batch_idx):
        self.model.train()
        return self.losses(batch, "train")

    def validation_step(self, batch, batch_idx):
        return self.losses(batch, "val")

    def on_save_checkpoint(self, checkpoint):
        for key in [key for key in checkpoint["state_dict"] if self.adapters and "lora_" not in key]:
            del checkpoint["state_dict"][key]

    def configure_optimizers(self):
        matrices, vectors = ([p for p in self.parameters() if p.ndim == axes] for axes in (2, 1))
        optimizer = adamw([{"params": matrices}, {"params": vectors, "weight_decay": 0.0}])
        warmup = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=2)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": warmup, "interval": "step"}}


def collate(numbers):
    text = encoded([words(number + take) for take in (0, 101) for number in numbers]).input_ids
    tracks = torch.stack([text * (1 + 2 * book) % VOCABULARY for book in range(1 + BOOKS)], -1)
    labels = tracks[:, 1:].masked_fill(text[:, 1:, None] == PAD, -100)
    return {"tracks": tracks[:, :-1], "padding": text[:, :-1] == PAD, "labels": labels}


def main(strategy, adapters=False):
    keep = pl.callbacks.ModelCheckpoint("kept", "{step}", every_n_train_steps=2, save_top_k=-1)
    trainer = make_trainer(pl, strategy, max_steps=4, val_check_interval=2, gradient_clip_val=1.0, callbacks=[keep])
    trainer.fit(Speaker(adapters), *(DataLoader(range(count), 2, collate_fn=collate) for count in (16, 4)))
    return trainer
