"""What can be given to a call, and what is said of the rest."""

import array
import ctypes
import gc
import mmap
import weakref

import numpy as np
import oxccl
import pytest
from dlpack_arrays import Floats, OnlyDLPack
from ranks import on_threads


@pytest.fixture(scope="module")
def world():
    with oxccl.init() as world:
        yield world


def unaligned():
    return np.frombuffer(bytearray(8 * 1000 + 1), "float64", offset=1)


KINDS = {
    "bytearray": lambda: bytearray(4),
    "array": lambda: array.array("l", [0] * 4),
    "ctypes": lambda: (ctypes.c_float * 2 * 3)(),
    "a ctypes scalar": ctypes.c_long,
    "mmap": lambda: mmap.mmap(-1, 64),
    "no dimensions": lambda: np.zeros(()),
    "empty": lambda: np.zeros((3, 0)),
    "unaligned": unaligned,
    "shared": lambda: oxccl.shared_memory(1 << 20).cast("f"),
    "shared and empty": lambda: oxccl.shared_memory(0),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("protocol", ["buffer", "DLPack"])
def test_a_sum_lands_in_the_object_itself(kind, protocol):
    def each(world):
        data = KINDS[kind]()
        seen = np.asarray(memoryview(data))
        seen[...] = world.rank + 1
        world.all_reduce(data if protocol == "buffer" else OnlyDLPack(seen))
        assert (seen == 3).all()

    on_threads(2, each)


def test_older_dlpack_with_an_offset(world):
    data, out = np.arange(4, dtype="float32"), np.zeros(3, "float32")
    exported = Floats(data.ctypes.data, 3, (1, 0), offset=4)
    world.all_reduce(exported, out)
    assert (out.tolist(), exported.streams) == ([1, 2, 3], [None])


def test_an_axis_of_one_may_have_any_stride(world):
    out = np.zeros(3, "int64")
    world.all_reduce(OnlyDLPack(np.arange(12).reshape(4, 3)[1::5]), out)
    assert out.tolist() == [3, 4, 5]


def test_tensors_of_types_that_numpy_lacks():
    import torch

    def each(world):
        for dtype in [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]:
            data = torch.tensor([0.5, -1.0]).mul(world.rank + 1).to(dtype)
            world.all_reduce(data)
            assert data.float().tolist() == [1.5, -3.0]
        with pytest.raises(oxccl.InvalidArgumentError, match=r"data does not export.*detach"):
            world.all_reduce(torch.ones(2, requires_grad=True))

    on_threads(2, each)


def test_a_tensor_that_is_negated_lazily_is_refused(world):
    import torch

    data = torch.tensor([1 + 2j]).conj().imag
    with pytest.raises(oxccl.InvalidArgumentError, match=r"data is negated.*resolve_neg"):
        world.all_reduce(data, np.zeros(1, "float32"))
    world.all_reduce(data.resolve_neg(), out := np.zeros(1, "float32"))
    assert out.tolist() == [-2]


def test_a_tensors_memory_outlives_its_replacement_under_a_call(world):
    import torch
    from torch.multiprocessing.reductions import StorageWeakRef

    out = torch.zeros(4)
    memory, request = StorageWeakRef(out.untyped_storage()), world.start.recv(out, 0)
    out.data = torch.zeros(1)
    assert not memory.expired()
    world.send(torch.ones(4), 0)
    request.wait()
    assert memory.expired()


def read_only():
    data = np.zeros(4)
    data.flags.writeable = False
    return data


REFUSED = [
    (b"1234", "is read-only"),
    (read_only(), "is read-only"),
    (OnlyDLPack(read_only()), "is read-only"),
    (np.float64(1), "is read-only"),
    (np.zeros(8)[::2], "is not contiguous"),
    (np.zeros(8)[::-1], "is not contiguous"),
    (np.zeros((2, 3)).T, "is not contiguous in C's order"),
    (OnlyDLPack(np.zeros(8)[::2]), "is not contiguous"),
    (OnlyDLPack(np.zeros((2, 3)).T), "is not contiguous"),
    (np.zeros(4, np.dtype("float32").newbyteorder()), "is byte-swapped.*float32"),
    (np.zeros(4, object), "holds Python objects"),
    (np.zeros(4, "longdouble"), "has elements of format 'g'"),
    (np.zeros(4, "U2"), "has elements of format '2w'"),
    (np.zeros(4, "i4,O"), "has elements of format 'T"),
    (np.zeros(4, "datetime64[s]"), "does not export its memory"),
    (Floats(4096, 4, (2, 1)), "is on cuda device 1, but this communicator is on the host"),
    (Floats(4096, 4, (13, 0)), "is on cuda devices, but this communicator is on the host"),
    ([1.0, 2.0], "is a list, which has neither"),
    (None, "is a NoneType"),
]


@pytest.mark.parametrize(("data", "why"), REFUSED)
def test_an_unfit_array_is_refused(world, data, why):
    for calls in (world, world.start):
        with pytest.raises(oxccl.InvalidArgumentError, match=f"^all_reduce: data {why}"):
            calls.all_reduce(data)
    world.barrier()


ONES = np.ones(6)
MISTAKES = [
    (lambda w: w.all_reduce(ONES, ONES.view("int64")), "data has float64, but out has int64"),
    (lambda w: w.all_reduce(b"1", np.zeros(1, bool)), "data has uint8, but out has bool"),
    (lambda w: w.all_reduce(ONES, np.zeros(5)), "input has 6 elements, but the output has 5"),
    (lambda w: w.all_reduce(ONES[:4], ONES[2:]), "overlaps the output"),
    (lambda w: w.all_reduce(ONES, read_only()), "out is read-only"),
    (lambda w: w.all_reduce(ONES, op="mean"), "op is 'mean', .* one of sum, product"),
    (lambda w: w.all_reduce(ONES, op=None), "op is None"),
    (lambda w: w.all_reduce(ONES, op="xor"), "xor.*f64|f64.*xor"),
    (lambda w: w.all_reduce(np.ones(2, bool)), "for bool must be one of and, or"),
    (lambda w: w.all_reduce(ONES.view(complex), op="max"), "complex128 must be one of sum"),
    (lambda w: w.broadcast(ONES, root=1), "the root is 1, but"),
    (lambda w: w.broadcast(ONES, root=-1), "the root is -1"),
    (lambda w: w.gather(ONES, None, root=0), "out is a NoneType"),
    (lambda w: w.all_gather(ONES, ONES, counts=[5]), "its counts sum to 5"),
    (lambda w: w.all_gather(ONES, ONES, counts=[-6]), "a count is -6"),
    (lambda w: w.all_to_all(ONES, ONES, counts=[6]), "both counts and out_counts"),
    (lambda w: w.send(ONES, -1), "the peer is -1"),
    (lambda w: w.send(ONES, 0, tag=2**32), "the tag is 4294967296"),
    (lambda w: w.recv(b"1", 0), "recv: out is read-only"),
    (lambda w: w.split(-1), "color is -1"),
    (lambda w: w.shrink([3]), "no rank 3"),
    (lambda w: oxccl.shared_memory(-1), "the size is -1"),
    (lambda w: oxccl.join(b"short", 0, 1), "128 bytes, not 5"),
]


@pytest.mark.parametrize(("mistake", "why"), MISTAKES)
def test_a_wrong_argument_is_named_and_changes_nothing(world, mistake, why):
    with pytest.raises(oxccl.InvalidArgumentError, match=why):
        mistake(world)
    world.barrier()
    assert (ONES == 1).all()


@pytest.mark.parametrize("expose", [lambda data: data, OnlyDLPack], ids=["buffer", "DLPack"])
@pytest.mark.parametrize("is_awaited", [True, False])
def test_an_array_lives_just_as_long_as_its_call(world, expose, is_awaited):
    out = np.zeros(4)
    alive, request = weakref.ref(out), world.start.recv(expose(out), 0)
    request = request if is_awaited else None
    del out
    world.start.barrier().wait()
    gc.collect()
    assert alive() is not None
    world.send(np.ones(4), 0)
    (request or world.start.barrier()).wait()
    assert alive() is None


def test_a_buffer_cannot_be_resized_under_a_call(world):
    out = bytearray(2)
    request = world.start.recv(out, 0)
    with pytest.raises(BufferError):
        out.extend(bytes(1000))
    world.send(b"ab", 0)
    request.wait()
    out.extend(b"c")
    assert out == b"abc"
