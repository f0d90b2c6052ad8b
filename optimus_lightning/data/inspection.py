"""Puts every row through what training would do with it, and counts the outcomes."""

from collections import Counter, defaultdict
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
from optimus_lightning.data.settings import Settings
from optimus_lightning.data.sizes import Sizer
from optimus_lightning.data.survey import preview, traits
from optimus_lightning.data.video import load_video
from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.mix import Size

_CHUNK = 16  # rows that a worker takes at a time
_LOADERS: dict[str, Any] = {"image": load_image, "audio": load_audio, "video": load_video}


class Finding(NamedTuple):
    """A usable row.

    Attributes:
        length: Its tokens before any cut, or without a processor its characters.
        size: What training gets of it. None if that is nothing, or unknown for want of a processor.
        cut: Whether it is too long.
        items: How many it has of each kind of media.
        shown: The lines that show how it is trained, if it is.
    """

    origin: str
    length: int
    size: Size | None
    cut: bool
    items: dict[str, int]
    traits: list[tuple[str, str]]
    shown: list[str]


class Inspector:
    """Encodes samples as training would, and reports on each. Without a processor, it only decodes the media."""

    def __init__(self, processor: Any, settings: Settings) -> None:
        self._sizer = None if processor is None else Sizer(processor, settings)
        self._encode = self._sizer and SampleEncoder(self._sizer)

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
        shown, items = [], {kind: len(media) for kind, media in sample.media.items()}
        if self._sizer and self._encode:
            encoded, whole = self._encode(sample), self._sizer(sample)
            length, cut, decoded = whole.tokens, encoded.cut, len(encoded.media)
            if encoded.length and not (cut and self._sizer.settings.too_long == "skip"):
                size, shown = replace(whole, tokens=encoded.length), preview(sample, encoded, self._sizer.processor)
        with naming(sample.origin):
            for kind in items if decoded < sum(items.values()) else ():  # A larger max_length would reach the others.
                for source in sample.media[kind]:
                    _LOADERS[kind](source)
        return Finding(sample.origin, length, size, cut, items, traits(sample), shown)


@dataclass
class Tally:
    """The findings added up.

    ``lengths``, and ``items`` for each kind, say how many usable rows have each value. ``traits`` and ``shown``, the
    first sample that is trained, are by source.
    """

    lengths: Counter[int] = field(default_factory=Counter)
    items: dict[str, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    traits: dict[int, Counter[tuple[str, str]]] = field(default_factory=lambda: defaultdict(Counter))
    shown: dict[int, list[str]] = field(default_factory=dict)
    bad: int = 0
    truncated: int = 0
    left_out: int = 0
    first_stray: str | None = None
    _sizes: dict[int, Counter[tuple[Any, ...]]] = field(default_factory=dict)

    def add(self, finding: Finding | str, source: int) -> None:
        if isinstance(finding, str):
            self.bad += 1
            return
        self.lengths[finding.length] += 1
        self.traits[source].update(finding.traits)
        if self.first_stray is None and any(trait == "tag" for trait, _ in finding.traits):
            self.first_stray = finding.origin
        for kind, count in finding.items.items():
            self.items[kind][count] += 1
        self.truncated += finding.cut and finding.size is not None
        self.left_out += finding.cut and finding.size is None
        if size := finding.size:
            self.shown.setdefault(source, finding.shown)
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
