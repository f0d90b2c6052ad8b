"""What this rank's checks have shown about the shortcuts, and the lines that say which are off."""

from collections.abc import Hashable
from itertools import pairwise
from math import ceil, inf
from typing import Any, NamedTuple

from optimus_lightning.model.grouping import group_rows
from optimus_lightning.model.joining import Recipe
from optimus_lightning.schedule.placement import LLM

_RECHECK = 100  # optimizer steps after which a check is repeated, as weights that start at zero can hide a coupling
_DEFAULT_MICROBATCHES = 4
_WORTH_MOVING = 16  # times its overhead: the least that a microbatch has if it is made only to balance ranks


class Verdict(NamedTuple):
    """A kind of call passed its check at ``step``, with padding trimmed from ``columns`` down to ``shortest``."""

    recipe: Recipe | None
    step: int
    columns: int
    shortest: int


class Shortcuts:
    """The outcome of each check, by kind of call.

    Attributes:
        microbatch_size: The rows in a task of the decoder, as the user gave it.
        trims: Whether padding is still trimmed.
        overhead: What one more microbatch costs the decoder, in tokens.
        divides: Whether decoder calls are divided for the schedule's sake, as a pipeline or uneven ranks need.
        defers_logits: Whether logits are still computed only where there is a label.
        failed: The kinds of call whose check has failed.
        stateful: The parts whose last call changed their state.
        injecting: The parts whose backward adds a gradient of its own.
        carry: For a kind of call, the layers whose outputs later stages need.
        towers: The entries of whose results the step reads the tower's own outputs.
        left: How many calls have left something behind for their step.
        forms: For a layer that steps call directly, what it returns beside a hidden state like its input.
    """

    def __init__(
        self, microbatch_size: int | None, whole_by_default: bool, trims: bool, overhead: float, pipelined: bool
    ) -> None:
        self.microbatch_size, self._whole_by_default, self.trims = microbatch_size, whole_by_default, trims
        self.overhead, self.divides, self._pipelined, self.defers_logits = overhead, pipelined, pipelined, True
        self.step = self.left = 0
        self.failed: set[Hashable] = set()
        self.stateful: set[str] = set()
        self.injecting: set[str] = set()
        self.carry: dict[Hashable, frozenset[int]] = {}
        self.towers: set[Hashable] = set()
        self.forms: dict[Hashable, Any] = {}
        self.notices: list[str] = []
        self._said: set[str] = set()
        self._verdicts: dict[Hashable, Verdict] = {}

    def microbatches(self, lengths: tuple[int, ...], most: int | None) -> list[tuple[int, int]]:
        """The ranges of a decoder call's rows, which have these tokens. By default, there are ``most`` at most."""
        rows = len(lengths)
        if self.microbatch_size or self._whole_by_default:
            return list(pairwise([*range(0, rows, self.microbatch_size or rows), rows]))
        share = ceil(rows / _DEFAULT_MICROBATCHES) * sum(lengths) / rows
        tokens = share if self._pipelined else max(share, _WORTH_MOVING * self.overhead) if self.divides else inf
        return group_rows(lengths, self.overhead, tokens, most or rows)

    def note_balance(self, even: bool) -> None:
        """Whether the last window's batches were all of one size."""
        self.divides = self._pipelined or not even

    def verdict(self, kind: Hashable, lengths: tuple[int, int]) -> Verdict | None:
        """None if a check is due. A model may treat rows by their length, so a new longest or shortest is checked."""
        found = self._verdicts.get(kind)
        if found is None or self.step - found.step >= _RECHECK:
            return None
        return found if lengths[0] <= found.columns and lengths[1] >= found.shortest else None

    def approve(self, kind: Hashable, recipe: Recipe | None, lengths: tuple[int, int]) -> None:
        columns, shortest = lengths
        if (known := self._verdicts.get(kind)) is not None and known.columns >= shortest and columns >= known.shortest:
            columns, shortest = max(columns, known.columns), min(shortest, known.shortest)
        self._verdicts[kind] = Verdict(recipe, self.step, columns, shortest)

    def next_step(self) -> None:
        """The lengths that have passed are forgotten ever more rarely, as it takes many checks to cover them again."""
        self.step += 1
        if self.step % _RECHECK == 0:
            self.stateful.clear()
            if (self.step // _RECHECK).bit_count() == 1:
                self._verdicts.clear()

    def say(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            self.notices.append(line)


def title(part: str) -> str:
    return "the decoder" if part == LLM else repr(part)
