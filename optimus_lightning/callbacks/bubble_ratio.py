"""The share of step time in which devices compute nothing."""

from optimus_lightning.callbacks.base import WARMUP_STEPS, StepCallback
from optimus_lightning.schedule.simulator import encoder_seconds
from optimus_lightning.schedule.timeline import CAUSES
from optimus_lightning.strategy.run import FinishedStep

_SAMPLE = 8


class BubbleRatio(StepCallback):
    """Logs ``optimus/bubble_ratio`` after each step.

    Every ``log_every_n_steps`` it also logs ``optimus/bubble/<cause>`` and ``optimus/encoder_hidden``, the share of
    the encoders' work that did not lengthen the step.
    """

    def _amounts(self, step: FinishedStep, rank: int) -> list[float]:
        timeline = step.profiler.timeline(rank)
        # That takes another simulation, so the summary makes do with a sample of the steps.
        sampled = self._written or self._steps <= WARMUP_STEPS or self._steps % _SAMPLE == 0
        return [*timeline.idle().values(), *(encoder_seconds(step.simulation) if sampled else (0, 0)), timeline.seconds]

    def _values(self, shares: list[float], written: bool) -> dict[str, float]:
        # Each logged value costs about a millisecond, which is itself a bubble.
        *idle, hidden, encoding = shares
        details = {f"optimus/bubble/{cause}": share for cause, share in zip(CAUSES, idle, strict=True)}
        details |= {"optimus/encoder_hidden": hidden / encoding} if encoding else {}
        return {"optimus/bubble_ratio": sum(idle), **(details if written else {})}

    def _summary(self, shares: list[float]) -> str:
        *idle, hidden, encoding = shares
        causes = ", ".join(f"{cause} {share:.1%}" for cause, share in zip(CAUSES, idle, strict=True))
        encoders = f", {hidden / encoding:.0%} of encoder work hidden," if encoding else ""
        return f"Bubble ratio {sum(idle):.1%} ({causes}){encoders}"
