"""OXCCL_REPLACE_GLOO, and Gloo's extras."""

import os
import subprocess
import sys
import time
from datetime import timedelta

import oxccl
import pytest
import torch
import torch.distributed as dist
from torch_ranks import PATIENCE, on_ranks

PROGRAM = """
import sys, torch, torch.distributed as dist
from oxccl.torch import collective_count
from torch.testing._internal.distributed.fake_pg import FakeStore

rank, backend = int(sys.argv[1]), sys.argv[2] or None
dist.init_process_group(backend, store=dist.FileStore(sys.argv[3], -1), rank=rank, world_size=2)
groups = [dist.new_group(ranks, backend="gloo") for ranks in ([0, 1], [0, 1], [1])]
for group in groups[: 2 + rank] + [None] * (backend != "fake"):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
    model(torch.tensor([rank + 1.0])).backward()
    if dist.get_backend(group) == "gloo":
        dist.monitored_barrier(group)
    served = collective_count(group)
    print(dist.get_backend(group), model.module.weight.grad.item(), served and "oxccl")
dist.destroy_process_group()
"""


def run_program(tmp_path, backend, setting):
    """Each rank's output and errors."""
    environment = os.environ | {"OXCCL_REPLACE_GLOO": setting, "PYTHONWARNINGS": "ignore"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", PROGRAM, str(rank), backend, tmp_path / "store"],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    return [rank.communicate(timeout=2 * PATIENCE) for rank in ranks]


@pytest.mark.parametrize("backend", ["gloo", "", "fake"])
def test_it_serves_every_gloo_group_and_says_so_once(tmp_path, backend):
    if backend == "" and torch.cuda.is_available():
        pytest.skip("the default backend is NCCL")
    (output, errors), (other_output, other_errors) = run_program(tmp_path, backend, "1")
    groups = ["gloo 1.5 oxccl"] * 2
    world = {"gloo": ["gloo 1.5 oxccl"], "": ["undefined 1.5 oxccl"], "fake": []}[backend]
    assert output.splitlines() == groups + world, errors
    assert other_output.splitlines() == [*groups, "gloo 2.0 oxccl", *world], other_errors
    assert (errors.count("oxccl"), other_errors.count("oxccl")) == (2, 0)
    assert errors.count("oxccl: OXCCL_REPLACE_GLOO is set") == 1


def test_without_the_setting_gloo_serves(tmp_path):
    for output, errors in run_program(tmp_path, "gloo", "0"):
        assert "gloo 1.5 None" in output
        assert "oxccl" not in output + errors


def test_a_bad_value_is_named(tmp_path):
    for _, errors in run_program(tmp_path, "gloo", "please"):
        assert 'OXCCL_REPLACE_GLOO="please" in the environment is invalid' in errors


@on_ranks
def test_a_monitored_barrier_names_the_late_rank_to_all_and_spares_the_group(me):
    group = dist.new_group()
    group.monitored_barrier(timedelta(seconds=PATIENCE))
    if me.rank == 1:
        me.file_barrier("missed")
    # Every rank but the late one has reported before rank 0 starts its clock.
    time.sleep(0.5 * (me.rank == 0))
    text = "Ranks 1 failed to pass" if me.rank == 0 else "rank 1 did not arrive in time"
    with pytest.raises(oxccl.DeadlineError, match=text) as raised:
        group.monitored_barrier(timedelta(seconds=2), wait_all_ranks=True)
    assert raised.value.rank == 1
    if me.rank != 1:
        me.file_barrier("missed")
    group.monitored_barrier(timedelta(seconds=PATIENCE))
    dist.barrier(group)
    dist.destroy_process_group(group)


@on_ranks
def test_monitored_barriers_continue_after_rank_0_was_late(me):
    group, short = dist.new_group(), timedelta(seconds=0.1)
    if me.rank:
        group.set_timeout(short)
        with pytest.raises(oxccl.DeadlineError, match="rank 0 did not arrive in time"):
            group.monitored_barrier(short)
        group.set_timeout(timedelta(seconds=PATIENCE))
    dist.barrier()
    for _ in range(1 if me.rank else 2):
        group.monitored_barrier(timedelta(seconds=PATIENCE))
    dist.barrier()
    dist.destroy_process_group(group)


@on_ranks
def test_the_profiler_shows_each_call(me):
    partner = me.rank ^ 1
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(me.own(2))
        dist.broadcast(me.own(3), 0, async_op=True).wait()
        send = dist.isend(me.own(4), partner)
        dist.recv(me.zeros(4), partner)
        send.wait()
    events = [event for event in profile.events() if event.name.startswith("oxccl:")]
    assert [(event.name, event.input_shapes, event.is_async) for event in events] == [
        ("oxccl:all_reduce", [[2]], False),
        ("oxccl:broadcast", [[3]], True),
        ("oxccl:send", [[4]], True),
        ("oxccl:recv", [[4]], True),
    ]
