from typing import get_args

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import peerheap
from arrays import BASIC, Guarded, full, layouts, placements, symmetric
from peerheap._collectives import Algorithm
from reductions import COMBINE, inputs, reference, widened


@given(
    size=st.sampled_from([1, 2, 3, 4]),
    layout=layouts(),
    dtype=st.sampled_from(BASIC),
    op=st.sampled_from(list(COMBINE)),
    algorithm=st.sampled_from(get_args(Algorithm)),
    source=placements,
    target=st.none() | placements,
    seed=st.integers(0, 2**32),
)
def test_equals_numpy_bit_for_bit(ranks, size, layout, dtype, op, algorithm, source, target, seed):
    def work(comm):
        values = inputs(layout[0], dtype, seed, size)
        x = Guarded(comm, layout, dtype, source)
        out = Guarded(comm, layout, dtype, target) if target else x
        x.tensor.copy_(torch.tensor(values[comm.rank]))

        assert comm.all_reduce(x.argument, out.argument if target else None, op, algorithm=algorithm) is out.argument
        comm.synchronize()
        np.testing.assert_array_equal(widened(out.tensor), reference(values, dtype, op), strict=True)
        if target:
            assert torch.equal(x.tensor.cpu(), torch.tensor(values[comm.rank]).to(x.tensor.dtype))
        x.check_guards()
        out.check_guards()

    ranks(size, work, workspace_bytes=1 << 20)


def test_a_ring_rounds_at_each_hop_and_gives_all_ranks_one_result(ranks):
    def work(comm):
        def sums(**options):
            x = torch.full((3 * 64,), 256 if comm.rank == 0 else 1, dtype=torch.bfloat16, device=comm.device)
            return comm.all_reduce(x, **options)[::64].tolist()

        return sums(), sums(order="any", algorithm="ring")

    # 256 + 1 is 256 in bfloat16, and only the first slice has rank 0 as its last.
    assert ranks(3, work) == [([258, 258, 258], [258, 256, 256])] * 3


def test_takes_a_buffer_and_a_parameter_as_they_are(ranks):
    def work(comm):
        buffer = comm.empty((4, 8), "float32")
        parameter = torch.nn.Parameter(full(comm, (4, 8), comm.rank + 1))
        comm.all_reduce(parameter, buffer)
        comm.all_reduce(buffer)
        comm.all_reduce(buffer, parameter, "max")
        return parameter.unique().tolist()

    assert ranks(3, work) == [[18]] * 3


def test_keeps_channels_last(ranks):
    def work(comm):
        base = torch.arange(2 * 16 * 96 * 144, device=comm.device, dtype=torch.float32).view(2, 16, 96, 144)
        x = (base * (comm.rank + 1)).contiguous(memory_format=torch.channels_last)
        assert torch.equal(comm.all_reduce(x, torch.empty_like(x)), 3 * base)

    ranks(2, work)


def test_takes_shapes_that_differ_by_a_reshape(ranks):
    def work(comm):
        x = torch.arange(24.0, device=comm.device)
        comm.all_reduce(x.view([(24,), (2, 1, 12)][comm.rank]))
        comm.all_reduce([x.view(6, 4).T, x.view(2, 3, 4).permute(2, 0, 1)][comm.rank])
        assert torch.equal(x.cpu(), 4 * torch.arange(24.0))

    ranks(2, work)


@pytest.mark.parametrize("orders", [((0, 1, 2), (1, 0, 2)), ((2, 1, 0), (1, 2, 0)), ((1, 2, 0), (2, 0, 1))])
def test_reports_layouts_that_differ_by_rank(ranks, orders):
    def work(comm):
        x = full(comm, (4, 4, 4), 1).permute(orders[comm.rank])
        with pytest.raises(peerheap.Mismatch, match=r"rank 1 called.*permuted strides|permuted strides.*rank 1 called"):
            comm.all_reduce(x)
            comm.synchronize()
        assert x.isnan().all()

    ranks(2, work, on_error=lambda error: None)


def test_reduces_a_message_that_is_larger_than_the_workspace(ranks):
    def work(comm):
        for x in (full(comm, (1_000_003,), comm.rank + 1), symmetric(comm, 1_000_003, fill=comm.rank + 1)):
            assert comm.all_reduce(x, max_blocks=2).unique().tolist() == [3]

    ranks(2, work, workspace_bytes=1 << 20)
