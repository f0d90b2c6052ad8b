"""`optimus check data.path=...`: lists bad rows, plots the samples' sizes and saves their mix."""

import inspect
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from optimus_lightning.data import Sample, read_manifest
from optimus_lightning.data.inspection import Inspector, Tally
from optimus_lightning.data.loader import usable_cores
from optimus_lightning.data.module import ChatDataModule
from optimus_lightning.data.processors import load_processor
from optimus_lightning.data.settings import Settings, check_options, checked_weights
from optimus_lightning.data.sources import listed
from optimus_lightning.data.survey import notes
from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.mix import Mix
from optimus_lightning.report.spread import plot_spread, quantile
from optimus_lightning.report.sweep_table import one_line
from optimus_lightning.zoo.smolvlm import PRETRAINED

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
    inspector = Inspector(processor, settings)
    tally = _inspect(inspector, sources, (usable_cores() if usable_cores() > 1 else 0) if workers is None else workers)
    _say(f"Checked {sum(map(len, sources)):,} rows: {tally.lengths.total():,} good, {tally.bad:,} bad.")
    if tally.bad:
        _say("Mend the bad rows, or train with data.bad_rows=skip.")
    if not tally.lengths:
        return False
    for number, path in enumerate((*paths, *val_paths)):
        for line in (*tally.shown.get(number, ()), *notes(str(path), tally.traits[number])):
            _say(line)
    if tally.first_stray:
        _say(f"The first tag without its media is in {tally.first_stray}.")

    unit = "characters" if processor is None else "tokens"
    panels = {unit: tally.lengths, "images": tally.items["image"]}
    panels |= {name: tally.items[kind] for kind, name in _PANELS.items() if max(tally.items[kind])}
    if processor is not None:
        _say(f"Tokens are those of {model}.")
    for name, counts in panels.items():
        _say(f"{name.capitalize()} per sample: {min(counts):,} to {max(counts):,}, median {quantile(counts, 0.5):,}.")
    if tally.truncated or tally.left_out:
        _say(f"Too long for data.max_length={limit}: {tally.truncated:,} truncated, {tally.left_out:,} left out.")
    sizes = tally.sizes(weights or [None] * len(paths))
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
    return not tally.bad and (bool(sizes) or processor is None)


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


def _inspect(inspector: Inspector, sources: Sequence[Sequence[Sample]], workers: int) -> Tally:
    """Inspect every row. Bad rows go to standard output as they are found, and the bar to standard error."""
    tally, console = Tally(), Console(stderr=True, soft_wrap=True)
    for number, source in enumerate(sources):
        findings = inspector.findings(source, workers)  # forks, so before the bar's thread starts
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=console, redirect_stdout=sys.stdout.isatty()) as bar:
            for finding in bar.track(findings, len(source), description=f"Data set {number + 1} of {len(sources)}"):
                tally.add(finding, number)
                if isinstance(finding, str):
                    _say(finding)
    return tally


def _say(text: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(one_line(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)
