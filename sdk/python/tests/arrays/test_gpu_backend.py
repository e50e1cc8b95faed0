"""The PyTorch backend's handling of a failed call on a GPU.

Its own class makes the calls, on the driver's streams in the place of PyTorch's, so that the tests
run with a PyTorch that has no CUDA.
"""

import atexit
import os
import signal
from contextlib import suppress
from ctypes import c_size_t, c_void_p
from types import SimpleNamespace

import oxccl
import pytest
from gpu_arrays import Driver
from oxccl._native import KINDS, OPS, TYPES, Call
from test_gpu import exits_of


def step(world):
    """Starts an all-reduce of gradients in which the ranks differ, and an update behind it."""
    return step_on(*gpu_of(world), count=4 + world.rank)


def gpu_of(world):
    import torch
    from oxccl._torch.device import GpuComm

    driver, device = Driver(), torch.device("cuda", 0)
    stream = SimpleNamespace(
        cuda_stream=0, synchronize=lambda: driver.call("cuStreamSynchronize", None)
    )
    torch.cuda.Stream = torch.cuda.current_stream = lambda _: stream
    return GpuComm(world._comm, device), driver


def step_on(gpu, driver, count):
    gradients, weights = driver.put([1] * count), driver.put([0] * count)
    at = gradients.address
    call = Call(KINDS["all_reduce"], TYPES["float32"], at, count, at, count, OPS["sum"])
    staging = SimpleNamespace(device=gpu.device, begin=bool, finish=bool)
    gpu.enqueue([call], staging, is_async=False)
    driver.call("cuMemcpyDtoDAsync_v2", c_void_p(weights.address), c_void_p(at), c_size_t(4), None)
    return gpu, lambda: print("saved", driver.get(weights), flush=True)


def save_at_once(world):
    _gpu, save = step(world)
    save()


def save_after_catching_the_error(world):
    gpu, save = step(world)
    with suppress(oxccl.Error):
        gpu.drain()
    save()


def save_after_destroying_the_group(world):
    gpu, save = step(world)
    gpu.close()
    save()


def step_without_rank_1(world):
    """Rank 1 never makes the call, and leaves once rank 0 has gone."""
    gpu, driver = gpu_of(world)
    if world.rank == 1:
        with suppress(oxccl.Error):
            world.barrier()
        os._exit(0)
    return step_on(gpu, driver, count=4)


def save_after_an_interrupt(world):
    gpu, save = step_without_rank_1(world)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(1)
    with suppress(KeyboardInterrupt):
        gpu.drain()
    save()


def save_in_an_exit_handler(world):
    saves = []
    atexit.register(lambda: saves[0][1]())
    saves.append(step_without_rank_1(world))
    import oxccl._torch.runner  # noqa: F401

    raise ValueError("a bug")


def keep_running(world):
    gpu, save = step(world)
    save()
    with pytest.raises(oxccl.MismatchError, match="count 5"):
        gpu.check()
    gpu.abort()
    world.barrier()


@pytest.mark.parametrize(
    "program", [save_at_once, save_after_catching_the_error, save_after_destroying_the_group]
)
def test_no_checkpoint_follows_a_failed_all_reduce(program):
    for status, said in exits_of(program, OXCCL_PLUGIN_PATH=os.environ["OXCCL_TEST_PLUGINS"]):
        assert (status, "saved" in said) == (1, False)
        assert "count 5" in said and "The process ends here" in said


@pytest.mark.parametrize(
    ("program", "event"),
    [(save_after_an_interrupt, "KeyboardInterrupt"), (save_in_an_exit_handler, "uncaught")],
)
def test_no_checkpoint_follows_an_all_reduce_that_the_program_left(program, event):
    (status, said), _ = exits_of(program, OXCCL_PLUGIN_PATH=os.environ["OXCCL_TEST_PLUGINS"])
    assert (status, "saved" in said) == (1, False)
    assert event in said and "The process ends here" in said


def test_a_user_may_choose_to_keep_running():
    plugins = os.environ["OXCCL_TEST_PLUGINS"]
    for status, said in exits_of(
        keep_running, OXCCL_PLUGIN_PATH=plugins, OXCCL_TORCH_CONTINUE_ON_FAILURE="1"
    ):
        assert (status, "saved" in said) == (0, True)
