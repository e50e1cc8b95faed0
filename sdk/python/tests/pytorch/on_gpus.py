"""A short check of the backend on CUDA tensors: `python on_gpus.py [DEVICE]`.

It starts two ranks, which share a GPU if there is only one. Each case has a group of its own and is
reported by itself, so one run shows every fault. It needs PyTorch and oxccl, and no other file.
"""

import copy
import faulthandler
import os
import subprocess
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from functools import partial

LIMIT = float(os.getenv("OXCCL_TEST_SECONDS", "120"))
"""After this many seconds a rank shows where it is, and exits."""


def launch(device):
    environment = {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_WORLD_SIZE": "2", **os.environ}
    # One case fails a call on purpose, and a case that fails by accident must not hide the rest.
    environment["OXCCL_TORCH_CONTINUE_ON_FAILURE"] = "1"
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, __file__, device, f"{directory}/store"]
        ranks = [subprocess.Popen([*command, rank], env=environment) for rank in "01"]
        codes = [rank.wait() for rank in ranks]
    print(f"FAILED: the ranks ended with {codes}" if any(codes) else "all cases passed")
    return any(codes)


if len(sys.argv) < 3:
    sys.exit(launch(sys.argv[1] if sys.argv[1:] else "cuda"))

faulthandler.enable()

# The launcher is spared the seconds that these take.
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch import nn  # noqa: E402

faulthandler.dump_traceback_later(LIMIT, exit=True)

RANK, LARGE = int(sys.argv[3]), (1 << 22) + 3
PEER = 1 - RANK
DEVICE = torch.device(sys.argv[1])
if DEVICE.type == "cuda":
    DEVICE = torch.device("cuda", RANK % torch.cuda.device_count())
    torch.cuda.set_device(DEVICE)


def values(rank, count, dtype=torch.float32):
    return (torch.arange(count, device=DEVICE) % 13 + 20 * rank).to(dtype)


def total(count, dtype=torch.float32):
    return values(0, count, dtype) + values(1, count, dtype)


def zeros(count):
    return torch.zeros(count, device=DEVICE)


def spread(tensor):
    """The same values, with gaps between them."""
    return tensor.new_zeros(len(tensor), 2)[:, 0].copy_(tensor)


def same(actual, expected):
    assert actual.device == expected.device
    assert torch.equal(actual, expected), f"{actual} is not {expected}"


def all_reduce(group):
    for count in [1, 0, 1000, LARGE]:
        dist.all_reduce(tensor := values(RANK, count), group=group)
        same(tensor, total(count))


def types_and_operators(group):
    for dtype in [torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.uint8]:
        dist.all_reduce(tensor := values(RANK, 99, dtype), group=group)
        same(tensor, total(99, dtype))
    for op, expected in [
        (dist.ReduceOp.AVG, total(99) / 2),
        (dist.ReduceOp.MAX, values(1, 99)),
        (dist._make_nccl_premul_sum(0.25), total(99) / 4),
    ]:
        dist.all_reduce(tensor := values(RANK, 99), op, group)
        same(tensor, expected)


def every_collective(group, lay=lambda tensor: tensor, async_op=False):
    def call(function, *arguments):
        if work := function(*arguments, group=group, async_op=async_op):
            work.wait()

    both = [values(0, 5000), values(1, 5000)]
    call(dist.all_reduce, tensor := lay(values(RANK, 5000)))
    same(tensor, total(5000))
    call(dist.reduce, tensor := lay(values(RANK, 5000)), 1)
    same(tensor, total(5000) if RANK else both[0])
    call(dist.broadcast, tensor := lay(values(RANK, 5000)), 1)
    same(tensor, both[1])
    call(dist.all_gather_into_tensor, whole := lay(zeros(10000)), lay(both[RANK]))
    same(whole, torch.cat(both))
    call(dist.all_gather, blocks := [lay(zeros(3)), lay(zeros(4))], lay(values(RANK, 3 + RANK)))
    same(torch.cat(blocks), torch.cat([values(0, 3), values(1, 4)]))
    call(dist.reduce_scatter_tensor, tensor := lay(zeros(2500)), lay(both[RANK]))
    same(tensor, total(5000).chunk(2)[RANK])
    call(dist.all_to_all_single, tensor := lay(zeros(5000)), lay(both[RANK]))
    same(tensor, torch.cat([part.chunk(2)[RANK] for part in both]))
    blocks = [lay(zeros(5000)), lay(zeros(5000))] if RANK else None
    call(dist.gather, lay(both[RANK]), blocks, 1)
    call(dist.scatter, tensor := lay(zeros(5000)), blocks and blocks[::-1], 1)
    same(tensor, both[PEER])
    call(dist.barrier)


