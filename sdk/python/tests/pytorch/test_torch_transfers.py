"""Sends and receives."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch_ranks import PATIENCE, on_ranks, same

LARGE = 2_000_003


@on_ranks
def test_tags_are_received_in_any_order(me):
    partner, messages = me.rank ^ 1, {0: 5, 7: LARGE, -1: 0, 2**31 - 1: 3}
    sends = [dist.isend(me.own(size), partner, tag=tag) for tag, size in messages.items()]
    for tag, size in reversed(messages.items()):
        tensor = me.zeros(size, 2)[:, 0]
        assert dist.recv(tensor, partner, tag=tag) == partner
        same(tensor, me.values(partner, size))
    assert all(send.wait() for send in sends)


@on_ranks
def test_a_batch_goes_round_a_ring_in_either_order(me):
    left, right = (me.rank - 1) % me.size, (me.rank + 1) % me.size
    for order in [1, -1]:
        tensor = me.zeros(LARGE)
        batch = [dist.P2POp(dist.isend, me.own(LARGE), right), dist.P2POp(dist.irecv, tensor, left)]
        for work in dist.batch_isend_irecv(batch[::order]):
            work.wait()
        same(tensor, me.values(left, LARGE))
    with dist._coalescing_manager(device=me.device):
        dist.isend(me.own(LARGE), right)
        dist.irecv(tensor.zero_(), left)
    same(tensor, me.values(left, LARGE))


@on_ranks
def test_a_receive_from_any_rank_says_who_sent(me):
    for size in [3, LARGE]:
        if me.rank:
            dist.send(me.own(size), 0, tag=size)
            continue
        sources = []
        for _ in range(me.size - 1):
            sources.append(dist.recv(tensor := me.zeros(size), tag=size))
            same(tensor, me.values(sources[-1], size))
        assert sorted(sources) == list(me.ranks)[1:]


@on_ranks
def test_receives_from_any_rank_progress_in_order_with_nobody_waiting(me):
    tensors = [me.zeros(LARGE) for _ in range(3)]
    works = [dist.irecv(tensor, tag=1) for tensor in tensors] if me.rank == 0 else []
    assert not any(work.is_completed() for work in works)
    dist.barrier()
    for index in range(3) if me.rank == 1 else []:
        dist.send(me.values(index, LARGE), 0, tag=1)
    dist.barrier()
    for index, work in enumerate(works):
        work.wait()
        assert work._source_rank() == 1
        same(tensors[index], me.values(index, LARGE))


@on_ranks
def test_futures_of_receives_complete_in_any_order(me):
    partner = me.rank ^ 1
    futures = [dist.irecv(me.zeros(3), partner, tag=tag).get_future() for tag in (1, 2)]
    dist.barrier()
    for tag in (2, 1):
        dist.send(me.own(3) * tag, partner, tag=tag)
        same(futures[tag - 1].wait(), [me.values(partner, 3) * tag])


@on_ranks
def test_a_message_of_another_size_is_an_error_and_the_group_goes_on(me):
    if me.rank == 0:
        dist.send(me.own(3), 1, tag=1)
        dist.send(me.own(4).cpu(), 1, tag=1)
    elif me.rank == 1:
        with pytest.raises(RuntimeError, match=r"rank 0 .* sent 12 bytes of f32.* expected 16"):
            dist.recv(me.zeros(4), 0, tag=1)
        dist.recv(tensor := me.zeros(4, dtype=torch.float32), 0, tag=1)
        same(tensor, me.values(0, 4))


@on_ranks
def test_blocking_sends_and_receives_wait_for_the_end_of_their_batch(me):
    left, right = (me.rank - 1) % me.size, (me.rank + 1) % me.size
    with dist._coalescing_manager(device=me.device):
        dist.recv(tensor := me.zeros(LARGE), left)
        dist.send(me.own(LARGE), right)
    same(tensor, me.values(left, LARGE))


@on_ranks
def test_polling_starts_no_timeout(me):
    group, partner = dist.new_group(), me.rank ^ 1
    group.set_timeout(timedelta(seconds=0.2))
    works = [dist.irecv(me.zeros(1), partner, group, 1), dist.irecv(me.zeros(1), None, group, 2)]
    works.append(dist.isend(me.own(LARGE), partner, group, 3))
    for _ in range(30):
        assert not any(work.is_completed() for work in works)
        time.sleep(0.05)
    group.set_timeout(timedelta(seconds=PATIENCE))
    dist.barrier()
    dist.recv(me.zeros(LARGE), partner, group, 3)
    for tag in (1, 2):
        dist.send(me.own(1), partner, group, tag)
    while not all(work.is_completed() for work in works):
        time.sleep(0.001)
    same([work.result() for work in works[:2]], [[me.values(partner, 1)]] * 2)
    dist.barrier()
    dist.destroy_process_group(group)


@on_ranks
def test_a_receive_outside_a_batchs_body_waits(me):
    def receive_late_message():
        if me.rank % 2:
            time.sleep(0.2)
            dist.send(me.own(3), me.rank - 1, group)
        else:
            dist.recv(tensor := me.zeros(3), me.rank + 1, group)
            same(tensor, me.values(me.rank + 1, 3))

    group = dist.new_group()
    with pytest.raises(KeyError), dist._coalescing_manager(group, me.device):
        with ThreadPoolExecutor() as other_thread:
            other_thread.submit(receive_late_message).result()
        raise KeyError
    receive_late_message()
    dist.distributed_c10d._world.pg_coalesce_state.pop(group, None)
    dist.destroy_process_group(group)
