"""Communicators made from others, their timeouts, and requests' callbacks."""

import os
import queue
import sys
import threading

import numpy as np
import oxccl
import pytest
from ranks import SECONDS, on_threads


def total(ranks, value):
    data = np.array([value])
    ranks.all_reduce(data)
    return data[0]


def test_a_subset_is_made_by_its_members_alone():
    def run(world):
        with pytest.raises(oxccl.InvalidArgumentError, match="no rank 3 among 3"):
            world.subset([world.rank, 3])
        if world.rank == 1:
            return None
        with world.subset([2, 0]) as pair:
            return pair.rank, total(pair, world.rank + 1)

    assert on_threads(3, run) == [(1, 4), None, (0, 4)]


@pytest.mark.parametrize("over_tcp", [False, True])
def test_a_thousand_duplicates_take_no_descriptors(over_tcp):
    def run(world):
        with world.duplicate() as first:
            first.barrier()
        world.barrier()
        before = len(os.listdir("/proc/self/fd"))
        copies = [world.duplicate() for _ in range(1000)]
        assert [total(copy, n) for n, copy in enumerate(copies)] == list(range(0, 2000, 2))
        more = len(os.listdir("/proc/self/fd")) - before
        world.barrier()
        for copy in copies:
            copy.close()
        return more

    # The other rank may have been listing the directory.
    assert max(on_threads(2, run, SHM_DISABLE=over_tcp, P2P_DISABLE=over_tcp)) <= 1


def test_a_communicator_has_its_own_timeout():
    failed = threading.Event()

    def run(world):
        with world.duplicate() as hasty:
            for wrong in (-1, float("nan"), float("inf")):
                with pytest.raises(oxccl.InvalidArgumentError, match="the timeout is"):
                    hasty.timeout = wrong
            hasty.timeout = None
            assert hasty.timeout is None
            hasty.timeout = 0.25
            assert (world.timeout, hasty.timeout) == (SECONDS, 0.25)
            if world.rank == 0:
                with pytest.raises(oxccl.DeadlineError, match="250ms"):
                    hasty.barrier()
                failed.set()
            assert failed.wait(SECONDS)
        return total(world, 1)

    assert on_threads(2, run) == [2, 2]


def test_callbacks_run_in_order_once_the_call_is_over_even_if_one_raises(monkeypatch):
    events, added = queue.SimpleQueue(), threading.Event()
    monkeypatch.setattr(sys, "excepthook", lambda kind, *_: events.put(kind))

    def run(world):
        data = np.array([world.rank + 1])
        if world.rank == 1:
            assert added.wait(SECONDS)
            return world.all_reduce(data)
        request = world.start.all_reduce(data)
        # Another thread may be waiting for the call as it gets its callbacks.
        waiter = threading.Thread(target=request.wait)
        waiter.start()
        request.add_done_callback(lambda _: 1 / 0)
        request.add_done_callback(lambda done: events.put((done.done(), data[0])))
        added.set()
        assert [events.get(timeout=SECONDS) for _ in range(2)] == [ZeroDivisionError, (True, 3)]
        waiter.join()
        request.add_done_callback(events.put)
        assert events.get_nowait() is request

    on_threads(2, run)


def test_a_callback_hears_of_a_failure():
    def run(world):
        done = queue.SimpleQueue()
        world.start.recv(np.zeros(1), 0).add_done_callback(done.put)
        world.abort()
        with pytest.raises(oxccl.AbortedError):
            done.get(timeout=SECONDS).wait()

    on_threads(1, run)


def test_a_callback_may_wait_for_a_request_that_has_a_callback_too():
    def run(world):
        done, data = queue.SimpleQueue(), np.zeros(2)
        first, second = (world.start.recv(data[tag : tag + 1], 0, tag=tag) for tag in range(2))
        first.add_done_callback(lambda _: done.put(second.wait(SECONDS)))
        second.add_done_callback(lambda _: done.put("second"))
        for tag in range(2):
            world.send(np.ones(1), 0, tag=tag)
        assert {done.get(timeout=SECONDS) for _ in range(2)} == {None, "second"}

    on_threads(1, run)
