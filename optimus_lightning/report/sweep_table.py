"""The jobs of a sweep, as a ranked table and as CSV."""

import csv
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from optimus_lightning.report.bench_table import plain_table

_FIGURES = ("devices", "step_seconds", "bubble_ratio", "mfu", "peak_bytes", "val_loss", "objective")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
# The keys that change how fast a job runs, and not what it learns. The last ones may have any prefix.
_SPEED = re.compile(
    r"(strategy(?!\.loss_weight)|callbacks|logger|hydra)([./].*)?|plan|schedule|save_every|val_every|export.*"
    r"|(.*\.)?([ptd]p|devices|num_nodes|accelerator|precision|microbatch_size|(num_)?workers|packing|balance|prefetch"
    r"|producers|gradient_checkpointing|attn_implementation)"
)
_UNLIMITED = 10_000  # columns, for a file or a pipe


@dataclass(frozen=True, kw_only=True)
class JobResult:
    """One job's outcome. ``reason`` says why it failed, and ``objective`` is what it returned to the sweeper."""

    job: int
    overrides: list[str]
    folder: str
    reason: str | None = None
    devices: int | None = None
    step_seconds: float | None = None
    bubble_ratio: float | None = None
    mfu: float | None = None
    peak_bytes: int | None = None
    val_loss: float | None = None
    objective: Any = None


def changes_learning(override: str) -> bool:
    """Whether jobs that differ in this override, or this key, learn different things."""
    return not _SPEED.fullmatch(override.partition("=")[0].lstrip("+~"))


def ranking_figure(results: Sequence[JobResult]) -> str:
    """The held-out loss, if the jobs differ in what they learn and have one. Otherwise the step time."""
    differing = (override for result in results for override in _own(result, results))
    by_loss = any(map(changes_learning, differing)) and any(result.val_loss is not None for result in results)
    return "val_loss" if by_loss else "step_seconds"


def ranked(results: Sequence[JobResult]) -> list[tuple[int | None, JobResult]]:
    """Each job with its place: the best first, then those without a finite figure or a place, then failures."""
    name = ranking_figure(results)

    def figure(result: JobResult) -> float:
        value = getattr(result, name)
        return value if result.reason is None and value is not None and math.isfinite(value) else math.inf

    order = sorted(results, key=lambda r: (r.reason is not None, figure(r), r.job))
    return [(place if figure(r) < math.inf else None, r) for place, r in enumerate(order, 1)]


def one_line(text: str) -> str:
    """The text with control characters spelled out, so that it cannot steer a terminal or start a row."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\n", " "))


def write_csv(results: Sequence[JobResult], path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(("rank", "job", "status", "overrides", *_FIGURES, "folder", "reason"))
        for place, r in ranked(results):
            status, figures = "ok" if r.reason is None else "failed", (getattr(r, name) for name in _FIGURES)
            writer.writerow(map(_cell, (place, r.job, status, " ".join(r.overrides), *figures, r.folder, r.reason)))


def _cell(value: object) -> object:
    if value is None or isinstance(value, int | float):
        return value
    text = one_line(str(value))
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text  # or it would be a formula


def print_ranking(results: Sequence[JobResult], console: Console | None = None) -> None:
    if console is None:
        console = Console() if Console().is_terminal else Console(width=_UNLIMITED)
    finished = [(place, r) for place, r in ranked(results) if r.reason is None]
    if finished:
        console.print(_table(finished, results))
        console.print(f"Ranked by {'held-out loss' if ranking_figure(results) == 'val_loss' else 'step time'}.")
    for r in results:
        if r.reason is not None:
            console.print(Text(one_line(f"Job {r.job} failed ({_settings(r, results)}): {r.reason}")), soft_wrap=True)


def _table(finished: Sequence[tuple[int | None, JobResult]], results: Sequence[JobResult]) -> Table:
    table = plain_table()
    objectives = any(r.objective not in (None, r.step_seconds, r.val_loss) for _, r in finished)
    losses = any(r.val_loss is not None for _, r in finished)
    for heading in (
        "rank",
        "job",
        "devices",
        "step\n(s)",
        "bubble\nratio",
        "MFU",
        "peak\n(MiB)",
        *["held-out\nloss"] * losses,
    ):
        table.add_column(heading, justify="right", no_wrap=True)
    if objectives:
        table.add_column("objective", justify="right", overflow="fold")
    table.add_column("settings", overflow="fold")
    for place, r in finished:
        cells = [
            *(_number(value, "d") for value in (place, r.job, r.devices)),
            _number(r.step_seconds, ".4f"),
            _number(r.bubble_ratio, ".1%"),
            _number(r.mfu, ".1%"),
            _number(r.peak_bytes and r.peak_bytes / 2**20, ".0f"),
            *([_number(r.val_loss, ".4g")] if losses else []),
            *([_number(r.objective, ".4g")] if objectives else []),
            _settings(r, results),
        ]
        table.add_row(*(Text(one_line(cell)) for cell in cells))
    return table


def _number(value: object, style: str) -> str:
    return format(value, style) if isinstance(value, int | float) else "-" if value is None else str(value)


def _own(result: JobResult, results: Sequence[JobResult]) -> list[str]:
    """The overrides that tell this job from the others."""
    return [override for override in result.overrides if not all(override in r.overrides for r in results)]


def _settings(result: JobResult, results: Sequence[JobResult]) -> str:
    return " ".join(_own(result, results) or result.overrides)
