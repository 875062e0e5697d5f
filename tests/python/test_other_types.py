"""The reductions of the types that share one kernel, against NumPy and PyTorch."""

import functools

import numpy as np
import pytest
import torch

import peerheap
from reductions import COMBINE, inputs, reference


def bytes_to(comm, values, dtype):
    """PyTorch can do little with some of these types beyond viewing them."""
    return torch.tensor(values.view(np.uint8), device=comm.device).view(getattr(torch, dtype))


def bytes_of(x):
    return x.view(torch.uint8).cpu().numpy()


@pytest.mark.parametrize("dtype", ["int8", "int16", "uint8", "uint16", "uint32", "uint64"])
def test_integers_wrap_as_in_numpy(ranks, dtype):
    def work(comm):
        values = inputs((3, 67), dtype, 0, 3)
        for op in COMBINE:
            expected = reference(values, dtype, op)
            x = bytes_to(comm, values[comm.rank], dtype)
            own = comm.reduce_scatter(x, bytes_to(comm, values[0, :1], dtype), op)
            np.testing.assert_array_equal(bytes_of(own).view(dtype)[0], expected[comm.rank], strict=True)
            np.testing.assert_array_equal(bytes_of(comm.all_reduce(x, op=op)).view(dtype), expected, strict=True)

    ranks(3, work)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_every_pair_of_8_bit_floats_is_rounded_once_and_saturates(ranks, dtype):
    def work(comm):
        kind = getattr(torch, dtype)
        patterns = np.indices((256, 256), np.uint8)
        values = torch.tensor(patterns).view(kind).float().numpy()
        for op in COMBINE:
            with np.errstate(all="ignore"):
                exact = torch.tensor(COMBINE[op](*values) / (2 if op == "average" else 1))
            expected = exact.where(exact.isinf(), exact.clamp(torch.finfo(kind).min, torch.finfo(kind).max)).to(kind)
            result = comm.all_reduce(bytes_to(comm, patterns[comm.rank], dtype), op=op)
            np.testing.assert_array_equal(result.cpu().float().numpy(), expected.float().numpy())

    ranks(2, work)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_numbers_have_sums_and_no_order(ranks, dtype):
    def work(comm):
        values = (np.random.default_rng(0).normal(size=(3, 99, 2)) @ [1, 1j]).astype(dtype)
        x = bytes_to(comm, values[comm.rank], dtype)
        with pytest.raises(peerheap.InvalidArgument, match="only sum and average, not max"):
            comm.all_reduce(x, op="max")
        np.testing.assert_array_equal(comm.all_reduce(x).cpu().numpy(), functools.reduce(np.add, values), strict=True)

    ranks(3, work)
