"""Bad arguments get an error that names them, write nothing, and leave the communicator usable."""

import re

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import peerheap
from arrays import full, native, symmetric
from peerheap import InvalidArgument


class Exports:
    """An array of no framework."""

    def __init__(self, export):
        self.__dlpack__ = export


def read_only(array):
    array.flags.writeable = False
    return array


def fake():
    with FakeTensorMode():
        return torch.empty(8, 6)[4:]


def freed():
    tensor = torch.empty(8, 6)[4:]
    tensor.untyped_storage().resize_(0)
    return tensor


def used_capsule():
    capsule = np.ones(3).__dlpack__()
    torch.from_dlpack(capsule)
    return capsule


def strided(shape, strides):
    return torch.zeros(100).as_strided(shape, strides)


# Each is given the communicator, an ordinary x and a symmetric s, both float32 of shape (4, 6).
REFUSALS = [
    (lambda c, x, s: c.all_reduce([1.0]), TypeError, "all_reduce: x must be an array that exports DLPack, not list"),
    (lambda c, x, s: c.all_reduce(None), TypeError, "x must be an array"),
    (lambda c, x, s: c.all_reduce(torch.Tensor), InvalidArgument, "x cannot be exported"),
    (lambda c, x, s: c.all_reduce(x, "sum"), TypeError, "out must be an array"),
    (lambda c, x, s: c.all_reduce(x.to(torch.bool)), InvalidArgument, "x has dtype bool, and must have float16"),
    (lambda c, x, s: c.all_reduce(x, s.double()), InvalidArgument, "out has dtype float64, and x has float32"),
    (lambda c, x, s: c.all_reduce(x, s.view(6, 4)), InvalidArgument, "out has shape (6, 4), and x has (4, 6)"),
    (lambda c, x, s: c.all_reduce(x, s.view(6, 4).T), InvalidArgument, "out has strides (1, 4), and x has (6, 1)"),
    (
        lambda c, x, s: c.all_reduce(x[:, :3]),
        InvalidArgument,
        "x has shape (4, 3) and strides (6, 1), which leave gaps",
    ),
    (lambda c, x, s: c.all_reduce(x[0].expand(4, 6), s), InvalidArgument, "x has shape (4, 6) and strides (0, 1)"),
    (lambda c, x, s: c.all_reduce(strided((2, 2, 2), (1, 1, 4))), InvalidArgument, "x has shape (2, 2, 2)"),
    (lambda c, x, s: c.all_reduce(x.numpy()[::-1]), InvalidArgument, "strides (-6, 1)"),
    (lambda c, x, s: c.all_reduce(s[:3], s[1:]), InvalidArgument, "overlap"),
    (lambda c, x, s: c.all_reduce(read_only(x.numpy())), InvalidArgument, "all_reduce: x is read-only"),
    (lambda c, x, s: c.all_reduce(s, read_only(x.numpy())), InvalidArgument, "out is read-only"),
    (lambda c, x, s: c.all_reduce(x.to("meta")), InvalidArgument, "all_reduce: x "),
    (lambda c, x, s: c.all_reduce(x.to_sparse()), InvalidArgument, "x cannot be exported"),
    (lambda c, x, s: c.all_reduce(x.to_mkldnn()), InvalidArgument, "x cannot be exported"),
    (lambda c, x, s: c.all_reduce(x, fake()), InvalidArgument, "out is a FakeTensor"),
    (lambda c, x, s: c.all_reduce(x, freed()), InvalidArgument, "out has no memory"),
    (lambda c, x, s: c.all_reduce(np.ones(3, ">f4")), InvalidArgument, "x cannot be exported"),
    (lambda c, x, s: c.all_reduce(np.array(["a"])), InvalidArgument, "x cannot be exported"),
    (lambda c, x, s: c.all_reduce(Exports(lambda **_: 5)), InvalidArgument, "x.__dlpack__ gave no unused capsule"),
    (lambda c, x, s: c.all_reduce(Exports(lambda **_: used_capsule())), InvalidArgument, "gave no unused capsule"),
    (
        lambda c, x, s: c.all_reduce(Exports(lambda **given: x.numpy().__dlpack__(copy=True, **given))),
        InvalidArgument,
        "x exports only a copy",
    ),
    (lambda c, x, s: c.all_reduce(x, op="mean"), InvalidArgument, "op is 'mean', and must be one of 'sum', 'average'"),
    (lambda c, x, s: c.all_reduce(x, op=None), InvalidArgument, "op is None"),
    (lambda c, x, s: c.all_reduce(x, op="\ud800"), InvalidArgument, "op is '\\ud800'"),
    (lambda c, x, s: c.all_reduce(x, algorithm="tree"), InvalidArgument, "algorithm is 'tree'"),
    (lambda c, x, s: c.all_reduce(x, algorithm="ring"), InvalidArgument, "order must be any"),
    (lambda c, x, s: c.all_reduce(x, order="fast"), InvalidArgument, "order is 'fast'"),
    (lambda c, x, s: c.all_reduce(x, max_blocks=-1), InvalidArgument, "max_blocks is -1"),
    (lambda c, x, s: c.all_reduce(x, stream=0), InvalidArgument, "stream must be None"),
    (lambda c, x, s: c.put(x, s, 0), InvalidArgument, "put: dst must lie in this rank's copy of a symmetric buffer"),
    (lambda c, x, s: c.get(s, x, 0), InvalidArgument, "get: src must lie in"),
    (lambda c, x, s: c.get(read_only(x.numpy()), s, 0), InvalidArgument, "get: dst is read-only"),
    (lambda c, x, s: c.put(s, x.int(), 0), InvalidArgument, "dst has dtype float32, and src has int32"),
    (lambda c, x, s: c.put(s.view(torch.cfloat), x.view(torch.cfloat).conj(), 0), InvalidArgument, "src cannot be"),
    (
        lambda c, x, s: c.all_reduce(torch.tensor([2j]).conj().imag, x[0, :1]),
        InvalidArgument,
        "x is still to be negated",
    ),
    (
        lambda c, x, s: c.peer(np.lib.stride_tricks.as_strided(s.numpy(), (9, 9), (1 << 60, 4)), 0),
        ValueError,
        "peer: x ",
    ),
    (lambda c, x, s: c.put(s, x, 1), InvalidArgument, "peer 1 is out of range for 1 ranks"),
    (lambda c, x, s: c.put(s, x, 1 << 70), InvalidArgument, "peer is out of range: 1180591620717411303424"),
    (lambda c, x, s: c.put(s, x, 0.0), TypeError, "peer must be an integer, not float"),
    (lambda c, x, s: c.put_signal(s, x, 0, 256), InvalidArgument, "channel 256 is out of range"),
    (lambda c, x, s: c.signal(-1), InvalidArgument, "peer -1"),
    (lambda c, x, s: c.wait_signal(0, None), TypeError, "channel must be an integer"),
    (lambda c, x, s: c.peer(x, 0), InvalidArgument, "peer: x must lie in a symmetric buffer"),
    (lambda c, x, s: c.peer(s, 1), InvalidArgument, "rank 1 is out of range"),
    (lambda c, x, s: c.peer(np.lib.stride_tricks.as_strided(s.numpy(), (5, 6)), 0), InvalidArgument, "x covers bytes"),
    (lambda c, x, s: c.empty((2, -1), "int8"), InvalidArgument, "shape (2, -1) has a negative length"),
    (lambda c, x, s: c.empty(2.5, "int8"), TypeError, "shape must be an integer"),
    (lambda c, x, s: c.empty(None, "int8"), TypeError, "shape must be an integer"),
    (lambda c, x, s: c.empty((0, 1 << 62, 1 << 62), "int8"), InvalidArgument, "elements of int8 are over the limit"),
    (lambda c, x, s: c.empty((1,) * 65, "int8"), InvalidArgument, "shape has 65 axes"),
    (lambda c, x, s: c.empty(2, "float"), InvalidArgument, "dtype is 'float', and must be one of float16, bfloat16"),
    (lambda c, x, s: c.empty(2, np.dtype(">f4")), InvalidArgument, "dtype is '>f4'"),
    (lambda c, x, s: c.empty(2, None), TypeError, "dtype must be a name"),
    (lambda c, x, s: c.split("red"), TypeError, "color must be an integer"),
    (lambda c, x, s: c.split(0, 1 << 31), InvalidArgument, "key is out of range"),
    (lambda c, x, s: c.shrink("soon"), TypeError, "timeout must be a number"),
    (lambda c, x, s: c.shrink(-1), InvalidArgument, "timeout is -1 s"),
]


