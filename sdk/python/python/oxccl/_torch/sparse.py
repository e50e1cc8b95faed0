"""The sum of sparse tensors, which DDP needs for sparse gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .._errors import InvalidArgumentError
from .runner import Runner
from .work import FinishedWork, Work


def all_reduce(runner: Runner, tensor: Tensor, op: Any) -> Work:
    """Gathers every rank's entries and sums them. It blocks, to learn the number of entries."""
    if hash(op) != hash(ReduceOp.SUM):
        raise InvalidArgumentError("sparse tensors can only be summed")

    def gather(own: Tensor, rows: list[int]) -> Tensor:
        whole = own.new_empty((sum(rows), *own.shape[1:]))
        calls = runner.calls("sparse_all_reduce", [own])
        calls.all_gather(whole.split_with_sizes(rows), own)
        runner.run(calls, is_async=False)
        return whole

    own = tensor.detach().coalesce()
    header = torch.tensor([[len(own.values()), hash((own.sparse_dim(), *own.shape))]], device="cpu")
    rows, shapes = gather(header, [1] * runner.size).t().tolist()
    if len(set(shapes)) > 1:
        raise InvalidArgumentError(
            f"not all ranks' sparse tensors have the shape {list(own.shape)}"
        )
    indices, values = gather(own.indices().t(), rows).t(), gather(own.values(), rows)
    total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=False)
    with torch.no_grad():
        tensor.copy_(total.coalesce())
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()
    return FinishedWork([tensor])
