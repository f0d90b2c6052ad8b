import gc
import os

import pytest
import torch
from hypothesis import Phase, settings
from support.ranks import Ranks

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, phases=[Phase.explicit, Phase.generate]
)
settings.load_profile("seeded")

# On a busy machine, threads that spin while they wait for each other make a tiny model ten times slower.
torch.set_num_threads(1)
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # for the commands, which choose their own number


@pytest.fixture(scope="session")
def ranks():
    """``ranks(4).run(function, ...)`` calls the function on four gloo ranks."""
    pools = {}
    yield lambda world, backend="gloo": pools.setdefault((world, backend), Ranks(world, backend))
    for pool in pools.values():
        pool.close()


def pytest_collection_finish():
    gc.freeze()  # Later collections need not walk what was imported.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
