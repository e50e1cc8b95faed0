"""Whole programs, none of which imports oxccl: the example under torchrun, and the GPUs' check."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from torch_ranks import PATIENCE

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[1] / "examples" / "train.py"


def torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "OXCCL_TIMEOUT": str(PATIENCE), "OMP_NUM_THREADS": "1"}
    command = [*launcher, *rendezvous, *arguments]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stdout + run.stderr
    return run


def losses(run):
    return [(int(step), float(loss)) for step, loss in re.findall(r"(\d+): loss (\S+)", run.stdout)]


@pytest.fixture(scope="session")
def undisturbed(device):
    return torchrun(EXAMPLE, "--device", device)


def test_the_example_learns(undisturbed):
    steps, values = zip(*losses(undisturbed), strict=True)
    assert steps == (10, 20, 30, 40, 50)
    assert values[-1] < 0.2, values


def test_an_elastic_restart_resumes_from_the_checkpoint(undisturbed, device, tmp_path):
    options = ["--device", device, "--checkpoint", tmp_path / "state.pt"]
    run = torchrun("--max-restarts=1", HERE / "interrupted.py", EXAMPLE, *options)
    assert run.stdout.count("rank 1 is killed") == 1
    assert losses(run) == losses(undisturbed)
    assert run.stdout.count("last sum 2.0") == 2, run.stdout + run.stderr


def test_the_short_check_for_gpus_passes(device):
    command = [sys.executable, HERE / "on_gpus.py", device]
    run = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.count(": ok ddp") == 2
