"""Markup from the picture of a page, with the habits of facebookresearch/nougat.

A Swin encoder feeds the cross-attention of a BART decoder. A data module gives lists of loaders that shuffle, and the
step joins the list of their batches. A scheduler callback sets the accumulation. Another callback adds up the
gradient's norm from each parameter's grad.data in on_after_backward. Validation generates, within the epoch. A
rank_zero_only on_save_checkpoint calls save_pretrained.
"""

import lightning.pytorch as pl
import torch
import transformers
from lightning.pytorch.utilities import rank_zero_only
from torch.nn import functional as F
from torch.utils.data import DataLoader

from support.public.common import BOS, FIRST_WORD, PAD, TOKENS, VOCABULARY, WIDTH, adamw, integers, make_trainer, noise

DDP = "ddp_find_unused_parameters_true"


class Reader(pl.LightningModule):
    def __init__(self):
        super().__init__()
        windows = {"image_size": 16, "patch_size": 2, "window_size": 2, "drop_path_rate": 0.0}
        swin = transformers.DonutSwinConfig(embed_dim=WIDTH // 2, depths=[1, 1], num_heads=[1, 2], **windows)
        sizes = {"d_model": WIDTH, "decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 32}
        bart = transformers.MBartConfig(**TOKENS, **sizes, max_position_embeddings=16, dropout=0.0, init_std=0.2)
        config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(swin, bart)
        self.model, self.scores = transformers.VisionEncoderDecoderModel(config), []

    def training_step(self, batch, batch_idx):
        pages, ids = (torch.cat(column) for column in zip(*batch, strict=True))
        encoded = self.model.encoder(pages).last_hidden_state
        inputs = {"input_ids": ids[:, :-1], "attention_mask": ids[:, :-1] != PAD, "encoder_hidden_states": encoded}
        loss = self.model.decoder(**inputs, labels=ids[:, 1:].masked_fill(ids[:, 1:] == PAD, -100))[0]
        self.log_dict({"train/loss": loss}, sync_dist=True)
        return loss

    def validation_step(self, batch, batch_idx):
        markup = self.model.generate(batch[0], decoder_start_token_id=BOS, max_new_tokens=3)
        self.scores.append({"val/distance": float((markup[:, 1] - batch[1][:, 1]).abs().float().mean())})

    def on_validation_epoch_end(self):
        self.log_dict(self.scores.pop(), sync_dist=True)

    @rank_zero_only
    def on_save_checkpoint(self, checkpoint):
        self.model.save_pretrained("result")

    def configure_optimizers(self):
        optimizer = adamw(self.parameters())
        decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.8**step)
        return [optimizer], [{"scheduler": decay, "name": "rate", "interval": "step", "frequency": 2}]


class Pages(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        texts = [F.pad(integers(number, FIRST_WORD, VOCABULARY, 6), (1, 0), value=BOS) for number in range(32)]
        self.pages = [(noise(number, 3, 16, 16), F.pad(text, (0, 3))) for number, text in enumerate(texts)]

    def train_dataloader(self):
        return [DataLoader(self.pages, 2, shuffle=True, generator=torch.Generator().manual_seed(0))]

    def val_dataloader(self):
        return [DataLoader(self.pages[:4], 2)]


class GradientNorm(pl.Callback):
    def on_after_backward(self, trainer, module):
        squares = [p.grad.data.norm().item() ** 2 for p in module.parameters() if p.grad is not None]
        module.log("train/norm", sum(squares) ** 0.5)


def main(strategy):
    callbacks = [GradientNorm(), pl.callbacks.LearningRateMonitor("step")]
    callbacks += [
        pl.callbacks.ModelCheckpoint("result", save_last=True),
        pl.callbacks.GradientAccumulationScheduler({0: 2}),
    ]
    options = {"max_epochs": 1, "val_check_interval": 0.5, "num_sanity_val_steps": 0, "gradient_clip_val": 0.5}
    trainer = make_trainer(pl, strategy, callbacks=callbacks, **options)
    trainer.fit(Reader(), Pages())
    return trainer
