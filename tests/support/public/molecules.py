"""Captions for molecules, with the habits of acharkq/MolCA.

It imports pytorch_lightning. A batch is a list of two tasks' batches, with a graph object in each, and the loss is the
sum of two passes. The graph encoder has batch norms and ignores train(). Features are assigned into a prompt that is
padded on the left, before a text that is padded on the right. The step sets the rate and logs floats with sync_dist.
Of two validation loaders one runs a beam search, whose results rank 0 collects, writes and scores. on_save_checkpoint
drops the LLM from the checkpoint, and rank 0 saves its adapter there.
"""

import json
from pathlib import Path

import peft
import pytorch_lightning as pl
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from support.public.common import BOS, PAD, TOKENS, VOCABULARY, WIDTH, adamw, encoded, make_trainer, noise, words

DDP, SLOT, QUERIES = "ddp_find_unused_parameters_true", VOCABULARY, 2


class Graphs:
    """Several rings as one graph."""

    def __init__(self, numbers):
        self.sizes = [3 + number % 3 for number in numbers]
        self.atoms = torch.cat([noise(number, size, 8) for number, size in zip(numbers, self.sizes, strict=True)])
        self.bonds = torch.cat([ring.roll(1) for ring in torch.arange(len(self.atoms)).split(self.sizes)])

    def to(self, device):
        self.atoms, self.bonds = self.atoms.to(device), self.bonds.to(device)
        return self


class Exchange(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(8, 8)

    def forward(self, atoms, bonds):
        return self.mix(atoms.index_add(0, bonds, atoms))


class GraphEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.rounds = nn.ModuleList(Exchange() for _ in range(2))
        self.norms = nn.ModuleList(nn.BatchNorm1d(8) for _ in range(2))

    def forward(self, graphs):
        atoms = graphs.atoms
        for exchange, norm in zip(self.rounds, self.norms, strict=True):
            atoms = norm(exchange(atoms, graphs.bonds)).tanh()
        dense = pad_sequence(atoms.split(graphs.sizes), batch_first=True)
        return dense, torch.arange(dense.shape[1]) >= torch.tensor(graphs.sizes)[:, None]


class Captioner(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = GraphEncoder().requires_grad_(False).eval()
        self.encoder.train = lambda mode=True: self.encoder
        self.queries = nn.Parameter(torch.randn(1, QUERIES, WIDTH))
        self.reader = nn.MultiheadAttention(WIDTH, 2, kdim=8, vdim=8, batch_first=True)
        sizes = {"hidden_size": WIDTH, "ffn_dim": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        llm = transformers.OPTForCausalLM(transformers.OPTConfig(**TOKENS, **sizes, dropout=0.0, init_std=0.2))
        llm.resize_token_embeddings(VOCABULARY + 1, mean_resizing=False)
        self.llm = peft.get_peft_model(llm, peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False))
        self.captions = []

    def prompt(self, graphs, tokens):
        atoms, absent = self.encoder(graphs)
        read = self.reader(self.queries.expand(len(atoms), -1, -1), atoms, atoms, key_padding_mask=absent)[0]
        vectors = self.llm.get_input_embeddings()(tokens.input_ids)
        vectors[tokens.input_ids == SLOT] = read.flatten(0, 1)
        return vectors

    def forward(self, graphs, prompt, text):
        vectors = [self.prompt(graphs, prompt), self.llm.get_input_embeddings()(text.input_ids)]
        labels = [torch.full_like(prompt.input_ids, -100), text.input_ids.masked_fill(text.input_ids == PAD, -100)]
        mask = torch.cat([prompt.attention_mask, text.attention_mask], 1)
        return self.llm(inputs_embeds=torch.cat(vectors, 1), attention_mask=mask, labels=torch.cat(labels, 1)).loss

    def training_step(self, batch, batch_idx):
        group = self.trainer.optimizers[0].param_groups[0]
        group["lr"] = 0.05 * (1 + self.global_step) / (1 + self.current_epoch)
        single, reaction = (self(*task) for task in batch)
        for name, value in (("single", single), ("reaction", reaction), ("rate", group["lr"])):
            self.log(name, float(value), batch_size=2, sync_dist=True)
        return single + 0.5 * reaction

    def validation_step(self, batch, batch_idx, dataloader_idx):
        if dataloader_idx == 0:
            self.log("held out", float(self(*batch)), batch_size=2, sync_dist=True)
        elif self.current_epoch == 1:
            inputs = {"inputs_embeds": self.prompt(*batch[:2]), "attention_mask": batch[1].attention_mask}
            self.captions += self.llm.generate(**inputs, num_beams=2, max_new_tokens=2).tolist()

    def on_validation_epoch_end(self):
        if self.current_epoch != 1:
            return
        dist.all_gather_object(captions := [None] * self.trainer.world_size, self.captions)
        if self.global_rank == 0:
            Path(self.logger.log_dir, "captions.json").write_text(json.dumps(captions))
            self.log("score", torch.tensor(captions).float().mean())

    def on_save_checkpoint(self, checkpoint):
        for key in [key for key in checkpoint["state_dict"] if key.startswith("llm.")]:
            del checkpoint["state_dict"][key]
        if self.local_rank == 0:
            self.llm.save_pretrained(f"adapter{self.current_epoch}")

    def configure_optimizers(self):
        return adamw(self.parameters())


def loader(count, molecules):
    def collate(numbers):
        prompts = [torch.tensor([BOS, *[SLOT] * QUERIES * molecules, *words(n + 2)[:3]]) for n in numbers]
        graphs = Graphs([number + 50 * index for number in numbers for index in range(molecules)])
        return graphs, encoded(prompts, "left"), encoded([words(number) for number in numbers])

    return DataLoader(range(count), 2, collate_fn=collate)


def main(strategy):
    keep_all = pl.callbacks.ModelCheckpoint("kept", "{epoch}", save_top_k=-1)
    trainer = make_trainer(pl, strategy, max_epochs=2, callbacks=[keep_all])
    trainer.fit(Captioner(), [loader(8, 1), loader(8, 2)], [loader(4, 1), loader(4, 1)])
    return trainer