@pytest.mark.parametrize(("call", "kind", "phrase"), REFUSALS, ids=[phrase for _, _, phrase in REFUSALS])
def test_refuses(call, kind, phrase):
    with peerheap.init("cpu") as comm:
        x, s = full(comm, (4, 6), 1), symmetric(comm, (4, 6), fill=2)
        with pytest.raises(kind, match=re.escape(phrase)):
            call(comm, x, s)
        assert (x.unique().tolist(), s.unique().tolist()) == ([1], [2])
        assert comm.all_reduce(x, s).unique().tolist() == [1]


def test_reads_from_a_read_only_array_and_an_old_producer():
    with peerheap.init("cpu") as comm:
        out = np.zeros(3)
        comm.all_reduce(read_only(np.ones(3)), Exports(lambda stream: out.__dlpack__()))
        assert out.tolist() == [1, 1, 1]


def test_a_closed_communicator_says_so():
    comm = peerheap.init("cpu")
    x = comm.empty(3, "float32")
    comm.close()
    comm.close()
    calls = {
        "all_reduce": (x,), "put": (x, x, 0), "get": (x, x, 0), "put_signal": (x, x, 0), "signal": (0,),
        "wait_signal": (0,), "barrier": (), "empty": (3, "int8"), "peer": (x, 0), "synchronize": (), "split": (0,),
        "shrink": (),
    }  # fmt: skip
    for name, arguments in calls.items():
        with pytest.raises(InvalidArgument, match=f"^{name}: the communicator is closed"):
            getattr(comm, name)(*arguments)
    assert (comm.rank, comm.size) == (0, 1)
    assert "closed" in repr(comm)


