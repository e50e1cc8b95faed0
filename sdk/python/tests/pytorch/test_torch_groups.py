"""Making and destroying groups."""

import gc
import os
import socket
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from oxccl import StartupError
from oxccl._torch.operations import runner_of
from oxccl._torch.rendezvous import rendezvous, time_limit
from oxccl.torch import collective_count, create_group, shared_zeros
from torch.distributed.device_mesh import init_device_mesh
from torch_ranks import PATIENCE, on_ranks, same


def check_sum(me, members, group=None):
    dist.all_reduce(tensor := me.own(9), group=group)
    same(tensor, me.all(9)[members].sum(0))


@on_ranks
def test_shared_tensors(me):
    cases = [((300, 401), None), (5, torch.bfloat16), ((), torch.int64), ((0, 3), None)]
    for shape, dtype in cases:
        tensor = shared_zeros(shape, dtype)
        gc.collect()
        same(tensor, torch.zeros(shape, dtype=dtype))
        for _ in range(2):
            dist.all_reduce(tensor.fill_(me.rank + 1))
            same(tensor, torch.full_like(tensor, sum(me.ranks) + me.size))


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
def test_destroying_finishes_calls_and_leaves_nothing_and_the_store_works_again(me):
    def resources():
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
        counts.append(resources())
    assert counts[-1] <= counts[0], counts


def test_the_timeout_is_read_as_the_library_reads_it(tmp_path, monkeypatch):
    monkeypatch.delenv("OXCCL_TIMEOUT", raising=False)
    monkeypatch.setenv("OXCCL_CONF_FILE", str(file := tmp_path / "conf"))
    for text, limit in [("", 7), ("2h", 7200), ("0x10", 16), ("0", None)]:
        file.write_text(f"OXCCL_TIMEOUT={text}")
        assert time_limit(timedelta(seconds=7)) == limit


def environment(**variables):
    """Sets these, and leaves no job key, file of settings or launcher's variable but them."""
    unset = {"OXCCL_JOB_KEY": "", "OXCCL_CONF_FILE": "none", "LOCAL_WORLD_SIZE": ""}
    return mock.patch.dict(os.environ, unset | variables)


@on_ranks
def test_a_job_key_in_a_file_must_be_the_same(me):
    def key_file(key):
        (file := me.directory / f"key-{me.rank}").touch(0o600)
        file.write_text(f"OXCCL_JOB_KEY={key}")
        return environment(OXCCL_CONF_FILE=str(file), LOCAL_WORLD_SIZE=str(me.size))

    for odd_rank, odd_key in [(None, ""), (1, "another key that is long"), (1, ""), (0, "")]:
        with key_file(odd_key if me.rank == odd_rank else "a key that is long enough"):
            del os.environ["OXCCL_JOB_KEY"]
            if odd_rank is None:
                group = create_group(me.store("same-keys"), me.rank, me.size)
                check_sum(me, list(me.ranks), group)
                group.shutdown()
            else:
                with pytest.raises(StartupError, match="the same OXCCL_JOB_KEY"):
                    rendezvous(me.store(f"keys-{odd_rank}-{odd_key}"), me.rank, me.size, PATIENCE)
        dist.barrier()


@on_ranks
def test_one_ranks_bad_setting_fails_every_rank_with_the_reason(me):
    for odd_rank in [0, 1]:
        timeout = "soon" if me.rank == odd_rank else ""
        with (
            environment(OXCCL_TIMEOUT=timeout, LOCAL_WORLD_SIZE=str(me.size)),
            pytest.raises(StartupError, match='OXCCL_TIMEOUT="soon" in the environment is invalid'),
        ):
            create_group(me.store(f"setting-{odd_rank}"), me.rank, me.size)
        dist.barrier()


class RecordingStore:
    """A store that remembers all that was set."""

    def __init__(self):
        self.store, self.values = dist.HashStore(), []

    def set(self, key, value):
        self.values.append(value.encode() if isinstance(value, str) else value)
        self.store.set(key, value)

    def __getattr__(self, name):
        return getattr(self.store, name)


def test_with_no_key_the_store_is_given_too_little_to_hold_a_secret():
    store = RecordingStore()
    with environment(), ThreadPoolExecutor(3) as pool:
        for ranks in list(pool.map(lambda rank: rendezvous(store, rank, 3, PATIENCE), range(3))):
            assert ranks.size == 3
            ranks.close()
    # A socket's name, in hexadecimal. The secret alone would take 64 digits.
    assert len(store.values) == 2
    assert all(len(value) < 64 for value in store.values)


@on_ranks
def test_with_no_key_and_no_launcher_a_subgroup_forms_on_one_host(me):
    with environment():
        group = dist.new_group([0, me.size - 1])
    if me.rank in (0, me.size - 1):
        check_sum(me, [0, me.size - 1], group)
    dist.destroy_process_group(group)


