"""Build a model on the meta device, let each rank read only its own weights, and print what that cost in memory.

    python recipes/large_model.py --weights HuggingFaceTB/SmolVLM-256M-Instruct --devices 4

The memory figures come from Linux's /proc.
"""

import argparse
import re
from pathlib import Path

import lightning as L
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from optimus_lightning import OptimusStrategy, Plan


def resident(field: str) -> int:
    """``VmRSS`` is the resident memory now, and ``VmHWM`` its peak."""
    return int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


class Large(L.LightningModule):
    def __init__(self, source: str) -> None:
        super().__init__()
        self.config = AutoConfig.from_pretrained(source)
        self.model: torch.nn.Module | None = None

    def configure_model(self) -> None:
        if self.model is None:  # Lightning calls this again for every fit, validate and test
            with torch.device("meta"):
                self.model = AutoModelForImageTextToText.from_config(self.config, dtype=torch.float32)
            self.imports = resident("VmRSS")

    def on_fit_start(self) -> None:
        whole = sum(parameter.nbytes for parameter in self.parameters())
        own = sum(parameter.nbytes for parameter in self.parameters() if not parameter.is_meta)
        extra = resident("VmHWM") - self.imports - own
        print(
            f"rank {self.global_rank} holds {own / 2**20:.0f} of {whole / 2**20:.0f} MiB, and loading took "
            f"{extra / 2**20:.0f} MiB more ({extra / whole:.1%} of the model)",
            flush=True,
        )

    def training_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> torch.Tensor:
        assert self.model is not None
        return self.model(**batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-4)


def main() -> None:
    parser = argparse.ArgumentParser(description="Load a model in parts, and take one step on random tokens.")
    parser.add_argument("--weights", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="a folder or a Hub name")
    parser.add_argument("--devices", type=int, default=4)
    args = parser.parse_args()
    trainer = L.Trainer(
        strategy=OptimusStrategy(llm=Plan(pp=args.devices), weights=args.weights, evaluation="pipelined"),
        accelerator="cpu",
        devices=args.devices,
        max_steps=1,
        enable_checkpointing=False,
        enable_progress_bar=False,
        logger=False,
    )
    tokens = torch.randint(10, 100, (1, 8))
    trainer.fit(Large(args.weights), iter([{"input_ids": tokens, "labels": tokens}]))


if __name__ == "__main__":
    main()
