"""Draws timelines: a panel for each, a row for each rank.

Bars of one colour share a path, and numbers of one colour a collection. An artist for each would be far too slow.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from io import BytesIO
from itertools import pairwise
from math import ceil
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Patch
from matplotlib.path import Path
from matplotlib.textpath import TextPath
from matplotlib.ticker import FuncFormatter
from matplotlib.transforms import Affine2D

from optimus_lightning.schedule.actions import Task
from optimus_lightning.schedule.placement import LLM, STEP
from optimus_lightning.schedule.timeline import (
    CAUSES,
    PASSES,
    Activity,
    Span,
    Timeline,
    activity_name,
    activity_of,
    rank_name,
)

# Lengths are in points.
_WIDTH, _MARGIN, _TITLE, _AXIS = 800.0, 20.0, 32.0, 28.0
_ROW, _THIN_ROW, _PANEL, _TALLEST = 24.0, 10.0, 240.0, 720.0  # rows shrink to fit a panel, and thin ones to the tallest
_BAR = 0.86  # of a row
_DIGITS, _DIGIT_WIDTH, _PADDING = 7.0, 4.5, 3.0
_MOSTLY = 0.5  # of the time under one number is that batch's, and not an overlapped task's
_DPI = 144
_BARS_A_PATH = 2000  # the rasteriser refuses a path that is too complex
_RC = {"text.parse_math": False, "font.size": 9, "hatch.linewidth": 0.5, "svg.hashsalt": "0", "path.snap": False}

Style = dict[str, Any]  # arguments of a patch

# A hue for each module and a lightness for each pass, which stay apart in red-green and blue-yellow colour blindness.
HUES = (
    ("#9ab1fc", "#2f74d0", "#123084"),
    ("#ffd166", "#e08a00", "#8a4b00"),
    ("#adf6bc", "#1fa57e", "#0b5e44"),
    ("#db95c9", "#c14492", "#6a105b"),
)
_STEP_GREYS = ("#b9b2a5", "#6e675b")
_HATCHING = "#a6a6a6"
_MOST_COLUMNS = 6
_OTHERS: dict[Activity, Style] = {
    "pp_warmup": {"facecolor": "white", "hatch": "/////"},
    "pp_cooldown": {"facecolor": "white", "hatch": "\\" * 5},
    "pp_other": {"facecolor": "white"},
    "dp_gather": {"facecolor": "#e4e4e4", "hatch": "-----"},
    "dp_reduce": {"facecolor": "#e4e4e4", "hatch": "xxxxx"},
    "tp": {"facecolor": "#d4d4d4"},
    "host": {"facecolor": "white", "hatch": "....."},
    "optimizer": {"facecolor": "#222222"},
}


class _Run(NamedTuple):
    """A stretch of one batch's work that is labelled with one number."""

    start: float
    end: float
    activity: Activity
    batch: int
    busy: float


class _Panel:
    """A timeline's bars by activity, each with its row, start and end."""

    def __init__(self, title: str, timeline: Timeline) -> None:
        self.title, self.timeline, self.ranks = title, timeline, sorted(timeline.spans)
        self.row_height = min(_ROW, max(_THIN_ROW, _PANEL / len(self.ranks)), _TALLEST / len(self.ranks))
        self.height = self.row_height * len(self.ranks)
        self.bars: dict[Activity, list[tuple[int, float, float]]] = defaultdict(list)
        self.idle = dict.fromkeys(CAUSES, 0.0)
        self.work: list[list[Span]] = []
        for row, rank in enumerate(self.ranks):
            work = [span for span in timeline.spans[rank] if span.computes and span.end > span.start]
            self.work.append(sorted(work, key=lambda span: span.start))
            for span in work:
                self.bars[activity_of(span)].append((row, span.start, span.end))
            for cause, start, end in timeline.bubbles(rank):
                self.bars[cause].append((row, start, end))
                self.idle[cause] += (end - start) / (timeline.seconds * len(self.ranks))


def chart(timelines: Mapping[str, Timeline], format: str) -> bytes:
    """A PNG or SVG file's content. It does not depend on the user's matplotlib settings, nor change them."""
    content = BytesIO()
    with matplotlib.style.context(["default", _RC]):
        figure = _figure([_Panel(title, timeline) for title, timeline in timelines.items()])
        undated = {"Date": None} if format == "svg" else None
        figure.savefig(content, format=format, dpi=_DPI, bbox_inches="tight", metadata=undated)
    return content.getvalue()


