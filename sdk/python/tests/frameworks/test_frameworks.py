"""Other people's libraries run on oxccl unchanged, and get the results that they get on Gloo."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
BIN = Path(sys.executable).parent
TORCHRUN = [BIN / "torchrun", "--master-addr=127.0.0.1", "--nproc-per-node=2"]
SECONDS = 600


def results(directory):
    return [json.loads((directory / f"rank-{rank}.json").read_text()) for rank in range(2)]


def run(directory, launcher, program, **variables):
    directory.mkdir()
    variables |= {
        "PATH": f"{BIN}:{os.environ['PATH']}",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "DS_ACCELERATOR": "cpu",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [*launcher, HERE / "programs" / program, directory]
    subprocess.run(command, env=os.environ | variables, cwd=directory, check=True, timeout=SECONDS)
    return results(directory)


@pytest.mark.parametrize(
    ("launcher", "program"),
    [
        (TORCHRUN, "with_trainer.py"),
        (TORCHRUN, "with_accelerate.py"),
        ([sys.executable], "with_lightning.py"),
        (TORCHRUN, "with_deepspeed.py"),
        (TORCHRUN, "generating.py"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_program_for_gloo_gets_gloos_results(tmp_path, launcher, program):
    trace = tmp_path / "trace.json"
    theirs = run(tmp_path / "gloo", launcher, program, OXCCL_TRACE_FILE=str(trace))
    assert not trace.exists()
    ours = run(
        tmp_path / "oxccl", launcher, program, OXCCL_TRACE_FILE=str(trace), OXCCL_REPLACE_GLOO="1"
    )
    assert trace.read_text().count("all_reduce") >= 2 * len(ours[0]) >= 16
    for own, their in zip(ours, theirs, strict=True):
        assert own == pytest.approx(their, rel=1e-5)
        assert program == "generating.py" or own[-1] < 0.9 * own[0]


def test_torchft_trains_through_a_killed_replica(tmp_path):
    from torchft.coordination import LighthouseServer

    def start(number, *death_step):
        arguments = [tmp_path, str(number), address, "300", *death_step]
        return subprocess.Popen([sys.executable, HERE / "torchft_replica.py", *arguments])

    lighthouse = LighthouseServer("127.0.0.1:0", min_replicas=2, heartbeat_timeout_ms=1000)
    address = f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}"
    replicas = [start(0), start(1, "20")]
    try:
        assert replicas[1].wait(SECONDS) == -signal.SIGKILL
        replicas[1] = start(1)
        assert [replica.wait(SECONDS) for replica in replicas] == [0, 0]
    finally:
        for replica in replicas:
            replica.kill()
        lighthouse.shutdown()
    first, second = results(tmp_path)
    assert first == second == pytest.approx([1] * 4, abs=0.05)