@pytest.mark.parametrize(
    ("options", "kind", "phrase"),
    [
        ({"device": "gpu"}, InvalidArgument, "device is 'gpu'"),
        ({"device": -1}, InvalidArgument, "device is -1"),
        ({"device": "cuda:99999999999"}, InvalidArgument, "device is out of range"),
        ({"device": "cuda:999"}, peerheap.Error, "GPU|toolkit"),
        ({"device": "cpu", "memory": "pinned"}, InvalidArgument, "memory 'pinned' does not go with device 'cpu'"),
        ({"device": "cuda", "memory": "host"}, InvalidArgument, "memory 'host' does not go with"),
        ({"memory": "disk"}, InvalidArgument, "memory is 'disk'"),
        ({"timeout": 0}, InvalidArgument, "timeout is 0 s"),
        ({"timeout": float("nan")}, InvalidArgument, "timeout is nan"),
        ({"timeout": float("inf")}, InvalidArgument, "timeout is inf"),
        ({"timeout": "5"}, TypeError, "timeout must be a number"),
        ({"device": "cpu", "max_blocks": -1}, InvalidArgument, "max_blocks is -1"),
        ({"device": "cpu", "workspace_bytes": 5}, InvalidArgument, "workspace_bytes is 5"),
        ({"workspace_bytes": -5}, InvalidArgument, "workspace_bytes is out of range"),
        ({"on_error": 1}, TypeError, "on_error must be callable"),
        ({"rank": 0}, InvalidArgument, "rank, size and all_gather go together"),
        ({"rank": 2, "size": 2, "all_gather": list}, InvalidArgument, "rank 2 is out of range"),
        ({"rank": 0, "size": 1, "all_gather": 1}, TypeError, "all_gather must be callable"),
        ({"rank": 0, "size": 2, "all_gather": lambda mine: [mine]}, InvalidArgument, "all_gather must return"),
        ({"rank": 0, "size": 1, "all_gather": lambda mine: None}, InvalidArgument, "all_gather must return"),
        ({"rank": 0, "size": 1, "all_gather": lambda mine: 1 / 0}, ZeroDivisionError, "division"),
    ],
)
def test_init_refuses(options, kind, phrase):
    with pytest.raises(kind, match=phrase):
        peerheap.init(**options)


def test_a_malformed_variable_is_named_and_arguments_win_over_variables(monkeypatch):
    monkeypatch.setenv("PEERHEAP_MEMORY", "\udcff")
    with pytest.raises(InvalidArgument, match="PEERHEAP_MEMORY"):
        peerheap.init()
    monkeypatch.setenv("PEERHEAP_MEMORY", "cuda")
    assert peerheap.init(torch.device("cpu")).memory == "host"


@pytest.mark.gpu
def test_refuses_an_array_on_the_other_device(gpu_ranks):
    def work(comm):
        on_gpu = full(comm, (3,), 1)
        for on_cpu in (torch.ones(3), torch.ones(3).pin_memory(), np.ones(3, np.float32)):
            with pytest.raises(InvalidArgument, match=f"out is on cpu, and the communicator runs on {comm.device}"):
                comm.all_reduce(on_gpu, on_cpu)
        with pytest.raises(TypeError, match="stream must be a stream"):
            comm.barrier(stream=12345)
        with pytest.raises(TypeError, match="NumPy cannot use a Buffer of float32 on cuda"):
            np.asarray(comm.empty(3, "float32"))
        for array in (on_gpu, native(comm).ones(3)):
            with pytest.raises(InvalidArgument, match=f"x is on {comm.device}, and the communicator runs on cpu"):
                peerheap.init_threads(1, "cpu")[0].all_reduce(array)

    gpu_ranks(1, work)
