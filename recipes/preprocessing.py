"""Measure how long training waits for slow data, with local workers and with producers.

    python recipes/preprocessing.py

The training step and the decoding of an image are paced: they sleep. The files, SmolVLM's processor, the Trainer and
the transfers are real. It downloads the processor, but no weights.
"""

import argparse
import multiprocessing
import random
import signal
import sys
import tempfile
import time
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import lightning as L
import torch
from PIL import Image

from optimus_lightning.data import ChatDataModule, load_image
from optimus_lightning.data.producer import Producer

STEP_SECONDS, DECODE_SECONDS = 0.5, 0.125
WARM_UP = 4  # steps


class Paced(L.LightningModule):
    """Notes the time from each batch's end to the next one's start."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.starts: list[float] = []
        self.ends: list[float] = []
        self.tokens: list[Any] = []

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.starts.append(time.perf_counter())
        self.tokens.append(batch["input_ids"].tolist())

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        time.sleep(STEP_SECONDS)
        return self.weight * 1

    def on_train_batch_end(self, *args: Any) -> None:
        self.ends.append(time.perf_counter())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.1)


def decode_slowly(path: Any) -> Image.Image:
    time.sleep(DECODE_SECONDS)
    return load_image(path)


def produce(data: ChatDataModule, key: Path, pipe: Connection) -> None:
    """What `optimus preprocess` does, in a process that has the paced decoder."""
    producer = Producer(data._train, data._identity, "127.0.0.1:0", 2, key)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    pipe.send(producer.address)
    producer.serve()


def measure(title: str, data: ChatDataModule, steps: int) -> list[Any]:
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    L.Trainer(accelerator="cpu", devices=1, max_steps=WARM_UP + steps, logger=False, **quiet).fit(
        module := Paced(), data
    )
    wait = (sum(module.starts[WARM_UP:]) - sum(module.ends[WARM_UP - 1 : -1])) / steps
    step = (module.ends[-1] - module.ends[WARM_UP - 1]) / steps
    print(f"{title}: a step takes {step * 1e3:.0f} ms, and waits {wait * 1e3:.1f} ms ({wait / step:.1%})", flush=True)
    return module.tokens


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the wait for data, with and without producers.")
    parser.add_argument("--steps", type=int, default=24)
    steps, draw = parser.parse_args().steps, random.Random(0)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("optimus_lightning.data.encoding.load_image", decode_slowly),
    ):
        Image.effect_mandelbrot((640, 480), (-2, -1, 1, 1), 50).save(image := str(Path(folder, "image.jpg")))
        rows = [
            {"query": "Which?", "response": f"{row}", "images": [image] * draw.randint(0, 4)} for row in range(4000)
        ]

        def data(**options: Any) -> ChatDataModule:
            return ChatDataModule(rows, processor="HuggingFaceTB/SmolVLM-256M-Instruct", val_size=0, **options)

        context, (ours, theirs), local = multiprocessing.get_context("fork"), multiprocessing.Pipe(), data(workers=1)
        key = Path(folder, "producer.key")
        producers = [context.Process(target=produce, args=(local, key, theirs)) for _ in range(2)]
        try:
            for process in producers:
                process.start()
            addresses = [ours.recv() for _ in producers if ours.poll(60)]
            expected = measure("One local worker", local, steps)
            if measure("Two producers of two workers", data(producers=addresses, producer_key=key), steps) != expected:
                raise SystemExit("The batches differ.")
        finally:
            for process in producers:
                process.terminate()


if __name__ == "__main__":
    main()
