"""What this rank's checks have shown about the shortcuts, and the lines that say which are off."""

from collections.abc import Hashable
from math import ceil
from typing import Any, NamedTuple

from optimus_lightning.model.joining import Recipe
from optimus_lightning.schedule.placement import LLM

_RECHECK = 100  # optimizer steps after which a check is repeated, as weights that start at zero can hide a coupling
_DEFAULT_MICROBATCHES = 4


class Verdict(NamedTuple):
    """A kind of call passed its check at ``step``, with up to ``columns`` before trimming."""

    recipe: Recipe | None
    step: int
    columns: int


class Shortcuts:
    """The outcome of each check, by kind of call.

    Attributes:
        microbatch_size: The rows in a task of the decoder, as the user gave it.
        trims: Whether padding is still trimmed.
        failed: The kinds of call whose check has failed.
        stateful: The parts whose last call changed their state.
        injecting: The parts whose backward adds a gradient of its own.
        carry: For a kind of call, the layers whose outputs later stages need.
        towers: The entries of whose results the step reads the tower's own outputs.
        left: How many calls have left something behind for their step.
        forms: For a layer that steps call directly, what it returns beside a hidden state like its input.
    """

    def __init__(self, microbatch_size: int | None, whole_by_default: bool, trims: bool) -> None:
        self.microbatch_size, self._whole_by_default, self.trims = microbatch_size, whole_by_default, trims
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

    def rows(self, total: int) -> int:
        """The rows in each microbatch of a decoder call with so many."""
        return self.microbatch_size or (total if self._whole_by_default else ceil(total / _DEFAULT_MICROBATCHES))

    def verdict(self, kind: Hashable, columns: int) -> Verdict | None:
        """None if a check is due. A model may treat longer rows in another way, so a new longest is checked too."""
        found = self._verdicts.get(kind)
        return found if found is not None and columns <= found.columns else None

    def approve(self, kind: Hashable, recipe: Recipe | None, columns: int) -> None:
        self._verdicts[kind] = Verdict(recipe, self.step, columns)

    def next_step(self) -> None:
        self.step += 1
        self._verdicts = {kind: one for kind, one in self._verdicts.items() if self.step - one.step < _RECHECK}
        if self.step % _RECHECK == 0:
            self.stateful.clear()

    def say(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            self.notices.append(line)


def title(part: str) -> str:
    return "the decoder" if part == LLM else repr(part)
