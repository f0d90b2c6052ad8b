"""Train a tiny model of every decoder-only multimodal architecture on two stages, and compare it with one process.

    python recipes/architectures.py            # all, and it writes the table in docs/models.md
    python recipes/architectures.py gemma4     # some, in detail

Each takes two steps of a real Trainer on two gloo ranks. Rows differ in length, and have none, one or two items.
"""

import logging
import multiprocessing
import re
import sys
import tempfile
import textwrap
import traceback
import warnings
from copy import deepcopy
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

import lightning as L
import torch
import torch.distributed as dist
import transformers
from tiny_batches import Batches, Fields
from tiny_models import architectures, tiny_model
from torch.utils.data import DataLoader

from optimus_lightning import OptimusStrategy, Plan
from optimus_lightning.bench.trainers import StartedRanks
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.parts import part_of

# The items of each row, by step and rank.
STEPS = (([[0], [], [1, 0]], [[], [1]]), ([[], [], []], [[1, 1], [0], [], [0]]))
TOLERANCE, SECONDS = 1e-3, 120
DOCS = Path(__file__).parents[1] / "docs" / "models.md"


class Outcome(NamedTuple):
    result: str  # exact, refused, wrong or error
    media: str = ""
    details: tuple[str, ...] = ()


class Step(L.LightningModule):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model, self.gradients = model, []

    def training_step(self, batch: Fields) -> torch.Tensor:
        return self.model(**batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 1e-3)

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        held = ((name, p.grad) for name, p in self.named_parameters() if not p.is_meta)
        self.gradients.append({name: None if gradient is None else gradient.clone() for name, gradient in held})

    def on_train_batch_end(self, *_: Any) -> None:
        self.parts = {name: part_of(p) for name, p in self.named_parameters() if not p.is_meta}


def one_process(model: torch.nn.Module, steps: list[list[Fields]]) -> list[dict[str, Any]]:
    """The gradients of each step: those of its batches, weighted by their targets."""
    module = Step(model)
    optimizer = module.configure_optimizers()
    for batches in steps:
        weights = [int((batch["labels"][:, 1:] != -100).sum()) for batch in batches]
        for batch, weight in zip(batches, weights, strict=True):
            (module.training_step(deepcopy(batch)) * weight / sum(weights)).backward()
        module.on_before_optimizer_step(optimizer)
        optimizer.step()
        optimizer.zero_grad()
    return module.gradients


def compare(model: torch.nn.Module, steps: list[list[Fields]], **options: Any) -> Step:
    """Train on this rank's batch of each step. Raises an AssertionError if a gradient is not that of one process."""
    expected, module = one_process(deepcopy(model), steps), Step(model)
    strategy = OptimusStrategy(cluster_environment=StartedRanks(), **options)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    devices = {"accelerator": "cpu", "devices": dist.get_world_size(), "use_distributed_sampler": False}
    trainer = L.Trainer(strategy=strategy, max_epochs=1, **devices, **quiet)
    trainer.fit(module, DataLoader([batches[dist.get_rank()] for batches in steps], batch_size=None))
    for step, (found, wanted) in enumerate(zip(module.gradients, expected, strict=True)):
        floor = 1e-3 * max(float(gradient.abs().max()) for gradient in wanted.values() if gradient is not None)
        for name, gradient in found.items():
            assert (gradient is None) == (wanted[name] is None), f"step {step}: {name} has a gradient on one side only"
            if gradient is not None:
                error = (gradient - module.parts[name].take(wanted[name])).abs().max()
                error /= max(floor, float(wanted[name].abs().max()))
                assert error <= TOLERANCE, f"step {step}: the gradient of {name} is off by {error:.1e}"
    return module


def check(name: str, plan: Plan) -> Outcome:
    """Every rank calls it."""
    media = ""
    try:
        batches = Batches(model := tiny_model(name))
        steps = [[batches(rows[rank % 2]) for rank in range(dist.get_world_size())] for rows in STEPS]
        media, module = batches.media, compare(model, steps, llm=plan)
    except OptimusError as error:
        return Outcome("refused", media, (str(error),))
    except Exception as error:
        return Outcome("wrong" if isinstance(error, AssertionError) else "error", media, (traceback.format_exc(),))
    if plan.pp != 1 and len(module.parts) == len(list(module.parameters())):
        return Outcome("error", media, ("This rank held the whole model.",))
    return Outcome("exact", media)


class _Notices(logging.Handler):
    lines: tuple[str, ...] = ()

    def emit(self, record: logging.LogRecord) -> None:
        self.lines += tuple(re.findall("^Optimus: (.*)", record.getMessage()))


def _rank(rank: int, name: str, store: str, results: Any) -> None:
    dist.init_process_group("gloo", Path(store).as_uri(), world_size=2, rank=rank)
    notices = _Notices()
    for logger in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric")):
        logger.handlers, logger.propagate = [notices], False
    outcome = check(name, Plan(pp=2))
    results.send(outcome._replace(details=outcome.details + notices.lines))


def run(name: str) -> Outcome:
    """The worse outcome of two fresh processes."""
    context, ranks, found = multiprocessing.get_context("fork"), {}, []
    with tempfile.TemporaryDirectory() as folder:
        for rank in range(2):
            ours, theirs = context.Pipe()
            ranks[ours] = context.Process(target=_rank, args=(rank, name, f"{folder}/store", theirs))
            ranks[ours].start()
            theirs.close()
        waiting = list(ranks)
        while waiting and all(outcome.result == "exact" for outcome in found):
            try:
                waiting.remove(ready := wait(waiting, SECONDS)[0])
                found.append(ready.recv())
            except (IndexError, EOFError):
                found.append(Outcome("error", details=("A rank hung or died.",)))
        for process in ranks.values():
            process.kill()
            process.join()
    return found[-1]._replace(details=tuple(dict.fromkeys(line for one in found for line in one.details)))


def table(outcomes: dict[str, Outcome]) -> str:
    groups: dict[tuple[str, str], list[str]] = {}
    for name, outcome in outcomes.items():
        groups.setdefault((outcome.result, outcome.media), []).append(f"`{name}`")
    rows = [
        f"| {result} | {media} | {len(own)} | {', '.join(own)} |" for (result, media), own in sorted(groups.items())
    ]
    exact = sum(outcome.result == "exact" for outcome in outcomes.values())
    summary = f"Of {len(outcomes)} architectures in Transformers {transformers.__version__}, {exact} are exact."
    return "\n".join([summary, "", "| Result | Trained on | Count | Model types |", "|---|---|---|---|", *rows])


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    outcomes = {}
    for name in sys.argv[1:] or architectures():
        outcomes[name] = outcome = run(name)
        print(f"{name}: {outcome.result}", textwrap.indent("\n".join(outcome.details), "    "), sep="\n", flush=True)
    if not sys.argv[1:]:
        marked = re.compile(r"(?<=<!-- architectures -->\n).*(?=<!-- end -->)", re.DOTALL)
        DOCS.write_text(marked.sub(table(outcomes) + "\n", DOCS.read_text()))
    sys.exit(any(outcome.result in ("wrong", "error") for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
