"""A torchft replica: `torchft_replica.py DIRECTORY NUMBER LIGHTHOUSE STEPS [DEATH_STEP]`."""

import os
import signal
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torchft
from oxccl.torch import collective_count
from oxccl.torchft import ProcessGroupOxccl
from programs.common import report

number, lighthouse, steps, *death_step = sys.argv[2:]
torch.manual_seed(int(number))
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
group = ProcessGroupOxccl(timedelta(seconds=30))
manager = torchft.Manager(
    pg=group,
    load_state_dict=model.load_state_dict,
    state_dict=model.state_dict,
    min_replica_size=2,
    replica_id=f"replica{number}",
    store_addr="127.0.0.1",
    store_port=store.port,
    rank=0,
    world_size=1,
    lighthouse_addr=lighthouse,
    hostname="127.0.0.1",
)
optimizer = torchft.Optimizer(manager, optimizer)
while manager.current_step() < int(steps):
    optimizer.zero_grad()
    data = torch.randn(8, 4)
    loss = (model(data) - data.sum(1, keepdim=True)).square().mean()
    if death_step == [str(manager.current_step())]:
        # Die in a step that the other replica has begun.
        manager.wait_quorum()
        os.kill(os.getpid(), signal.SIGKILL)
    loss.backward()
    for parameter in model.parameters():
        manager.allreduce(parameter.grad).wait()
    optimizer.step()
assert collective_count(group.parent)
report(number, model.weight[0].tolist())
manager.shutdown(wait=False)
group.shutdown()
