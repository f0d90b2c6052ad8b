"""The manual's examples, links and reference agree with the code."""

import ast
import importlib
import inspect
import os
import re
import runpy
import shlex
from itertools import dropwhile
from pathlib import Path

import pytest
import torch
from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser

from optimus_lightning.cli import CONF_DIR
from optimus_lightning.cli.arguments import rewritten

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return [inspect.cleandoc("\n" + code) for kind, code in FENCE.findall(page.read_text("utf-8")) if kind == language]


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(ROOT / "docs" / "make_reference.py"))


@pytest.fixture(scope="module")
def public(generator):
    modules = map(importlib.import_module, generator["MODULES"])
    return {name: getattr(module, name) for module in modules for name in module.__all__}


def test_the_reference_is_current(generator):
    written = generator["TARGET"].read_text("utf-8")
    assert written == generator["reference"](), "Run `python docs/make_reference.py`."


@each_page
def test_python_examples_import_and_pass_what_exists(page, public):
    for code in blocks(page, "python"):
        compile(code, page.name, "exec")
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                exec(ast.unparse(node), {})
            elif isinstance(node, ast.Call) and (called := public.get(getattr(node.func, "id", None))):
                inspect.signature(called).bind(*node.args, **{each.arg: None for each in node.keywords if each.arg})


def run_quickstart(folder):
    before, names = os.getcwd(), {}
    os.chdir(folder)
    try:
        for code in blocks(ROOT / "docs" / "quickstart.md", "python"):
            exec(code, names)
    finally:
        os.chdir(before)
    torch.testing.assert_close(names["best"].state_dict(), names["module"].state_dict(), rtol=0, atol=0)
    return names["trainer"].global_step


def test_the_quickstart_runs(ranks, tmp_path):
    assert ranks(2).run(run_quickstart, folder=tmp_path) == [5, 5]
    assert (tmp_path / "out" / "model.safetensors").exists()


def command_lines(page):
    """The words after ``optimus``, for each command in a shell block or a code span."""
    lines = [line for code in blocks(page, "sh") for line in code.replace("\\\n", " ").splitlines()]
    for line in [*lines, *re.findall(r"`(optimus \w+ [^`]+)`", prose(page))]:
        words = list(dropwhile(re.compile(r"[A-Z_]+=").match, shlex.split(line, comments=True)))
        if words[:1] == ["optimus"]:
            yield words[1:]


def first_job(arguments):
    """The overrides of a sweep's first job."""
    for override in OverridesParser.create().parse_overrides([each for each in arguments if each != "-m"]):
        sweeps = override.is_sweep_override()
        yield (
            f"{override.get_key_element()}={next(override.sweep_string_iterator())}" if sweeps else override.input_line
        )


@each_page
def test_command_lines_compose(page):
    with initialize_config_dir(CONF_DIR, version_base="1.3"):
        for command, *arguments in command_lines(page):
            if any(each.startswith("--") for each in arguments):  # Hydra's own flags
                continue
            arguments = [each for each in arguments if not each.startswith(("resume=", "plan="))]  # these read files
            compose(command, list(first_job(rewritten(arguments))))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_page
def test_the_scripts_that_a_page_names_exist(page):
    for path in re.findall(r"\b(?:recipes|docs)/\w+\.(?:py|sh|sbatch)\b", page.read_text("utf-8")):
        assert (ROOT / path).exists(), path


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\]\(docs/([\w-]+\.md)\)", prose(ROOT / "README.md"))) == {page.name for page in PAGES[2:]}
