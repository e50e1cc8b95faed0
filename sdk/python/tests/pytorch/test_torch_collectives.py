"""Every collective gives the right values: blocking or not, on dense and on strided tensors."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp
from torch.distributed.tensor import DTensor
from torch_ranks import on_ranks, same


def spread(tensor):
    """The same values, with gaps between them."""
    return tensor.new_zeros((*tensor.shape, 2))[..., 0].copy_(tensor)


def call_styles():
    """How to lay a tensor out, and how to make a call."""

    def blocking(function, *arguments, **options):
        assert function(*arguments, **options) is None

    def waiting(function, *arguments, **options):
        function(*arguments, **options, async_op=True).wait()

    return itertools.product([torch.clone, spread], [blocking, waiting])


@on_ranks
def test_all_reduce_reduce_and_broadcast(me):
    root = me.size - 1
    for (lay, call), shape in itertools.product(call_styles(), [(), (0,), (3, 5), (300_001,)]):
        total = me.all(*shape).sum(0)
        call(dist.all_reduce, tensor := lay(me.own(*shape)))
        same(tensor, total)
        call(dist.reduce, tensor := lay(me.own(*shape)), root)
        same(tensor, total if me.rank == root else me.own(*shape))
        call(dist.broadcast, tensor := lay(me.own(*shape)), root)
        same(tensor, me.values(root, *shape))


@on_ranks
def test_operators_on_every_type(me):
    integers = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    for op, combine, dtypes in [
        (ReduceOp.SUM, torch.add, integers + floats),
        (ReduceOp.PRODUCT, torch.mul, integers + floats),
        (ReduceOp.MIN, torch.minimum, integers + floats),
        (ReduceOp.MAX, torch.maximum, integers + floats),
        (ReduceOp.BAND, torch.bitwise_and, integers),
        (ReduceOp.BOR, torch.bitwise_or, integers),
        (ReduceOp.BXOR, torch.bitwise_xor, integers),
    ]:
        for dtype in dtypes:
            dist.all_reduce(tensor := me.own(40, dtype=dtype), op)
            same(tensor, functools.reduce(combine, me.all(40, dtype=dtype)))
        dist.all_reduce(truths := me.own(200) > 2, op)
        same(truths.view(torch.uint8), functools.reduce(combine, me.all(200) > 2).to(torch.uint8))

    for dtype in floats:
        dist.all_reduce(tensor := me.own(40, dtype=dtype), ReduceOp.AVG)
        same(tensor, me.all(40, dtype=dtype).mean(0))
        for factor in [me.rank + 0.5, me.zeros(1, dtype=dtype) + me.rank + 0.5]:
            dist.all_reduce(tensor := me.own(40, dtype=dtype), dist._make_nccl_premul_sum(factor))
            same(tensor, sum(me.values(r, 40, dtype=dtype) * (r + 0.5) for r in me.ranks))
    dist.all_reduce(tensor := me.own(40, dtype=torch.int32), ReduceOp.AVG)
    same(tensor, (me.all(40).sum(0) // me.size).int())
    dist.all_reduce(tensor := me.own(40, dtype=torch.float8_e4m3fn))
    same(tensor.float(), me.all(40).sum(0))


@on_ranks
def test_complex_and_opaque_types(me):
    numbers = torch.view_as_complex(me.all(me.size, 2))
    dist.all_reduce(tensor := numbers[me.rank].clone())
    same(tensor, numbers.sum(0))
    dist.reduce_scatter_tensor(part := numbers.new_zeros(1), numbers[me.rank].conj())
    same(part[0], numbers.sum(0)[me.rank].conj().resolve_conj())
    dist.all_reduce(negated := numbers[me.rank, :1].clone().conj().imag)
    same(negated.resolve_neg(), -numbers.sum(0)[:1].imag)
    for dtype in [torch.bool, torch.float8_e4m3fnuz, torch.uint16]:
        whole = me.zeros(me.size * 3, dtype=dtype)
        dist.all_gather_into_tensor(whole, me.own(3, dtype=dtype))
        same(whole.cpu().float(), me.all(3).cpu().to(dtype).float().flatten())


@on_ranks
def test_all_gather_and_reduce_scatter(me):
    for lay, call in call_styles():
        whole = lay(me.zeros(me.size * 2, 3))
        call(dist.all_gather_into_tensor, whole, lay(me.own(2, 3)))
        same(whole, me.all(2, 3).flatten(0, 1))
        part = lay(me.zeros(2, 3))
        call(dist.reduce_scatter_tensor, part, lay(me.own(me.size * 2, 3)), ReduceOp.AVG)
        same(part, me.all(me.size * 2, 3).mean(0).chunk(me.size)[me.rank])

        for rows in [[2] * me.size, list(me.ranks)]:
            blocks = [lay(me.zeros(count, 3)) for count in rows]
            call(dist.all_gather, blocks, lay(me.own(rows[me.rank], 3)))
            same(blocks, [me.values(rank, rows[rank], 3) for rank in me.ranks])
            part = lay(me.zeros(rows[me.rank], 3))
            call(dist.reduce_scatter, part, [*map(lay, me.own(sum(rows), 3).split(rows))])
            same(part, me.all(sum(rows), 3).sum(0).split(rows)[me.rank])


@on_ranks
def test_gather_and_scatter(me):
    root = 1
    for (lay, call), rows in itertools.product(call_styles(), [[2] * me.size, list(me.ranks)]):
        expected = [me.values(rank, rows[rank], 3) for rank in me.ranks]
        blocks = [lay(me.zeros(count, 3)) for count in rows] if me.rank == root else None
        call(dist.gather, lay(expected[me.rank]), blocks, root)
        same(blocks, expected if me.rank == root else None)
        call(dist.scatter, part := lay(me.zeros(rows[me.rank], 3)), blocks, root)
        same(part, expected[me.rank])


@on_ranks
def test_all_to_all(me):
    def block(source, target):
        # Only rank 1's blocks differ in size, which the others cannot know.
        return me.values(source * me.size + target, 5 if source == target == 1 else 2, 3)

    sent = [block(me.rank, rank) for rank in me.ranks]
    expected = [block(rank, me.rank) for rank in me.ranks]
    rows = [len(part) for part in sent] if me.rank == 1 else None
    for lay, call in call_styles():
        received = [lay(torch.zeros_like(part)) for part in expected]
        call(dist.all_to_all, received, [*map(lay, sent)])
        same(received, expected)
        whole = lay(torch.zeros_like(torch.cat(expected)))
        call(dist.all_to_all_single, whole, lay(torch.cat(sent)), rows, rows)
        same(whole, torch.cat(expected))


@on_ranks
def test_input_and_output_may_overlap(me):
    for place in [me.rank, 0]:
        whole = me.zeros(me.size, 5000)
        dist.all_gather(list(whole), whole[place].copy_(me.own(5000)))
        same(whole, me.all(5000))
        whole = me.own(me.size * 5000)
        dist.reduce_scatter_tensor(part := whole.chunk(me.size)[place], whole)
        same(part, me.all(me.size * 5000).sum(0).chunk(me.size)[me.rank])
    dist.all_to_all_single(whole := me.own(me.size, 5000), whole)
    same(whole, me.all(me.size, 5000)[:, me.rank])


@on_ranks
def test_ranks_may_lay_a_tensor_out_differently(me):
    layout = torch.channels_last if me.rank else torch.contiguous_format
    dist.all_reduce(tensor := me.own(2, 3, 4, 5).contiguous(memory_format=layout))
    same(tensor, me.all(2, 3, 4, 5).sum(0))
    dist.broadcast(tensor := me.zeros(4) if me.rank else me.own(1).expand(4), 0)
    same(tensor, me.values(0, 1).expand(4))


@on_ranks
def test_autograd_and_inference_tensors(me):
    weights = torch.nn.Parameter(me.own(4, 3).t())
    square = (weights * weights).sum()
    dist.all_reduce(weights, async_op=True).wait()
    square.backward()
    same(weights.grad, 2 * me.all(4, 3).sum(0).t())
    with torch.inference_mode():
        tensor = me.own(4, 3).t()
    dist.all_reduce(tensor, async_op=True).wait()
    same(tensor, me.all(4, 3).sum(0).t())


@on_ranks
def test_sparse_tensors_are_summed(me):
    dense = me.all(6, 5) * (me.all(6, 5) > 2)
    dense[0] = 0
    dist.all_reduce(tensor := dense[me.rank].to_sparse(1))
    same(tensor.to_dense(), dense.sum(0))


@on_ranks
def test_coalesced_calls(me):
    sizes = [1, 0, 7]
    for lay, call in call_styles():
        tensors = [lay(me.own(size)) for size in sizes]
        call(dist.all_reduce_coalesced, tensors, ReduceOp.MAX)
        same(tensors, [me.all(size).amax(0) for size in sizes])
        lists = [[lay(me.zeros(size)) for size in sizes] for _ in me.ranks]
        call(dist.all_gather_coalesced, lists, [lay(me.own(size)) for size in sizes])
        same(lists, [[me.values(rank, size) for size in sizes] for rank in me.ranks])

    for device in [None, me.device]:
        wholes = [me.zeros(me.size * size) for size in sizes]
        with dist._coalescing_manager(device=device, async_ops=True) as manager:
            for whole, size in zip(wholes, sizes, strict=True):
                dist.all_gather_into_tensor(whole, me.own(size))
        manager.wait()
        same(wholes, [me.all(size).flatten() for size in sizes])
        parts = [me.zeros(size) for size in sizes]
        with dist._coalescing_manager(device=device):
            for part, whole in zip(parts, wholes, strict=True):
                dist.reduce_scatter_tensor(part, whole)
        same(parts, [me.own(size) * me.size for size in sizes])


@on_ranks
def test_functional_collectives(me):
    group, own, everyones = dist.group.WORLD, me.own(me.size, 3), me.all(me.size, 3)
    same(functional.all_reduce(own, "avg", group).wait(), everyones.mean(0))
    same(functional.broadcast(own, 1, group).wait(), everyones[1])
    same(functional.all_gather_tensor(own, 0, group).wait(), everyones.flatten(0, 1))
    same(
        functional.reduce_scatter_tensor(own, "max", 0, group).wait()[0], everyones.amax(0)[me.rank]
    )
    same(functional.all_to_all_single(own, None, None, group).wait(), everyones[:, me.rank])
    same(functional.all_reduce_coalesced([own, own], "sum", group)[1].wait(), everyones.sum(0))
    dist.all_reduce(unfinished := functional.all_reduce(own, "sum", group))
    same(unfinished.wait(), everyones.sum(0) * me.size)


@on_ranks
def test_calls_in_a_compiled_function(me):
    def traced(tensor):
        dist.all_reduce(tensor)
        return tensor * 2

    def with_a_break(tensor):
        work = dist.all_reduce(tensor, async_op=True)
        work.wait()
        return tensor * 2

    for function in [traced, with_a_break]:
        compiled = torch.compile(function, backend="eager", fullgraph=function is traced)
        same(compiled(spread(me.own(4))), me.all(4).sum(0) * 2)


@on_ranks
def test_the_groups_own_methods(me):
    group = dist.group.WORLD
    group.allreduce(tensor := me.own(2, 3)).wait()
    same(tensor, me.all(2, 3).sum(0))
    group.reduce(tensor := me.own(3), 1, ReduceOp.MIN).wait()
    same(tensor, me.all(3).amin(0) if me.rank == 1 else me.own(3))
    group.broadcast(tensor, 1).wait()
    group.allgather(blocks := list(me.zeros(me.size, 3)), tensor).wait()
    same(blocks, [me.all(3).amin(0)] * me.size)
    assert group.barrier().wait()


@on_ranks
def test_objects(me):
    things = [{"rank": rank, "text": "é" * 1000 * rank} for rank in me.ranks]
    dist.all_gather_object(gathered := [None] * me.size, things[me.rank])
    assert gathered == things
    dist.broadcast_object_list(told := [things[me.rank], me.rank], 1)
    assert told == [things[1], 1]
    gathered = [None] * me.size if me.rank == 1 else None
    dist.gather_object(things[me.rank], gathered, 1)
    dist.scatter_object_list(back := [None], gathered, 1)
    assert back == [things[me.rank]]
    if me.rank == 0:
        dist.send_object_list(things, 1)
    elif me.rank == 1:
        assert dist.recv_object_list(received := [None] * me.size, 0) == 0
        assert received == things


@on_ranks
def test_wrong_arguments_are_refused_and_the_group_goes_on(me):
    four, freed = me.zeros(4), me.zeros(4)
    freed.untyped_storage().resize_(0)
    mesh = dist.device_mesh.init_device_mesh(me.device.type, (me.size,))
    # PyTorch's dispatcher deals with some arguments before the backend can.
    backend = dist.group.WORLD._get_backend(me.device)
    for text, call in {
        "BAND cannot reduce tensors of torch.float32": lambda: dist.all_reduce(four, ReduceOp.BAND),
        "AVG cannot reduce tensors of torch.bool": lambda: dist.all_reduce(four > 0, ReduceOp.AVG),
        "not meta": lambda: backend.allreduce([four.to("meta")]),
        "Tensor has no memory": lambda: dist.broadcast(freed, 0),
        "DTensor has no memory": lambda: backend.allreduce([DTensor.from_local(four, mesh)]),
        "dense tensors": lambda: backend.broadcast([me.own(4).to_sparse()]),
        "no rank 9": lambda: dist.broadcast(four, 9),
        "no rank -1": lambda: dist.isend(four, -1),
        "does not fit 32 bits": lambda: backend.recv_anysource([four], 2**32),
        "list has 1 tensors": lambda: dist.all_gather([four], four),
        "has 3 elements, but its place": lambda: dist.all_gather([four] * me.size, four[:3]),
        "4 elements does not hold": lambda: dist.all_gather_into_tensor(four, four),
        "float32 and torch.int32 differ": lambda: dist.reduce_scatter_tensor(four, four.int()),
        "3 rows, which do not split evenly": lambda: dist.all_to_all_single(four, four[:3]),
        r"do not split as \[4\]": lambda: dist.all_to_all_single(four, four, [4], [4]),
    }.items():
        with pytest.raises(ValueError, match=text):
            call()
    dist.all_reduce(tensor := me.own(4))
    same(tensor, me.all(4).sum(0))
