"""A user's install: the package and its base dependencies alone, used from another folder."""

import ast
import re
import shutil
import sys
import sysconfig
import venv
from importlib import metadata

import pytest
from commands import ROOT, run
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

pytestmark = pytest.mark.timeout(180)


def requirements(distribution, extras=()):
    declared = map(Requirement, metadata.requires(distribution) or [])
    return [r for r in declared if not r.marker or any(r.marker.evaluate({"extra": e}) for e in ("", *extras))]


def base_dependencies():
    """Every distribution that installing the package without extras brings in."""
    seen, pending = set(), requirements("optimus-lightning")
    while pending:
        requirement = pending.pop()
        key = (canonicalize_name(requirement.name), frozenset(requirement.extras))
        if key not in seen:
            seen.add(key)
            pending += requirements(*key)
    return {name for name, _ in seen}


def files(folder, pattern):
    return {path.relative_to(folder) for path in folder.rglob(pattern)}


@pytest.fixture
def source(tmp_path):
    """A copy of what a build reads, so that uncommitted changes are tested too."""
    copy = tmp_path / "source"
    for name in ("optimus_lightning", "conf"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("optimus_launcher.py", "pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


def wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source, cold=True)  # By way of the sdist.
    (built,) = source.glob("dist/*.whl")
    return built


def git_url(source):
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", *identity, "commit", "--message", "Source", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_install_without_extras_trains_from_another_folder(tmp_path, source, package):
    prefix = tmp_path / "venv"
    venv.create(prefix, symlinks=True)
    (site,) = prefix.glob("lib/python*/site-packages")
    run(
        *(prefix / "bin" / "python", "-m", "pip", "install", package(source)),
        *("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--ignore-installed"),
        cwd=tmp_path,
        env={"PYTHONPATH": sysconfig.get_path("purelib")},  # For pip and the build backend, during the install only.
    )
    assert files(site / "optimus_lightning", "*.py") == files(source / "optimus_lightning", "*.py")
    assert files(site / "optimus_lightning" / "conf", "*.yaml") == files(source / "conf", "*.yaml")
    shutil.rmtree(source)
    if package is git_url:  # pip has built the same wheel from it
        return

    # Links stand in for a download of gigabytes. Whatever is not a base dependency stays out of reach.
    for distribution in map(metadata.distribution, base_dependencies()):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(distribution.locate_file(name))
    assert not (site / "pytest").exists()

    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    helped = run(
        prefix / "bin" / "optimus",
        "train",
        "--help",
        cwd=elsewhere,
        env={"PYTHONPATH": "", "PYTHONPROFILEIMPORTTIME": 1},
    )
    assert "usage: optimus train" in helped and "optimus_lightning" not in helped
    command = (prefix / "bin" / "optimus", "train", "trainer.max_steps=3", "trainer.accelerator=cpu")
    output = run(*command, cwd=elsewhere, env={"PYTHONPATH": ""})  # the install, and not this checkout
    assert re.search(r"Held-out accuracy: \d+\.\d% before, \d+\.\d% after", output)
    assert len(list(elsewhere.glob("outputs/*/*/logs/metrics.csv"))) == 1


def test_everything_the_source_imports_is_a_declared_dependency():
    imported = set()
    for path in (ROOT / "optimus_launcher.py", *(ROOT / "optimus_lightning").rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                imported.add(node.module.partition(".")[0])

    declared = {canonicalize_name(requirement.name) for requirement in requirements("optimus-lightning")}
    provided = {
        module
        for module, distributions in metadata.packages_distributions().items()
        if declared & set(map(canonicalize_name, distributions))
    }
    provided.add("pytorch_lightning")  # An optional import, made only to refuse that package's Trainer.
    assert "torch" in imported
    assert imported - provided - sys.stdlib_module_names == {"optimus_lightning", "optimus_launcher"}


def test_every_direct_dependency_is_pinned():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pinned = {canonicalize_name(line.partition("==")[0]) for line in lines if "==" in line}
    assert {canonicalize_name(r.name) for r in requirements("optimus-lightning", ["dev"])} <= pinned
