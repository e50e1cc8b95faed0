"""Runs a script under torchrun. Rank 1 is killed in its 25th step of the first attempt, and the
second attempt exits without destroying its group, with calls in flight."""

import itertools
import os
import runpy
import signal
import sys

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

steps = itertools.count(1)


def die_in_time(*_):
    if next(steps) == 25 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and dist.get_rank():
        print("rank 1 is killed", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)


def leave_calls_in_flight():
    dist.irecv(torch.zeros(1))
    future = dist.all_reduce(torch.ones(1 << 22), async_op=True).get_future()
    future.then(lambda done: print(f"last sum {done.value()[0][-1]}\n", end="", flush=True))


register_optimizer_step_pre_hook(die_in_time)
dist.destroy_process_group = leave_calls_in_flight
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
