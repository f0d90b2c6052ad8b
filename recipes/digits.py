"""Teach a small LLaVA to read handwritten digits on two CPU ranks.

    python recipes/digits.py
    python recipes/digits.py --strategy ddp_find_unused_parameters_true

Nothing but the string passed to the Trainer differs between the two.
"""

import argparse

import lightning as L

import optimus_lightning  # noqa: F401  (registers "optimus")
from optimus_lightning.zoo import TinyLlava, TinyLlavaDigits


def main() -> None:
    parser = argparse.ArgumentParser(description="Teach a small LLaVA to read handwritten digits.")
    parser.add_argument("--strategy", default="optimus")
    parser.add_argument("--steps", type=int, default=600)
    args = parser.parse_args()

    L.seed_everything(0)
    model = TinyLlava()  # an ordinary LightningModule around LlavaForConditionalGeneration
    data = TinyLlavaDigits()  # an ordinary LightningDataModule: 0 to 4 images a sample

    trainer = L.Trainer(
        strategy=args.strategy,
        accelerator="cpu",
        devices=2,
        max_steps=args.steps,
        gradient_clip_val=1.0,
        enable_checkpointing=False,
        logger=False,
    )
    trainer.fit(model, datamodule=data)
    (metrics,) = trainer.validate(model, datamodule=data, verbose=False)
    if trainer.is_global_zero:
        print(f"Held-out accuracy: {metrics['val/accuracy']:.1%}")


if __name__ == "__main__":
    main()
