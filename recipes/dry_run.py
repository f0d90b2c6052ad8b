"""Run the 7B or the 72B recipe without values, and count each rank's peak bytes and the bytes that it sends.

    python recipes/dry_run.py 7b
    python recipes/dry_run.py 72b trainer.accumulate_grad_batches=1

A real Trainer takes ``FineTune`` through set-up, two steps, a validation and a save, with one process for each GPU and
the recipe's own plan. Costs are a GPU's nominal ones. Attention keeps what FlashAttention keeps. The peaks leave out
kernels' scratch space, the allocator's slack and NCCL's buffers, for which the planner sets a tenth of a device aside.
"""

import gc
import logging
import multiprocessing
import sys
import tempfile
import warnings
from contextlib import ExitStack, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any
from unittest import mock

import hydra
import lightning as L
import torch
import torch.distributed as dist
import transformers
from hollow import Hollow, Links
from omegaconf import DictConfig
from torch.nn import functional as F
from torch.utils.data import DataLoader

from optimus_lightning.bench.trainers import StartedRanks
from optimus_lightning.checkpoint import saving
from optimus_lightning.cli import CONF_DIR
from optimus_lightning.cli.subject import build_job
from optimus_lightning.distributed import loading
from optimus_lightning.distributed.consensus import gather_objects
from optimus_lightning.distributed.tensor import guards
from optimus_lightning.planner.costs import GPU, CostModel
from optimus_lightning.planner.mix import Mix, Size
from optimus_lightning.planner.trial import play
from optimus_lightning.runtime import setup, stage

IMAGE, START, END, TEXT = 151655, 151652, 151653, 1000
GRID, PATCH_VALUES = [1, 64, 64], 1176  # an image of 896 pixels
SAMPLES = ((600, 0), (4096, 3), (1800, 1), (3000, 2))  # tokens and images
KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
TEXTS = {"7b": (3584, 18944, 28, 28, 4), "72b": (8192, 29568, 80, 64, 8)}
TOWERS = {"7b": 3420, "72b": 3456}  # the MLP's columns


def model_config(size: str) -> transformers.PretrainedConfig:
    """The published sizes of Qwen2.5-VL."""
    text = dict(zip(KEYS, TEXTS[size], strict=True), vocab_size=152064)
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    tower = {"hidden_size": 1280, "intermediate_size": TOWERS[size], "out_hidden_size": text["hidden_size"]}
    return transformers.Qwen2_5_VLConfig(text_config=text, vision_config=tower, tie_word_embeddings=False)


def collate(numbers: list[int]) -> dict[str, torch.Tensor]:
    tokens, images = SAMPLES[numbers[0] % len(SAMPLES)]
    ids = torch.tensor([[*[START, *[IMAGE] * 1024, END] * images, *[TEXT] * (tokens - 1026 * images)]])
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "mm_token_type_ids": (ids == IMAGE).long()}
    pixels = {"pixel_values": torch.empty(4096 * images, PATCH_VALUES), "image_grid_thw": torch.tensor([GRID] * images)}
    return batch | {"labels": ids.masked_fill(ids != TEXT, -100)} | (pixels if images else {})


def attention(module: Any, query: Any, key: Any, value: Any, *_: Any, **__: Any) -> tuple[torch.Tensor, None]:
    return F.scaled_dot_product_attention(query, key, value, enable_gqa=True).transpose(1, 2), None


class Phases(L.Callback):
    """Notes this rank's peak and traffic at the end of each phase."""

    def __init__(self, hollow: Hollow, links: Links) -> None:
        self.hollow, self.links, self.found = hollow, links, {}

    def end(self, phase: str) -> None:
        self.found[phase] = self.hollow.peak, self.links.sent
        self.hollow.peak, self.links.sent = self.hollow.live, 0.0


