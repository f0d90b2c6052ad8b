"""Groups a decoder call's rows into microbatches, so that little is padding and the matrices stay large."""

from functools import lru_cache
from itertools import pairwise
from math import ceil

_MOST_GROUPS = 64  # from which the merging starts


@lru_cache(maxsize=256)
def group_rows(lengths: tuple[int, ...], overhead: float, most_tokens: float, most: int) -> list[tuple[int, int]]:
    """Ranges of rows whose ``lengths`` descend. A group is padded to its first row.

    Neighbours are merged, the cheapest first, while the padding that this adds is less than a microbatch's
    ``overhead`` in tokens and the result has ``most_tokens`` at most, or while there are more groups than ``most``.
    """
    if lengths[0] == lengths[-1]:
        rows = max(ceil(len(lengths) / most), int(min(len(lengths), most_tokens / max(1, lengths[0]))))
        return list(pairwise([*range(0, len(lengths), rows), len(lengths)]))
    ends = [*range(0, len(lengths), ceil(len(lengths) / _MOST_GROUPS)), len(lengths)]
    while len(ends) > 2:
        merges = []
        for index, (start, middle, stop) in enumerate(zip(ends, ends[1:], ends[2:], strict=False), 1):
            padding, tokens = (lengths[start] - lengths[middle]) * (stop - middle), lengths[start] * (stop - start)
            merges.append((tokens > most_tokens or padding >= overhead, padding, tokens, index))
        loses, *_, index = min(merges)
        if loses and len(ends) - 1 <= most:
            break
        del ends[index]
    return list(pairwise(ends))
