"""Faults, closing, exits and forks."""

import gc
import os
import pickle
import signal
import sys
import threading
import time

import numpy as np
import oxccl
import pytest
from ranks import exit_of, on_threads, with_peer_process


def die(world):
    world.barrier()
    input()
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_death_is_named_and_the_survivor_continues():
    with with_peer_process(die) as (world, child):
        world.barrier()
        print(file=child.stdin, flush=True)
        with pytest.raises(oxccl.PeerGoneError, match="rank 1") as caught:
            world.all_reduce(np.ones(4))
        assert pickle.loads(pickle.dumps(caught.value)).rank == 1
        with world.shrink() as alone:
            alone.barrier()
            assert (alone.rank, alone.size) == (0, 1)


def test_calls_that_differ():
    def each(world):
        with pytest.raises(oxccl.MismatchError, match=r"f32.*i32|i32.*f32"):
            world.all_reduce(np.ones(4, ["float32", "int32"][world.rank]))

    on_threads(2, each)


def test_a_rank_that_never_comes_is_named():
    job = oxccl.create_job(one_host=True, settings={"TIMEOUT": 0.3})
    with pytest.raises(oxccl.DeadlineError, match="rank 1"):
        oxccl.join(job, 0, 2, {"TIMEOUT": 0.3})


def test_a_missing_plugin_says_where_to_put_it():
    with oxccl.init() as world, pytest.raises(oxccl.PluginError, match="OXCCL_PLUGIN_PATH"):
        world.on_device(0, "none")


def test_a_closed_communicator_refuses_calls_and_its_requests_have_ended():
    world, out = oxccl.init(), bytearray(1)
    finished, unfinished = world.start.all_reduce(b"\5", out), world.start.recv(bytearray(1), 0)
    world.close()
    world.close()
    world.abort()
    assert finished.done() and out == b"\5"
    with pytest.raises(oxccl.AbortedError):
        unfinished.wait()
    with pytest.raises(oxccl.InvalidArgumentError, match="closed"):
        world.barrier()


def test_a_dropped_communicator_finishes_its_calls_and_then_leaves():
    def each(world):
        part, out = world.split(0), np.zeros(1 << 18)
        if world.rank == 1:
            part.start.send(np.ones(1 << 18), 0)
            del part
            gc.collect()
        world.barrier()
        if world.rank == 0:
            part.recv(out, 1)
            assert (out == 1).all()
            with pytest.raises(oxccl.PeerGoneError):
                part.barrier()
        world.barrier()

    on_threads(2, each)


def send_and_exit(world):
    world.start.send(np.ones(1 << 20), 0)
    print("leaving", flush=True)


@pytest.mark.parametrize("off", ["0", "1"], ids=["shared memory", "TCP"])
def test_an_exit_waits_for_what_was_started(off, monkeypatch):
    monkeypatch.setenv("OXCCL_SHM_DISABLE", off)
    monkeypatch.setenv("OXCCL_P2P_DISABLE", off)
    with with_peer_process(send_and_exit) as (world, child):
        assert child.stdout.readline() == "leaving\n"
        time.sleep(0.1)
        out = np.zeros(1 << 20)
        world.recv(out, 1)
        assert (out == 1).all()
        assert exit_of(child) == (0, "")


def raise_during_a_call(world):
    world.start.barrier()
    raise KeyError("the cause")


def exit_with_threads_waiting(world):
    def wait(call):
        with pytest.raises(oxccl.AbortedError):
            call()

    for call in (world.start.recv(bytearray(1), 0).wait, world.barrier):
        threading.Thread(target=wait, args=[call], daemon=True).start()
    time.sleep(0.2)


def exit_in_a_block(world):
    with world:
        world.start.barrier()
        sys.exit(3)


@pytest.mark.parametrize(
    ("function", "status", "last"),
    [
        (raise_during_a_call, 1, ["KeyError: 'the cause'"]),
        (exit_with_threads_waiting, 0, []),
        (exit_in_a_block, 3, []),
    ],
)
def test_an_exit_does_not_wait_for_what_will_never_come(function, status, last):
    with with_peer_process(function) as (world, child):
        code, said = exit_of(child)
        assert (code, said.splitlines()[-1:]) == (status, last)
        with pytest.raises((oxccl.AbortedError, oxccl.PeerGoneError), match="rank 1"):
            world.recv(bytearray(1), 1)


def fork_during_a_call(world):
    data = np.frombuffer(oxccl.shared_memory(8 << 10))
    data[:] = 1
    request = world.start.all_reduce(data)
    if os.environ["WAITER"]:
        threading.Thread(target=request.wait).start()
        time.sleep(0.1)
    if os.fork() == 0:
        for call in (world.barrier, request.wait, request.done):
            with pytest.raises(oxccl.Error, match="forked"):
                call()
        with oxccl.init() as own:
            own.start.barrier().wait()
        sys.exit()
    print(os.wait()[1], flush=True)
    request.wait()
    assert (data == 2).all()


@pytest.mark.parametrize("waiter", ["", "another thread"])
def test_a_forked_child_cannot_use_or_harm_its_parents_communicator(waiter):
    environment = {"PYTHONWARNINGS": "ignore::DeprecationWarning", "WAITER": waiter}
    with with_peer_process(fork_during_a_call, **environment) as (world, child):
        assert child.stdout.readline() == "0\n"
        data = np.ones(1 << 10)
        world.all_reduce(data)
        assert (data == 2).all()
        assert exit_of(child) == (0, "")
