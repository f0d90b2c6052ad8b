"""Kill a random rank again and again, during training and during saves, and check that the run is none the worse.

    python recipes/soak.py               20 kills, with synchronous and asynchronous saves in turn
    python recipes/soak.py --kills 3

The ranks are started as a scheduler starts them, so nothing but the strategy ends the survivors. After each kill, all
must end within 30 s and the next launch must resume the newest complete checkpoint. The final weights must equal, bit
for bit, those of an unbroken run with dropout, shuffling and gradient accumulation.
"""

import argparse
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO
from torch.utils.data import Subset
from torchdata.stateful_dataloader import StatefulDataLoader

from optimus_lightning import OptimusStrategy, Plan, export_checkpoint
from optimus_lightning.zoo import TinyLlava, TinyLlavaDigits

RANKS, SAVE_EVERY, STEPS_PER_KILL = 2, 3, 12
MOST_SECONDS_TO_END, MOST_SECONDS_TO_WAIT = 30, 600


class Journal(L.Callback):
    """Tells the supervisor how far the run is, and leaves it the final weights."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def on_train_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        self._note(trainer)

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        self._note(trainer)

    def on_train_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        if weights := trainer.strategy.full_state_dict():
            torch.save(weights, self.folder / "final.pt")

    def _note(self, trainer: L.Trainer) -> None:
        if trainer.is_global_zero:
            with (self.folder / "steps.txt").open("a") as file:
                print(trainer.global_step, file=file)


def train(folder: Path, steps: int, asynchronous: bool) -> None:
    L.seed_everything(0)
    model, data = TinyLlava(), TinyLlavaDigits()
    for module in model.modules():
        if hasattr(module, "attention_dropout"):
            module.attention_dropout = 0.1
    # An epoch is 13 steps, the last of them on half a window.
    loader = StatefulDataLoader(Subset(data.train_set, range(200)), 4, shuffle=True, collate_fn=data.collate)
    saver = ModelCheckpoint(folder / "checkpoints", every_n_train_steps=SAVE_EVERY, save_top_k=0, save_last=True)
    L.Trainer(
        strategy=OptimusStrategy(llm=Plan(pp=RANKS), sharded_checkpoints=True),
        accelerator="cpu",
        devices=RANKS,
        max_steps=steps,
        accumulate_grad_batches=2,
        limit_val_batches=0,
        deterministic=True,  # one order of tasks, and so of additions
        callbacks=[Journal(folder), saver],
        plugins=[AsyncCheckpointIO()] if asynchronous else None,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(model, loader, ckpt_path="last")


class Launch:
    """One process for each rank, each in a process group of its own."""

    def __init__(self, folder: Path, steps: int, asynchronous: bool) -> None:
        self.folder, self.checkpoints = folder, folder / "checkpoints"
        folder.mkdir(exist_ok=True)
        (folder / "steps.txt").write_text("")
        self._leftovers = set(self.checkpoints.glob("*/shards-*"))
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "OMP_NUM_THREADS": "1"}
        command = [sys.executable, __file__, "--train", str(folder), str(steps), str(int(asynchronous))]
        with (folder / "log.txt").open("w") as log:
            self.ranks = [
                subprocess.Popen(
                    command, env=shared | {"LOCAL_RANK": str(rank)}, stdout=log, stderr=log, start_new_session=True
                )
                for rank in range(RANKS)
            ]

    def __enter__(self) -> "Launch":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.ranks:
            if _group_lives(process):
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def steps(self) -> list[int]:
        return [int(line) for line in (self.folder / "steps.txt").read_text().split("\n")[:-1]]

    def saving(self) -> bool:
        """Whether this launch has begun a shards folder that is not the checkpoint's only one."""
        with suppress(FileNotFoundError):
            folders = set(self.checkpoints.glob("*/shards-*"))
            return len(folders) > 1 and folders != self._leftovers
        return False

    def ended(self) -> bool:
        return not any(map(_group_lives, self.ranks))

    def wait(self, condition: Callable[[], bool], what: str, seconds: float = MOST_SECONDS_TO_WAIT) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline or (self.ended() and not condition()):
                self.fail(f"gave up waiting for {what}")
            time.sleep(0.002)

    def finish(self) -> dict[str, torch.Tensor]:
        self.wait(self.ended, "the run's end")
        if any(process.returncode for process in self.ranks):
            self.fail("a rank failed")
        return torch.load(self.folder / "final.pt", weights_only=True)

    def check_start(self, expected: int) -> None:
        self.wait(lambda: bool(self.steps()), "training to start")
        if self.steps()[0] != expected:
            self.fail(f"the run resumed at step {self.steps()[0]}, but the newest checkpoint is of step {expected}")

    def fail(self, message: str) -> None:
        sys.exit(f"{(self.folder / 'log.txt').read_text()[-4000:]}\nFAILED: {message}.")


