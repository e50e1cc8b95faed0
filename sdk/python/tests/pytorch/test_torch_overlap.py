"""Calls with `async_op`: they progress unattended, and their tensors live long enough."""

import itertools
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch_ranks import PATIENCE, on_ranks, same

LARGE = 1 << 20


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def warm_up(me):
    """On a GPU, the first call and a kernel's first launch may wait for the peers."""
    dist.all_reduce(me.own(LARGE).fill_(0).add_(1), async_op=True).wait()
    dist.barrier()


@on_ranks
def test_a_call_returns_before_its_peers_come_and_ends_with_nobody_waiting(me):
    store, tensor = me.store("overlap"), me.own(LARGE)
    warm_up(me)
    if me.rank == 0:
        work = dist.all_reduce(tensor, async_op=True)
        assert not work.is_completed()
        with pytest.raises(RuntimeError, match=r"within the 0\.05 s"):
            work.wait(timedelta(milliseconds=50))
        store.set("started", "")
        store.wait([f"finished {rank}" for rank in me.ranks[1:]])
        until(work.is_completed)
        assert work.is_success()
        assert work.result()[0] is tensor
    else:
        store.wait(["started"])
        dist.all_reduce(tensor)
        tensor.cpu()
        store.set(f"finished {me.rank}", "")
    same(tensor, me.all(LARGE).sum(0))


@on_ranks
def test_many_calls_may_be_waited_for_in_any_order(me):
    tensors = [me.own(1 + index**4) for index in range(20)]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    dist.broadcast(first := me.own(3), 0)
    same(first, me.values(0, 3))
    for work, tensor in reversed(list(zip(works, tensors, strict=True))):
        work.wait()
        same(tensor, me.all(len(tensor)).sum(0))


@on_ranks
def test_calls_on_one_tensor_keep_their_order_whichever_are_copied(me):
    views = [lambda tensor: tensor, torch.t]
    for first, second, async_op in itertools.product(views, views, [True, False]):
        tensor = me.own(64, 64)
        time.sleep(0.02 * (me.rank == 1))
        earlier = dist.all_reduce(first(tensor), async_op=True)
        if later := dist.all_reduce(second(tensor), async_op=async_op):
            later.wait()
        earlier.wait()
        same(tensor, me.all(64, 64).sum(0) * me.size)


@on_ranks
def test_a_barrier_ends_after_the_output_of_earlier_calls_has_been_copied(me):
    own, expected = me.own(1 << 16), me.all(1 << 16)
    for async_op in [False, True] * 5:
        blocks = [torch.zeros_like(own) for _ in me.ranks]
        dist.all_gather(blocks, own, async_op=True)
        if work := dist.barrier(async_op=async_op):
            work.wait()
        assert blocks[-1][-1].item() == expected[-1, -1].item()
        same(torch.stack(blocks), expected)


@on_ranks
def test_a_refused_batch_leaves_later_calls_their_works(me):
    with pytest.raises(ValueError, match="BAND"), dist._coalescing_manager(device=me.device):
        dist.all_reduce(me.own(4), dist.ReduceOp.BAND)
    time.sleep(0.1 * (me.rank == 1))
    work = dist.all_reduce(tensor := me.own(4), async_op=True)
    work.wait()
    same(tensor, me.all(4).sum(0))
    alive, work = weakref.ref(work), None
    assert alive() is None


@on_ranks
def test_futures_run_callbacks_which_may_make_calls(me):
    def again(future):
        doubled = future.value()[0] * 2
        return dist.all_reduce(doubled, async_op=True).get_future().wait()[0]

    for _ in range(3):
        future = dist.all_reduce(me.own(50, 40).t(), async_op=True).get_future().then(again)
        same(future.wait(), me.all(50, 40).sum(0).t() * 2 * me.size)


@on_ranks
def test_an_input_outlives_its_last_reference(me):
    """While the others hold back, rank 0 drops its input's memory and fills what it can get."""
    store, whole, expected = me.store("lifetimes"), me.zeros(me.size * LARGE), me.all(LARGE)
    warm_up(me)
    if me.rank:
        store.wait(["dropped"])
    dist.all_gather_into_tensor(whole, own := expected[me.rank].clone(), async_op=True)
    own.set_()
    litter = [torch.empty_like(expected[0]).fill_(0) for _ in range(4)]
    store.set("dropped", "")
    dist.barrier()
    same(whole, expected.flatten())
    assert not any(tensor.any() for tensor in litter)


def calls_follow_the_current_stream(me):
    own, total, tensor = me.own(LARGE), me.all(LARGE).sum(0), me.zeros(LARGE)
    warm_up(me)
    for is_async in [False, True]:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000 * (1 + me.rank))
            tensor.copy_(own)
            if work := dist.all_reduce(tensor, async_op=is_async):
                work.wait()
            same(tensor.clone(), total)


def calls_replay_in_a_graph(me):
    tensor, graph = me.zeros(1000), torch.cuda.CUDAGraph()
    warm_up(me)
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor)
        dist.all_reduce(tensor, async_op=True).wait()
    for scale in range(3):
        tensor.copy_(me.own(1000) * scale)
        graph.replay()
        same(tensor, me.all(1000).sum(0) * scale * me.size)


if torch.cuda.is_available():

    @pytest.mark.parametrize("device", ["cuda"], indirect=True)
    @pytest.mark.parametrize("check", [calls_follow_the_current_stream, calls_replay_in_a_graph])
    def test_streams(world, check):
        world.run(check)
