import copy
import gc
import pickle

import numpy as np
import pytest
import torch

import peerheap
from arrays import BASIC, OTHERS, native, symmetric


@pytest.fixture
def comm():
    with peerheap.init("cpu") as alone:
        yield alone


def test_becomes_any_frameworks_array_with_no_copy(ranks):
    def work(comm):
        buffer = comm.empty((2, 3), "float32")
        assert (buffer.shape, buffer.dtype, buffer.device) == ((2, 3), "float32", comm.device)
        views = [torch.from_dlpack(buffer), torch.from_dlpack(buffer.__dlpack__())]
        views += [native(comm).from_dlpack(buffer), native(comm).asarray(buffer)]
        if comm.memory == "pinned":
            views += [np.asarray(buffer), np.from_dlpack(buffer, device="cpu")]
        assert str(views[0].device) == comm.device
        for number, writer in enumerate(views):
            writer[...] = number
            comm.synchronize()
            assert [view.tolist() for view in views] == [[[number] * 3] * 2] * len(views)

    ranks(1, work)


@pytest.mark.parametrize("name", BASIC + OTHERS)
def test_has_each_dtype_in_each_spelling(comm, name):
    assert torch.from_dlpack(comm.empty(3, name)).dtype == getattr(torch, name)
    assert comm.empty(3, getattr(torch, name)).dtype == name
    if name in np.sctypeDict:
        assert np.asarray(comm.empty(3, np.dtype(name))).dtype == name
        assert comm.empty(3, np.dtype(name).type).dtype == name
    else:
        with pytest.raises(TypeError, match=f"NumPy cannot use a Buffer of {name}"):
            np.asarray(comm.empty(3, name))


@pytest.mark.parametrize(
    ("given", "shape"), [(5, (5,)), ((), ()), ([2, 0, 3], (2, 0, 3)), (torch.Size([2, 3]), (2, 3)), (np.int64(4), (4,))]
)
def test_takes_a_shape_in_any_form(comm, given, shape):
    buffer = comm.empty(given, "int8")
    assert buffer.shape == np.asarray(buffer).shape == torch.from_dlpack(buffer).shape == shape


@pytest.mark.parametrize("convert", [torch.from_dlpack, np.from_dlpack, np.asarray, peerheap.Buffer.__dlpack__])
def test_its_place_is_reused_only_after_the_last_array(comm, convert):
    def address():
        return np.asarray(comm.empty(1000, "int32")).ctypes.data

    first = address()
    holder = convert(comm.empty(1000, "int32"))
    gc.collect()
    assert address() != first
    del holder
    assert address() == first


def test_a_tensor_outlives_its_communicator(ranks):
    def work(comm):
        x = symmetric(comm, 1000, fill=1)
        comm.all_reduce(x)
        comm.close()
        gc.collect()
        return x.add_(1).unique().tolist()

    assert ranks(2, work) == [[3], [3]]


def test_ranks_must_ask_for_the_same(cpu_ranks):
    def work(comm):
        with pytest.raises(peerheap.Mismatch, match=r"\(2, 3\) elements of float32") as caught:
            comm.empty(*[((2, 3), "float32"), ((3, 2), "int32")][comm.rank])
        assert "(3, 2) elements of int32" in str(caught.value)
        with pytest.raises(peerheap.InvalidArgument, match=r"failed on rank 1.*over the limit"):
            comm.empty((1 << 62 if comm.rank else 1, 1 << 10), "int64")
        with pytest.raises(peerheap.InvalidArgument, match=r"^empty failed on rank 1: shape \(-1,\) has a negative"):
            comm.empty(1 - 2 * comm.rank, "int64")
        with pytest.raises(MemoryError, match="out of host memory") as caught:
            comm.empty(1 << 40, "uint8")
        assert isinstance(caught.value, peerheap.OutOfMemory)
        return comm.empty(1, "int8").shape

    assert cpu_ranks(2, work) == [(1,), (1,)]


def test_is_never_copied_behind_the_users_back(comm):
    buffer = comm.empty(3, "float32")
    for attempt in (lambda: buffer.__dlpack__(copy=True), lambda: buffer.__dlpack__(dl_device=(2, 0))):
        with pytest.raises(BufferError):
            attempt()
    for attempt in (pickle.dumps, copy.copy, copy.deepcopy):
        with pytest.raises(TypeError, match="convert it to an array"):
            attempt(buffer)
    with pytest.raises(TypeError, match=r"comes from Communicator\.empty"):
        peerheap.Buffer()
    assert not hasattr(buffer, "__cuda_array_interface__")
