"""Makes any batch of any rank from its number alone, so it is the same whichever process makes it."""

import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from optimus_lightning.data.encoding import Encoded, SampleEncoder, even_out, fill_rows, packed, padded
from optimus_lightning.data.sample import Sample
from optimus_lightning.data.settings import Settings
from optimus_lightning.data.sizes import Sizer
from optimus_lightning.data.sources import draw_epoch
from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.mix import Size
from optimus_lightning.report.sweep_table import one_line

COUNTS = ("samples", "bad", "too_long", "truncated", "dropped_items")
SKIPPING = "(data.bad_rows=skip leaves such rows out.)"
_TOO_LONG = "It is too long for max_length={}, or has a clip that outlasts the audio encoder's window."
_BALANCED = 1024  # About the most samples that a rank sizes for one step. Beyond that, ranks balance in groups.
_PROBED = 64
_NOTHING = Size(1)


class Order(NamedTuple):
    """A request for a rank's batch ``number`` of an epoch, and if it ``foresees``, for the next step's sizes."""

    epoch: int
    number: int
    rank: int
    ranks: int
    accumulate: int
    foresees: bool = False


class Made(NamedTuple):
    """A batch, with what became of its samples.

    Attributes:
        counts: By the names in ``COUNTS``.
        problems: Why each sample that the batch lacks is left out.
        error: What stops the run, if anything.
        coming: The size of each row of each batch of the next step, if it was asked for.
        drift: The checksum of its rows, less that of the rows that it has without balancing. Over a step's batches on
            all ranks, these add up to 0 if each row was dealt once.
    """

    batch: dict[str, Any]
    counts: dict[str, int]
    problems: list[str]
    error: str | None = None
    coming: list[list[Size]] | None = None
    drift: int = 0


