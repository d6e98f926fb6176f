import os
import threading

import pytest

from harness import Ranks


@pytest.fixture
def ranks(tmp_path):
    return Ranks(tmp_path)


@pytest.fixture(autouse=True)
def nothing_leaks():
    """Ranks live in their own processes, so the test process must stay as it was."""
    launcher_variables = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "GLOO_SOCKET_IFNAME")
    before = [os.environ.get(name) for name in launcher_variables]
    yield
    assert [os.environ.get(name) for name in launcher_variables] == before
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("hf_ddp_ext")]


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        import torch

        if torch.cuda.device_count() < (needed := marker.kwargs.get("cards", 1)):
            pytest.skip(f"needs {needed} CUDA device(s)")


@pytest.fixture(params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu(cards=2))])
def each_backend(request, ranks):
    """Runs a test on the CPU, and again with a GPU for each rank."""
    if request.param == "nccl":
        ranks.env["TEST_ON_GPU"] = "1"
