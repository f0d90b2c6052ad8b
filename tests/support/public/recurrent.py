"""A recurrent LLM that reads images in both directions, with the habits of howard-hou/VisualRWKV.

It imports pytorch_lightning. The LLM is a LightningModule within another, which loops over its blocks and reverses the
image's span in place around every second one. The span is an attribute that the step sets. An autograd function around
the loss adds a gradient to the logits, whatever the loss's own is. The tower and the first block are frozen. A callback
sets the rate and tells the data set its epoch. On rank 0 alone it averages the outputs, logs them, and saves
state_dict() after each epoch.
"""

import pytorch_lightning as pl
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from support.public.common import VOCABULARY, WIDTH, adamw, make_trainer, noise, words

DDP = "ddp"


class Block(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.entry, self.norm = nn.LayerNorm(WIDTH) if first else None, nn.LayerNorm(WIDTH)
        self.blend = nn.Parameter(torch.rand(1, 1, WIDTH))
        self.value, self.gate = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden):
        hidden = hidden if self.entry is None else self.entry(hidden)
        now = self.norm(hidden)
        mixed = torch.lerp(now, F.pad(now, (0, 0, 1, -1)), self.blend)
        return hidden + self.gate(mixed).sigmoid() * self.value(mixed).cumsum(1) / 4


class Recurrent(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(VOCABULARY, WIDTH), nn.ModuleList(Block(not i) for i in range(4))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)


class ShrinkHighest(torch.autograd.Function):
    @staticmethod
    def forward(context, loss, logits):
        context.save_for_backward(logits)
        return loss

    @staticmethod
    def backward(context, gradient):
        (logits,) = context.saved_tensors
        return gradient, 0.1 * logits * (logits == logits.amax(-1, keepdim=True)) / logits[..., 0].numel()


class Viewer(pl.LightningModule):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        self.tower = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**sizes, image_size=8, patch_size=4))
        self.llm, self.projector = Recurrent(), nn.Linear(8, WIDTH, bias=False)
        for frozen in (self.tower, self.llm.embed, self.llm.blocks[0]):
            frozen.requires_grad_(False)

    def merge(self, batch):
        features = self.projector(self.tower(batch["images"].flatten(0, 1)).last_hidden_state)
        start, count = int(batch["before"].max()), features.shape[1]
        self.span = slice(start, start + count)
        hidden = torch.zeros(len(features), count + batch["ids"].shape[1], WIDTH)
        labels = torch.full(hidden.shape[:2], -100)
        for row, ids in enumerate(batch["ids"]):
            if not batch["pictured"][row]:
                features[row] = 0
            hidden[row] = torch.cat([self.llm.embed(ids[:start]), features[row], self.llm.embed(ids[start:])])
            labels[row, start + count :] = ids[start:].masked_fill(ids[start:] == 0, -100)
        return hidden, labels

    def training_step(self, batch, batch_idx):
        hidden, labels = self.merge(batch)
        for index, block in enumerate(self.llm.blocks):
            if index % 2:
                hidden[:, self.span] = hidden[:, self.span].flip(1)
            hidden = block(hidden)
            if index % 2:
                hidden[:, self.span] = hidden[:, self.span].flip(1)
        logits = self.llm.head(self.llm.norm(hidden))
        return ShrinkHighest.apply(F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()), logits)

    def configure_optimizers(self):
        return adamw([parameter for parameter in self.parameters() if parameter.requires_grad])


class Chats(Dataset):
    epoch = None

    def __len__(self):
        return 16

    def __getitem__(self, index):
        number = index + len(self) * self.epoch
        ids = F.pad(text := words(number), (0, 10 - len(text)))
        return {"ids": ids, "images": noise(number, 1, 3, 8, 8), "before": 1 + number % 3, "pictured": number % 5 > 0}


class Conductor(pl.Callback):
    def on_train_epoch_start(self, trainer, module):
        trainer.train_dataloader.dataset.epoch, trainer.losses = trainer.current_epoch, []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        trainer.optimizers[0].param_groups[0]["lr"] = 0.2 / (1 + trainer.global_step)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if trainer.is_global_zero:
            trainer.losses.append(outputs["loss"])
            self.log("loss", sum(trainer.losses) / len(trainer.losses), prog_bar=True, on_step=True)

    def on_train_epoch_end(self, trainer, module):
        if trainer.is_global_zero:
            torch.save(module.state_dict(), f"epoch{trainer.current_epoch}.pth")


def main(strategy):
    options = {"max_epochs": 2, "accumulate_grad_batches": 2, "gradient_clip_val": 1.0, "enable_checkpointing": False}
    trainer = make_trainer(pl, strategy, callbacks=[Conductor()], **options)
    trainer.fit(Viewer(), DataLoader(Chats(), 2))
    return trainer
