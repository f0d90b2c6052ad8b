import atexit
import gc
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from commands import LAUNCH_VARIABLES
from huggingface_hub import constants as hub
from hypothesis import Phase, settings
from support.ranks import Ranks

SLOW = tuple(Path(__file__).with_name("slow.txt").read_text().splitlines())

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, phases=[Phase.explicit, Phase.generate]
)
settings.load_profile("seeded")

# The readers' cache: for this process, which has read the variable already, and for those that it starts.
os.environ["HF_ASSETS_CACHE"] = hub.HF_ASSETS_CACHE = tempfile.mkdtemp()
atexit.register(shutil.rmtree, hub.HF_ASSETS_CACHE, ignore_errors=True)

# On a busy machine, threads that spin while they wait for each other make a tiny model ten times slower.
torch.set_num_threads(1)
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # for the commands, which choose their own number
# With more ranks than cores, one that wakes would otherwise push another out at once, and cool its caches.
if sys.platform == "linux":
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.fixture(scope="session")
def ranks():
    """``ranks(4).run(function, ...)`` calls the function on four gloo ranks."""
    pools = {}
    yield lambda world, backend="gloo": pools.setdefault((world, backend), Ranks(world, backend))
    for pool in pools.values():
        pool.close()


@pytest.fixture
def optimus(tmp_path, monkeypatch, capsys):
    """Run a command line that ends before any rank starts, and return its exit status and output."""
    from optimus_lightning.cli import main  # the `gpu` tests need no Hydra

    def call(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["optimus", *arguments])
        monkeypatch.setattr(sys, "gettrace", lambda: None)  # Hydra takes a coverage tool for a debugger.
        with mock.patch.dict(os.environ), pytest.raises(SystemExit) as ended:
            for name in ("HYDRA_FULL_ERROR", *LAUNCH_VARIABLES):
                os.environ.pop(name, None)
            main()
        code, output = ended.value.code, "".join(capsys.readouterr())
        return (1, output + code) if isinstance(code, str) else (code, output)

    return call


def pytest_itemcollected(item):
    if item.nodeid.removeprefix("tests/").startswith(SLOW):
        item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # Later collections need not walk what was imported.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (torch.cuda.is_available() or os.environ.get("GPU_TESTS_ON_CPU")):
        pytest.skip("needs a CUDA device")
