"""The planner's ranking as a table, as JSON and as timelines."""

from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.text import Text

from optimus_lightning.planner.ranking import Ranking
from optimus_lightning.planner.saved import SavedPlan
from optimus_lightning.planner.trial import Row
from optimus_lightning.report.bench_table import plain_table
from optimus_lightning.schedule.presets import balanced
from optimus_lightning.schedule.timeline import CAUSES, Timeline

_HEADINGS = ("dp\ngather", "dp\nreduce", "warm\nup", "cool\ndown", "pp\nother", "tp", "host")  # of the CAUSES
_REJECTIONS = 10  # that are printed
_WIDTH = 120  # of the table, where there is no terminal to fit


def print_plans(ranking: Ranking, notes: Sequence[str]) -> None:
    console, job = Console(), ranking.job
    console.width = console.width if console.is_terminal else _WIDTH
    causes = dict(zip(_HEADINGS, CAUSES, strict=True)) if console.width >= _WIDTH else {}
    costs = "analytic costs" if job.profile.device == "analytic" else f"costs measured on {job.profile.device}"
    title = f"Simulated: {job.devices} x {job.cluster.name}, batch {job.batch}, {job.profile.precision}, {costs}"
    table = plain_table()
    table.add_column("schedule", no_wrap=True)
    table.add_column("plan")
    for heading in ("step\n(s)", "MFU\n(%)", "peak\n(GiB)", "bubble\n(%)", *causes):
        table.add_column(heading, justify="right", no_wrap=True)
    if not causes:
        table.add_column("largest\ncause", no_wrap=True)
    for row in ranking.rows:
        shares = [sum(row.bubbles.values()), *(row.bubbles[cause] for cause in causes.values())]
        figures = [f"{row.seconds:.4g}", f"{row.mfu * 100:.1f}", f"{row.peak_bytes / 2**30:.3g}"]
        largest = [] if causes else [max(row.bubbles, key=row.bubbles.__getitem__)]
        table.add_row(row.schedule, Text(row.plan), *figures, *(f"{share * 100:.1f}" for share in shares), *largest)
    lines = [f"{ranking.listed:,} candidates were estimated, and {ranking.simulated} that fit were simulated."]
    lines += [f"Rejected {what}: {why.rstrip('.')}." for what, why in list(ranking.rejected.items())[:_REJECTIONS]]
    if (more := len(ranking.rejected) - _REJECTIONS) > 0:
        lines.append(f"output=FILE lists {more} more that were rejected.")
    console.print(Text(title, style="bold"), table)
    for line in (*lines, *notes, ranking.verdict()):
        console.print(Text(line), soft_wrap=True)


def as_json(ranking: Ranking, precision: str | None) -> dict[str, Any]:
    def described(row: Row) -> dict[str, Any]:
        return {
            "schedule": row.schedule,
            "plan": row.plan,
            "step_seconds": row.seconds,
            "bubble_ratio": sum(row.bubbles.values()),
            "bubbles": dict(row.bubbles),
            "mfu": row.mfu,
            "peak_bytes": round(row.peak_bytes),
            "config": row.trial and SavedPlan.of(ranking.job, row.trial, precision).to_json(),
        }

    return {
        "label": "simulated",
        "step_seconds": ranking.step_seconds(),
        "verdict": ranking.verdict(),
        "rows": [described(row) for row in ranking.rows],
        "rejected": dict(ranking.rejected),
    }


def timelines(ranking: Ranking) -> dict[str, Timeline]:
    """The first simulated step of the best plan, beneath the same under ``balanced``."""
    baseline = next((row for row in ranking.rows if row.schedule == balanced.PRESET.name), None)
    rows = (row for row in (baseline, ranking.best) if row is not None)
    return {f"{row.schedule}, {row.plan} (simulated)": row.trial.simulations[0].timeline() for row in rows if row.trial}
