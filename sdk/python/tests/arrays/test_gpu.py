"""Arrays on CUDA device 0, which two processes share.

OXCCL_TEST_PLUGINS is the directory of the CUDA plugin, and OXCCL_TEST_MOCK_DRIVERS that of a mock
driver, if one is wanted. OXCCL_TEST_GPU_ARRAYS lists the libraries to take arrays from.
"""

import os
import shutil
import sys
import time
import traceback
import weakref
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import oxccl
import pytest
from dlpack_arrays import Floats
from gpu_arrays import LIBRARIES
from oxccl._streams import current_stream
from ranks import exit_of, process


def on_the_default_stream(gpu, arrays):
    for count in (3, 300_000):
        data = arrays.put(np.arange(count) + gpu.rank)
        gpu.all_reduce(data)
        np.testing.assert_array_equal(arrays.get(data), 2 * np.arange(count) + 1)
    if isinstance(data, Floats):
        assert data.streams == [1]


def on_another_stream(gpu, arrays):
    with arrays.stream() as stream:
        data, out = arrays.put([gpu.rank + 1] * (gpu.rank + 1)), arrays.put([0] * 3)
        gpu.on(stream).all_gather(data, out, counts=[1, 2])
        gpu.on(stream).all_reduce(out, op="product")
        assert arrays.get(out).tolist() == [1, 4, 4]
    if isinstance(data, Floats):
        assert data.streams == [stream]


def on_the_librarys_current_stream(gpu, arrays):
    """The library's next work must follow the call, however late the other rank is."""
    with arrays.stream() as stream:
        data, out = arrays.put([gpu.rank + 1]), arrays.put([0, 0])
        time.sleep(0.2 * gpu.rank)
        gpu.all_reduce(data)
        assert arrays.get(data).tolist() == [3]
        time.sleep(0.2 * gpu.rank)
        with gpu.group() as group:
            group.barrier()
            group.all_gather(data, out)
        assert arrays.get(out).tolist() == [3, 3]
    if isinstance(data, Floats):
        assert data.streams == [stream, stream]
        with arrays.stream(), pytest.raises(oxccl.InvalidArgumentError, match="streams differ"):
            gpu.all_reduce(data, LIBRARIES["driver"]().put([0]))


def on_a_stream_that_is_not_current(gpu, arrays):
    with arrays.stream() as stream:
        calls = gpu.on(stream)
    data, out = arrays.put([gpu.rank, 5]), arrays.put([0, 0]) if gpu.rank == 1 else None
    calls.reduce(data, out, root=1, op="max")
    gpu.synchronize()
    assert out is None or arrays.get(out).tolist() == [1, 5]


def in_a_group(gpu, arrays):
    other = 1 - gpu.rank
    data, out = arrays.put(np.full(300_000, gpu.rank + 1)), arrays.put(np.zeros(300_000))
    with gpu.group() as group:
        group.send(data, other)
        group.recv(out, other)
    assert (arrays.get(out) == other + 1).all()


def on_a_stream_that_nobody_else_keeps(gpu, arrays):
    class Stream:
        def __cuda_stream__(self):
            return 0, 0

    alive, calls = weakref.ref(stream := Stream()), gpu.on(stream)
    del stream
    calls.barrier()
    assert alive() is not None


def on_managed_memory(gpu, arrays):
    """Its array names some device, which need not be the communicator's."""
    managed = LIBRARIES["driver"]().managed([gpu.rank + 1])
    gpu.all_reduce(managed, out := arrays.put([0]))
    gpu.synchronize()
    assert arrays.get(out).tolist() == [3]


def with_mistakes(gpu, arrays):
    for mistake, why in [
        (lambda: gpu.all_reduce(np.ones(2)), "on the host, but this communicator is on cuda"),
        (lambda: gpu.all_reduce(bytearray(2)), "on the host"),
        (lambda: gpu.all_reduce(Floats(4096, 2, (2, 1))), "is on cuda device 1"),
        (lambda: gpu.on("default"), "neither a stream's handle"),
        (lambda: oxccl.init().all_reduce(arrays.put([1])), "is on cuda device 0"),
        (lambda: oxccl.init().on_device(99), "there is no cuda device 99"),
    ]:
        with pytest.raises(oxccl.InvalidArgumentError, match=why):
            mistake()
    gpu.barrier()
    gpu.synchronize()


