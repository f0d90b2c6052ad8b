"""What a user is told before training: what the rows hold, what is not trained on, and one sample as it is trained."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from optimus_lightning.data.encoding import Encoded
from optimus_lightning.data.rows import counted
from optimus_lightning.data.sample import Sample
from optimus_lightning.errors import OptimusError
from optimus_lightning.report.sweep_table import one_line
from optimus_lightning.runtime.loss import IGNORED_LABEL

_SHOWN = 300  # characters at each end of a long text


def traits(sample: Sample) -> list[tuple[str, str]]:
    """What is counted of a row: itself, its kinds of media, its tags that lack media, and its unused fields."""
    asked = "".join(message["content"] for message in sample.messages if message["role"] == "user")
    kinds = [("has" if media else "tag", kind) for kind, media in sample.media.items() if media or f"<{kind}>" in asked]
    return [("rows", ""), *kinds, *(("unused", name) for name in sample.unused)]


def notes(name: str, counts: Counter[tuple[str, str]]) -> list[str]:
    """Lines about a source whose traits these are. One that has lost its media is refused."""
    rows, found = counts["rows", ""], []
    for kind in (kind for trait, kind in sorted(counts) if trait == "tag"):
        tags = f"{name} has an <{kind}> tag without its {kind} in {counts['tag', kind]:,} of {counted(rows, 'row')}"
        if not counts["has", kind] and 2 * counts["tag", kind] > rows:
            raise OptimusError(one_line(f"{tags}, and no row has any {kind}. Name their field with data.columns."))
        found.append(f"{tags}. There it stays text.")
    if unused := sorted(field for trait, field in counts if trait == "unused"):
        found.append(f"Fields of {name} that are not trained on: {', '.join(unused):.1000}.")
    return list(map(one_line, found))


def preview(sample: Sample, encoded: Encoded, processor: Any) -> list[str]:
    trained = (encoded.tokens["labels"] != IGNORED_LABEL).tolist()
    runs = groupby(zip(encoded.tokens["input_ids"].tolist(), trained, strict=True), key=lambda pair: pair[1])
    text = "".join(("«{}»" if mark else "{}").format(decoded([id_ for id_, _ in run], processor)) for mark, run in runs)
    media = ", ".join(counted(len(items), kind) for kind, items in sample.media.items() if items) or "no media"
    heading = (
        f"{sample.origin} has {media} and {len(trained):,} tokens, of which the {sum(trained):,} in «» are trained:"
    )
    return [heading, f"  {text}"]


def decoded(ids: Sequence[int], processor: Any) -> str:
    """The tokens as one short line, in which a run of one special token is counted."""
    text = re.sub(r"(<[^<>]+>)\1+", lambda run: f"{run[1]}*{len(run[0]) // len(run[1])}", processor.decode(ids))
    text = text if len(text) < 3 * _SHOWN else f"{text[:_SHOWN]} ... {text[-_SHOWN:]}"
    return one_line(text.replace("\n", "\\n"))
