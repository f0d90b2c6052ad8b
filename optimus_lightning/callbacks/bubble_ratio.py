"""The share of step time in which devices compute nothing."""

from typing_extensions import override

from optimus_lightning.callbacks.base import StepCallback
from optimus_lightning.schedule.timeline import CAUSES
from optimus_lightning.strategy.strategy import FinishedStep


class BubbleRatio(StepCallback):
    """Logs ``optimus/bubble_ratio`` after each step, and ``optimus/bubble/<cause>`` every ``log_every_n_steps``."""

    @override
    def _amounts(self, step: FinishedStep, rank: int) -> list[float]:
        timeline = step.profiler.timeline(rank)
        return [*timeline.idle().values(), timeline.seconds]

    @override
    def _values(self, shares: list[float], written: bool) -> dict[str, float]:
        # Each logged value costs about a millisecond, which is itself a bubble.
        causes = {f"optimus/bubble/{cause}": share for cause, share in zip(CAUSES, shares, strict=True)}
        return {"optimus/bubble_ratio": sum(shares), **(causes if written else {})}

    @override
    def _summary(self, shares: list[float]) -> str:
        causes = ", ".join(f"{cause} {share:.1%}" for cause, share in zip(CAUSES, shares, strict=True))
        return f"Bubble ratio {sum(shares):.1%} ({causes})"
