"""Each call gives what NumPy would, however it is made."""

import numpy as np
import oxccl
import pytest
from ranks import on_threads

SIZE = 3
COUNTS = [2, 0, 5]


def blocking(world, name, *arguments, **options):
    getattr(world, name)(*arguments, **options)


def started(world, name, *arguments, **options):
    request = getattr(world.start, name)(*arguments, **options)
    request.wait()
    assert request.done()


def in_a_group(world, name, *arguments, **options):
    with world.group() as group:
        getattr(group, name)(*arguments, **options)


def values(rank, count, dtype):
    made = (np.arange(count) % 7 + 10 * rank + 1).astype(dtype)
    made = made * (1 + 2j) if made.dtype.kind == "c" else made
    made.flags.writeable = False
    return made


@pytest.mark.parametrize("dtype", ["int32", "complex64"])
@pytest.mark.parametrize("make", [blocking, started, in_a_group])
@pytest.mark.parametrize("counts", [None, COUNTS], ids=["even", "uneven"])
def test_every_collective(make, dtype, counts):
    blocks = counts or [4] * SIZE
    total, edges = sum(blocks), np.cumsum(blocks)[:-1]
    wholes = [values(rank, total, dtype) for rank in range(SIZE)]
    parts = [values(rank, blocks[rank], dtype) for rank in range(SIZE)]

    def each(world):
        rank = world.rank

        def check(name, data, expected, **options):
            out = None if expected is None else np.zeros_like(expected)
            make(world, name, data, out, **options)
            np.testing.assert_array_equal(out, expected, name)

        def at(root, value):
            return value if rank == root else None

        check("all_reduce", wholes[rank], sum(wholes))
        check("reduce", wholes[rank], at(1, sum(wholes)), root=1)
        check("scan", wholes[rank], sum(wholes[: rank + 1]))
        check("exscan", wholes[rank], sum(wholes[:rank]) if rank else None)
        check("all_gather", parts[rank], np.concatenate(parts), counts=counts)
        check("reduce_scatter", wholes[rank], np.split(sum(wholes), edges)[rank], counts=counts)
        known = counts and (at(2, counts) or ())
        check("gather", parts[rank], at(2, np.concatenate(parts)), root=2, counts=known)
        check("scatter", at(2, wholes[2]), np.split(wholes[2], edges)[rank], root=2, counts=known)
        mine = np.concatenate([np.split(whole, edges)[rank] for whole in wholes])
        check(
            "all_to_all",
            wholes[rank],
            mine,
            counts=counts,
            out_counts=counts and [blocks[rank]] * SIZE,
        )

        data = wholes[1] if rank == 1 else np.zeros(total, dtype)
        make(world, "broadcast", data, root=1)
        np.testing.assert_array_equal(data, wholes[1])
        make(world, "barrier")

    on_threads(SIZE, each)


def test_scans_in_place():
    def each(world):
        inclusive, exclusive = np.full((2, 4), world.rank + 2)
        world.scan(inclusive, op="product")
        world.exscan(exclusive, op="product")
        assert (inclusive == [2, 6, 24][world.rank]).all()
        assert (exclusive == [2, 2, 6][world.rank]).all()
        with pytest.raises(oxccl.InvalidArgumentError, match="a scan has no average"):
            world.scan(inclusive, op="average")

    on_threads(SIZE, each)


def test_calls_in_place():
    def each(world):
        rank = world.rank
        data = np.full((2, 3), rank + 1.0)
        world.all_reduce(data)
        assert (data == 6).all()
        world.reduce(data, root=2)
        assert (data == (18 if rank == 2 else 6)).all()
        table = np.zeros((SIZE, 2), "int64")
        table[rank] = rank + 1
        world.all_gather(table[rank], table)
        assert table.tolist() == [[1, 1], [2, 2], [3, 3]]
        world.reduce_scatter(table, table[rank])
        assert table[rank].tolist() == [3 * (rank + 1)] * 2

    on_threads(SIZE, each)


def test_every_type_and_operator():
    arithmetic = {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}
    bitwise = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
    average = {"average": lambda a, b: (a + b) / 2}
    cases = [(dtype, arithmetic | bitwise) for dtype in "bBhHiIlLqQ"]
    cases += [(dtype, arithmetic | average) for dtype in "efd"]
    cases += [(dtype, {"sum": np.add} | average) for dtype in "FD"]
    cases += [("?", bitwise | {"min": np.minimum, "max": np.maximum})]

    def each(world):
        for dtype, operators in cases:
            inputs = np.array([[0, 0, 1, 5, -3, 100], [0, 1, 0, -6, 9, 101]]).astype(dtype)
            for op, expected in operators.items():
                out = np.zeros(6, dtype)
                world.all_reduce(inputs[world.rank], out, op=op)
                np.testing.assert_array_equal(out, expected(*inputs), f"{op} of {out.dtype}")

    on_threads(2, each)


def test_messages_match_by_tag_and_a_group_lets_all_send_first():
    def each(world):
        after, before = (world.rank + 1) % SIZE, (world.rank - 1) % SIZE
        small, large = bytearray(2), np.zeros(300_000)
        with world.group() as group:
            group.send(np.full(300_000, world.rank + 0.5), after, tag=1)
            group.send(bytes([world.rank, 7]), after, tag=2**32 - 1)
            group.recv(small, before, tag=2**32 - 1)
            group.recv(large, before, tag=1)
        assert small == bytes([before, 7])
        assert (large == before + 0.5).all()

    on_threads(SIZE, each)


def test_a_group_that_raises_makes_no_call_and_takes_none_afterwards():
    with oxccl.init() as world:
        out = bytearray(1)
        with pytest.raises(KeyError), world.group() as group:
            group.all_reduce(b"\1", out)
            raise KeyError
        with pytest.raises(oxccl.InvalidArgumentError, match="the group has ended"):
            group.all_reduce(b"\1", out)
        assert out == b"\0"


def test_split_orders_by_key_and_leaves_out_a_rank_with_no_color():
    def each(world):
        part = world.split(None if world.rank == 1 else 5, key=-world.rank)
        if part is None:
            return None
        ranks = np.zeros(part.size, "int64")
        part.all_gather(np.int64(world.rank), ranks)
        return part.rank, ranks.tolist()

    assert on_threads(SIZE, each) == [(1, [2, 0]), None, (0, [2, 0])]
