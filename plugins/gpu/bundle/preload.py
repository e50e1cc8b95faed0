"""Runs PyTorch's own "nccl" back end on oxccl: `preload.py LIBNCCL [SETUP...]`, or `--list`.

Each setup is two processes with the library in `LD_PRELOAD`, which share a GPU if there is only
one. Each check has a group of its own, so that one failure does not cause the next.
"""

import ctypes
import faulthandler
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]

dist = torch.distributed
RANKS = 2
COUNT = 5000
SECONDS = 18
NCCL_FLOAT, NCCL_SUM = 7, 0
SETUPS = {
    "eager": {},
    "expandable": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    "pooled": {
        "PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync",
        "TORCH_NCCL_USE_COMM_NONBLOCKING": "1",
    },
    "pluginless": {"OXCCL_PLUGIN_PATH": ""},
}
VARIABLES = {
    "OXCCL_TIMEOUT": "10",
    "NCCL_SOCKET_IFNAME": "lo",
    # At a communicator's first error PyTorch would otherwise sleep for a minute, and then exit.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "50",
}


def data(rank: int, count: int = COUNT) -> Any:
    """What a rank gives: small whole numbers, which every type holds exactly."""
    return (torch.arange(count, device="cuda") % 5 + rank + 1).float()


def same(found: Any, expected: Any) -> None:
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def communicator(group: Any) -> ctypes.c_void_p:
    """The `ncclComm_t` of a group that has made a call."""
    return ctypes.c_void_p(group._get_backend(torch.device("cuda"))._comm_ptr())


def latest_error(comm: ctypes.c_void_p | None = None) -> str:
    function = ctypes.CDLL(None).ncclGetLastError
    function.restype = ctypes.c_char_p
    return str(function(comm).decode())


def all_reduce(rank: int, group: Any) -> None:
    a, b, op = data(0), data(1), dist.ReduceOp
    results = [(op.SUM, a + b), (op.PRODUCT, a * b), (op.MIN, a), (op.MAX, b), (op.AVG, a + 0.5)]
    for dtype in torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.uint8:
        for operator, expected in results if dtype.is_floating_point else results[:-1]:
            values = data(rank).to(dtype)
            dist.all_reduce(values, operator, group)
            same(values, expected.to(dtype))
    for count in 0, 1, 10_000_001:
        values = data(rank, count)
        dist.all_reduce(values, group=group, async_op=True).wait()
        same(values, data(0, count) + data(1, count))


def rooted(rank: int, group: Any) -> None:
    values, parts = data(rank), [data(9), data(9)]
    dist.broadcast(values, 1, group)
    same(values, data(1))
    dist.reduce(values, 1, group=group)
    same(values, data(1) * (rank + 1))
    dist.gather(data(rank), None if rank else parts, 0, group)
    dist.scatter(values, None if rank else parts[::-1], 0, group)
    same(values, data(1 - rank))


def blocks(rank: int, group: Any) -> None:
    whole, part = data(9, RANKS * COUNT), data(9)
    dist.all_gather_into_tensor(whole, data(rank), group)
    same(whole, torch.cat([data(0), data(1)]))
    dist.reduce_scatter_tensor(part, whole, group=group)
    same(part, data(rank) * RANKS)
    dist.all_to_all_single(whole, torch.cat([data(rank), data(rank + 2)]), group=group)
    same(whole, torch.cat([data(2 * rank), data(2 * rank + 1)]))
    sizes = [0, COUNT] if rank == 0 else [COUNT, 0]
    dist.all_to_all_single(part, data(rank), sizes, sizes, group)
    same(part, data(1 - rank))
    uneven, names = [data(9, 3), data(9, 4)], [None, None]
    dist.all_gather(uneven, data(rank, 3 + rank), group)
    same(uneven, [data(0, 3), data(1, 4)])
    dist.all_gather_object(names, "x" * rank, group)
    assert names == ["", "x"], names
    dist.barrier(group)


def messages(rank: int, group: Any) -> None:
    values, peer, large = data(rank), 1 - rank, 3_000_000
    (dist.recv if rank else dist.send)(values, peer, group)
    same(values, data(0))
    values = data(9, large)
    both = [(dist.isend, data(rank, large)), (dist.irecv, values)]
    for work in dist.batch_isend_irecv([dist.P2POp(*one, peer, group) for one in both]):
        work.wait()
    same(values, data(peer, large))


def subgroup(rank: int, _group: Any) -> None:
    alone, values = dist.new_group([1]), data(rank)
    if rank == 1:
        dist.all_reduce(values, group=alone)
        dist.destroy_process_group(alone)
    dist.all_reduce(values)
    same(values, data(0) + data(1))


def premul_sum(rank: int, group: Any) -> None:
    for factor in rank + 2.0, torch.tensor([rank + 2.0], device="cuda"):
        values = data(rank)
        dist.all_reduce(values, torch._C._distributed_c10d._make_nccl_premul_sum(factor), group)
        same(values, 2 * data(0) + 3 * data(1))