class Batches:
    """One split's batches. A step takes the epoch's next rows, however they are then dealt to the ranks."""

    def __init__(
        self, sources: Sequence[Sample], pools: Sequence[np.ndarray], sizer: Sizer, settings: Settings, shuffle: bool
    ) -> None:
        self.settings, self._sources, self.pools, self._sizer, self._shuffle = settings, sources, pools, sizer, shuffle
        self.encode = SampleEncoder(sizer)
        self._epoch: tuple[int, np.ndarray] | None = None
        self._sizes: dict[int, Size] = {}

    def count(self, ranks: int) -> int:
        return ceil(sum(map(len, self.pools)) / (ranks * self.settings.batch_size))

    def __getitem__(self, order: Order) -> Made:
        counts, problems, error = Counter[str](), [], None
        samples: list[Encoded] = []
        rows, width = self.deal(order)[order.number % order.accumulate], order.ranks * self.settings.batch_size
        unbalanced = self._rows(order.epoch)[order.number * width + order.rank : (order.number + 1) * width]
        drift = _checksum(rows) - _checksum(unbalanced[:: order.ranks].tolist())
        for row in rows:
            try:
                encoded = self.encode(sample := self._sources[row])
            except OptimusError as problem:
                if self.settings.bad_rows == "raise":
                    error = f"{problem} {SKIPPING}"
                    break
                counts["bad"] += 1
                problems.append(str(problem))
                continue
            if not encoded.length:
                counts["too_long"] += 1
                problems.append(one_line(f"{sample.origin}: {_TOO_LONG.format(self.settings.max_length)}"))
                continue
            samples.append(encoded)
            dropped = (sum(map(len, sample.media.values())) - len(encoded.media)) * encoded.cut
            counts.update(samples=1, truncated=int(encoded.cut), dropped_items=dropped)
        coming = self.foresee(order) if order.foresees else None
        return Made(self._collate(samples or [self.encode.blank()]), dict(counts), problems, error, coming, drift)

    def deal(self, order: Order) -> list[list[int]]:
        """The rows of each of this rank's batches, in the step that has the ordered one."""
        size, first = self.settings.batch_size, order.number - order.number % order.accumulate
        batches = min(order.accumulate, self.count(order.ranks) - first)
        step = self._rows(order.epoch)[first * order.ranks * size : (first + batches) * order.ranks * size]
        own = step[order.rank :: order.ranks].tolist()
        if self.settings.balance and order.ranks * batches > 1:
            groups = max(1, min(ceil(len(step) / _BALANCED), order.ranks // 2))
            group = range(order.rank % groups, order.ranks, groups)  # spread over the replicas
            shares = [step[rank :: order.ranks].tolist() for rank in group]
            rows = [row for share in shares for row in share]  # Under weights, a row may come several times.
            sizes = {row: self._size(row) for row in rows}
            dealt = even_out([self._sizer.cost(sizes[row]) for row in rows], list(map(len, shares)))
            own = [rows[index] for index in dealt[group.index(order.rank)]]
            if self.settings.packing:  # Packed batches are best about equally long, and padded ones each of one length.
                return [own[start::batches] for start in range(batches)]
            own.sort(key=lambda row: sizes[row].tokens)
        return [own[start * size : (start + 1) * size] for start in range(batches)]

    def foresee(self, order: Order) -> list[list[Size]]:
        """The size of each row of each of this rank's batches, in the epoch's next step. Nothing is decoded."""
        index = order.number - order.number % order.accumulate + order.accumulate
        if index >= self.count(order.ranks):
            return []
        batches = [[self._size(row) for row in rows] or [_NOTHING] for rows in self.deal(order._replace(number=index))]
        if not self.settings.packing:
            return batches
        filled = [fill_rows([size.tokens for size in sizes], self.settings.max_length or 0) for sizes in batches]
        return [[_total([sizes[i] for i in row]) for row in rows] for sizes, rows in zip(batches, filled, strict=True)]

    def first_usable(self) -> tuple[Sample, Encoded]:
        """Data that seems to have none is refused, as skipping would turn it into a run that learns nothing."""
        problems = []
        for row in self._rows(0)[:_PROBED].tolist():
            try:
                if (encoded := self.encode(sample := self._sources[row])).length:
                    return sample, encoded
                advice = "Raise max_length, lower image_size, or split the clip."
                problems.append(f"{sample.origin}: {_TOO_LONG.format(self.settings.max_length)} {advice}")
            except OptimusError as error:
                problems.append(str(error))
        raise OptimusError(one_line(f"None of the first {len(problems)} training samples is usable. {problems[0]}"))

    def _rows(self, epoch: int) -> np.ndarray:
        if not self._shuffle:
            return self.pools[0]
        if self._epoch is None or self._epoch[0] != epoch:
            self._epoch = epoch, draw_epoch(self.pools, self.settings.weights, self.settings.seed, epoch)
        return self._epoch[1]

    def _size(self, row: int) -> Size:
        """A row's size, cached. A bad row counts as empty here, and is reported by the rank that gets it."""
        if row not in self._sizes:
            if len(self._sizes) > 4 * _BALANCED:
                del self._sizes[next(iter(self._sizes))]
            try:
                size = self._sizer(self._sources[row], fetch=False)
            except OptimusError:
                size = _NOTHING
            self._sizes[row] = replace(size, tokens=min(size.tokens, self.settings.max_length or size.tokens))
        return self._sizes[row]

    def _collate(self, samples: Sequence[Encoded]) -> dict[str, Any]:
        if self.settings.packing:
            return packed(samples, self._sizer.processor, self.settings.max_length or 0)
        return padded(samples, self._sizer.processor)


def _checksum(rows: Sequence[int]) -> int:
    return sum(zlib.crc32(b"%d" % row) for row in rows)


def _total(sizes: Sequence[Size]) -> Size:
    items = sum((Counter(size.items) for size in sizes), Counter[str]())
    each = {name: sum(size.encoder_tokens(name) for size in sizes) / count for name, count in items.items()}
    return Size(sum(size.tokens for size in sizes), dict(items), each)
