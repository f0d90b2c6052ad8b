"""`optimus check data.path=...`: lists bad rows, plots the samples' sizes and saves their mix."""

import inspect
import shlex
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, cast

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from torch.utils.data import DataLoader

from optimus_lightning.data import Sample, read_manifest, survey
from optimus_lightning.data.encoding import SampleEncoder
from optimus_lightning.data.loader import usable_cores
from optimus_lightning.data.manifest import listed
from optimus_lightning.data.module import ChatDataModule
from optimus_lightning.data.processors import load_processor
from optimus_lightning.data.settings import Settings, check_options, checked_weights
from optimus_lightning.data.sizes import Sizer
from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.mix import Mix, Size
from optimus_lightning.report.spread import plot_spread, quantile
from optimus_lightning.report.sweep_table import one_line
from optimus_lightning.zoo.smolvlm import PRETRAINED

_CHUNK = 16  # rows that a worker takes at a time
_PANELS = {"audio": "clips", "video": "videos"}  # that are drawn only for data that has such media


def check_data(given: Mapping[str, Any], folder: Path) -> bool:
    """Whether no row is bad, and some can be trained on. ``given`` are the arguments of ``ChatDataModule``."""
    options = _with_defaults(given)
    settings = Settings(**{field.name: options[field.name] for field in fields(Settings)})
    paths, val_paths = listed(options["path"]), [] if options["val_path"] is None else listed(options["val_path"])
    weights = None if options["weights"] is None else checked_weights(options["weights"], len(paths))
    reading = {key: options[key] for key in ("media_root", "allow_urls", "encoding", "columns")}
    sources = [read_manifest(path, bad_rows="defer", **reading) for path in (*paths, *val_paths)]
    model = options["processor"] or PRETRAINED
    try:
        processor = load_processor(model, options["image_size"])
    except OptimusError as error:
        if model != PRETRAINED or not isinstance(error.__cause__, OSError):  # The default may be out of reach.
            raise
        processor = None
        _say(f"{error} So only the rows and their media are checked, and no mix is saved.")

    limit, workers = options["max_length"], options["workers"]
    workers = (usable_cores() if usable_cores() > 1 else 0) if workers is None else workers
    encode = None if processor is None else SampleEncoder(Sizer(processor, settings))
    titles = [f"Data set {number} of {len(sources)}" for number in range(1, len(sources) + 1)]
    found = [_inspect(source, title, encode, workers) for source, title in zip(sources, titles, strict=True)]
    total = sum((counts for counts, _ in found), Counter[survey.Trait]())
    good, bad = total["rows", ""], sum(map(len, sources)) - total["rows", ""]
    _say(f"Checked {good + bad:,} rows: {good:,} good, {bad:,} bad.")
    if bad:
        _say("Mend the bad rows, or train with data.bad_rows=skip.")
    if not good:
        return False
    for path, (counts, examples) in zip((*paths, *val_paths), found, strict=True):
        for line in (*examples, *survey.notes(str(path), counts)):
            _say(line)

    unit = "characters" if processor is None else "tokens"
    panels = {unit: survey.values(total, "length"), "images": survey.values(total, "image")}
    panels |= {name: survey.values(total, kind) for kind, name in _PANELS.items() if total["has", kind]}
    if processor is not None:
        _say(f"Tokens are those of {model}.")
    for name, spread in panels.items():
        _say(f"{name.capitalize()} per sample: {min(spread):,} to {max(spread):,}, median {quantile(spread, 0.5):,}.")
    if (truncated := total["fate", "truncated"]) + (left_out := total["fate", "left out"]):
        _say(f"Too long for data.max_length={limit}: {truncated:,} truncated, {left_out:,} left out.")
    shares: Sequence[float | None] = [None] * len(paths) if weights is None else weights  # Validation data has none.
    sizes = [size for (counts, _), share in zip(found, shares, strict=False) for size in _sizes(counts, share)]
    try:
        plot_spread(folder / "sizes.png", panels, None if processor is None else limit)
        _say(f"Plot: {folder / 'sizes.png'}")
        if sizes:
            Mix.of(sizes).save(folder / "mix.json")
            _say(f"Mix: {folder / 'mix.json'}")
            command = ["optimus", "plan", f"model.name={model}", f"mix={folder / 'mix.json'}"]
            _say(f"To plan for it: {shlex.join(command)}")
        elif processor is not None:
            _say("No sample is left to train on. Raise data.max_length, or lower data.image_size.")
    except OSError as error:
        raise OptimusError(f"Cannot write to {folder}: {error}. Choose another hydra.run.dir.") from error
    return not bad and (bool(sizes) or processor is None)


def _with_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    try:
        bound = inspect.signature(ChatDataModule).bind(**given)
    except TypeError as error:
        raise OptimusError(f"The data's keys are wrong: {error}.") from None
    bound.apply_defaults()
    options = bound.arguments
    if options["path"] is None:
        raise OptimusError("Name the data with data.path=FILE.")
    check_options(options["workers"], options["val_size"], options["val_path"] is not None)
    return options


def _inspect(
    source: Sequence[Sample], title: str, encode: SampleEncoder | None, workers: int
) -> tuple[Counter[survey.Trait], list[str]]:
    """The traits of a source's good rows, and its examples. Bad rows go to standard output, and the bar to errors."""
    counts, shown, stray, indices = Counter[survey.Trait](), list[str](), list[str](), cast(Any, range(len(source)))
    workers, check = min(workers, len(source) // _CHUNK), partial(_check_rows, source, encode)
    chunks = iter(DataLoader(indices, _CHUNK, num_workers=workers, collate_fn=check))  # forks before the bar's thread
    columns, console = (*Progress.get_default_columns(), MofNCompleteColumn()), Console(stderr=True, soft_wrap=True)
    with Progress(*columns, console=console, redirect_stdout=sys.stdout.isatty()) as bar:
        for index, finding in enumerate(bar.track(chain.from_iterable(chunks), len(source), description=title)):
            if isinstance(finding, str):
                _say(finding)
                continue
            counts.update(finding[0])
            shown = shown or finding[1]
            if not stray and "tag" in dict(finding[0]):
                stray = [f"The first tag without its media is in {source[index].origin}."]
    return counts, shown + stray


def _check_rows(source: Sequence[Sample], encode: SampleEncoder | None, indices: list[int]) -> list[Any]:
    found: list[Any] = []
    for index in indices:
        try:
            found.append(survey.inspect(source[index], encode))
        except OptimusError as error:
            found.append(str(error))
    return found


def _sizes(counts: Counter[survey.Trait], weight: float | None) -> list[Size]:
    """The sizes of a source's samples. Together they count as much as its weight, or with None as its rows."""
    sizes = survey.values(counts, "size") if weight != 0 else Counter()
    share = 1.0 if weight is None else weight / max(sizes.total(), 1)
    return [Size(tokens, dict(items), dict(each), rows * share) for (tokens, items, each), rows in sizes.items()]


def _say(text: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(one_line(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)
