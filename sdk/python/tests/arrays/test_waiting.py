"""Requests, threads and signals."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import oxccl
import pytest
from ranks import SECONDS, exit_of, on_threads, with_peer_process


@contextmanager
def pair():
    job = oxccl.create_job(one_host=True)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(
            lambda rank: oxccl.join(job, rank, 2, {"TIMEOUT": SECONDS}), [0, 1]
        )
    with first, second:
        yield first, second


@contextmanager
def interrupted():
    """Sends SIGINT from another thread, which needs the GIL to do so."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            yield
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, usual)


def receive_in_a_group(world):
    with world.group() as group:
        group.recv(bytearray(1), 1)


def close_during_a_call(world):
    world.start.barrier()
    world.close()


@pytest.mark.parametrize(
    "wait",
    [oxccl.Communicator.barrier, receive_in_a_group, lambda w: w.split(0), close_during_a_call],
)
def test_ctrl_c_ends_a_blocking_call_and_tells_the_peer(wait):
    with pair() as (first, second):
        with interrupted():
            wait(first)
        with pytest.raises(oxccl.AbortedError) as caught:
            second.recv(bytearray(1), 0)
        assert caught.value.rank == 0


def test_ctrl_c_ends_start_up():
    job = oxccl.create_job(one_host=True)
    with interrupted():
        oxccl.join(job, 0, 2, {"TIMEOUT": SECONDS})


def test_a_request_outlasts_ctrl_c_and_a_timeout():
    with pair() as (first, second):
        data = np.ones(3)
        request = first.start.all_reduce(data)
        with interrupted():
            request.wait()
        for timeout in (0, 0.07, -1):
            with pytest.raises(TimeoutError):
                request.wait(timeout)
        assert not request.done()
        second.all_reduce(np.ones(3))
        request.wait(float("inf"))
        assert data.tolist() == [2, 2, 2]


def test_a_handler_that_does_not_raise_runs_during_a_call_and_leaves_it_alone():
    with pair() as (first, second):
        usual = signal.signal(signal.SIGUSR1, lambda *_: second.send(b"x", 0))
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        out = bytearray(1)
        first.recv(out, 1)
        signal.signal(signal.SIGUSR1, usual)
        assert out == b"x"


def start_and_block(world):
    request = world.start.all_reduce(np.ones(1 << 20))
    input()
    request.wait()


def test_a_call_goes_on_while_its_caller_does_something_else():
    with with_peer_process(start_and_block) as (world, child):
        data = np.ones(1 << 20)
        world.all_reduce(data)
        assert (data == 2).all()
        print(file=child.stdin, flush=True)
        assert exit_of(child) == (0, "")


def test_many_requests_are_waited_for_in_any_order_by_many_threads():
    def each(world):
        arrays = [np.full(50, float(number)) for number in range(200)]
        requests = [world.start.all_reduce(data) for data in arrays]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(oxccl.Request.wait, [r for r in reversed(requests) for _ in range(3)]))
        assert [data[-1] for data in arrays] == list(range(0, 400, 2))

    on_threads(2, each)


def test_an_abort_ends_the_waits_of_other_threads():
    with pair() as (first, _), ThreadPoolExecutor(3) as pool:
        request = first.start.barrier()
        waits = [pool.submit(wait) for wait in (request.wait, request.wait, first.barrier)]
        time.sleep(0.05)
        first.abort()
        assert [type(wait.exception(SECONDS)) for wait in waits] == [oxccl.AbortedError] * 3
        with pytest.raises(oxccl.AbortedError):
            request.done()