def _group_lives(process: subprocess.Popen) -> bool:
    process.poll()
    try:
        os.killpg(process.pid, 0)
    except ProcessLookupError:
        return False
    return True


def saved_step(folder: Path) -> int:
    """Reads all of the checkpoint, so that a damaged one raises."""
    (last,) = (folder / "checkpoints").glob("last*.ckpt")
    with tempfile.TemporaryDirectory() as scratch:
        return torch.load(export_checkpoint(last, f"{scratch}/whole.ckpt", format="lightning"))["global_step"]


def kill_once(launch: Launch, draw: random.Random, start: int, in_save: bool) -> str:
    launch.check_start(start)
    # Late enough for the first launch to have a complete checkpoint.
    goal = start + SAVE_EVERY + draw.randrange(1, SAVE_EVERY) + (0 if start else SAVE_EVERY)
    launch.wait(lambda: launch.steps()[-1] >= goal, f"step {goal}")
    if in_save:
        launch.wait(launch.saving, "a save")
    time.sleep(draw.uniform(0, 0.03))
    rank, saving = draw.randrange(RANKS), launch.saving()
    launch.ranks[rank].kill()
    killed = time.monotonic()
    launch.wait(launch.ended, f"all ranks to end within {MOST_SECONDS_TO_END} s", MOST_SECONDS_TO_END)
    seconds = time.monotonic() - killed
    doing = "saving" if saving else "training"
    return f"rank {rank} killed after step {launch.steps()[-1]} while {doing}; all ended in {seconds:.1f} s"


def soak(root: Path, kills: int, seed: int) -> None:
    draw, steps, start = random.Random(seed), STEPS_PER_KILL * (kills + 1), 0
    with Launch(root / "unbroken", steps, asynchronous=False) as launch:
        expected = launch.finish()
    for kill in range(kills):
        asynchronous = kill % 4 >= 2
        with Launch(root / "broken", steps, asynchronous) as launch:
            outcome = kill_once(launch, draw, start, in_save=kill % 2 == 1)
            start = saved_step(launch.folder)
            # A save may be under way, and an asynchronous one may be overtaken by the steps up to the next.
            if start < launch.steps()[-1] - SAVE_EVERY * (1 + asynchronous):
                launch.fail(f"the newest checkpoint is of step {start}, although {outcome}")
        kind = "asynchronous" if asynchronous else "synchronous"
        print(f"{kill + 1:2}. {outcome}; the {kind} checkpoint is of step {start}", flush=True)
    with Launch(root / "broken", steps, asynchronous=False) as launch:
        launch.check_start(start)
        weights = launch.finish()
    if different := [name for name in expected if not torch.equal(weights[name], expected[name])]:
        sys.exit(f"FAILED: {len(different)} tensors differ from the unbroken run's, such as {different[0]}.")
    print(f"After {kills} kills and {steps} steps, all {len(expected)} tensors equal the unbroken run's.")


def main() -> None:
    parser = argparse.ArgumentParser(description="Kill random ranks of a run, and compare it with an unbroken one.")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="of the choice of ranks and moments")
    parser.add_argument("--train", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        folder, steps, asynchronous = args.train
        train(Path(folder), int(steps), asynchronous == "1")
    else:
        with tempfile.TemporaryDirectory() as root:
            soak(Path(root), args.kills, args.seed)


if __name__ == "__main__":
    main()
