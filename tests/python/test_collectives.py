"""All-gather, reduce-scatter, broadcast, reduce and all-to-all on arrays with axes."""

import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import peerheap
from arrays import BASIC, OTHERS, Guarded, full, layouts, placements
from ranks import gather
from reductions import COMBINE, inputs, reference, widened

shard_sizes = st.lists(st.integers(0, 5), min_size=1, max_size=3) | st.integers(1, 3).map(lambda ranks: [2] * ranks)


def with_rows(rows, layout):
    shape, order = layout
    return (rows, *shape), (0, *(axis + 1 for axis in order))


def random_bytes(count, seed):
    return torch.from_numpy(np.random.default_rng(seed).integers(0, 256, count, np.uint8))


@given(
    sizes=shard_sizes,
    row=layouts(),
    dtype=st.sampled_from(BASIC + OTHERS),
    places=st.tuples(placements, placements),
)
def test_copies_keep_every_bit(ranks, sizes, row, dtype, places):
    def work(comm):
        # A symmetric array takes the same room on all ranks, so the shard is the front of one.
        x = Guarded(comm, with_rows(max(sizes), row), dtype, places[0])
        out = Guarded(comm, with_rows(sum(sizes), row), dtype, places[1])
        row_bytes = len(x.bytes) // max(*sizes, 1)
        x.bytes.copy_(random_bytes(len(x.bytes), comm.rank))
        shards = [random_bytes(len(x.bytes), rank)[: rows * row_bytes] for rank, rows in enumerate(sizes)]
        shard = x.argument[: sizes[comm.rank]]
        assert comm.all_gather(shard, out.argument, sizes=sizes if len(set(sizes)) > 1 else None) is out.argument
        assert torch.equal(out.bytes.cpu(), torch.cat(shards))

        assert comm.broadcast(x.argument, comm.size - 1) is x.argument
        assert torch.equal(x.bytes.cpu(), random_bytes(len(x.bytes), comm.size - 1))

        parts, turned = (Guarded(comm, with_rows(2 * comm.size, row), dtype, place) for place in places)
        parts.bytes.copy_(random_bytes(len(parts.bytes), comm.rank))
        comm.all_to_all(parts.argument, turned.argument)
        theirs = [random_bytes(len(parts.bytes), rank).tensor_split(comm.size)[comm.rank] for rank in range(comm.size)]
        assert torch.equal(turned.bytes.cpu(), torch.cat(theirs))
        for array in (x, out, parts, turned):
            array.check_guards()

    ranks(len(sizes), work)


@given(
    sizes=shard_sizes,
    row=layouts(),
    dtype=st.sampled_from(BASIC),
    op=st.sampled_from(list(COMBINE)),
    places=st.tuples(placements, placements),
)
def test_reductions_give_the_bits_of_the_reference(ranks, sizes, row, dtype, op, places):
    def work(comm):
        layout = with_rows(sum(sizes), row)
        values = inputs(layout[0], dtype, 0, comm.size)
        with np.errstate(all="ignore"):
            expected = reference(values, dtype, op)
        x, out = Guarded(comm, layout, dtype, places[0]), Guarded(comm, with_rows(max(sizes), row), dtype, places[1])
        x.tensor.copy_(torch.tensor(values[comm.rank]))
        own = sizes[comm.rank]
        comm.reduce_scatter(x.argument, out.argument[:own], op, sizes=sizes)
        np.testing.assert_array_equal(widened(out.tensor[:own]), expected[sum(sizes[: comm.rank]) :][:own])

        comm.reduce(x.argument, 0, op=op)
        np.testing.assert_array_equal(widened(x.tensor), values[comm.rank] if comm.rank else expected)
        x.check_guards()
        out.check_guards()

    ranks(len(sizes), work)


def test_stacks_and_works_in_place(ranks):
    def work(comm):
        stack = comm.all_gather(full(comm, (), comm.rank), full(comm, (3,), -1))
        whole = full(comm, (3, 2, 5, 4), -1).to(memory_format=torch.channels_last)
        whole[comm.rank] = comm.rank + 1
        comm.all_gather(whole[comm.rank], whole)
        gathered = [part.unique().item() for part in whole]
        comm.reduce_scatter(whole, whole[comm.rank])
        return stack.tolist(), gathered, whole[comm.rank].unique().item()

    assert ranks(3, work) == [([0, 1, 2], [1, 2, 3], total) for total in (3, 6, 9)]


