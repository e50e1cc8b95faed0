"""PyTorch's own `distributed_test` passes on the CPU wherever it passes on Gloo.

A sample of it runs, or all of it if OXCCL_TEST_FULL is set.
"""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

SUITE = Path(__file__).with_name("packaged_suite.py")
IS_FULL = bool(os.getenv("OXCCL_TEST_FULL"))

EXCEPTIONS = {
    # DDP would cast a backend that is called "gloo" to Gloo's C++ class.
    ("gloo", "test_ddp_logging_data_cpu"): "'oxccl' != 'gloo'",
}
"""The tests that fail under a name of the backend, each with the text that it fails with."""

# The suite keeps its tests of subgroups for 8 ranks.
RUNS = [("gloo", 3), ("oxccl", 3), ("gloo", 8), ("oxccl", 8)] if IS_FULL else [("gloo", 3)]


def outcomes(directory, backend, size, replaces_gloo, names=()):
    variables = {
        "BACKEND": backend,
        "WORLD_SIZE": str(size),
        "OXCCL_REPLACE_GLOO": str(int(replaces_gloo)),
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, SUITE, directory / "outcomes", "1" if IS_FULL else "4", *names]
    subprocess.run(command, env=os.environ | variables, check=True)
    return json.loads((directory / "outcomes").read_text())


@pytest.mark.parametrize(("backend", "size"), RUNS)
def test_it_passes_wherever_gloo_does(tmp_path, backend, size):
    ours = outcomes(tmp_path, backend, size, replaces_gloo=backend == "gloo")
    failures = {name: text for name, text in ours.items() if text not in ("passed", "skipped")}
    counts = Counter("failed" if name in failures else text for name, text in ours.items())
    print(f'"{backend}" on {size} ranks: {dict(counts)}')
    assert counts["passed"] >= (60 if IS_FULL else 15)

    for (exception_backend, name), text in EXCEPTIONS.items():
        if exception_backend == backend and name in ours:
            assert text in failures.pop(name, "passed")
    if failures:
        gloos = outcomes(tmp_path, "gloo", size, replaces_gloo=False, names=failures)
        assert not {name: text for name, text in failures.items() if gloos[name] == "passed"}