def run(rank: int, cfg: DictConfig, module: Any, world: int, folder: str) -> None:
    dist.init_process_group("gloo", Path(folder, "store").as_uri(), timedelta(hours=1), world, rank)
    phases, accumulate = Phases(Hollow(), Links()), cfg.trainer.accumulate_grad_batches
    strategy = hydra.utils.instantiate(cfg.strategy, _convert_="all", sharded_checkpoints=True)
    strategy.cluster_environment, strategy._settings.used_afterwards = StartedRanks(), False  # as `optimus train` does
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    options = {"precision": cfg.trainer.precision, "gradient_clip_val": 1.0, "accumulate_grad_batches": accumulate}
    trainer = L.Trainer(
        strategy=strategy, accelerator="cpu", devices=world, max_epochs=1, limit_val_batches=0, **quiet, **options
    )

    def after(method: Any, phase: str) -> Any:
        return lambda *args, **kwargs: (method(*args, **kwargs), phases.end(phase.format(trainer.global_step)))[0]

    def readers(root: torch.nn.Module, *_: object) -> dict[int, Any]:
        return {id(p): lambda shape=p.shape: torch.empty(shape, dtype=torch.bfloat16) for p in root.parameters()}

    # Each rank loads every kind of sample in turn, and no two neighbours the same at once.
    data = [[rank + number] for number in range(2 * accumulate)]
    with ExitStack() as stack:
        for context in (
            mock.patch.multiple(setup, _typical_device=lambda *_: GPU, _device_memory=lambda *_: 80 << 30),
            mock.patch.object(CostModel, "update", lambda *_: None),
            *(mock.patch.object(checks, "without_dispatch_modes", nullcontext) for checks in (guards, stage)),
            mock.patch.object(loading, "_readers", readers),
            mock.patch.object(saving.shards, "write", lambda *_, write=saving.shards.write: write({}, *_[1:])),
            mock.patch.object(strategy, "on_train_start", after(strategy.on_train_start, "set-up")),
            mock.patch.object(strategy, "optimizer_step", after(strategy.optimizer_step, "step {}")),
            phases.links.installed(),
            phases.hollow,
        ):
            stack.enter_context(context)
        trainer._accelerator_connector.use_distributed_sampler = False
        trainer.fit(module, DataLoader(data, batch_size=None, collate_fn=collate))
        choice = strategy._engine.choice
        trainer.save_checkpoint(Path(folder, "last.ckpt"))
        phases.end("save")
        trainer.limit_val_batches = 1.0
        trainer.validate(module, DataLoader(data[:1], batch_size=None, collate_fn=collate), verbose=False)
        phases.end("validation, with its set-up")
    if found := gather_objects(phases.found, dist.group.WORLD)[: world * (rank == 0)]:
        report(found, choice, folder)
    dist.barrier()


def report(found: list[dict[str, tuple[int, float]]], choice: Any, folder: str) -> None:
    print(
        f"{len(found)} ranks, {choice.arguments()}\n\n| Phase | Peak GB, least to most | GB sent by a rank, at most |"
    )
    for phase in found[0]:
        peaks, sent = ([own[phase][index] / 1e9 for own in found] for index in (0, 1))
        print(f"| {phase} | {min(peaks):.1f} to {max(peaks):.1f} | {max(sent):.3f} |")
    size = Size(1, {"vision": 1}, {"vision": 4096})
    Mix.of(Size(tokens, {"vision": images}, size.item_tokens) for tokens, images in SAMPLES).save(f"{folder}/mix.json")
    job, _ = build_job(compose("plan", folder, "cluster=h100", f"mix={folder}/mix.json"))
    peak, planned = max(peak for own in found for peak, _ in own.values()), play(job, choice, 1).peak_bytes
    print(
        f"\nThe peak is {peak / 1e9:.1f} GB. The planner says {planned / 1e9:.1f}, which is {planned / peak - 1:+.1%}."
    )


def compose(command: str, folder: str, *more: str) -> DictConfig:
    with hydra.initialize_config_dir(CONF_DIR, version_base="1.3"):
        keys = [f"experiment=qwen2_5_vl_{sys.argv[1]}", f"model.name={folder}", *sys.argv[2:], *more]
        return hydra.compose(command, keys)


def main() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    transformers.AttentionInterface.register("flash_stand_in", attention)
    with tempfile.TemporaryDirectory() as folder:
        model_config(sys.argv[1]).save_pretrained(folder)
        cfg = compose("train", folder)
        module = hydra.utils.instantiate(cfg.model, _convert_="all")
        strategy = hydra.utils.instantiate(cfg.strategy, _convert_="all")
        module.trainer = L.Trainer(strategy=strategy, accelerator="cpu", precision=cfg.trainer.precision, logger=False)
        module.configure_model()  # once, for all ranks
        module.model.config._attn_implementation = "flash_stand_in"
        gc.freeze()
        world, start = cfg.trainer.devices * cfg.trainer.num_nodes, multiprocessing.get_context("fork").Process
        ranks = [start(target=run, args=(rank, cfg, module, world, folder)) for rank in range(world)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        sys.exit(any(process.exitcode for process in ranks))


if __name__ == "__main__":
    main()
