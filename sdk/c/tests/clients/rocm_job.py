"""Two threads that use the library through AMD's binding to RCCL, on host memory."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from rocm.bindings import rccl

INT32 = rccl.ncclDataType_t.ncclInt32


def checked(returned: tuple[Any, ...]) -> Any:
    """The last of a function's results, of which the first is its result code."""
    assert returned[0] == rccl.ncclResult_t.ncclSuccess, rccl.ncclGetLastError(None)
    return returned[-1]


def run_rank(rank: int, job: rccl.ncclUniqueId) -> list[int]:
    comm = checked(rccl.ncclCommInitRank(2, job, rank))
    data = np.array([1, 2, 3], dtype=np.int32) + 10 * rank
    sums = np.zeros_like(data)
    checked(rccl.ncclAllReduce(data, sums, 3, INT32, rccl.ncclRedOp_t.ncclSum, comm, None))
    assert sums.tolist() == [12, 14, 16]

    # Each rank sends one element to rank 0, and two to rank 1.
    count = rank + 1
    received = np.zeros(2 * count, dtype=np.int32)
    blocks = (data, [1, 2], [0, 1], received, [count, count], [0, count])
    checked(rccl.ncclAllToAllv(*blocks, INT32, comm, None))
    checked(rccl.ncclCommDestroy(comm))
    return list(received)


if __name__ == "__main__":
    job = checked(rccl.ncclGetUniqueId())
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(run_rank, [0, 1], [job, job])) == [[1, 11], [2, 3, 12, 13]]
