"""Three processes that use the library through nccl4py, NVIDIA's binding, on host memory.

`nccl.core` takes only GPU buffers, so the collectives go through its lower layer, `nccl.bindings`.
"""

import multiprocessing
from multiprocessing.queues import SimpleQueue

import nccl.core as nccl
import numpy as np
from nccl.bindings import nccl as bindings

INT64 = int(nccl.INT64)
SUM = int(nccl.SUM)


def check_sums(comm: nccl.Communicator, rank: int, size: int) -> None:
    assert (comm.rank, comm.nranks) == (rank, size)
    data = np.arange(1000, dtype=np.int64) + rank
    bindings.all_reduce(data.ctypes.data, data.ctypes.data, data.size, INT64, SUM, comm._comm, 0)
    assert np.array_equal(data, size * np.arange(1000) + sum(range(size)))


def check_properties(comm: nccl.Communicator) -> None:
    """Also makes calls with a config, and in a group."""
    properties = comm.properties
    assert (properties.rank, properties.n_ranks) == (comm.rank, comm.nranks)
    assert not properties.device_api_support and not properties.available_gin_types
    assert comm.team_world.n_ranks == comm.nranks and comm.team_lsa.n_ranks == 1

    own = np.array([properties.comm_hash], dtype=np.uint64)
    hashes = np.zeros(comm.nranks, dtype=np.uint64)
    config = nccl.NCCLCollConfig(max_ctas=2, alg_selection="^symk")._to_lowpp()
    with nccl.group():
        arguments = (own.ctypes.data, hashes.ctypes.data, 1, int(nccl.UINT64), comm._comm, 0)
        bindings.all_gather_config(*arguments, config.ptr)
    assert own[0] != 0 and (hashes == own[0]).all()


def old_rank(rank: int, first_id: bytes, grow_ids: SimpleQueue) -> nccl.Communicator:
    config = nccl.NCCLConfig(blocking=True, comm_name="old")
    comm = nccl.Communicator.init(2, rank, nccl.UniqueId.from_bytes(first_id), config)
    check_sums(comm, rank, 2)
    grow_id = comm.get_unique_id() if rank == 0 else None
    if grow_id is not None:
        grow_ids.put(bytes(grow_id))
    grown = comm.grow(3, grow_id)
    comm.destroy()
    return grown


def run_rank(rank: int, first_id: bytes, grow_ids: SimpleQueue) -> None:
    if rank < 2:
        comm = old_rank(rank, first_id, grow_ids)
    else:
        comm = nccl.Communicator().grow(3, nccl.UniqueId.from_bytes(grow_ids.get()), rank)
    check_sums(comm, rank, 3)
    check_properties(comm)

    comm.suspend()
    assert comm.get_mem_stat(nccl.NcclCommMemStat.GPU_MEM_SUSPENDED) == 1
    comm.resume()
    assert comm.get_mem_stat(nccl.NcclCommMemStat.GPU_MEM_SUSPENDED) == 0

    backwards = comm.split(0, -rank)
    check_sums(backwards, 2 - rank, 3)
    comm.revoke()
    if rank > 0:
        rest = comm.shrink([0])
        check_sums(rest, rank - 1, 2)
        rest.finalize()
        rest.destroy()
    check_sums(backwards, 2 - rank, 3)
    backwards.destroy()
    comm.abort()


if __name__ == "__main__":
    assert bindings.get_version() // 100 == 232
    context = multiprocessing.get_context("spawn")
    shared = (bytes(nccl.get_unique_id()), context.SimpleQueue())
    ranks = [context.Process(target=run_rank, args=(rank, *shared)) for rank in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0, 0, 0]
