"""The PyTorch backend's sends and receives of GPU tensors, among three processes on one GPU."""

import os
from datetime import timedelta

import oxccl
import pytest
from test_gpu import exits_of

LARGE = 1_500_000
"""More floats than the slots between two ranks hold."""


def only_the_two_ranks_take_part(cuda, dist, group, rank):
    tensor = cuda.full(LARGE, rank)
    if rank == 0:
        dist.send(tensor, 2, group)
    elif rank == 2:
        assert dist.recv(tensor, 0, group) == 0
    assert cuda.values(tensor) == [[0], [1], [0]][rank]


def the_host_waits_for_nothing_and_streams_keep_their_order(cuda, dist, group, rank):
    """Rank 1 has enqueued a receive, a copy and a send of the copy before rank 0 sends."""
    first, second = cuda.full(LARGE, rank + 5), cuda.full(LARGE, 0)
    meet_each_peer(cuda, dist, group, rank)
    if rank == 1:
        dist.recv(first, 0, group)
        cuda.copy(second, first)
        sending = dist.isend(second, 2, group)
        assert not sending.is_completed()
    host_barrier(dist)
    if rank == 0:
        dist.send(first, 1, group)
    elif rank == 2:
        dist.recv(second, 1, group)
    assert cuda.values(second) == [[0], [5], [5]][rank]


def a_waiting_peer_does_not_block_another(cuda, dist, group, rank):
    """Rank 1 receives from rank 0 only after rank 2 has, which rank 0 sends to second."""
    tensor = cuda.full(LARGE, rank + 1)
    meet_each_peer(cuda, dist, group, rank)
    if rank == 0:
        for work in [dist.isend(tensor, peer, group) for peer in (1, 2)]:
            work.wait()
    elif rank == 2:
        dist.recv(tensor, 0, group)
        assert cuda.values(tensor) == [1]
    host_barrier(dist)
    if rank == 1:
        dist.recv(tensor, 0, group)
    assert cuda.values(tensor) == [1]


def a_batch_goes_round_a_ring_in_either_order(cuda, dist, group, rank):
    left, right = (rank - 1) % 3, (rank + 1) % 3
    own, *others = (cuda.full(LARGE, value) for value in (rank, 9, 9, 9))
    for order, tensor in zip([1, -1], others, strict=False):
        batch = [dist.P2POp(dist.isend, own, right, group)]
        batch.append(dist.P2POp(dist.irecv, tensor, left, group))
        works = dist.batch_isend_irecv(batch[::order])
        assert [type(work).__name__ for work in works if work.wait()] == ["GpuTransfer"] * 2
        assert cuda.values(tensor) == [left]
    with dist._coalescing_manager(group, own.device):
        dist.recv(others[2], left, group)
        dist.send(own, right, group)
    assert cuda.values(others[2]) == [left]


def a_later_batch_may_leave_a_rank_out_or_name_its_own(cuda, dist, group, rank):
    own, tensor, total = cuda.full(5, rank), cuda.full(5, 9), cuda.full(1, 1)
    dist.all_reduce(total, group=group)
    peer = [2, 1, 0][rank]
    batch = [dist.P2POp(dist.irecv, tensor, peer, group), dist.P2POp(dist.isend, own, peer, group)]
    assert all(work.wait() for work in dist.batch_isend_irecv(batch))
    assert cuda.values(tensor) == [peer]


def a_batch_that_raises_leaves_nothing_behind(cuda, dist, group, rank):
    own, tensor = cuda.full(5, rank), cuda.full(5, 9)
    send = dist.P2POp(dist.isend, own, (rank + 1) % 3, group)
    wrong = dist.P2POp(dist.isend, own, rank, group)
    wrong.group_peer = 7
    with pytest.raises((RuntimeError, ValueError), match="rank 7"):
        dist.batch_isend_irecv([send, wrong])
    receive = dist.P2POp(dist.irecv, tensor, (rank - 1) % 3, group)
    assert all(work.wait() for work in dist.batch_isend_irecv([send, receive]))
    assert cuda.values(tensor) == [(rank - 1) % 3]