def test_sends_tokens_to_their_experts_and_back(ranks):
    def work(comm):
        torch.manual_seed(comm.rank)
        tokens = torch.randn(10 + 7 * comm.rank, 3, 5).to(comm.device)
        experts = torch.randint(0, 3, (len(tokens),)).sort().values.to(comm.device)
        splits = (experts[:, None] == torch.arange(3, device=comm.device)).sum(0)
        received = torch.empty_like(splits)
        inbox = comm.all_to_all(tokens, full(comm, (60, 3, 5), 0), splits=splits, received_splits=received)
        back = comm.all_to_all(inbox * (comm.rank + 2), torch.empty_like(tokens), splits=received)
        assert torch.equal(back, tokens * (experts + 2)[:, None, None])
        assert received.tolist() == [sent[comm.rank] for sent in gather(splits.tolist())]

    ranks(3, work)


def test_an_overflow_is_an_error_on_every_rank(ranks):
    def work(comm):
        splits = torch.tensor([1, 3], device=comm.device)
        with pytest.raises(
            peerheap.InvalidArgument, match="rank 1 would receive 6 rows, and its output has room for 5"
        ):
            comm.all_to_all(full(comm, (4, 8), 1), full(comm, (5, 8), 0), splits=splits)
            comm.synchronize()

    ranks(2, work, on_error=lambda error: None)


def test_ranks_that_differ_in_a_dtype_of_equal_size_are_told(ranks):
    def work(comm):
        with pytest.raises(peerheap.Mismatch) as caught:
            comm.broadcast(full(comm, (6,), 1, torch.int8 if comm.rank else torch.uint8), 0)
            comm.synchronize()
        assert "broadcast(6 int8" in str(caught.value)
        assert "broadcast(6 uint8" in str(caught.value)

    ranks(2, work, on_error=lambda error: None)


def test_refuses_shapes_that_do_not_fit(cpu_ranks):
    def work(comm):
        ones, splits = torch.ones, torch.ones(2, dtype=torch.int64)
        for call, phrase in [
            (lambda: comm.all_gather(ones(2, 3), ones(5, 3)), "out has 5 rows, which do not divide among 2"),
            (lambda: comm.all_gather(ones(2, 3), ones(4, 2)), "(4, 2), and this rank's part is 2 of its 4 rows"),
            (lambda: comm.all_gather(ones(2, 3), ones(12)), "x has shape (2, 3)"),
            (lambda: comm.all_gather(ones(2, 3), ones(4, 3).double()), "x has dtype float32, and out has float64"),
            (lambda: comm.all_gather(ones(2, 3), ones(3, 4).T), "axis 0 must be its outermost"),
            (lambda: comm.all_gather(ones(1, 3, 4), ones(2, 4, 3).mT), "x has strides"),
            (lambda: comm.all_gather(ones(()), ones(())), "out must have an axis"),
            (lambda: comm.all_gather(ones(2), ones(4), sizes=[2, 3]), "sizes is [2, 3], and must add up to 4"),
            (lambda: comm.all_gather(ones(2), ones(4), sizes=[4]), "sizes has 1 entries"),
            (lambda: comm.all_gather(ones(2), ones(4), sizes=[5, -1]), "a size is out of range: -1"),
            (lambda: comm.reduce_scatter(ones(4, dtype=torch.bool), ones(2, dtype=torch.bool)), "x has dtype bool"),
            (lambda: comm.reduce_scatter(ones(4), ones(2), "mean"), "op is 'mean'"),
            (lambda: comm.broadcast(ones(4), 2), "root 2 is out of range"),
            (lambda: comm.all_to_all(ones(3, 2), ones(3, 2)), "x has 3 rows, which do not divide"),
            (lambda: comm.all_to_all(ones(2), ones(2), received_splits=splits), "received_splits needs splits"),
            (lambda: comm.all_to_all(ones(2, 3), ones(2, 4), splits=splits), "a row of out has shape (4,)"),
            (lambda: comm.all_to_all(ones(2), ones(2), splits=splits.int()), "must have 2 of int64"),
        ]:
            with pytest.raises(peerheap.InvalidArgument, match=re.escape(phrase)):
                call()
        comm.barrier()

    cpu_ranks(2, work)
