"""Write docs/reference.md from the docstrings of the public names, the commands' help and the config files.

    python docs/make_reference.py

tests/test_docs.py fails while that file is stale.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import yaml

import optimus_launcher
from optimus_lightning import cli

TARGET = Path(__file__).with_name("reference.md")
CONF = Path(__file__).parents[1] / "conf"
PACKAGE = "optimus_lightning"
MODULES = [PACKAGE, *(f"{PACKAGE}.{room}" for room in ("data", "zoo", "cli", "bench", "report"))]
GROUPS = ["model", "data", "strategy", "trainer", "callbacks", "logger", "cluster"]
CONFIG_FILES = ["plan/keys.yaml", "cluster/h100.yaml", "trainer/default.yaml", "strategy/optimus.yaml"]
INTRODUCTION = """\
# Reference

`python docs/make_reference.py` writes this page from the docstrings, the commands' help and `conf/`. Edit those.

It covers the [Python API](#optimus_lightning), the [commands](#commands) and the [config files](#config-files)."""


def markdown(text: str) -> str:
    """Turn a docstring's literals and cross-references into code spans."""
    return re.sub(r":\w+:`~?", "`", text.replace("``", "`"))


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def signature(name: str, member: Any) -> str:
    """The call, without annotations: Python's versions print those differently."""
    parameters = []
    for parameter in inspect.signature(member).parameters.values():
        if parameter.name != "self":
            parameters.append(parameter.replace(annotation=parameter.empty, default=default(member, parameter)))
    line = f"{name}{inspect.Signature(parameters)}"
    if len(line) <= 100:
        return line
    listed = [str(parameter) for parameter in parameters]
    keywords = [index for index, parameter in enumerate(parameters) if parameter.kind is parameter.KEYWORD_ONLY]
    if keywords:
        listed.insert(keywords[0], "*")
    return "\n".join([f"{name}(", *(f"    {each}," for each in listed), ")"])


def default(member: Any, parameter: inspect.Parameter) -> Any:
    """A parameter's default, which for a dataclass may come from a factory."""
    fields = {field.name: field for field in dataclasses.fields(member)} if dataclasses.is_dataclass(member) else {}
    factory = getattr(fields.get(parameter.name), "default_factory", dataclasses.MISSING)
    return parameter.default if factory is dataclasses.MISSING else factory()


def docstring(member: Any) -> Iterator[str]:
    """A docstring's paragraphs, with a table for each section such as ``Args:``."""
    text = inspect.cleandoc(member.__doc__ or "")
    if text.startswith(f"{member.__name__}("):  # what a dataclass without a docstring gets
        return
    for paragraph in filter(None, markdown(text).split("\n\n")):
        title, _, body = paragraph.partition("\n")
        if title not in ("Args:", "Attributes:"):
            yield paragraph
            continue
        entries = [" ".join(entry.split()).partition(": ") for entry in re.split(r"\n(?= {4}\S)", body)]
        rows = [[", ".join(f"`{name}`" for name in names.split(", ")), meaning] for names, _, meaning in entries]
        yield table(["Argument" if title == "Args:" else "Attribute", "Meaning"], rows)


def methods(cls: type) -> Iterator[str]:
    """The documented methods that a class adds. Lightning's own hooks are left to Lightning's manual."""
    foreign = [base for base in cls.__mro__ if not base.__module__.startswith(PACKAGE)]
    for name, member in inspect.getmembers(cls, inspect.isfunction):
        if member.__doc__ and not name.startswith("_") and not any(hasattr(base, name) for base in foreign):
            yield f"- **`{signature(name, member)}`**: {' '.join(' '.join(docstring(member)).split())}"


def describe(name: str, member: Any) -> Iterator[str]:
    yield f"### `{name}`"
    if not (inspect.isclass(member) and issubclass(member, BaseException)):
        yield f"```text\n{signature(name, member)}\n```"
    yield from docstring(member)
    if inspect.isclass(member) and (listed := list(methods(member))):
        yield "\n".join(listed)


def command_help(command: str) -> str:
    """What ``optimus COMMAND --help`` prints."""
    printed = io.StringIO()
    with (
        mock.patch("sys.argv", ["optimus", command, "--help"]),
        mock.patch.dict("os.environ", COLUMNS="120"),
        contextlib.redirect_stdout(printed),
        contextlib.suppress(SystemExit),
    ):
        cli.main()
    return printed.getvalue().strip()


def options(group: str) -> Iterator[str]:
    """A config group's options, each with the class that it builds."""
    for path in sorted((CONF / group).glob("*.yaml")):
        target = (yaml.safe_load(path.read_text(encoding="utf-8")) or {}).get("_target_")
        yield f"`{path.stem}`" + (f" (`{target.rpartition('.')[2]}`)" if target else "")


def blocks() -> Iterator[str]:
    yield INTRODUCTION
    for module in map(importlib.import_module, MODULES):
        yield f"## `{module.__name__}`"
        for name in sorted(module.__all__, key=str.lower):
            if callable(member := getattr(module, name)):
                yield from describe(name, member)
    yield "## Commands"
    for command in optimus_launcher.COMMANDS:
        yield f"### `optimus {command}`"
        yield f"```text\n{command_help(command)}\n```"
    yield "## Config files"
    yield "Choose an option with `group=option`. The keys of its group are the arguments of the class in brackets."
    yield table(["Group", "Options"], [[f"`{group}`", ", ".join(options(group))] for group in [*GROUPS, "experiment"]])
    for name in CONFIG_FILES:
        yield f"[`conf/{name}`](../conf/{name}):"
        yield f"```yaml\n{(CONF / name).read_text(encoding='utf-8').strip()}\n```"


def reference() -> str:
    return "\n\n".join(blocks()) + "\n"


if __name__ == "__main__":
    TARGET.write_text(reference(), encoding="utf-8")
