"""Rank processes that run checks. Importing torch takes seconds, so many tests share one set."""

import faulthandler
import importlib
import multiprocessing
import multiprocessing.connection
import os
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

PATIENCE = 60
"""The seconds after which a call counts as stuck."""

HEAVY_MODULES = [
    "pytest",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
]


@dataclass
class RankInfo:
    """What a check is told of its rank."""

    rank: int
    size: int
    device: torch.device
    directory: Path

    @property
    def ranks(self):
        return range(self.size)

    def values(self, rank, *shape, dtype=torch.float32):
        """Small whole numbers that differ by rank and place, so that any order of sums is exact."""
        generator = torch.Generator().manual_seed(rank)
        return torch.randint(1, 4, shape, generator=generator).to(dtype).to(self.device)

    def own(self, *shape, dtype=torch.float32):
        return self.values(self.rank, *shape, dtype=dtype)

    def all(self, *shape, dtype=torch.float32):
        return torch.stack([self.values(rank, *shape, dtype=dtype) for rank in self.ranks])

    def zeros(self, *shape, dtype=torch.float32):
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def store(self, name):
        return dist.FileStore(str(self.directory / name), -1)

    def file_barrier(self, name):
        """A barrier that no group's failure reaches."""
        (store := self.store(name)).set(str(self.rank), "")
        store.wait([str(rank) for rank in self.ranks])

    def init(self, backend="oxccl", **options):
        """Makes the default group, by default with the same store each time."""
        options = {"timeout": timedelta(seconds=PATIENCE), "store": self.store("store"), **options}
        dist.init_process_group(backend, rank=self.rank, world_size=self.size, **options)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def on_ranks(check):
    """Makes a test of a function that every rank runs, with the default group made."""

    def test(world):
        world.run(check)

    test.check = check
    return test


class RankPool:
    """Processes that start on first need, and again after a check has failed."""

    def __init__(self, size, device, directories):
        self.size, self.device, self.directories = size, device, directories
        self.processes = {}

    def run(self, check, dying=()):
        """Runs `check` on every rank. It passes if all return, but for those that are `dying`."""
        if not self.processes:
            self.start()
        waiting, failures = {pipe: rank for rank, pipe in enumerate(self.processes)}, []
        for pipe in waiting:
            pipe.send((check.__module__, check.__name__))
        deadline = time.monotonic() + 3 * PATIENCE
        while waiting and (ready := self.wait(waiting, deadline)):
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    failure = pipe.recv()
                except EOFError:
                    failure = None if rank in dying else "its process ended"
                if failure:
                    failures.append(f"rank {rank}: {failure}")
                    deadline = min(deadline, time.monotonic() + 2)
        failures += [f"rank {rank} did not return" for rank in waiting.values()]
        if failures or dying:
            self.stop()
        assert not failures, "\n".join(failures)

    @staticmethod
    def wait(pipes, deadline):
        return multiprocessing.connection.wait(pipes, max(deadline - time.monotonic(), 0))

    def start(self):
        # CUDA does not survive a fork, and an import may have started it.
        context = multiprocessing.get_context("forkserver" if self.device == "cpu" else "spawn")
        context.set_forkserver_preload(HEAVY_MODULES)
        directory = self.directories.mktemp("ranks")
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (theirs, rank, self.size, self.device, directory)
            self.processes[ours] = context.Process(target=run_checks, args=arguments, daemon=True)
            self.processes[ours].start()
            theirs.close()

    def stop(self):
        for process in self.processes.values():
            process.kill()
            process.join()
        self.processes = {}


def run_checks(pipe, rank, size, device, directory):
    os.environ.update(LOCAL_WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME="lo")
    # One process runs many checks, some of which fail a call on purpose.
    os.environ.update(OXCCL_TORCH_CONTINUE_ON_FAILURE="1")
    os.environ.pop("OXCCL_TIMEOUT", None)
    torch.set_num_threads(1)
    faulthandler.enable()
    if device == "cuda":
        device = f"cuda:{rank % torch.cuda.device_count()}"
        torch.cuda.set_device(device)
        torch.cuda.init()
    me = RankInfo(rank, size, torch.device(device), directory)
    while True:
        module, name = pipe.recv()
        faulthandler.dump_traceback_later(2 * PATIENCE)
        try:
            check = getattr(importlib.import_module(module), name)
            if not dist.is_initialized():
                me.init()
            getattr(check, "check", check)(me)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())
        faulthandler.cancel_dump_traceback_later()
