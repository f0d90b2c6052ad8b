"""The benchmark's figures, and their table."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from rich import box
from rich.console import Console
from rich.table import Table

plain_table = partial(Table, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)


@dataclass(frozen=True)
class Ratio:
    """A speed-up over a baseline. One round gives no standard error."""

    value: float
    standard_error: float | None


@dataclass(frozen=True, kw_only=True)
class Standing:
    """One contender's row in the benchmark's table."""

    contender: str
    step_seconds: float
    share_of_bound: float
    bubble_ratio: float
    bubble_measured: bool
    peak_bytes: int
    versus_torch: Ratio | None
    versus_ddp: Ratio | None
    versus_expert: Ratio | None = None
    versus_text: Ratio | None = None  # the share of the throughput on as many tokens without images
    loss_error: float
    loss_agrees: bool
    cut: tuple[int, ...] | None
    versus_balanced: Ratio | None
    hidden: float | None  # the share of the encoder's work, against a run without images
    reported_hidden: float | None
    link_shares: dict[str, float]  # of the step, in which each paced link is busy


@dataclass(frozen=True, kw_only=True)
class Standings:
    """The benchmark's table for one distribution of image counts."""

    title: str
    counts: str
    bound_seconds: float
    best_torch: str | None
    rows: list[Standing]
    skipped: dict[str, str]


def print_standings(tables: Iterable[Standings], console: Console | None = None) -> None:
    console = console or Console()
    for standings in tables:
        console.print(_table(standings))
        for note in _notes(standings):
            console.print(note, markup=False, highlight=False)
        console.print()


def _table(standings: Standings) -> Table:
    table = plain_table(title=standings.title, title_justify="left", title_style="bold")
    optional: dict[str, Callable[[Standing], str]] = {
        "speed vs\ntorch": lambda row: _ratio(row.versus_torch),
        "speed vs\nddp": lambda row: _ratio(row.versus_ddp),
        "speed vs\nexpert": lambda row: _ratio(row.versus_expert),
        "share of\ntext-only": lambda row: _ratio(row.versus_text),
        "speed vs\nbalanced": lambda row: _ratio(None if standings.best_torch else row.versus_balanced),
        "encoder\nhidden": lambda row: "-" if row.hidden is None else f"{row.hidden:.2f}",
    }
    extra = {title: cell for title, cell in optional.items() if any(cell(row) != "-" for row in standings.rows)}
    table.add_column("contender", no_wrap=True)
    for heading in ("step\n(s)", "share of\nbound", "bubble\nratio", "peak\n(MiB)", *extra):
        table.add_column(heading, justify="right", no_wrap=True)
    for row in standings.rows:
        mebibytes = row.peak_bytes / 2**20
        table.add_row(
            row.contender,
            f"{row.step_seconds:.3f}",
            f"{row.share_of_bound:.3f}",
            f"{row.bubble_ratio:.3f}{' ' if row.bubble_measured else '*'}",
            f"{mebibytes:.2f}" if mebibytes < 10 else f"{mebibytes:.0f}",
            *(cell(row) for cell in extra.values()),
            style=None if row.loss_agrees else "red",
        )
    return table


def _ratio(ratio: Ratio | None) -> str:
    if ratio is None:
        return "-"
    return f"{ratio.value:.2f}" + (f" ±{ratio.standard_error:.2f}" if ratio.standard_error else "")


def _notes(standings: Standings) -> list[str]:
    rows = standings.rows
    notes = [f"Work bound: {standings.bound_seconds:.3f} s a step."]
    if standings.best_torch:
        notes.append(f"PyTorch's best pipeline schedule: {standings.best_torch}.")
    if not all(row.bubble_measured for row in rows):
        notes.append("* Implied by the bound (1 - share), not measured.")
    notes += [f"Layers per stage, {row.contender}: {' '.join(map(str, row.cut))}" for row in rows if row.cut]
    for row in rows:
        facts = [f"{key} link busy for {share:.1%} of the step" for key, share in row.link_shares.items()]
        facts += [] if row.reported_hidden is None else [f"BubbleRatio reports {row.reported_hidden:.2f} hidden"]
        notes += [f"{row.contender}: {', '.join(facts)}."] if facts else []
    notes += [f"Skipped {name}: {reason}." for name, reason in standings.skipped.items()]
    if all(row.loss_agrees for row in rows):
        notes.append(f"Losses match one process within {max(row.loss_error for row in rows):.0e} (relative).")
    wrong = ((row.contender, row.loss_error) for row in rows if not row.loss_agrees)
    return notes + [f"WRONG: the loss of {name} differs from one process by {by:.1e} (relative)." for name, by in wrong]
