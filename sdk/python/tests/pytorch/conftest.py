"""Every test runs on CPU tensors, and on CUDA tensors where there is a GPU: choose with `-k`."""

import pytest
import torch
from torch_ranks import RankPool

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@pytest.fixture(scope="session", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="session")
def world(device, tmp_path_factory):
    # Processes that share a GPU take turns on it.
    world = RankPool(4 if device == "cpu" else 2, device, tmp_path_factory)
    yield world
    world.stop()