def pinned(rank: int, group: Any) -> None:
    """Pinned buffers, which PyTorch never passes, keep to the stream's order."""
    dist.all_reduce(data(rank), group=group)
    values, on_host = data(rank), torch.zeros(COUNT).pin_memory()
    ends, middle = ctypes.c_void_p(values.data_ptr()), ctypes.c_void_p(on_host.data_ptr())
    rest = ctypes.c_size_t(COUNT), NCCL_FLOAT, NCCL_SUM, communicator(group), None
    torch.cuda._sleep(50_000_000)
    for buffers in (ends, middle), (middle, middle), (middle, ends):
        assert ctypes.CDLL(None).ncclAllReduce(*buffers, *rest) == 0
    same(values, 4 * (data(0) + data(1)))


def graph(rank: int, group: Any) -> None:
    source, captured = data(rank), torch.cuda.CUDAGraph()
    dist.all_reduce(data(rank), group=group)
    with torch.cuda.graph(captured):
        values = source + 1
        dist.all_reduce(values, group=group)
    for turn in range(3):
        source.copy_(data(rank + turn))
        captured.replay()
        same(values, data(turn + 1) + data(turn + 2))
    captured.reset()


def ddp(rank: int, group: Any) -> None:
    def train(wrap: Callable[[Any], Any], rows: slice) -> list[Any]:
        torch.manual_seed(0)
        layers = torch.nn.Linear(64, 512), torch.nn.Tanh(), torch.nn.Linear(512, 1)
        model = wrap(torch.nn.Sequential(*layers).cuda())
        for batch in torch.randn(4, 8 * RANKS, 64).cuda():
            model.zero_grad()
            model(batch[rows]).square().mean().backward()
            for parameter in model.parameters():
                parameter.data -= 0.01 * parameter.grad
        return list(model.parameters())

    parallel = torch.nn.parallel.DistributedDataParallel
    shared = train(lambda model: parallel(model, process_group=group), slice(rank, None, RANKS))
    torch.testing.assert_close(shared, train(lambda model: model, slice(None)))


def diagnosed(rank: int, _group: Any) -> None:
    """A call that NCCL would hang in is diagnosed, and holds its stream. So oxccl serves it."""
    doomed = dist.new_group()
    dist.all_reduce(data(rank, 7 + rank), group=doomed)
    comm, state = communicator(doomed), ctypes.c_int(0)
    while state.value == 0:
        assert ctypes.CDLL(None).ncclCommGetAsyncError(comm, ctypes.byref(state)) == 0
    why, is_held = latest_error(comm), not torch.cuda.current_stream().query()
    dist.distributed_c10d._abort_process_group(doomed)
    torch.cuda.synchronize()
    assert "all_reduce" in why and is_held, why


def refused(rank: int, group: Any) -> None:
    try:
        dist.all_reduce(data(rank), group=group)
    except dist.DistBackendError as error:
        assert "there is no device plugin" in str(error), error
    else:
        raise AssertionError("a GPU's buffer was taken with no plugin")


CHECKS = [all_reduce, rooted, blocks, messages, subgroup, premul_sum, pinned]
CHECKS += [graph, ddp, diagnosed]


def run_rank(setup: str, rank: int, store: str) -> bool:
    """Runs every check, and says whether all passed."""
    faulthandler.enable()
    faulthandler.dump_traceback_later(SECONDS, exit=True)
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    # With a device, groups are split from the first. Without, each joins at its first call.
    eager = None if setup == "expandable" else device
    limit = timedelta(seconds=SECONDS)
    dist.init_process_group("nccl", store, limit, RANKS, rank, device_id=eager)
    passed = True
    for check in [refused] if setup == "pluginless" else CHECKS:
        start = time.monotonic()
        try:
            group = dist.new_group()
            check(rank, group)
            dist.destroy_process_group(group)
            if rank == 0:
                print(f"{setup}: {check.__name__} in {time.monotonic() - start:.1f} s", flush=True)
        except Exception:
            passed, trace = False, traceback.format_exc(limit=3)[:1200]
            heading = f"{setup}: {check.__name__} FAILED on rank {rank}"
            print(f"{heading}\n{trace}latest error: {latest_error()}", flush=True)
    dist.destroy_process_group()
    return passed


def run_setup(library: Path, setup: str) -> bool:
    """Starts the ranks of a setup, and says whether both ended well."""
    variables = VARIABLES | SETUPS[setup] | {"LD_PRELOAD": str(library)}
    with tempfile.TemporaryDirectory() as directory:
        store = (Path(directory) / "store").as_uri()
        start = [sys.executable, __file__, "--rank"]
        commands = ([*start, str(rank), setup, store] for rank in range(RANKS))
        ranks = [subprocess.Popen(command, env=os.environ | variables) for command in commands]
        statuses = [rank.wait() for rank in ranks]
    print(f"{setup}: the ranks ended with {statuses}", flush=True)
    return not any(statuses)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--rank", number, name, address]:
            sys.exit(not run_rank(name, int(number), address))
        case ["--list"]:
            print(*SETUPS, sep="\n")
        case [path, *names] if set(names) <= set(SETUPS):
            outcomes = [run_setup(Path(path).resolve(True), name) for name in names or SETUPS]
            sys.exit(not all(outcomes))
        case _:
            sys.exit(f"usage: preload.py LIBNCCL [{'|'.join(SETUPS)}]...")
