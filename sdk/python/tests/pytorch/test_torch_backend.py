"""What PyTorch offers only to a `Backend`, which Python can be from 2.14 on."""

import json
import os
from datetime import timedelta
from unittest import mock

import oxccl
import pytest
import torch
import torch.distributed as dist
from oxccl._torch import is_at_least
from oxccl.torch import collective_count
from torch import nn
from torch._C import _distributed_c10d as c10d
from torch.distributed import _functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch_ranks import PATIENCE, on_ranks, same

pytestmark = pytest.mark.skipif(not is_at_least("2.14"), reason="it needs PyTorch 2.14")


def check_ddp(me, members, group=None):
    """Checks that DDP's C++ averages the gradients of exactly these ranks."""
    model = DistributedDataParallel(nn.Linear(4, 1, bias=False).to(me.device), process_group=group)
    model(me.own(1, 4)).sum().backward()
    torch.testing.assert_close(model.module.weight.grad, me.all(1, 4)[members].mean(0))


@on_ranks
def test_it_shares_a_group_with_another_backend(me):
    group = dist.new_group(backend="cpu:oxccl,cuda:gloo")
    assert dist.get_backend_impl(group, torch.device("cpu")).name() == "oxccl"
    assert isinstance(dist.get_backend_impl(group, torch.device("cuda")), dist.ProcessGroupGloo)
    dist.all_reduce(tensor := me.own(5).cpu(), group=group, async_op=True).wait()
    same(tensor, me.all(5).sum(0).cpu())
    assert collective_count(group) == 1
    dist.destroy_process_group(group)
    assert dist.get_backend_impl().name() == "oxccl"


@on_ranks
def test_the_operators_of_c10d_reach_it(me):
    group, tensor = dist.group.WORLD, me.own(5)
    _, work = torch.ops.c10d.allreduce_(
        [tensor], group.boxed(), torch.classes.c10d.ReduceOp(), None
    )
    dist.Work.unbox(work).wait()
    same(tensor, me.all(5).sum(0))

    whole = me.zeros(me.size * 5)
    operators = torch.ops._c10d_functional
    operators.all_gather_into_tensor_out(me.own(5), me.size, group.group_name, out=whole)
    same(operators.wait_tensor(whole), me.all(5).flatten())

    left, right = (me.rank - 1) % me.size, (me.rank + 1) % me.size
    tensors = [me.zeros(5), me.own(5)]
    results = operators.batch_p2p_ops(
        ["irecv", "isend"], [left, right], [0, 0], tensors, group.group_name
    )
    for result in results:
        operators.wait_tensor(result)
    same(tensors[0], me.values(left, 5))


@on_ranks
def test_a_compiled_function_makes_calls(me):
    def add_all(tensor):
        dist.all_reduce(tensor, group=dist.group.WORLD)
        return functional.all_reduce(tensor, "max", dist.group.WORLD) + 1

    compiled = torch.compile(add_all, fullgraph=True, backend="aot_eager")
    same(compiled(me.own(5)), me.all(5).sum(0) + 1)


@on_ranks
def test_gather_into_one_tensor(me):
    whole = me.zeros(me.size, 3) if me.rank == 1 else None
    dist.gather_single(me.own(3), whole, dst=1)
    assert whole is None or torch.equal(whole, me.all(3))


@on_ranks
def test_hooks_and_dispatch_modes_see_even_the_smallest_call(me):
    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            seen.append(str(function))
            return function(*arguments, **(options or {}))

    group, tensor, seen = dist.new_group(), me.own(1), []
    with Spy():
        dist.all_reduce(tensor, group=group)
    group.register_pre_hook(1, lambda call: seen.append(call.name))
    dist.all_reduce(tensor, group=group)
    assert seen == ["c10d.allreduce_.default", c10d.HookOpName.ALLREDUCE]
    same(tensor, me.all(1).sum(0) * me.size)
    dist.destroy_process_group(group)