def tags_and_unknown_senders_go_through_the_host(cuda, dist, group, rank):
    tensors = [cuda.full(5, rank + 10 * tag) for tag in (1, 2)]
    with pytest.raises(RuntimeError, match="needs a tag other than 0"):
        dist.recv(tensors[0], group=group)
    if rank == 1:
        sends = [dist.isend(tensors[tag - 1], 0, group, tag) for tag in (1, 2)]
        assert all(send.wait() for send in sends)
    elif rank == 0:
        assert dist.recv(tensors[1], 1, group, 2) == dist.recv(tensors[0], None, group, 1) == 1
        assert [cuda.values(tensor) for tensor in tensors] == [[11], [21]]


def a_batch_after_only_a_barrier_needs_no_third_rank(cuda, dist, group, rank):
    tensor = cuda.full(5, rank)
    dist.barrier(group)
    if rank < 2:
        transfer = dist.P2POp([dist.isend, dist.irecv][rank], tensor, 1 - rank, group)
        assert all(work.wait() for work in dist.batch_isend_irecv([transfer]))
        assert cuda.values(tensor) == [0]


def an_abort_releases_a_receive(cuda, dist, group, rank):
    tensor = cuda.full(5, rank)
    meet_each_peer(cuda, dist, group, rank)
    host_barrier(dist)
    if rank == 0:
        dist.recv(tensor, 1, group)
        group.abort()
        cuda.current.synchronize()
        with pytest.raises(RuntimeError, match="aborted"):
            dist.send(tensor, 1, group)


def host_barrier(dist):
    """Unlike `dist.barrier`, it does not wait for the current stream."""
    import torch

    dist.all_reduce(torch.zeros(1))


def meet_each_peer(cuda, dist, group, rank):
    """The first transfer between two ranks waits for both, and may wait for the GPU."""
    tensor = cuda.full(1, 0)
    for peer in {0, 1, 2} - {rank}:
        (dist.send if rank < peer else dist.recv)(tensor, peer, group)
        cuda.current.synchronize()


CASES = [
    only_the_two_ranks_take_part,
    the_host_waits_for_nothing_and_streams_keep_their_order,
    a_waiting_peer_does_not_block_another,
    a_batch_goes_round_a_ring_in_either_order,
    a_later_batch_may_leave_a_rank_out_or_name_its_own,
    a_batch_that_raises_leaves_nothing_behind,
    tags_and_unknown_senders_go_through_the_host,
    a_batch_after_only_a_barrier_needs_no_third_rank,
    an_abort_releases_a_receive,
]


def start(world):
    import torch.distributed as dist
    from mock_cuda import MockCuda

    cuda = MockCuda()
    store, timeout = dist.FileStore(os.environ["STORE"], world.size), timedelta(seconds=30)
    dist.init_process_group("oxccl", None, timeout, world.size, world.rank, store)
    return cuda, dist


def run_cases(world):
    cuda, dist = start(world)
    for case in CASES:
        group = dist.new_group()
        case(cuda, dist, group, world.rank)
        cuda.current.synchronize()
        world.barrier()
        dist.destroy_process_group(group)
        print("passed", case.__name__, flush=True)
    dist.destroy_process_group()


def receive_another_length(world):
    cuda, dist = start(world)
    tensor = cuda.full(4 + world.rank, 0)
    (dist.recv if world.rank else dist.send)(tensor, 1 - world.rank)
    cuda.current.synchronize()
    if world.rank == 1:
        print("used", cuda.values(tensor), flush=True)
    with pytest.raises(oxccl.Error):
        world.barrier()


def environment(tmp_path):
    plugins, store = os.environ["OXCCL_TEST_PLUGINS"], str(tmp_path / "store")
    return {"OXCCL_PLUGIN_PATH": plugins, "STORE": store}


def test_sends_and_receives_on_the_gpu(tmp_path):
    for status, said in exits_of(run_cases, size=3, **environment(tmp_path)):
        assert (status, said.count("passed ")) == (0, len(CASES))


def test_no_work_follows_a_receive_that_failed(tmp_path):
    _, (status, said) = exits_of(receive_another_length, **environment(tmp_path))
    assert (status, "used" in said, "The process ends here" in said) == (1, False, True)
