"""How each activity looks in a picture."""

from collections.abc import Collection, Mapping
from math import ceil
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from optimus_lightning.plan.placement import LLM, STEP
from optimus_lightning.report.naming import PASSES, Activity, activity_name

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


def styles_of(activities: Collection[Activity]) -> dict[Activity, Style]:
    """In the legend's order. Modules past the last hue take the hues again, with stripes."""
    modules = {LLM} | {activity[0] for activity in activities if isinstance(activity, tuple)} - {STEP}
    usual = [module for module in (LLM, "vision", "audio") if module in modules]
    styles: dict[Activity, Style] = {}
    for number, module in enumerate([*usual, *sorted(modules - set(usual))]):
        lap, hue = divmod(number, len(HUES))
        for index, colour in enumerate(HUES[hue]):
            styles[module, index] = {"facecolor": colour, "edgecolor": "white", "hatch": "--" * lap or None}
    styles |= {(STEP, index): {"facecolor": grey, "edgecolor": "white"} for index, grey in enumerate(_STEP_GREYS)}
    styles |= {activity: style | {"edgecolor": _HATCHING} for activity, style in _OTHERS.items()}
    return {activity: style for activity, style in styles.items() if activity in activities}


def ink_on(activity: Activity) -> str:
    """Forwards are light."""
    return "black" if activity[1] == 0 else "white"


def add_legend(figure: Figure, styles: Mapping[Activity, Style]) -> None:
    """Below the figure, with each module's passes one above the other."""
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
