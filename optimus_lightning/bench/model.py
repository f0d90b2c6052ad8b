"""The LightningModule that every contender trains. It knows nothing of how it is parallelised."""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from optimus_lightning import Encoder, Layout
from optimus_lightning.bench.workload import IMAGE_TOKEN, Batch, Dimensions

HEAD_SIZE = 64


class TransformerLayer(nn.Module):
    SPLIT: ClassVar[dict[str, Any]] = {"column": {"qkv": 3, "mlp.1": 1}, "row": ("out", "mlp.3"), "heads": ("heads",)}

    def __init__(self, width: int, *, causal: bool) -> None:
        super().__init__()
        self.causal, self.heads = causal, width // HEAD_SIZE
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        wide = 4 * width
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, wide), nn.GELU(), nn.Linear(wide, width))

    def forward(self, hidden: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(hidden)).unflatten(-1, (3, self.heads, HEAD_SIZE))
        query, key, value = (part.transpose(1, 2) for part in qkv.unbind(2))
        # Not every attention kernel accepts an empty batch.
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=self.causal) if len(hidden) else value
        hidden = hidden + self.out(mixed.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class PacedLayer(nn.Module):
    """A layer of the paced model: one matrix product forward and two backward."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.linear(hidden).tanh()


class PacedBlock(nn.Module):
    """Four matrix products, as in attention, which tensor parallelism splits with two collectives a pass."""

    SPLIT: ClassVar[dict[str, Any]] = {"column": ("first", "second", "third"), "row": ("out",)}

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second, self.third, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.out((self.first(hidden) + self.second(hidden) + self.third(hidden)).tanh())


class Gain(nn.Module):
    """Stands for a projection in the paced model: it has a weight to train, and takes no paced time."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden * self.weight


def _layers(size: Dimensions, count: int, *, causal: bool) -> nn.ModuleList:
    if size.transformer:
        return nn.ModuleList(TransformerLayer(size.width, causal=causal) for _ in range(count))
    return nn.ModuleList((PacedBlock if size.products > 1 else PacedLayer)(size.width) for _ in range(count))


def layout_of(size: Dimensions) -> Layout:
    split = TransformerLayer.SPLIT if size.transformer else PacedBlock.SPLIT if size.products > 1 else {}
    vision = Encoder(module="vision", layers="vision.blocks", inputs=("images",), counts="counts", **split)
    generators = {"image": Encoder(module="generator", layers="generator.blocks")} if size.generator_layers else {}
    return Layout(layers="layers", encoders={"vision": vision}, generators=generators, **split)


def _projection(size: Dimensions, inputs: int, outputs: int) -> nn.Module:
    return nn.Linear(inputs, outputs) if size.transformer else Gain(outputs)


class Projector(nn.Module):
    """Pools an image's patches into its tokens."""

    def __init__(self, size: Dimensions) -> None:
        super().__init__()
        self.groups = (size.tokens_per_image, size.patches // size.tokens_per_image)
        self.projection = _projection(size, size.width, size.width)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.projection(hidden.unflatten(1, self.groups).mean(2))


class VisionEncoder(nn.Module):
    def __init__(self, size: Dimensions) -> None:
        super().__init__()
        self.stem = _projection(size, size.patch_size, size.width)
        self.blocks = _layers(size, size.encoder_layers, causal=False)
        self.projector = Projector(size)

    def forward(self, images: Tensor) -> Tensor:
        hidden = self.stem(images)
        for block in self.blocks:
            hidden = block(hidden)
        return self.projector(hidden)


class Generator(nn.Module):
    """Stands for a generator behind the LLM. It returns a loss on the LLM's last hidden state."""

    def __init__(self, size: Dimensions) -> None:
        super().__init__()
        self.blocks = _layers(size, size.generator_layers, causal=False)

    def forward(self, hidden: Tensor) -> Tensor:
        for block in self.blocks:
            hidden = block(hidden)
        return hidden.square().mean()


def merge(embeddings: Tensor, input_ids: Tensor, features: Tensor) -> Tensor:
    """Put image features in the place of the image tokens."""
    return embeddings.masked_scatter((input_ids == IMAGE_TOKEN).unsqueeze(-1), features)


def token_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def make_optimizer(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    # Fused, since a slow update would count most against DDP, where every rank updates every weight.
    return torch.optim.AdamW(parameters, lr=1e-3, fused=True)


class BenchModule(LightningModule):
    def __init__(self, size: Dimensions, seed: int) -> None:
        super().__init__()
        self.losses: list[Tensor] = []
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.vision = VisionEncoder(size)
            self.embed = nn.Embedding(size.vocabulary, size.width)
            self.layers = _layers(size, size.llm_layers, causal=True)
            self.norm = nn.LayerNorm(size.width)
            self.head = _projection(size, size.width, size.vocabulary)
            self.generator = Generator(size) if size.generator_layers else None

    def forward(self, batch: Batch) -> Tensor:
        # The encoder is called on an empty batch too. That costs no FLOPs, keeps FSDP2's collectives matched across
        # ranks, and spares DDP its search for unused parameters.
        features = self.vision(batch["images"])
        hidden = merge(self.embed(batch["input_ids"]), batch["input_ids"], features)
        for layer in self.layers:
            hidden = self.run_layer(layer, hidden)
        return self.norm(hidden)

    def run_layer(self, layer: nn.Module, hidden: Tensor) -> Tensor:
        return layer(hidden)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        hidden = self(batch)
        generated = 0.0 if self.generator is None else self.generator(hidden)
        loss = token_loss(self.head(hidden), batch["labels"]) + generated
        self.losses.append(loss.detach())
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return make_optimizer(self.parameters())
