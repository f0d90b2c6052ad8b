"""Race strategy="optimus" against DDP on SmolVLM with LoRA, on padded chats with 0 to 4 images.

    python recipes/race_smolvlm.py --steps 10
    python recipes/race_smolvlm.py --steps 10 --against expert_ddp

Each contender has two CPU ranks of one thread. They take turns on the same batches, a step at a time, so a machine
whose speed drifts slows both alike. It needs two cores, Linux, and about 12 GB of memory.
"""

import argparse
import multiprocessing
import os
import random
import resource
import socket
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from statistics import fmean, geometric_mean, stdev
from typing import Any

import lightning as L
import torch
from lightning.pytorch.strategies import DDPStrategy
from peft import LoraConfig, get_peft_model
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler

from optimus_lightning import OptimusStrategy, Plan
from optimus_lightning.bench.chats import deal
from optimus_lightning.zoo import SmolVLM, SmolVLMDigits
from optimus_lightning.zoo.digits import IGNORED, Question

RANKS, BATCH, WARMUP = 2, 4, 2
MOST_IMAGES, MOST_WORDS = 4, 120
WORDS_PER_IMAGE = 32  # of equal work: the frozen tower runs 64 patches forward, and the decoder a word both ways


@dataclass(frozen=True)
class Chat(Question):
    words: int  # of the text that comes before the question

    def work(self) -> int:
        return self.words + WORDS_PER_IMAGE * len(self.digits)


class Chats(SmolVLMDigits):
    def _prompt(self, question: Chat) -> str:
        return super()._prompt(question).replace("Which", "look " * question.words + "Which")


class Racer(SmolVLM):
    def __init__(self, pipe: Connection) -> None:
        super().__init__(lr=1e-5)
        adapted = r".*text_model.*\.(q|k|v|o|gate|up|down)_proj"
        self.model = get_peft_model(self.model, LoraConfig(r=8, target_modules=adapted))
        self.pipe = pipe

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            self.pause()

    def on_train_end(self) -> None:
        self.pause()

    def pause(self) -> None:
        for parameter in self.parameters():
            parameter.detach()  # using a weight waits for its update to arrive, so that counts in this turn
        self.pipe.send(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10)
        self.pipe.recv()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=self.lr, fused=True)


class Expert(Racer):
    """Takes one chat at a time, so nothing is padded, and computes logits only where there is a label."""

    def training_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> torch.Tensor:
        labels = batch.pop("labels")[0, 1:]
        places = (labels != IGNORED).nonzero()[:, 0]
        return F.cross_entropy(self.model(**batch, logits_to_keep=places).logits[0], labels[places])


def dealt(chats: list[Chat], rank: int) -> list[Chat]:
    """This rank's chats, if each step's are evened out over the ranks."""
    steps = (chats[first : first + RANKS * BATCH] for first in range(0, len(chats), RANKS * BATCH))
    return [chat for step in steps for chat in deal(step, RANKS, Chat.work, most=BATCH)[rank]]


def train(name: str, rank: int, port: int, args: argparse.Namespace, pipe: Connection) -> None:
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    data, draw = Chats(image_size=128), random.Random(args.seed)
    # A long run soon meets its longest and its shortest row, each of which costs a check. Here the first step has both.
    sizes = [(MOST_IMAGES, MOST_WORDS)] * RANKS + [(0, 1)] * RANKS * (BATCH - 1)
    for _ in range(RANKS * BATCH * (WARMUP + args.steps - 1)):
        sizes.append((draw.randint(0, MOST_IMAGES), min(MOST_WORDS, 1 + int(draw.lognormvariate(3.4, 0.8)))))
    pool, questions = data.train_set, []
    for count, words in sizes:
        rows = draw.sample(range(len(pool.digits)), count)
        questions.append(Chat(pool.images[rows], pool.digits[rows].tolist(), words))
    sampler: Any = DistributedSampler(questions, RANKS, rank, shuffle=False)
    strategy: Any = OptimusStrategy(llm=Plan(pp=args.pp), microbatch_size=args.microbatch_size)
    if name != "optimus":
        strategy = DDPStrategy(find_unused_parameters=True, gradient_as_bucket_view=True)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    options = {"accelerator": "cpu", "devices": RANKS, "max_epochs": 1, "limit_val_batches": 0, **quiet}
    if name == "expert_ddp":
        trainer = L.Trainer(strategy=strategy, accumulate_grad_batches=BATCH, use_distributed_sampler=False, **options)
        trainer.fit(Expert(pipe), DataLoader(dealt(questions, rank), collate_fn=data.collate))
    else:
        trainer = L.Trainer(strategy=strategy, **options)
        trainer.fit(Racer(pipe), DataLoader(questions, BATCH, sampler=sampler, collate_fn=data.collate))


def start(name: str, args: argparse.Namespace) -> list[Connection]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    context, pipes = multiprocessing.get_context("spawn"), []
    for rank in range(RANKS):
        ours, theirs = context.Pipe()
        context.Process(target=train, args=(name, rank, port, args, theirs), daemon=True).start()
        theirs.close()
        pipes.append(ours)
    for pipe in pipes:
        pipe.recv()
    return pipes


def main() -> None:
    parser = argparse.ArgumentParser(description="Race the strategy against DDP on SmolVLM.")
    parser.add_argument("--steps", type=int, default=10, choices=range(2, 1000), metavar="N", help="timed steps")
    parser.add_argument("--against", choices=("ddp", "expert_ddp"), default="ddp")
    parser.add_argument("--microbatch-size", type=int, default=None)
    parser.add_argument("--pp", type=int, choices=(1, 2), help="by default, the strategy chooses")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    pipes = {name: start(name, args) for name in (args.against, "optimus")}
    seconds: dict[str, list[float]] = {name: [] for name in pipes}
    peaks = {}
    for step in range(WARMUP + args.steps):
        for name in sorted(pipes, reverse=step % 2 == 1):
            began = time.monotonic()
            for pipe in pipes[name]:
                pipe.send(None)
            peaks[name] = max(pipe.recv() for pipe in pipes[name])
            seconds[name] += [time.monotonic() - began] * (step >= WARMUP)
    for pipe in (pipe for own in pipes.values() for pipe in own):
        pipe.send(None)
    for process in multiprocessing.active_children():
        process.join()
    for name in pipes:
        print(f"{name}: {fmean(seconds[name]):.2f} s a step, at most {peaks[name]:.0f} MiB resident on a rank")
    ratios = [theirs / ours for theirs, ours in zip(seconds[args.against], seconds["optimus"], strict=True)]
    speed, error = geometric_mean(ratios), stdev(ratios) / len(ratios) ** 0.5
    memory = peaks["optimus"] / peaks[args.against]
    print(f"Real compute: {speed:.2f} ±{error:.2f} times the speed of {args.against}, in {memory:.2f} of its memory")


if __name__ == "__main__":
    main()
