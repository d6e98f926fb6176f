import re

import pytest
import torch

from harness import Ranks


@pytest.fixture
def ranks(tmp_path):
    return Ranks(tmp_path)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        if item.get_closest_marker("sampled"):
            if item.function in seen:
                item.add_marker(pytest.mark.slow)
            seen.add(item.function)
        if (cases := item.get_closest_marker("long_cases")) and re.search(cases.args[0], item.callspec.id):
            item.add_marker(pytest.mark.long)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.device_count():
        pytest.skip("needs a CUDA device")


@pytest.fixture(
    params=["gloo", pytest.param("strict", marks=pytest.mark.strict), pytest.param("nccl", marks=pytest.mark.gpu)]
)
def each_backend(request, ranks):
    """Runs a test over gloo, on the stand-in for NCCL, and on real NCCL."""
    ranks.use(request.param)
    return request.param
