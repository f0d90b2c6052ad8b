"""Image and text in, image out: shown a digit and told "same" or "next", an LLM makes a diffusers U-Net draw it.

    python recipes/draw_next_digit.py

The LLM is pipelined over two CPU ranks. The vision encoder and the U-Net run in its bubbles.
"""

import argparse

import lightning as L
import numpy as np
import torch
from diffusers import DDIMScheduler, UNet2DModel
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.svm import SVC
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import CLIPVisionConfig, CLIPVisionModel, LlamaConfig, LlamaModel, get_cosine_schedule_with_warmup

from optimus_lightning import Encoder, Layout, OptimusStrategy, Plan

SAME, NEXT, DRAW = range(3)  # the vocabulary
WIDTH, TIMESTEPS, BATCH = 64, 100, 16
TABLE = load_digits()
IMAGES, DIGITS = torch.tensor(TABLE.images / 8 - 1, dtype=torch.float32)[:, None], TABLE.target
SEEN, HELD_OUT = train_test_split(np.arange(len(DIGITS)), test_size=0.2, stratify=DIGITS, random_state=0)
LAYOUT = Layout(
    layers="llm.layers",
    encoders={"vision": Encoder(module="vision", inputs=("shown",))},
    generators={"image": "painter"},
)


def sample(row: int, word: int) -> dict[str, Tensor]:
    """The target is any training image of the digit that is asked for."""
    digit = (DIGITS[row] + (word == NEXT)) % 10
    target = IMAGES[np.random.choice(SEEN[DIGITS[SEEN] == digit])]
    prompt = {"shown": IMAGES[row], "input_ids": torch.tensor([word, DRAW]), "digit": torch.tensor(digit)}
    return prompt | {"target": target, "noise": torch.randn(1, 8, 8), "timestep": torch.randint(TIMESTEPS, ())}


class Painter(nn.Module):
    """The generator: it returns the loss of denoising the target under the LLM's condition."""

    def __init__(self) -> None:
        super().__init__()
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [16]}
        small = {"layers_per_block": 1, "mid_block_type": None, "norm_num_groups": 4, "time_embedding_dim": WIDTH}
        self.unet = UNet2DModel(
            8, 1, 1, class_embed_type="identity", resnet_time_scale_shift="scale_shift", **blocks, **small
        )
        self.noising = DDIMScheduler(TIMESTEPS, beta_end=0.2, prediction_type="sample", timestep_spacing="trailing")

    def forward(self, condition: Tensor, target: Tensor, noise: Tensor, timestep: Tensor) -> Tensor:
        noisy = self.noising.add_noise(target, noise, timestep)
        return nn.functional.mse_loss(self.unet(noisy, timestep, class_labels=condition).sample, target)


class DrawNextDigit(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        shape = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": 4, "num_hidden_layers": 2}
        self.vision = CLIPVisionModel(CLIPVisionConfig(**shape, num_channels=1, image_size=8, patch_size=4))
        self.llm = LlamaModel(LlamaConfig(**shape, vocab_size=3, use_cache=False, initializer_range=0.1))
        self.head, self.painter = nn.Linear(WIDTH, 10), Painter()
        self.judge = SVC().fit(IMAGES[SEEN].flatten(1).numpy(), DIGITS[SEEN])

    def condition(self, batch: dict[str, Tensor]) -> Tensor:
        image = self.vision(batch["shown"]).last_hidden_state
        tokens = torch.cat([image, self.llm.embed_tokens(batch["input_ids"])], dim=1)
        return self.llm(inputs_embeds=tokens).last_hidden_state[:, -1]

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        condition = self.condition(batch)
        naming = nn.functional.cross_entropy(self.head(condition), batch["digit"])  # so that it learns to read sooner
        loss = self.painter(condition, batch["target"], batch["noise"], batch["timestep"]) + 0.2 * naming
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        condition, image, noising = self.condition(batch), batch["noise"], self.painter.noising
        noising.set_timesteps(10)
        for timestep in noising.timesteps:
            clean = self.painter.unet(image, timestep, class_labels=condition).sample
            image = noising.step(clean, timestep, image).prev_sample
        read = self.judge.predict(image.flatten(1).cpu().numpy())
        self.log("accuracy", (read == batch["digit"].cpu().numpy()).mean(), sync_dist=True)

    def configure_optimizers(self) -> tuple[list, list]:
        optimizer, steps = torch.optim.AdamW(self.parameters(), lr=3e-3), self.trainer.max_steps
        scheduler = get_cosine_schedule_with_warmup(optimizer, steps // 10, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def main() -> None:
    parser = argparse.ArgumentParser(description="Teach an LLM and a U-Net to draw the same digit or the next one.")
    parser.add_argument("--steps", type=int, default=400)
    steps = parser.parse_args().steps

    L.seed_everything(0)
    model = DrawNextDigit()
    train = [sample(row, np.random.choice([SAME, NEXT])) for row in np.random.choice(SEEN, 2 * BATCH * steps)]
    held_out = DataLoader([sample(row, word) for row in HELD_OUT for word in (SAME, NEXT)], batch_size=120)

    strategy = OptimusStrategy(layout=LAYOUT, llm=Plan(pp=2), microbatch_size=BATCH, loss_weight="samples")
    quiet = {"enable_checkpointing": False, "logger": False}
    trainer = L.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_steps=steps, gradient_clip_val=1, **quiet)
    (before,) = trainer.validate(model, held_out, verbose=False)
    trainer.fit(model, DataLoader(train, batch_size=BATCH))
    (after,) = trainer.validate(model, held_out, verbose=False)
    if trainer.is_global_zero:
        print(f"Drawings read as the right digit: {before['accuracy']:.1%} before, {after['accuracy']:.1%} after")


if __name__ == "__main__":
    main()
