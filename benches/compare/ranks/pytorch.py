"""A `torch.distributed` backend's rank in the comparison: `pytorch.py SOCKET CAPACITY BACKEND`.

It serves `all_reduce` as `rank.c` does, though in place, and `ddp_step`. `src/job.rs` describes the
requests.
"""

import copy
import functools
import os
import socket
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

# From this many bytes up, the input is rewritten before every call.
REWRITE_FROM = 32 * 1024
WIDTH, LAYERS, BATCH = 1024, 4, 32


def values(rank: int, count: int) -> torch.Tensor:
    """Whole numbers under 1024, so that sums are exact."""
    positions = torch.arange(count) + rank * 7919
    return positions.mul_(2654435761).bitwise_right_shift_(22).bitwise_and_(1023).float()


class AllReduce:
    def __init__(self, count: int) -> None:
        self.input = values(dist.get_rank(), count)
        self.data = self.input.clone()

    def check(self) -> int:
        self.data.copy_(self.input)
        dist.all_reduce(self.data)
        inputs = [values(rank, len(self.data)) for rank in range(dist.get_world_size())]
        return int((self.data != torch.stack(inputs).sum(0)).sum())

    def time(self, calls: int) -> list[int]:
        data, all_reduce, spans = self.data, dist.all_reduce, []
        batch = 1 if data.nbytes >= REWRITE_FROM else calls
        for _ in range(calls // batch):
            dist.barrier()
            data.copy_(self.input)
            dist.barrier()
            start = time.perf_counter_ns()
            for _ in range(batch):
                all_reduce(data)
            spans.append(time.perf_counter_ns() - start)
        return [batch, *spans]


class DdpStep:
    """Forward, backward and SGD, on a perceptron with 16 MiB of gradients."""

    def __init__(self) -> None:
        torch.manual_seed(0)
        layers = [(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS)]
        self.model = nn.Sequential(*(part for layer in layers for part in layer))
        self.batches = torch.randn(dist.get_world_size(), BATCH, WIDTH)
        self.parallel = nn.parallel.DistributedDataParallel(self.model)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3)

    def step(self) -> None:
        self.optimizer.zero_grad()
        self.parallel(self.batches[dist.get_rank()]).square().mean().backward()
        self.optimizer.step()

    def check(self) -> int:
        """Counts the gradients that are not those of one process with every rank's batch."""
        alone = copy.deepcopy(self.model)
        alone.zero_grad()
        alone(self.batches).square().mean().backward()
        self.step()
        wrong = 0
        for own, right in zip(self.model.parameters(), alone.parameters(), strict=True):
            margin = 1e-4 * float(right.grad.abs().max())
            wrong += int((~torch.isclose(own.grad, right.grad, rtol=0, atol=margin)).sum())
        return wrong

    def time(self, calls: int) -> list[int]:
        dist.barrier()
        start = time.perf_counter_ns()
        for _ in range(calls):
            self.step()
        return [calls, time.perf_counter_ns() - start]


@functools.lru_cache(maxsize=1)
def prepare(name: str, count: int) -> AllReduce | DdpStep:
    if name == "all_reduce":
        return AllReduce(count)
    if name == "ddp_step":
        return DdpStep()
    raise ValueError(f"unknown work {name}")


def main(path: str, backend: str, rank: int, ranks: int) -> None:
    dist.init_process_group(backend, f"file://{path}.store", rank=rank, world_size=ranks)
    with socket.socket(socket.AF_UNIX) as controller:
        controller.connect(path)
        controller.sendall(f"{rank} {ranks}\n".encode())
        for request in controller.makefile():
            name, count, calls = request.split()
            work = prepare(name, int(count))
            if int(calls) == 0:
                answer = [work.check()]
            else:
                # Other libraries have had the cores and their caches since the last turn.
                work.time(int(calls) // 4 + 1)
                answer = work.time(int(calls))
            dist.barrier()
            controller.sendall(f"{' '.join(map(str, answer))}\n".encode())
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[3], int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
