"""Runs the `distributed_test` that PyTorch packages, and writes each test's outcome as JSON.

Usage: packaged_suite.py OUTPUT STEP [TEST...], which runs every STEP-th test, or those named. As
for PyTorch's own runner, BACKEND and WORLD_SIZE are in the environment.
"""

import json
import multiprocessing
import os
import sys
import unittest
from pathlib import Path

from oxccl.torch import collective_count
from torch.testing._internal import common_distributed, common_utils

if os.environ["BACKEND"] == "oxccl":
    for feature in ("ddp", "subgroup", "plugin"):
        common_distributed.DistTestCases.backend_feature[feature].add("oxccl")
common_utils.SEED = 1234

# The module reads the features as it is imported.
from torch.testing._internal.distributed import distributed_test  # noqa: E402

EXPECTS_OXCCL = os.environ["BACKEND"] == "oxccl" or os.getenv("OXCCL_REPLACE_GLOO") == "1"


class Packaged(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        # The suite would spawn its ranks, and each would take seconds to import PyTorch.
        self._start_processes(multiprocessing.get_context("fork").Process)

    def run_test(self, name, pipe):
        assert (collective_count() is not None) == EXPECTS_OXCCL
        super().run_test(name, pipe)


def outcome_of(name):
    result = unittest.TestResult()
    unittest.TestSuite([Packaged(name)]).run(result)
    for _, text in result.failures + result.errors:
        return text
    return "skipped" if result.skipped else "passed"


if __name__ == "__main__":
    output, step, *names = sys.argv[1:]
    names = names or unittest.TestLoader().getTestCaseNames(Packaged)[:: int(step)]
    Path(output).write_text(json.dumps({name: outcome_of(name) for name in names}))
