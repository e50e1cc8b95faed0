"""Making and destroying groups."""

import os
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from oxccl._torch.meeting import time_limit
from torch.distributed.device_mesh import init_device_mesh
from torch_ranks import on_ranks, same


def check_sum(me, members, group=None):
    dist.all_reduce(tensor := me.own(9), group=group)
    same(tensor, me.all(9)[members].sum(0))


@on_ranks
def test_subgroups(me):
    assert dist.get_backend() == dist.group.WORLD.name() == "oxccl"
    for members in [[1], [0, me.size - 1], list(me.ranks)[1:]]:
        group = dist.new_group(members, group_desc="some")
        if me.rank in members:
            assert group.group_desc == "some"
            check_sum(me, members, group)
            dist.broadcast(tensor := me.own(3), members[-1], group)
            same(tensor, me.values(members[-1], 3))
        dist.destroy_process_group(group)
    pair = sorted([me.rank, me.rank ^ 1])
    group = dist.new_group(pair, use_local_synchronization=True)
    check_sum(me, pair, group)
    dist.destroy_process_group(group)


@on_ranks
def test_a_mesh(me):
    mesh = init_device_mesh(me.device.type, (me.size // 2, 2), mesh_dim_names=("down", "across"))
    check_sum(me, list(me.ranks)[me.rank % 2 :: 2], mesh.get_group("down"))
    check_sum(me, sorted([me.rank, me.rank ^ 1]), mesh.get_group("across"))


@on_ranks
def test_destroying_finishes_calls_and_leaves_nothing_and_the_store_serves_again(me):
    def holdings():
        return threading.active_count(), len(os.listdir("/proc/self/fd"))

    dist.destroy_process_group()
    counts = []
    for backend, late_rank in [("oxccl", 0), ("oxccl", 1), ("cpu:oxccl,cuda:oxccl", 0)]:
        time.sleep(0.1 * (me.rank == late_rank))
        me.init(backend, device_id=me.device if me.device.type == "cuda" else None)
        future = dist.all_reduce(me.own(1 << 20), async_op=True).get_future()
        dist.destroy_process_group()
        assert future.done()
        same(future.value(), [me.all(1 << 20).sum(0)])
        counts.append(holdings())
    assert counts[-1] <= counts[0], counts


def test_the_timeout_is_read_as_the_library_reads_it(tmp_path, monkeypatch):
    monkeypatch.delenv("OXCCL_TIMEOUT", raising=False)
    monkeypatch.setenv("OXCCL_CONF_FILE", str(file := tmp_path / "conf"))
    for text, limit in [("", 7), ("2h", 7200), ("0x10", 16), ("0", None)]:
        file.write_text(f"OXCCL_TIMEOUT={text}")
        assert time_limit(timedelta(seconds=7)) == limit
    monkeypatch.setenv("OXCCL_TIMEOUT", "soon")
    with pytest.raises(RuntimeError, match='OXCCL_TIMEOUT="soon" in the environment is invalid'):
        time_limit(timedelta(seconds=7))


@on_ranks
def test_a_job_key_hides_the_id_and_must_be_the_same(me):
    with mock.patch.dict(os.environ, OXCCL_JOB_KEY="a secret"):
        check_sum(me, list(me.ranks), group := dist.new_group())
    dist.destroy_process_group(group)
    dist.barrier()
    with mock.patch.dict(os.environ, OXCCL_JOB_KEY=f"secret {me.rank}"):
        text = "different OXCCL_JOB_KEY" if me.rank else "rank.* 1"
        with pytest.raises(RuntimeError, match=text):
            dist.new_group(timeout=timedelta(seconds=4 if me.rank == 0 else 60))
    dist.barrier()


@on_ranks
def test_it_claims_only_the_devices_that_exist(me):
    from torch.distributed._shard import sharded_tensor, sharding_spec

    claimed = ["cpu", "cuda"] if torch.cuda.device_count() else ["cpu"]
    assert sorted(device.type for device in dist.group.WORLD._device_types) == claimed
    places = [f"rank:{rank}/{me.device.type}" for rank in me.ranks]
    if claimed == ["cpu"]:
        sharded = sharded_tensor.ones(sharding_spec.ChunkShardingSpec(0, places), me.size, 2)
        sharded.gather(0, whole := None if me.rank else me.zeros(me.size, 2))
        assert whole is None or whole.eq(1).all()
