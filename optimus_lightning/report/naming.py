"""The words that pictures and traces share."""

from optimus_lightning.schedule.actions import Task
from optimus_lightning.schedule.grid import Grid
from optimus_lightning.schedule.placement import FIRST, LAST, LLM
from optimus_lightning.schedule.timeline import Span

PASSES = ("forward", "backward", "weight gradients")

Activity = tuple[str, int] | str  # a module with the index of a pass, or else the optimizer or a bubble's cause


def activity_of(span: Span) -> Activity:
    if isinstance(span.what, Task):
        module = span.what.kind.module
        return LLM if module in (FIRST, LAST) else module, 2 if span.backward_weight else int(span.what.kind.backward)
    return span.what


def activity_name(activity: Activity) -> str:
    if isinstance(activity, str):
        return activity if activity == "optimizer" else f"bubble: {activity}"
    module, index = activity
    return f"{'LLM' if module == LLM else module} {PASSES[index]}"


def rank_name(rank: int, grid: Grid | None) -> str:
    """A rank's label, with its stage where that is another number."""
    if grid is None or grid.pp == 1 or grid.dp == grid.tp == 1:
        return f"rank {rank}"
    return f"rank {rank}, stage {grid.stage(rank)}"
