"""Predicts the calls that a step has yet to make, as a schedule needs them in advance.

They are those that recent steps made, with sizes from the batch. A wrong guess costs time and nothing else: a task that
is not needed passes an empty message, and a call that has no tasks waits for a further round.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from optimus_lightning.model.sizes import VIDEOS, Guess
from optimus_lightning.planner.costs import CostModel
from optimus_lightning.runtime.dispatch import CallShape
from optimus_lightning.runtime.scheduler import Scheduler
from optimus_lightning.runtime.timings import Timings
from optimus_lightning.runtime.tools import Tools
from optimus_lightning.schedule.graph import BatchSize, CallSize
from optimus_lightning.schedule.placement import FIRST, LAST, LLM

_REMEMBERED = 8  # steps, of which the one with the most calls is taken


class _Past(NamedTuple):
    guess: Guess
    calls: Sequence[CallShape]


class Forecast:
    """Training and evaluation each have one, with ``costs`` of their own, which are fitted to the ``unread`` times."""

    def __init__(self, tools: Tools, owner: int, scheduler: Scheduler, costs: CostModel, trains: bool) -> None:
        self._tools, self._owner, self._scheduler, self.costs, self._trains = tools, owner, scheduler, costs, trains
        self._past: deque[_Past] = deque(maxlen=_REMEMBERED)
        self.unread: deque[Timings] = deque()
        self._by_media: dict[frozenset[str], deque[_Past]] = {}

    def learn(self, guess: Guess, calls: Sequence[CallShape]) -> None:
        for past in (self._past, self._by_media.setdefault(_media(guess), deque(maxlen=_REMEMBERED))):
            past.appendleft(_Past(guess, calls))

    def forget(self) -> None:
        self._past.clear()
        self._by_media.clear()

    def batch(self, guess: Guess, made: Sequence[CallShape] = (), waiting: CallShape | None = None) -> BatchSize:
        """The calls from the ``waiting`` one on, of a step that has ``made`` some before."""
        known, shortcuts = [*made, *filter(None, [waiting])], self._tools.shortcuts
        media = _media(guess)
        alike = self._by_media.get(media) or [one for one in self._past if _media(one.guess) >= media]
        past = max(alike, key=lambda one: len(one.calls), default=None) or self._usual(guess)
        following = iter(past.calls)
        if not all(any(call.inputs == other.inputs for other in following) for call in known):
            past = self._usual(guess)  # this step is unlike the last ones
            parts = [call.inputs for call in past.calls]
            reached = max((parts.index(call.inputs) for call in known if call.inputs in parts), default=-1)
            following = iter(past.calls[reached + 1 :])
        calls = [*filter(None, [waiting]), *filter(None, (self._resized(c, past.guess, guess) for c in following))]
        decoder = next((call for call in (*calls, *made) if call.part == LLM), None)
        row_tokens = decoder.tokens(*decoder.bounds(shortcuts)[0]) if decoder else guess.columns

        def size(call: CallShape) -> CallSize:
            movable = call.divides and call.part != LLM
            count = (
                self._scheduler.count_microbatches(self.costs, call.part, round(row_tokens), sum(call.sizes))
                if movable
                else None
            )
            tokens = tuple(call.tokens(*ends) for ends in call.bounds(shortcuts, count))
            return CallSize(call.part, tokens, call.backward)

        return BatchSize(self._owner, tuple(map(size, calls)), sum(decoder.sizes) if decoder else 0.0)

    def _usual(self, guess: Guess) -> _Past:
        """Each part once, in turn."""
        spec, local, rows = self._tools.spec, self._tools.local, [guess.columns] * len(guess.lengths)
        first, last = ([name] * len(spec.parts[name].placed) * (name not in local) for name in (FIRST, LAST))
        parts, divided = (*first, *spec.encoders, LLM, *last, *spec.generators), (LLM, *spec.encoders)
        calls = [CallShape(part, self._trains, part in divided, guess.items.get(part, rows)) for part in parts]
        if frames := guess.items.get("vision" + VIDEOS):
            calls.insert(parts.index("vision") + 1, CallShape("vision", self._trains, True, frames, of_videos=True))
        return _Past(guess, [call for call in calls if call.sizes])

    def _resized(self, call: CallShape, then: Guess, now: Guess) -> CallShape | None:
        """A past call, as it would be for this batch."""
        if call.part in now.items:
            before, sizes = sum(then.items.get(call.inputs, ())), now.items.get(call.inputs)
            if not sizes:
                return None if before else call._replace(sizes=[0.0])
            scale = sum(call.sizes) / before if before else 1.0
            return call._replace(sizes=[size * scale for size in sizes])
        rows = max(1, round(len(call.sizes) * len(now.lengths) / len(then.lengths)))
        if call.part not in (LLM, FIRST, LAST):
            return call._replace(sizes=[sum(call.sizes) / len(call.sizes)] * rows)
        if not call.divides:
            return call._replace(sizes=[sum(call.sizes) * sum(now.lengths) / max(1, sum(then.lengths))])
        added = round(call.sizes[0]) - then.columns  # as by a prefix of features
        usually = (
            any(one.lengths for past in self._past for one in past.calls) if self._past else self._tools.spec.talkers
        )
        trimmed = usually and self._trains and self._tools.shortcuts.trims and rows == len(now.lengths)
        lengths = [max(1, length + added) for length in sorted(now.lengths, reverse=True)] if trimmed else None
        return call._replace(sizes=[max(1, now.columns + added)] * rows, lengths=lengths)


def _media(guess: Guess) -> frozenset[str]:
    """The encoders for which a batch has items. Batches that are alike in that make the same calls."""
    return frozenset(name for name, sizes in guess.items.items() if sum(sizes))
