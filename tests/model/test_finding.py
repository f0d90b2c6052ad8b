"""Parts are found without a Layout, in a module that its author put together."""

import lightning.pytorch as pl
import pytest
import torch
import transformers
from support import families
from support.steps import UNTRIMMED, Case, Llava, cases, check
from torch import nn
from torch.nn import functional as F

from optimus_lightning.model.spec import ModelSpec


def llm(seed, **changes):
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(families.config("llava", **changes).text_config)


class Assembled(Case, pl.LightningModule):
    by_targets = True
    collate, targets, configure_optimizers = Llava.collate, Llava.targets, families.Wrapper.configure_optimizers

    def build(self):
        self.llm = llm(0)
        self.tower = transformers.CLIPVisionModel(families.config("llava").vision_config)
        self.bridge = nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 24))

    def inputs(self, batch):
        features = self.bridge(self.tower(batch["pixel_values"]).last_hidden_state[:, 1:])
        embedded = self.llm.get_input_embeddings()(batch["input_ids"])
        embedded = embedded.masked_scatter((batch["input_ids"] == families.IMAGE).unsqueeze(-1), features)
        return {"inputs_embeds": embedded, "attention_mask": batch["attention_mask"]}

    def training_step(self, batch, batch_idx):
        return self.llm(**self.inputs(batch), labels=batch["labels"]).loss


class WithTeacher(Assembled):
    """The teacher comes first, and is the larger model."""

    by_targets, says = False, (UNTRIMMED,)

    def build(self):
        self.teacher = llm(1, num_hidden_layers=6).requires_grad_(False)
        super().build()

    def training_step(self, batch, batch_idx):
        inputs = self.inputs(batch)
        with torch.no_grad():
            target = self.teacher(**inputs).logits
        return F.mse_loss(self.llm(**inputs).logits, target)


@cases(Assembled, WithTeacher)
def test_a_tower_a_bridge_and_an_llm(ranks, case):
    layout = ModelSpec(case()).layout
    assert layout.layers == "llm.model.layers"
    assert [encoder.module for encoder in layout.encoders.values()] == ["tower"]
    ranks(2).run(check, case=case)


def test_a_module_without_layers_needs_a_layout():
    with pytest.raises(ValueError, match=r"no ModuleList of layers in Wrapper.*Layout\(layers="):
        ModelSpec(families.Wrapper(nn.Linear(2, 2)))