@on_ranks
def test_the_flight_recorder_gets_every_call(me):
    with mock.patch.dict(os.environ, TORCH_FR_BUFFER_SIZE="2000"):
        group = dist.new_group(group_desc="recorded")
    hook = None if is_at_least("2.15") else c10d.FlightRecorderHook.attach(group)
    dist.all_reduce(me.own(1), group=group)
    dist.broadcast(me.own(7), 0, group=group, async_op=True).wait()
    dump = c10d._dump_fr_trace_json(**({} if hook else {"backend": "oxccl"}))
    calls = [call for call in json.loads(dump)["entries"] if call["process_group"][1] == "recorded"]
    assert [call["input_sizes"] for call in calls] == [[[1]], [[7]]]
    assert hook is None or hook.remove() is None
    dist.destroy_process_group(group)


@on_ranks
def test_detailed_debugging_compares_shapes(me):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    try:
        group = dist.new_group()
    finally:
        dist.set_debug_level(dist.DebugLevel.OFF)
    dist.all_reduce(tensor := me.own(6), group=group)
    same(tensor, me.all(6).sum(0))
    assert collective_count(group) == 1
    with pytest.raises(RuntimeError, match="mismatch between collectives"):
        dist.all_reduce(me.own(2, 3) if me.rank else me.own(3, 2), group=group)
    dist.barrier()
    dist.destroy_process_group(group)


@on_ranks
def test_a_split_leaves_ranks_out_and_keeps_the_order_given(me):
    members = [me.size - 1, 0]
    if is_at_least("2.15"):
        group = dist.split_group(split_ranks=[members])
    else:
        # This release's function refuses to split a group that is bound to no GPU.
        group = dist.group.WORLD.split_group(members, group_name="split")
    if me.rank not in members:
        assert group in (None, dist.GroupMember.NON_GROUP_MEMBER)
        return
    dist.all_gather_single(whole := me.zeros(2, 3), me.own(1, 3), group=group)
    same(whole, me.all(3)[members])
    assert dist.all_reduce(me.own(3), group=group, async_op=True).wait()
    assert collective_count(group) == 2
    group.shutdown()


def shrinks_and_trains_on(me):
    dist.barrier()
    me.file_barrier("dying")
    if me.rank == 1:
        os._exit(0)
    with pytest.raises(oxccl.PeerGoneError):
        dist.barrier()
    if me.rank == 0:
        dist.group.WORLD.abort()
    if me.size > 3 and me.rank < 3:
        with pytest.raises(oxccl.PeerGoneError, match=r"1 more of the ranks .* than the \[3\]"):
            dist.shrink_group([3])
    if me.rank < 3:
        members = [rank for rank in me.ranks if rank not in (1, 3)]
        dist.shrink_group(sorted(set(me.ranks) - set(members)), shrink_flags=1)
        assert dist.get_world_size() == len(members)
        check_ddp(me, members)
        check_ddp(me, members, dist.new_group())
    me.store("survivors").set(str(me.rank), "")
    me.store("survivors").wait([str(rank) for rank in me.ranks if rank != 1])


def test_a_group_shrinks_past_a_dead_rank(world):
    world.run(shrinks_and_trains_on, dying=[1])


@on_ranks
def test_reconfiguring_drops_and_adds_ranks(me):
    dist.destroy_process_group()
    me.init(enable_reconfigure=True)
    with pytest.raises(ValueError, match="no peers until `reconfigure`"):
        dist.barrier()
    store = me.store("handles")
    store.set(str(me.rank), dist._get_reconfigure_handle())
    everyone = list(me.ranks)
    for uuid, (members, collection) in enumerate(
        [(everyone, set), (everyone[:0:-1], list), (everyone[::-1], list)]
    ):
        me.file_barrier(f"reconfigure-{uuid}")
        handles = collection(store.get(str(rank)).decode() for rank in members)
        if me.rank not in members:
            with pytest.raises(ValueError, match="each rank's handle once"):
                dist._reconfigure(uuid, handles)
            continue
        dist._reconfigure(uuid, handles, timeout=timedelta(seconds=PATIENCE)).wait()
        assert (dist.get_rank(), dist.get_world_size()) == (members.index(me.rank), len(members))
        check_ddp(me, members)
    dist.destroy_process_group()
