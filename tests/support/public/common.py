"""Data and settings that the scripts share."""

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchEncoding

PAD, BOS, EOS, FIRST_WORD, VOCABULARY, WIDTH = 0, 1, 2, 7, 32, 16
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}


def noise(number, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(number))


def integers(number, low, high, *shape):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(number))


def words(number):
    return integers(number, FIRST_WORD, VOCABULARY, 3 + number * 3 % 7)


def encoded(rows, side="right"):
    ids = pad_sequence(rows, batch_first=True, padding_value=PAD, padding_side=side)
    return BatchEncoding({"input_ids": ids, "attention_mask": (ids != PAD).long()})


def adamw(parameters, **options):
    """With this eps an update keeps the gradient's scale, so a wrong scale shows in the weights."""
    return torch.optim.AdamW(parameters, **{"lr": 0.1, "eps": 1.0} | options)


def make_trainer(package, strategy, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1}
    logger = package.loggers.CSVLogger(".", name="logs", version=0)
    return package.Trainer(strategy=strategy, accelerator="cpu", devices=2, logger=logger, **quiet | options)
