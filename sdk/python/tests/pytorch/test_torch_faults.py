"""A call that cannot finish raises, and names the rank at fault.

On a GPU it is a later call that raises, so each check follows its call with a barrier.
"""

import os
import signal
import subprocess
import sys
import threading
from datetime import timedelta

import oxccl
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch_ranks import PATIENCE, on_ranks, same


def dies_during_backward(me):
    network = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(me.device)
    model = DistributedDataParallel(network)
    for _ in range(2):
        model(me.own(4, 8)).sum().backward()
    dist.barrier()
    # A rank that is slow to leave the barrier would learn of the death there.
    me.file_barrier("dying")
    if me.rank == 1:
        network[0].weight.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(RuntimeError, match=r"rank 1 on \S+ died"):
        model(me.own(4, 8)).sum().backward()
        assert me.device.type == "cuda"
        torch.cuda.synchronize()
        model(me.own(4, 8)).sum().backward()
    with pytest.raises(oxccl.PeerGoneError, match=r"rank 1 on \S+ died"):
        dist.recv(me.zeros(1), tag=1)
    dist.destroy_process_group()


def test_a_peer_that_dies_during_backward_is_named(world):
    world.run(dies_during_backward, dying=[1])


@on_ranks
def test_a_late_rank_is_named_when_the_groups_timeout_runs_out(me):
    tensor = me.own(4)
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=4 if me.device.type == "cpu" else 10))
    dist.all_reduce(tensor, group=group)
    dist.barrier(group)
    if me.rank == 1:
        with pytest.raises(oxccl.DeadlineError):
            dist.recv(tensor, group=group, tag=5)
    else:
        with pytest.raises(oxccl.DeadlineError, match=r"rank 1 on \S+ \(not arrived"):
            dist.all_reduce(tensor, group=group)
            dist.barrier(group)
    me.file_barrier("late")
    dist.destroy_process_group(group)


@on_ranks
def test_calls_that_differ_fail_their_works_and_futures(me):
    group = dist.new_group()
    dist.barrier()
    work = dist.all_reduce(me.own(5 if me.rank == 1 else 4), group=group, async_op=True)
    with pytest.raises(RuntimeError, match="count 5"):
        work.get_future().wait()
        dist.barrier(group)
    with pytest.raises(oxccl.MismatchError, match="count 5"):
        work.wait()
    assert work.is_completed()
    assert not work.is_success()
    assert isinstance(work.exception(), oxccl.MismatchError)
    dist.barrier()
    dist.destroy_process_group(group)


@on_ranks
def test_an_abort_releases_the_other_ranks(me):
    group = dist.new_group()
    dist.all_reduce(tensor := me.own(4), group=group)
    dist.barrier(group)
    dist.barrier()
    if me.rank == 1:
        dist.distributed_c10d._abort_process_group(group)
    else:
        with pytest.raises(oxccl.AbortedError, match="rank 1"):
            dist.all_reduce(tensor, group=group)
            dist.barrier(group)
        dist.destroy_process_group(group)


@on_ranks
def test_ctrl_c_interrupts_a_wait(me):
    if me.rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        work = dist.irecv(me.zeros(1), 1, tag=1)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            work.wait()
    dist.barrier()
    if me.rank == 0:
        assert work.wait()
    elif me.rank == 1:
        dist.send(me.own(1), 0, tag=1)


@on_ranks
def test_a_timeout_can_be_changed_and_its_error_does_not_blame_the_setting(me):
    group = dist.new_group()
    group.set_timeout(timedelta(seconds=0.5))
    if me.rank == 0:
        with pytest.raises(oxccl.DeadlineError, match=r"500ms.*raise the timeout that the program"):
            dist.recv(me.zeros(1), 1, group=group, tag=1)
    me.file_barrier("changed")
    dist.destroy_process_group(group)


def survivors_make_a_group(me):
    dist.barrier()
    me.file_barrier("dying")
    if me.rank == 0:
        os._exit(0)
    with pytest.raises(oxccl.PeerGoneError):
        dist.barrier()
    if me.rank == 1:
        dist.group.WORLD.abort()
    group = dist.new_group(list(me.ranks)[1:], use_local_synchronization=True)
    dist.all_reduce(tensor := me.own(4), group=group)
    same(tensor, me.all(4)[1:].sum(0))


def test_the_default_groups_failure_does_not_stop_new_groups(world):
    world.run(survivors_make_a_group, dying=[0])


LEAVES_WITH_A_CALL_PENDING = """
import sys, torch, torch.distributed as dist
rank, destroys = int(sys.argv[1]), sys.argv[2] == "True"
dist.init_process_group("oxccl", store=dist.FileStore(sys.argv[3], -1), rank=rank, world_size=2)
groups = [dist.new_group(), None, dist.new_group()]
if rank == 0:
    dist.recv(torch.zeros(1), 1, group=groups[int(sys.argv[4])])
works = [dist.all_reduce(torch.ones(8), group=groups[2], async_op=True)]
if destroys:
    dist.destroy_process_group()
sys.exit(3)
"""


@pytest.mark.parametrize(("destroys", "awaited_group"), [(False, 1), (True, 0)])
def test_a_rank_that_exits_with_a_subgroups_call_pending_tells_its_peer(
    tmp_path, destroys, awaited_group
):
    def start(rank):
        arguments = map(str, [rank, destroys, tmp_path / "store", awaited_group])
        command = [sys.executable, "-c", LEAVES_WITH_A_CALL_PENDING, *arguments]
        return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)

    waiting, leaving = start(0), start(1)
    try:
        assert "has left the communicator" in waiting.communicate(timeout=PATIENCE)[1]
        assert leaving.wait(PATIENCE) == 3
    finally:
        waiting.kill()
        leaving.kill()
