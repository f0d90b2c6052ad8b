"""What a user is told before training: what the rows hold, what is not trained on, and one sample as it is trained."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from optimus_lightning.data.encoding import Encoded, SampleEncoder
from optimus_lightning.data.faults import naming
from optimus_lightning.data.media import load_audio, load_image
from optimus_lightning.data.rows import counted
from optimus_lightning.data.sample import Sample
from optimus_lightning.data.video import load_video
from optimus_lightning.errors import OptimusError
from optimus_lightning.report.sweep_table import one_line
from optimus_lightning.runtime.loss import IGNORED_LABEL

_SHOWN = 300  # characters at each end of a long text
_LOADERS: dict[str, Any] = {"image": load_image, "audio": load_audio, "video": load_video}
Trait = tuple[str, Any]  # what is counted, and a row's value of it


def traits(sample: Sample) -> list[Trait]:
    """What is counted of a row: itself, its kinds of media, its tags that lack media, and its unused fields."""
    asked = "".join(message["content"] for message in sample.messages if message["role"] == "user")
    kinds = [("has" if media else "tag", kind) for kind, media in sample.media.items() if media or f"<{kind}>" in asked]
    return [("rows", ""), *kinds, *(("unused", name) for name in sample.unused)]


def inspect(sample: Sample, encode: SampleEncoder | None) -> tuple[list[Trait], list[str]]:
    """Put a row through what training does. This gives its traits, with its sizes, and its preview if it is trained.

    Without ``encode``, only its media are decoded, and its length is in characters.
    """
    found = traits(sample) + [(kind, len(media)) for kind, media in sample.media.items()]
    length, shown, decoded = sum(len(message["content"]) for message in sample.messages), [], 0
    if encode is not None:
        encoded, whole = encode(sample), encode.sizer(sample)
        length, decoded = whole.tokens, len(encoded.media)
        found.append(("fate", "left out" if not encoded.length else "truncated" if encoded.cut else "whole"))
        if encoded.length:
            found.append(("size", (encoded.length, tuple(whole.items.items()), tuple(whole.item_tokens.items()))))
            shown = preview(sample, encoded, encode.sizer.processor)
    items = [(kind, source) for kind, media in sample.media.items() for source in media]
    with naming(sample.origin, ValueError):
        for kind, source in items if decoded < len(items) else ():  # A larger max_length would reach the others.
            _LOADERS[kind](source)
    return [*found, ("length", length)], shown


def values(counts: Counter[Trait], wanted: str) -> Counter[Any]:
    """How many rows have each value of one trait."""
    return Counter({value: rows for (trait, value), rows in counts.items() if trait == wanted})


def notes(name: str, counts: Counter[Trait]) -> list[str]:
    """Lines about a source whose traits these are. One that has lost its media is refused."""
    rows, found = counts["rows", ""], []
    for kind in sorted(values(counts, "tag")):
        tags = f"{name} has an <{kind}> tag without its {kind} in {counts['tag', kind]:,} of {counted(rows, 'row')}"
        if not counts["has", kind] and 2 * counts["tag", kind] > rows:
            raise OptimusError(one_line(f"{tags}, and no row has any {kind}. Name their field with data.columns."))
        found.append(f"{tags}. There it stays text.")
    if unused := sorted(values(counts, "unused")):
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
