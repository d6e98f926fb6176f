"""These cases run on NCCL if there is a GPU, and otherwise on the stand-in."""

import pytest
import torch


@pytest.fixture(autouse=True)
def backend(ranks):
    ranks.use("nccl" if torch.cuda.device_count() else "strict")
