"""Trains a small classifier with DDP over oxccl, which it never imports.

torchrun --standalone --nproc-per-node 2 train.py
torchrun --standalone --nproc-per-node 2 --max-restarts 3 train.py --checkpoint state.pt
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


def batch(step: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """This rank's points for a step, and the quadrant that each lies in."""
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    points = torch.randn(64, 2, generator=generator).to(device)
    return points, 2 * (points[:, 0] > 0) + (points[:, 1] > 0)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small classifier with DDP.")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--checkpoint", type=Path, help="a file to save to, and to resume from")
    arguments = parser.parse_args()

    device = torch.device("cpu")
    if arguments.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group("oxccl")

    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 4)).to(device)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.2, momentum=0.9)
    done = 0
    if arguments.checkpoint and arguments.checkpoint.exists():
        done, weights, momenta = torch.load(arguments.checkpoint, map_location=device)
        network.load_state_dict(weights)
        optimizer.load_state_dict(momenta)
    model = DistributedDataParallel(network)

    for step in range(done + 1, arguments.steps + 1):
        points, quadrants = batch(step, device)
        loss = nn.functional.cross_entropy(model(points), quadrants)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 != 0:
            continue
        mean = loss.detach()
        dist.all_reduce(mean, dist.ReduceOp.AVG)
        dist.barrier()  # A call that failed on a GPU raises here, before anything is saved.
        if dist.get_rank() == 0:
            print(f"step {step}: loss {mean.item():.6f}", flush=True)
            if arguments.checkpoint:
                unfinished = arguments.checkpoint.with_suffix(".part")
                torch.save((step, network.state_dict(), optimizer.state_dict()), unfinished)
                unfinished.replace(arguments.checkpoint)

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
