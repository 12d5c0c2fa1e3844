import os
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent

# The tests run side by side, and their models are too small to gain from threads. Programs that they start inherit it.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("reference") and not hasattr(getattr(torch, "jit", None), "load"):
        pytest.skip("this torch has no torch.jit to compare with")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def shared():
    """The folder of real data, real models and traps, which lies beside the checkout."""
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("../shared is absent")
    return folder


@pytest.fixture(scope="session")
def fixtures():
    return ROOT / "fixtures"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
