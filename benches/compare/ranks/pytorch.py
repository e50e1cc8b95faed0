"""A `torch.distributed` backend's rank in the comparison: `pytorch.py SOCKET CAPACITY BACKEND`.

It serves `all_reduce` as `rank.c` does, though in place, `ddp_step`, and the work of `models.py`.
`src/job.rs` describes the requests.
"""

import copy
import functools
import os
import socket
import sys
import time
from typing import Protocol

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
        # Other libraries have had the cores and their caches since the last turn.
        self._time(calls // 4 + 1)
        return self._time(calls)

    def _time(self, calls: int) -> list[int]:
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


class Steps(Protocol):
    def step(self) -> None: ...
    def check(self) -> int: ...


class Timed:
    """Times the steps of `work`. Steps that take seconds need no warm-up in each turn."""

    def __init__(self, work: Steps, warms_up: bool) -> None:
        self.check, self._step, self._warms_up = work.check, work.step, warms_up

    def time(self, calls: int) -> list[int]:
        for _ in range(calls // 4 + 1 if self._warms_up else 0):
            self._step()
        dist.barrier()
        start = time.perf_counter_ns()
        for _ in range(calls):
            self._step()
        return [calls, time.perf_counter_ns() - start]


@functools.lru_cache(maxsize=1)
def prepare(name: str, count: int) -> AllReduce | Timed:
    if name == "all_reduce":
        return AllReduce(count)
    if name == "ddp_step":
        return Timed(DdpStep(), warms_up=True)
    # Only this work needs Transformers.
    import models

    if name == "generation":
        return Timed(models.Generation(), warms_up=False)
    return Timed(models.Training({"ddp": False, "fsdp2": True}[name]), warms_up=False)


def main(path: str, backend: str, rank: int, ranks: int) -> None:
    dist.init_process_group(backend, f"file://{path}.store", rank=rank, world_size=ranks)
    with socket.socket(socket.AF_UNIX) as controller:
        controller.connect(path)
        controller.sendall(f"{rank} {ranks}\n".encode())
        for request in controller.makefile():
            name, count, calls = request.split()
            work = prepare(name, int(count))
            answer = work.time(int(calls)) if int(calls) else [work.check()]
            dist.barrier()
            controller.sendall(f"{' '.join(map(str, answer))}\n".encode())
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[3], int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
