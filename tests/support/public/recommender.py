"""An LLM that reads the item vectors of a recommender, with the habits of ljy0ustc/LLaRA.

It imports pytorch_lightning. A flag in the batch freezes or thaws the projector, so ranks differ in that. The
projector runs once for each kind of item, and a loop writes its vectors into the embeddings one by one. Validation
returns generated text, which on_validation_batch_end collects. Checkpoints are named by a score that is not synced,
and lose their optimizer state and whatever is frozen at the time. The script then tests the model.
"""

import json
from pathlib import Path

import peft
import pytorch_lightning as pl
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

from support.public.common import BOS, FIRST_WORD, TOKENS, VOCABULARY, WIDTH, adamw, encoded, integers, make_trainer

DDP, SLOTS = "ddp_find_unused_parameters_true", {"seen": 3, "offered": 4}


class Recommender(pl.LightningModule):
    def __init__(self, rate):
        super().__init__()
        self.save_hyperparameters()
        sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        llm = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TOKENS, **sizes, initializer_range=0.2))
        adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear", init_lora_weights=False)
        self.llm = peft.get_peft_model(llm, adapter)
        self.items = nn.Embedding(20, 8).requires_grad_(False).eval()
        self.projector = nn.Sequential(nn.Linear(8, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def inputs(self, batch):
        ids = batch["tokens"].input_ids
        vectors = self.llm.get_input_embeddings()(ids)
        for kind, slot in SLOTS.items():
            projected = self.projector(self.items(batch[kind]))
            for row in range(len(ids)):
                for place, column in enumerate((ids[row] == slot).nonzero().flatten()):
                    vectors[row, column] = projected[row, place]
        return {"inputs_embeds": vectors, "attention_mask": batch["tokens"].attention_mask}

    def training_step(self, batch, batch_idx):
        group = self.trainer.optimizers[0].param_groups[0]
        group["lr"] = self.hparams.rate / (1 + self.global_step)
        for parameter in self.projector.parameters():
            parameter.requires_grad = not batch["text only"]
        ids = batch["tokens"].input_ids
        loss = self.llm(**self.inputs(batch), labels=ids.masked_fill(ids < FIRST_WORD, -100), use_cache=False).loss
        self.log("loss", loss, on_step=True, on_epoch=True, prog_bar=True)
        self.log("updates", self.global_step, on_step=True, on_epoch=True)
        return loss

    def on_validation_epoch_start(self):
        self.answers = []

    def validation_step(self, batch, batch_idx):
        return [" ".join(map(str, row)) for row in self.llm.generate(**self.inputs(batch), max_new_tokens=2).tolist()]

    def on_validation_batch_end(self, outputs, batch, batch_idx, dataloader_idx=0):
        self.answers += outputs

    def on_validation_epoch_end(self):
        Path(f"{self.trainer.state.fn.value}{self.global_rank}.json").write_text(json.dumps(self.answers))
        self.log("hits", sum(int(answer.split()[0]) for answer in self.answers) / 100)

    on_test_epoch_start, test_step = on_validation_epoch_start, validation_step
    on_test_batch_end, on_test_epoch_end = on_validation_batch_end, on_validation_epoch_end

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["optimizer_states"]
        for key in list(checkpoint["state_dict"]):
            if not self.get_parameter(key).requires_grad:
                del checkpoint["state_dict"][key]

    def configure_optimizers(self):
        return adamw([{"params": self.projector.parameters(), "weight_decay": 0.1}, {"params": self.llm.parameters()}])


def collate(numbers):
    """Ranks differ in the flag. Rows differ in length but not in their targets, so DDP's mean is the right one."""
    text_only = numbers[0] % 2 == 0
    slots = [[5, 5] if text_only else [SLOTS["seen"]] * (1 + number % 3) + [SLOTS["offered"]] for number in numbers]
    texts = [integers(number, FIRST_WORD, VOCABULARY, 5) for number in numbers]
    tokens = encoded([torch.tensor([BOS, *own, *text]) for own, text in zip(slots, texts, strict=True)])
    items = {kind: integers(numbers[0] + slot, 0, 20, len(numbers), 3) for kind, slot in SLOTS.items()}
    return {"tokens": tokens, "text only": text_only, **items}


def main(strategy):
    watched = {"monitor": "hits", "mode": "max"}
    callbacks = [pl.callbacks.EarlyStopping(**watched), pl.callbacks.LearningRateMonitor("step")]
    callbacks += [pl.callbacks.ModelCheckpoint("kept", "{epoch}-{hits:.2f}", save_top_k=-1, save_last=True, **watched)]
    trainer = make_trainer(pl, strategy, max_epochs=1, accumulate_grad_batches=2, callbacks=callbacks)
    module, held_out = Recommender(rate=0.1), DataLoader(range(4), 2, collate_fn=collate)
    trainer.fit(module, DataLoader(range(16), 2, collate_fn=collate), held_out)
    trainer.test(module, held_out, verbose=False)
    return trainer