def after_an_abort(gpu, arrays):
    data = arrays.put([1])
    with pytest.raises(oxccl.AbortedError, match="rank 1") as caught:
        gpu.abort() if gpu.rank == 1 else gpu.all_reduce(data)
        gpu.synchronize()
    assert caught.value.rank == 1


def with_a_failure_that_only_the_blocks_end_can_tell(gpu, arrays):
    data = arrays.put([1] * (gpu.rank + 1))
    with pytest.raises(oxccl.MismatchError), gpu:
        gpu.all_reduce(data)
    with pytest.raises(oxccl.InvalidArgumentError, match="closed"):
        gpu.barrier()


CASES = [
    on_the_default_stream,
    on_another_stream,
    on_the_librarys_current_stream,
    on_a_stream_that_is_not_current,
    in_a_group,
    on_a_stream_that_nobody_else_keeps,
    on_managed_memory,
    with_mistakes,
    after_an_abort,
    with_a_failure_that_only_the_blocks_end_can_tell,
]


def try_every_case(world):
    """Starting a library takes long, so one job tries them all, and goes on after a failure."""
    arrays = LIBRARIES[os.environ["LIBRARY"]]()
    for case in CASES:
        try:
            with world.on_device(0) as gpu:
                case(gpu, arrays)
                world.barrier()
            print("passed", case.__name__, flush=True)
        except (Exception, pytest.fail.Exception):
            traceback.print_exc()
            world.barrier()


def leave_a_call_to_the_exit(world):
    arrays, gpu = LIBRARIES["driver"](), world.on_device(0)
    data = arrays.put([world.rank + 1])
    gpu.all_reduce(data)
    if world.rank == 0:
        print(arrays.get(data))


def exits_of(function, size=2, **environment):
    if mock_drivers := os.environ.get("OXCCL_TEST_MOCK_DRIVERS"):
        environment["LD_LIBRARY_PATH"] = mock_drivers
    job = oxccl.create_job(one_host=True)
    with ExitStack() as stack:
        start = partial(process, function, job, size=size, OXCCL_TIMEOUT="30", **environment)
        ranks = [stack.enter_context(start(rank)) for rank in range(size)]
        found = [exit_of(rank) for rank in ranks]
    for rank, (status, said) in enumerate(found):
        print(f"Rank {rank} ended with {status}:\n{said}")
    return found


@pytest.mark.parametrize("library", os.environ.get("OXCCL_TEST_GPU_ARRAYS", "driver").split(","))
def test_calls_on_streams(library):
    plugins = os.environ["OXCCL_TEST_PLUGINS"]
    for status, said in exits_of(try_every_case, LIBRARY=library, OXCCL_PLUGIN_PATH=plugins):
        assert (status, said.count("passed ")) == (0, len(CASES))


def test_a_plugin_inside_the_package_is_found_and_an_exit_waits_for_the_device(tmp_path):
    package = shutil.copytree(Path(oxccl.__file__).parent, tmp_path / "oxccl")
    (package / "lib/oxccl").mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(os.environ["OXCCL_TEST_PLUGINS"], "liboxccl_cuda.so"), package / "lib/oxccl")
    found = exits_of(leave_a_call_to_the_exit, PYTHONPATH=str(tmp_path), OXCCL_PLUGIN_PATH="")
    assert found == [(0, "[3.]\n"), (0, "")]


def test_pytorch_and_cupy_are_asked_for_their_current_streams(monkeypatch):
    """Mock arrays for both, as neither has arrays on a GPU here."""
    tensor, array = type("Tensor", (), {"is_cuda": True}), type("ndarray", (), {})
    torch = SimpleNamespace(current_stream=lambda device: SimpleNamespace(cuda_stream=70 + device))
    cupy = SimpleNamespace(get_current_stream=lambda device: SimpleNamespace(ptr=80 + device))
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=tensor, cuda=torch))
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=array, cuda=cupy))
    found = [current_stream("call", (kind(), object()), 3) for kind in (tensor, array, object)]
    assert found == [73, 83, None]