def _figure(panels: Sequence[_Panel]) -> Figure:
    seconds = max(panel.timeline.seconds for panel in panels)
    scale, unit = (1.0, "s") if seconds >= 10 else (1e3, "ms")
    styles = _styles_of({activity for panel in panels for activity in panel.bars})
    width = _WIDTH + 2 * _MARGIN
    top = height = sum(_TITLE + panel.height for panel in panels) + _AXIS
    figure = Figure(figsize=(width / 72, height / 72))
    for panel in panels:
        top -= _TITLE + panel.height
        axes = figure.add_axes((_MARGIN / width, top / height, _WIDTH / width, panel.height / height))
        axes.set(xlim=(0, seconds), ylim=(len(panel.ranks) - 0.5, -0.5))
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda time, _: f"{time * scale:,g}"))
        axes.tick_params(axis="x", labelbottom=panel is panels[-1])
        _add_titles(axes, panel, f"{_rounded(panel.timeline.seconds * scale)} {unit}")
        _add_rows(axes, panel)
        _add_bars(axes, panel, styles)
        _add_marks(axes, panel, styles, _WIDTH / seconds)
    axes.set_xlabel(f"time ({unit}); numbers are batches", labelpad=2)
    _add_legend(figure, styles)
    return figure


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _add_titles(axes: Axes, panel: _Panel, step_time: str) -> None:
    text = f"{panel.title}: {step_time}, {sum(panel.idle.values()):.1%} bubbles"
    title = axes.set_title(text, loc="left", fontsize=11, fontweight="bold", pad=5, y=1)
    shares = sorted(panel.idle.items(), key=lambda item: -item[1])
    causes = ", ".join(f"{cause} {share:.1%}" for cause, share in shares if share >= 0.0005)
    beside: dict[str, Any] = {"xy": (1, 0), "xycoords": title, "xytext": (10, 0), "textcoords": "offset points"}
    axes.annotate(causes, **beside, va="bottom", fontsize=8, color="#555555", annotation_clip=False)


def _add_rows(axes: Axes, panel: _Panel) -> None:
    """Name as many rows as there is room for, and rule off the replicas."""
    ranks, grid = panel.ranks, panel.timeline.grid
    rows = range(0, len(ranks), 1 << (ceil(_THIN_ROW / panel.row_height) - 1).bit_length())
    axes.set_yticks(rows, [rank_name(ranks[row], grid) for row in rows], fontsize=min(9, max(7, panel.row_height - 3)))
    axes.tick_params(axis="y", length=0)
    for row, (above, below) in enumerate(pairwise(ranks)):
        if grid is not None and grid.replica_size > 1 and grid.replica(above) != grid.replica(below):
            axes.axhline(row + 0.5, color="black", linewidth=0.6)
    axes.axvline(panel.timeline.seconds, color="black", linewidth=0.8, clip_on=False)


def _add_bars(axes: Axes, panel: _Panel, styles: Mapping[Activity, Style]) -> None:
    half = _BAR / 2 if panel.row_height >= _THIN_ROW else 0.5
    for activity, style in styles.items():
        if activity in panel.bars:
            bars = np.array(panel.bars[activity])
            corners = np.stack([bars[:, [1, 2, 2, 1]], bars[:, :1] + [-half, -half, half, half]], axis=-1)
            parts = np.array_split(corners, ceil(len(bars) / _BARS_A_PATH))
            paths = [Path.make_compound_path_from_polys(part) for part in parts]
            axes.add_collection(PathCollection(paths, linewidth=0, **style), autolim=False)


