"""Plots how a data set's lengths and media are spread over its samples."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

_BARS = 40
_COLOUR, _WARNING = "#3b6ea5", "#c0392b"


def quantile(counts: Mapping[int, int], share: float) -> int:
    """The value that ``share`` of the samples do not exceed. ``counts`` has the number of samples with each value."""
    values = sorted(counts)
    ends = np.cumsum([counts[value] for value in values])
    return values[np.searchsorted(ends, share * ends[-1])]


def plot_spread(path: Path, panels: Mapping[str, Mapping[int, int]], limit: int | None = None) -> Figure:
    """A histogram for each of ``panels``, saved as PNG. ``limit`` is marked on the first, if any sample passes it."""
    figure = Figure(figsize=(4.8 * len(panels), 3.6), dpi=130, layout="constrained")
    all_axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (name, counts) in zip(all_axes, panels.items(), strict=True):
        _histogram(axes, name, counts)
    if limit is not None and max(next(iter(panels.values()))) > limit:
        all_axes[0].axvline(limit + 0.5, color=_WARNING, linestyle="--", label=f"max_length={limit}")
        all_axes[0].legend(frameon=False)
    FigureCanvasAgg(figure).print_png(path)
    return figure


def _histogram(axes: Axes, name: str, counts: Mapping[int, int]) -> None:
    low, high = min(counts), max(counts)
    width = (high - low) // _BARS + 1  # whole, or some bars would span more values than others
    edges = np.arange(low, high + width + 1, width) - 0.5
    heights, _ = np.histogram(list(counts), edges, weights=list(counts.values()))
    axes.bar(edges[:-1] + width / 2, heights, 0.85 * width, color=_COLOUR)
    axes.set(xlabel=f"{name} per sample", ylabel="samples", xlim=(edges[0] - 0.45 * width, edges[-1] + 0.45 * width))
    title = f"median {quantile(counts, 0.5):,}, 99th percentile {quantile(counts, 0.99):,}, most {high:,}"
    axes.set_title(title, size=10)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    if heights.max() > 200 * heights[heights > 0].min():  # The rare, large samples decide the peak of memory.
        axes.set_yscale("log")
        axes.set(ylabel="samples (log scale)", ylim=(0.5, None))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.spines[["top", "right"]].set_visible(False)
