"""Puts every row through what training would do with it, and counts the outcomes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from optimus_lightning.data.encoding import SampleEncoder
from optimus_lightning.data.media import load_audio, load_image
from optimus_lightning.data.rows import naming
from optimus_lightning.data.sample import Sample
from optimus_lightning.data.sizes import Sizer
from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.mix import Size

_CHUNK = 16  # rows that a worker takes at a time


class Finding(NamedTuple):
    """A usable row.

    Attributes:
        length: Its tokens before any cut, or without a processor its characters.
        size: What training gets of it. None if that is nothing, or unknown for want of a processor.
        cut: Whether it is too long.
        stray: Its origin, if a prompt has a media tag but the row has no such media.
    """

    length: int
    images: int
    clips: int
    size: Size | None
    cut: bool
    stray: str | None


class Inspector:
    """Encodes samples as training would, and reports on each. Without a processor, it only decodes the media."""

    def __init__(self, processor: Any, max_length: int | None, skips_long: bool) -> None:
        self._skips_long = skips_long
        self._sizer = None if processor is None else Sizer(processor)
        self._encode = self._sizer and SampleEncoder(processor, self._sizer.template, max_length)

    def findings(self, samples: Sequence[Sample], workers: int) -> Iterator[Finding | str]:
        """A finding for each row in order, or a message for a bad row. The workers start at once."""
        indices: Any = range(len(samples))
        workers, inspect = min(workers, len(samples) // _CHUNK), partial(self._inspect_rows, samples)
        return chain.from_iterable(iter(DataLoader(indices, _CHUNK, num_workers=workers, collate_fn=inspect)))

    def _inspect_rows(self, samples: Sequence[Sample], indices: list[int]) -> list[Finding | str]:
        found: list[Finding | str] = []
        for index in indices:
            try:
                found.append(self(samples[index]))
            except OptimusError as error:
                found.append(str(error))
        return found

    def __call__(self, sample: Sample) -> Finding:
        length, size, cut, decoded = sum(len(message["content"]) for message in sample.messages), None, False, 0
        if self._sizer and self._encode:
            encoded, whole = self._encode(sample), self._sizer(sample)
            length, cut, decoded = whole.tokens, encoded.cut, len(encoded.media)
            if encoded.length and not (cut and self._skips_long):
                size = replace(whole, tokens=encoded.length)
        if decoded < len(sample.images) + len(sample.audios):  # A larger max_length would reach the others.
            with naming(sample.origin):
                for load, sources in ((load_image, sample.images), (load_audio, sample.audios)):
                    for source in sources:
                        load(source)
        unused = [tag for tag, media in (("<image>", sample.images), ("<audio>", sample.audios)) if not media]
        stray = any(tag in each["content"] for each in sample.messages if each["role"] == "user" for tag in unused)
        return Finding(length, len(sample.images), len(sample.audios), size, cut, sample.origin if stray else None)


@dataclass
class Tally:
    """The findings added up. ``lengths``, ``images`` and ``clips`` say how many usable rows have each value."""

    lengths: Counter[int] = field(default_factory=Counter)
    images: Counter[int] = field(default_factory=Counter)
    clips: Counter[int] = field(default_factory=Counter)
    bad: int = 0
    truncated: int = 0
    left_out: int = 0
    strays: int = 0
    first_stray: str | None = None
    _sizes: dict[int, Counter[tuple[Any, ...]]] = field(default_factory=dict)

    def add(self, finding: Finding | str, source: int) -> None:
        if isinstance(finding, str):
            self.bad += 1
            return
        self.lengths[finding.length] += 1
        self.images[finding.images] += 1
        self.clips[finding.clips] += 1
        self.truncated += finding.cut and finding.size is not None
        self.left_out += finding.cut and finding.size is None
        self.strays += finding.stray is not None
        self.first_stray = self.first_stray or finding.stray
        if size := finding.size:
            key = size.tokens, tuple(size.items.items()), tuple(size.item_tokens.items())
            self._sizes.setdefault(source, Counter())[key] += 1

    def sizes(self, weights: Sequence[float | None]) -> list[Size]:
        """The sample sizes of the first sources. Each source counts as much as its weight, or with None as its rows."""
        found = []
        for source, weight in enumerate(weights):
            counts = self._sizes.get(source, Counter()) if weight != 0 else Counter()
            share = 1.0 if weight is None else weight / max(counts.total(), 1)
            found += [Size(n, dict(items), dict(each), count * share) for (n, items, each), count in counts.items()]
        return found
