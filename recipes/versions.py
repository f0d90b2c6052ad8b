"""Run the main job and the family tests on the lowest and on the highest versions that ``pyproject.toml`` allows.

    make versions
    python recipes/versions.py lowest

Each gets an environment of its own under ``.venv``, of several GB. It needs Python 3.11 or later.
"""

import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import tomllib

ROOT = Path(__file__).parents[1]
TESTS = ("tests/test_internals.py", "tests/model/test_families.py", "tests/runtime/test_shortcuts.py")
TESTS += ("tests/runtime/test_plans.py::test_a_family_with_its_encoder_cut",)
JOB = ("train", "strategy.llm.pp=2", "trainer.max_steps=20", "trainer.enable_progress_bar=false")


def check(end: str) -> bool:
    folder, wanted = (
        ROOT / ".venv" / end,
        tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"],
    )
    pins = [re.sub(r">=([^,]+).*", r"==\1", one) for one in wanted] if end == "lowest" else ["--upgrade", *wanted]
    venv.create(folder, with_pip=True)
    python, tools = folder / "bin" / "python", ("pytest", "pytest-timeout", "hypothesis")
    with tempfile.TemporaryDirectory() as output:
        commands = (
            [python, "-m", "pip", "install", "--quiet", "--editable", ROOT, *pins, *tools],
            [folder / "bin" / "optimus", *JOB, f"hydra.run.dir={output}"],
            [python, "-m", "pytest", "--quiet", *TESTS],
        )
        passed = all(subprocess.run(command, cwd=ROOT).returncode == 0 for command in commands)
    installed = subprocess.run([python, "-m", "pip", "freeze"], capture_output=True, text=True).stdout.split()
    named = (one for one in installed if one.startswith(("torch==", "lightning==", "transformers==", "peft==")))
    print(f"The {end} versions {'pass' if passed else 'FAIL'}: {', '.join(named)}")
    return passed


if __name__ == "__main__":
    outcomes = [check(end) for end in sys.argv[1:] or ("lowest", "highest")]
    sys.exit(not all(outcomes))
