"""How large a data set's samples are, as far as planning needs to know."""

import random
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate

from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.fields import Stored, require_positive

_MOST_ROWS = 4096


@dataclass(frozen=True)
class Size:
    """One kind of sample.

    Attributes:
        tokens: Those that the LLM sees, image and audio tokens included.
        items: By encoder, the images, tiles or clips that it can take one at a time.
        item_tokens: By encoder, its own tokens for one of those items.
        weight: How often such a sample occurs, in any unit.
    """

    tokens: int
    items: Mapping[str, int] = field(default_factory=dict)
    item_tokens: Mapping[str, float] = field(default_factory=dict)
    weight: float = 1.0

    def __post_init__(self) -> None:
        require_positive(self, "tokens", "weight")
        for name, count in self.items.items():
            if count and not self.item_tokens.get(name):
                raise OptimusError(f"item_tokens.{name} must be above 0, as items.{name} is.")

    def encoder_tokens(self, name: str) -> float:
        return self.items.get(name, 0) * self.item_tokens.get(name, 0.0)


@dataclass(frozen=True)
class Mix(Stored):
    """The sizes of a data set's samples, each with how often it occurs."""

    FORMAT = "optimus-mix"
    samples: tuple[Size, ...]

    def __post_init__(self) -> None:
        if not self.samples:
            raise OptimusError("samples must not be empty.")

    @classmethod
    def of(cls, sizes: Iterable[Size]) -> "Mix":
        """Equal sizes share a row. Where that leaves too many rows, evenly spaced quantiles stand for them."""
        weights: dict[tuple[int, tuple[tuple[str, int, float], ...]], float] = Counter()  # type: ignore[assignment]
        for size in sizes:
            media = tuple(sorted((name, count, size.item_tokens[name]) for name, count in size.items.items() if count))
            weights[size.tokens, media] += size.weight
        rows = [
            Size(tokens, {name: count for name, count, _ in media}, {name: each for name, _, each in media}, weight)
            for (tokens, media), weight in sorted(weights.items())
        ]
        return cls(tuple(rows)) if len(rows) <= _MOST_ROWS else cls(tuple(cls(tuple(rows))._quantiles(_MOST_ROWS)))

    def draw(self, count: int, seed: int) -> list[Size]:
        """Samples in random order, whose sizes are spread as those of the whole mix are."""
        drawn = self._quantiles(count)
        random.Random(seed).shuffle(drawn)
        return drawn

    def _quantiles(self, count: int) -> list[Size]:
        rows = sorted(self.samples, key=lambda size: (sum(map(size.encoder_tokens, size.items)), size.tokens))
        ends = list(accumulate(row.weight for row in rows))
        middles = ((number + 0.5) / count * ends[-1] for number in range(count))
        return [replace(rows[bisect_left(ends, middle)], weight=1.0) for middle in middles]