def async_collectives(group):
    every_collective(group, async_op=True)


def strided_collectives(group):
    every_collective(group, spread)


def strided_async_collectives(group):
    every_collective(group, spread, async_op=True)


def objects(group):
    dist.all_gather_object(gathered := [None, None], {"rank": RANK}, group)
    assert gathered == [{"rank": 0}, {"rank": 1}]


def sends_and_receives(group):
    counts = {1: 5, 2: LARGE}
    sends = [dist.isend(values(RANK, count), PEER, group, tag) for tag, count in counts.items()]
    for tag, lay in [(2, torch.clone), (1, spread)]:
        dist.recv(tensor := lay(zeros(counts[tag])), PEER, group, tag)
        same(tensor, values(PEER, counts[tag]))
    assert all(send.wait() for send in sends)
    pairs = [(dist.irecv, tensor := zeros(LARGE)), (dist.isend, values(RANK, LARGE))]
    for work in dist.batch_isend_irecv([dist.P2POp(*pair, PEER, group) for pair in pairs]):
        work.wait()
    same(tensor, values(PEER, LARGE))
    for source, lay in [(0, torch.clone), (1, spread)]:
        tensor = lay(values(RANK, LARGE))
        (dist.send if source == RANK else dist.recv)(tensor, PEER, group)
        same(tensor, values(source, LARGE))


def overlap(group):
    """Rank 0 computes, and reads the answer, while its call still waits for rank 1."""
    tensor, other = values(RANK, LARGE), zeros(4)
    # A first call, and a kernel's first launch, may wait for the peer.
    dist.all_reduce(tensor.clone(), group=group, async_op=True).wait()
    assert other.add_(1).sum().item() == 4
    dist.barrier(group)
    if RANK == 0:
        work = dist.all_reduce(tensor, group=group, async_op=True)
        assert other.add_(1).sum().item() == 8
        assert not work.is_completed()
        dist.send(torch.zeros(1), 1, group)
    else:
        dist.recv(torch.zeros(1), 0, group)
        work = dist.all_reduce(tensor, group=group, async_op=True)
    work.wait()
    same(tensor, total(LARGE))


def calls_in_a_row(group):
    tensor = values(RANK, 4096).view(64, 64)
    works = [dist.all_reduce(view, group=group, async_op=True) for view in (tensor, tensor.t())]
    dist.all_reduce(tensor, group=group)
    assert all(work.wait() for work in works)
    same(tensor.flatten(), total(4096) * 4)


def futures(group):
    future = dist.all_reduce(values(RANK, LARGE), group=group, async_op=True).get_future()
    same(future.then(lambda done: done.value()[0] * 2).wait(), total(LARGE) * 2)


def the_current_stream(group):
    """The input is written late, and on a stream that does not wait for the default one."""
    own, expected, tensor = values(RANK, LARGE), total(LARGE), zeros(LARGE)
    dist.all_reduce(tensor, group=group)
    for async_op in [False, True]:
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000 * (1 + RANK))
            tensor.copy_(own)
            if work := dist.all_reduce(tensor, group=group, async_op=async_op):
                work.wait()
            same(tensor.clone(), expected)
            torch.cuda._sleep(50_000_000 * (2 - RANK))
            tensor.copy_(own)
            send = dist.isend(tensor, PEER, group, tag=1)
            dist.recv(tensor, PEER, group, tag=1)
            send.wait()
            same(tensor, values(PEER, LARGE))
            torch.cuda._sleep(50_000_000 * (2 - RANK))
            tensor.copy_(own)
            (dist.recv if RANK else dist.send)(tensor, PEER, group)
            same(tensor.clone(), values(0, LARGE))


