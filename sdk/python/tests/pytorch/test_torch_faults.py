"""A call that cannot finish raises, and names the rank at fault.

On a GPU it is a later call that raises, so each check follows its call with a barrier.
"""

import os
import signal
import threading
from datetime import timedelta

import oxccl
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch_ranks import on_ranks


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
        dist.recv(me.zeros(1))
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
        work = dist.irecv(me.zeros(1), 1)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            work.wait()
    dist.barrier()
    if me.rank == 0:
        assert work.wait()
    elif me.rank == 1:
        dist.send(me.own(1), 0)