def test_every_rank_hears_why_rank_0_cannot_open_the_rendezvous_server():
    def attempt(rank):
        with pytest.raises(StartupError, match=r"every port in OXCCL_PORT_RANGE=.* is in use"):
            rendezvous(store, rank, 3, PATIENCE)

    store = dist.HashStore()
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        environment(OXCCL_PORT_RANGE=str(taken.getsockname()[1])),
        ThreadPoolExecutor(3) as pool,
    ):
        list(pool.map(attempt, range(3)))


INIT_AND_PRINT = """
import sys, torch.distributed as dist
from oxccl._torch.rendezvous import rendezvous
try:
    rendezvous(dist.FileStore(sys.argv[1], -1), int(sys.argv[2]), 3, 60)
except RuntimeError as error:
    print(type(error).__name__, error)
"""


def test_with_no_key_a_group_across_hosts_is_refused_on_every_rank(tmp_path):
    elsewhere = ["unshare", "--map-current-user", "--net"]
    if subprocess.run([*elsewhere, "true"], check=False).returncode:
        pytest.skip("it needs user namespaces")
    command = [sys.executable, "-c", INIT_AND_PRINT, str(tmp_path / "store")]
    with environment():
        ranks = [
            subprocess.Popen([*prefix, *command, str(rank)], stdout=subprocess.PIPE, text=True)
            for rank, prefix in enumerate([[], [], elsewhere])
        ]
    for said in [rank.communicate()[0] for rank in ranks]:
        assert said.startswith("StartupError"), said
        assert "OXCCL_JOB_KEY is not set" in said
        assert "openssl rand -hex 32" in said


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


@on_ranks
def test_groups_share_one_job(me):
    def resources():
        return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))

    def used_group():
        check_sum(me, list(me.ranks), group := dist.new_group())
        return group

    groups = [used_group()]
    threads, descriptors = resources()
    groups += [used_group() for _ in range(100)]
    assert resources() <= (threads, descriptors + 10)
    assert [collective_count(group) for group in groups] == [1] * len(groups)
    assert groups[0]._get_sequence_number_for_group() == 1
    for group in groups:
        dist.destroy_process_group(group)


@on_ranks
def test_subgroups_of_another_backends_default_group(me):
    dist.destroy_process_group()
    me.init("gloo", store=me.store("gloo"))
    assert collective_count() is None
    everyone = list(me.ranks)
    for members in [everyone[1:], everyone[-1:], everyone, everyone[:2], everyone[1:]]:
        group = dist.new_group(members, backend="oxccl")
        if me.rank in members:
            check_sum(me, members, group)
            # Whether a rank still has a group does not decide how the next group forms.
            if me.rank % 2:
                dist.destroy_process_group(group)
    dist.barrier()
    dist.destroy_process_group()


@on_ranks
def test_closing_the_last_group_finishes_the_calls_of_all(me):
    def start_late(group):
        time.sleep(0.2 * me.rank)
        dist.all_reduce(tensor := me.own(4).cpu(), group=group, async_op=True)
        return tensor

    tensor = start_late(group := create_group(me.store("alone"), me.rank, me.size))
    group.shutdown()
    same(tensor, me.all(4).sum(0).cpu())

    dist.destroy_process_group()
    me.init("gloo", store=me.store("gloo again"))
    groups = [dist.new_group(backend="oxccl") for _ in range(2)]
    tensor = start_late(groups[1])
    dist.destroy_process_group()
    same(tensor, me.all(4).sum(0).cpu())


@on_ranks
def test_groups_that_end_in_the_background_are_freed(me):
    runners = []
    for index in range(3):
        busy, aborted = dist.new_group(), dist.new_group()
        dropped = create_group(me.store(f"dropped-{index}"), me.rank, me.size)
        runners += [weakref.ref(runner_of(group)) for group in (busy, aborted, dropped)]
        dist.barrier()
        time.sleep(0.02 * me.rank)
        work = dist.all_reduce(me.own(4), group=busy, async_op=True)
        dist.destroy_process_group(busy)
        dist.distributed_c10d._abort_process_group(aborted)
        work.wait()
    del busy, aborted, dropped, work
    deadline = time.monotonic() + PATIENCE
    while any(runner() for runner in runners):
        assert time.monotonic() < deadline, [bool(runner()) for runner in runners]
        create_group(dist.HashStore(), 0, 1).shutdown()
        gc.collect()


@on_ranks
def test_a_groups_methods_take_pytorchs_short_forms(me):
    group, timeout = dist.group.WORLD, timedelta(seconds=PATIENCE)
    group.allreduce(tensor := me.own(3), op=dist.ReduceOp.MAX).wait()
    same(tensor, me.all(3).amax(0))
    group.broadcast(tensor := me.own(3), root=1).wait()
    same(tensor, me.values(1, 3))
    group.barrier(timeout=timeout).wait()
    group.monitored_barrier(timeout=timeout)