def train(spread_over_ranks):
    """The weights that a model ends with, and those of one process with both ranks' data."""
    torch.manual_seed(0)
    alone = nn.Sequential(nn.Linear(7, 24), nn.Tanh(), nn.Linear(24, 7)).to(DEVICE)
    model = spread_over_ranks(copy.deepcopy(alone))
    data = torch.randn(2, 5, 7).to(DEVICE)
    for network, batch in [(alone, data), (model, data[RANK])]:
        for _ in range(4):
            network.zero_grad()
            (network(batch) - 1).square().mean().backward()
            with torch.no_grad():
                for weights in network.parameters():
                    weights -= 0.1 * weights.grad
    return [*model.parameters()], [*alone.parameters()]


def ddp(group):
    options = {"process_group": group, "bucket_cap_mb": 1e-4}
    torch.testing.assert_close(*train(partial(nn.parallel.DistributedDataParallel, **options)))


def dtensor(group):
    from torch.distributed.tensor import Shard, distribute_tensor

    whole = values(0, 72).view(9, 8)
    mesh = dist.DeviceMesh.from_group(group, DEVICE.type)
    tensor = distribute_tensor(whole, mesh, [Shard(0)]).redistribute(placements=[Shard(1)])
    same((tensor @ tensor.t()).full_tensor(), whole @ whole.t())


def fsdp2(group):
    from torch.distributed.fsdp import fully_shard

    # DTensor's caches take meshes with the same names for the same mesh.
    mesh = dist.DeviceMesh.from_group(group, DEVICE.type, mesh_dim_names=("shards",))
    shards, expected = train(partial(fully_shard, mesh=mesh))
    torch.testing.assert_close([shard.full_tensor() for shard in shards], expected)


def a_failure_in_another_group(group):
    """On a GPU the call itself cannot raise, so a barrier of any group does."""
    other = dist.new_group(backend="oxccl")
    dist.all_reduce(zeros(4), group=other)
    dist.barrier(other)
    dist.barrier()
    try:
        dist.all_reduce(zeros(4 + RANK), group=other)
        dist.barrier(group)
    except RuntimeError as error:
        assert "count 5" in str(error), error
    else:
        raise AssertionError("calls that differ went unnoticed")
    dist.barrier()
    dist.destroy_process_group(other)


def graphs(group):
    tensor, passed, graph = zeros(1000), zeros(1000), torch.cuda.CUDAGraph()
    transfer = partial(dist.recv, passed) if RANK else partial(dist.send, tensor)
    dist.all_reduce(tensor, group=group, async_op=True).wait()
    transfer(PEER, group)
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor, group=group)
        dist.all_reduce(tensor, group=group, async_op=True).wait()
        transfer(PEER, group)
    for scale in range(3):
        tensor.copy_(values(RANK, 1000) * scale)
        graph.replay()
        same(tensor, total(1000) * scale * 2)
        same(passed, tensor * RANK)


def passes(case):
    began = time.monotonic()
    group = dist.new_group(backend="oxccl", timeout=timedelta(seconds=LIMIT / 6))
    try:
        case(group)
        dist.barrier(group)
        fault = ""
    except Exception:
        fault = traceback.format_exc(-5)
        group.abort()
    outcome = f"{'FAILED' if fault else 'ok'} {case.__name__}"
    print(f"rank {RANK}: {outcome}, {time.monotonic() - began:.1f} s\n{fault}", end="", flush=True)
    dist.barrier()
    dist.destroy_process_group(group)
    return not fault


CASES = [all_reduce, types_and_operators, every_collective, async_collectives, strided_collectives]
CASES += [strided_async_collectives, objects, sends_and_receives, overlap, calls_in_a_row, futures]
CASES += [the_current_stream, graphs] if DEVICE.type == "cuda" else []
CASES += [a_failure_in_another_group, ddp, dtensor, fsdp2]

torch.set_num_threads(1)
dist.init_process_group("gloo", store=dist.FileStore(sys.argv[2], 2), rank=RANK, world_size=2)
outcomes = [passes(case) for case in CASES]
dist.destroy_process_group()
sys.exit(not all(outcomes))
