"""Times a 2-rank all-reduce of f32 through PyTorch's own back ends: `peers.py BYTES`.

Gloo runs with both ranks on one GPU, or on the CPU if PyTorch sees none. NCCL refuses two ranks on
one GPU, so it runs only where there are two.
"""

import sys
import tempfile
import time
from pathlib import Path

import torch  # type: ignore[import-not-found, unused-ignore]

RANKS = 2
ROUNDS = 20


def measure(rank: int, size: int, directory: str) -> None:
    """Prints, from rank 0, the time of a call in each back end that can run."""
    dist, gpus = torch.distributed, torch.cuda.device_count()
    store = (Path(directory) / "store").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS)
    setups = [("gloo", "cuda:0", "one GPU") if gpus else ("gloo", "cpu", "the CPU")]
    if gpus >= RANKS and dist.is_nccl_available():
        setups.append(("nccl", f"cuda:{rank}", "two GPUs"))
    elif rank == 0:
        print(f"nccl: not run, with {gpus} of {RANKS} GPUs", flush=True)

    for backend, device, where in setups:
        if gpus:
            torch.cuda.set_device(device)
        group = dist.new_group(backend=backend)
        values = torch.ones(size // 4, device=device)
        dist.all_reduce(values, group=group)
        # Reading an element waits for the GPU.
        values[0].item()
        start = time.perf_counter()
        for _ in range(ROUNDS):
            dist.all_reduce(values, group=group)
        last = values[-1].item()
        seconds = (time.perf_counter() - start) / ROUNDS
        if last != RANKS ** (1 + ROUNDS):
            sys.exit(f"{backend} gave the wrong sum, {last}")
        if rank == 0:
            rate = size / seconds / 1e9
            print(f"{backend} on {where}: {seconds * 1e6:.0f} us, {rate:.2f} GB/s", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(measure, (int(sys.argv[1]), scratch), nprocs=RANKS)