def _add_marks(axes: Axes, panel: _Panel, styles: Mapping[Activity, Style], points_a_second: float) -> None:
    """Draw the batches' numbers, and a line between batches of one colour, where there is space."""
    rows = [_runs(work, _PADDING / points_a_second) for work in panel.work]
    # All need the room of the longest, or a crowded picture would show only the batches below ten.
    room = len(str(max((run.batch for runs in rows for run in runs), default=0))) * _DIGIT_WIDTH + _PADDING
    lines, numbers = [], defaultdict(list)
    for row, runs in enumerate(rows):
        for before, run in pairwise(runs):
            wide = min(before.end - before.start, run.end - run.start) * points_a_second >= _PADDING
            if wide and before.activity == run.activity and (run.start - before.end) * points_a_second < 0.5:
                lines.append([(run.start, row - _BAR / 2), (run.start, row + _BAR / 2)])
        for run in runs if panel.row_height >= _THIN_ROW else ():
            if (run.end - run.start) * points_a_second >= room:
                numbers[run.activity].append((run.batch, ((run.start + run.end) / 2, row)))
    axes.add_collection(LineCollection(lines, colors="black", alpha=0.45, linewidths=0.5), autolim=False)
    glyphs = {number: _glyphs(number) for number in {number for found in numbers.values() for number, _ in found}}
    in_points = Affine2D().scale(1 / 72) + axes.figure.dpi_scale_trans
    for activity, found in numbers.items():
        paths, places = [glyphs[number] for number, _ in found], [place for _, place in found]
        options: dict[str, Any] = {"offsets": places, "offset_transform": axes.transData, "transform": in_points}
        ink = "black" if activity[1] == 0 else "white"  # forwards are light
        # A halo in the bar's colour keeps a number legible where collectives break its bar up.
        for colour, outline in ((styles[activity]["facecolor"], _PADDING), (ink, 0)):
            glyph_style = {"color": colour, "linewidth": outline, "joinstyle": "round", "zorder": 3}
            axes.add_collection(PathCollection(paths, **glyph_style, **options), autolim=False)


def _runs(work: Sequence[Span], longest_break: float) -> list[_Run]:
    """Join a batch's stretches of one activity, across short breaks and the overlapped tasks that fill those."""
    latest: dict[tuple[Activity, int], _Run] = {}
    ended: list[_Run] = []
    for span in work:
        if isinstance(span.what, Task):
            run = _Run(span.start, span.end, activity_of(span), span.what.batch, span.end - span.start)
            if (before := latest.get(key := (run.activity, run.batch))) is not None:
                busy = before.busy + run.busy
                if run.start - before.end <= longest_break and busy > _MOSTLY * (run.end - before.start):
                    run = run._replace(start=before.start, busy=busy)
                else:
                    ended.append(before)
            latest[key] = run
    return sorted([*ended, *latest.values()])


def _glyphs(number: int) -> Path:
    """A number's outline, centred on the origin."""
    path = TextPath((0, 0), str(number), size=_DIGITS, prop=FontProperties())
    return path.transformed(Affine2D().translate(*-path.get_extents().get_points().mean(axis=0)))


def _styles_of(activities: Collection[Activity]) -> dict[Activity, Style]:
    """How each activity looks, in the legend's order. Modules past the last hue take the hues again, with stripes."""
    modules = {LLM} | {activity[0] for activity in activities if isinstance(activity, tuple)} - {STEP}
    usual = [module for module in (LLM, "vision", "audio") if module in modules]
    styles: dict[Activity, Style] = {}
    for number, module in enumerate([*usual, *sorted(modules - set(usual))]):
        repeat, hue = divmod(number, len(HUES))
        for index, colour in enumerate(HUES[hue]):
            styles[module, index] = {"facecolor": colour, "edgecolor": "white", "hatch": "--" * repeat or None}
    styles |= {(STEP, index): {"facecolor": grey, "edgecolor": "white"} for index, grey in enumerate(_STEP_GREYS)}
    styles |= {activity: style | {"edgecolor": _HATCHING} for activity, style in _OTHERS.items()}
    return {activity: style for activity, style in styles.items() if activity in activities}


def _add_legend(figure: Figure, styles: Mapping[Activity, Style]) -> None:
    """Put the legend below the figure, with each module's passes one above the other."""
    columns: dict[str | int, list[Activity]] = {}
    for activity in styles:
        if isinstance(activity, tuple):
            columns.setdefault(activity[0], []).append(activity)
    for number, activity in enumerate(each for each in styles if isinstance(each, str)):
        columns.setdefault(number // len(PASSES), []).append(activity)
    cells = [cell for column in columns.values() for cell in [*column, *[None] * (len(PASSES) - len(column))]]
    stacked = ceil(len(columns) / _MOST_COLUMNS)
    cells += [None] * (-len(columns) % stacked * len(PASSES))
    handles = [Patch(visible=False) if cell is None else Patch(linewidth=0.5, **styles[cell]) for cell in cells]
    legend = figure.legend(
        handles,
        [" "] * len(cells),
        loc="upper center",
        bbox_to_anchor=(0.5, 0.0),
        ncols=ceil(len(columns) / stacked),
        frameon=False,
        handleheight=1.1,
        labelspacing=0.3,
        columnspacing=1.5,
    )
    for text, cell in zip(legend.get_texts(), cells, strict=True):  # a label that starts with "_" would be left out
        text.set_text("" if cell is None else activity_name(cell))
