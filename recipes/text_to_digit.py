"""Text in, image out: a T5 encoder tells a diffusers PixArt transformer which digit to draw.

    python recipes/text_to_digit.py

PixArt's blocks are pipelined over two CPU ranks. Each reads the text encoder, which runs in their bubbles.
"""

import argparse

import lightning as L
import numpy as np
import torch
from diffusers import DDIMScheduler, PixArtTransformer2DModel
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.svm import SVC
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import T5Config, T5EncoderModel, get_cosine_schedule_with_warmup

from optimus_lightning import Encoder, Layout, OptimusStrategy, Plan

EXACTLY, AFTER = 10, 11  # tokens 0 to 9 are the digits
WIDTH, TIMESTEPS, BATCH = 64, 100, 16
TABLE = load_digits()
IMAGES, DIGITS = torch.tensor(TABLE.images / 8 - 1, dtype=torch.float32)[:, None], TABLE.target
SEEN, HELD_OUT = train_test_split(np.arange(len(DIGITS)), test_size=0.2, stratify=DIGITS, random_state=0)
LAYOUT = Layout(
    layers="transformer.transformer_blocks",
    encoders={"text": Encoder(module="text", inputs=("input_ids",), cross_attention=True)},
)


def sample(row: int, word: int) -> dict[str, Tensor]:
    """A 3 has the caption "exactly 3" or "after 2"."""
    caption = torch.tensor([word, (DIGITS[row] - (word == AFTER)) % 10])
    pair = {"input_ids": caption, "image": IMAGES[row], "digit": torch.tensor(DIGITS[row])}
    return pair | {"noise": torch.randn(1, 8, 8), "timestep": torch.randint(TIMESTEPS, ())}


class TextToDigit(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        shape = {"d_model": WIDTH, "d_ff": 2 * WIDTH, "d_kv": WIDTH // 4, "num_heads": 4, "num_layers": 2}
        self.text = T5EncoderModel(T5Config(**shape, vocab_size=AFTER + 1, dropout_rate=0.0))
        blocks = {"num_layers": 2, "num_attention_heads": 4, "attention_head_dim": WIDTH // 4}
        pixels = {"sample_size": 8, "patch_size": 4, "in_channels": 1, "out_channels": 1}
        self.transformer = PixArtTransformer2DModel(**blocks, **pixels, cross_attention_dim=WIDTH)
        self.noising = DDIMScheduler(TIMESTEPS, beta_end=0.2, prediction_type="sample", timestep_spacing="trailing")
        self.judge = SVC().fit(IMAGES[SEEN].flatten(1).numpy(), DIGITS[SEEN])

    def denoising_loss(self, text: Tensor, batch: dict[str, Tensor]) -> Tensor:
        noisy = self.noising.add_noise(batch["image"], batch["noise"], batch["timestep"])
        return nn.functional.mse_loss(self.transformer(noisy, text, batch["timestep"]).sample, batch["image"])

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        loss = self.denoising_loss(self.text(batch["input_ids"]).last_hidden_state, batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        text, image = self.text(batch["input_ids"]).last_hidden_state, batch["noise"]
        self.log("right", self.denoising_loss(text, batch), sync_dist=True)
        self.log("other", self.denoising_loss(text.roll(1, dims=0), batch), sync_dist=True)
        self.noising.set_timesteps(10, device=self.device)
        for timestep in self.noising.timesteps:
            clean = self.transformer(image, text, timestep.expand(len(image))).sample
            image = self.noising.step(clean, timestep, image).prev_sample
        read = self.judge.predict(image.flatten(1).cpu().numpy())
        self.log("accuracy", (read == batch["digit"].cpu().numpy()).mean(), sync_dist=True)

    def configure_optimizers(self) -> tuple[list, list]:
        optimizer, steps = torch.optim.AdamW(self.parameters(), lr=3e-3), self.trainer.max_steps
        scheduler = get_cosine_schedule_with_warmup(optimizer, steps // 10, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def main() -> None:
    parser = argparse.ArgumentParser(description="Teach a text encoder and a diffusion transformer to draw digits.")
    parser.add_argument("--steps", type=int, default=600)
    steps = parser.parse_args().steps

    L.seed_everything(0)
    model = TextToDigit()
    train = [sample(row, np.random.choice([EXACTLY, AFTER])) for row in np.random.choice(SEEN, 2 * BATCH * steps)]
    held_out = DataLoader([sample(row, word) for word in (EXACTLY, AFTER) for row in HELD_OUT], batch_size=120)

    strategy = OptimusStrategy(layout=LAYOUT, llm=Plan(pp=2), microbatch_size=BATCH, loss_weight="samples")
    quiet = {"enable_checkpointing": False, "logger": False}
    trainer = L.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_steps=steps, gradient_clip_val=1, **quiet)
    (before,) = trainer.validate(model, held_out, verbose=False)
    trainer.fit(model, DataLoader(train, batch_size=BATCH))
    (after,) = trainer.validate(model, held_out, verbose=False)
    if trainer.is_global_zero:
        for when, scores in (("Before", before), ("After", after)):
            losses = f"held-out loss {scores['right']:.3f}, with another image's caption {scores['other']:.3f}"
            print(f"{when}: {losses}; drawings read as the right digit {scores['accuracy']:.1%}")


if __name__ == "__main__":
    main()
