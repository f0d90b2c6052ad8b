"""A Hugging Face LLaVA with a frozen tower, trained as most scripts do it, and as an expert would."""

from itertools import pairwise
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface, CLIPVisionConfig, LlamaConfig, LlavaConfig, LlavaForConditionalGeneration

from optimus_lightning.bench.model import HEAD_SIZE, make_optimizer
from optimus_lightning.bench.workload import IMAGE_TOKEN, Batch, Dimensions

IGNORED, PATCH = -100, 16
_PACKED = "optimus_bench_packed"


class PaddedLlava(LightningModule):
    """Passes a padded batch and its labels to the model.

    A batch's ``share`` is that of its targets in the step's, so that all contenders follow one gradient. Only those
    that are ``scaled`` multiply their loss by it: our strategy gives batches that weight by itself.
    """

    def __init__(self, size: Dimensions, seed: int, scaled: bool) -> None:
        super().__init__()
        shape: dict[str, Any] = {"hidden_size": size.width, "intermediate_size": 4 * size.width}
        shape["num_attention_heads"], side = size.width // HEAD_SIZE, round(size.patches**0.5) * PATCH
        vision = CLIPVisionConfig(**shape, num_hidden_layers=size.encoder_layers, image_size=side, patch_size=PATCH)
        text = LlamaConfig(**shape, num_hidden_layers=size.llm_layers, vocab_size=size.vocabulary, use_cache=False)
        options: dict[str, Any] = {"image_token_index": IMAGE_TOKEN, "vision_feature_layer": -1}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.model = LlavaForConditionalGeneration(LlavaConfig(vision_config=vision, text_config=text, **options))
        self.model.model.vision_tower.requires_grad_(False)
        self.scaled, self.losses = scaled, list[Tensor]()

    def loss(self, batch: Batch) -> Tensor:
        return self.model(**{key: value for key, value in batch.items() if key != "share"}).loss

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = self.loss(batch)
        self.losses.append(loss.detach() * batch["share"])
        return loss * batch["share"] if self.scaled else loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return make_optimizer(parameter for parameter in self.parameters() if parameter.requires_grad)


class PackedLlava(PaddedLlava):
    """Takes its samples in one row without padding, and computes logits only where there is a label."""

    def __init__(self, size: Dimensions, seed: int, scaled: bool) -> None:
        super().__init__(size, seed, scaled)
        AttentionInterface.register(_PACKED, _attend_by_sample)
        self.model.model.language_model.set_attn_implementation(_PACKED)

    def loss(self, batch: Batch) -> Tensor:
        inputs = {key: batch[key] for key in ("input_ids", "position_ids", "pixel_values") if key in batch}
        labels = batch["labels"][0, 1:]
        places = (labels != IGNORED).nonzero()[:, 0]
        logits = self.model(**inputs, logits_to_keep=places, cu_seq_lens_q=batch["ends"].tolist()).logits
        return F.cross_entropy(logits[0], labels[places])


def _attend_by_sample(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> Any:
    """Stands for FlashAttention's kernel for packed rows, which does no work across their boundaries."""
    sizes = [stop - start for start, stop in pairwise(options["cu_seq_lens_q"])]
    samples = zip(*(tensor.split(sizes, dim=2) for tensor in (query, key, value)), strict=True)
    mixed = [F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2) for q, k, v in samples]
    return torch.cat(mixed, dim=1), None
