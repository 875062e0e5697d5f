"""The choice of a stream, against stand-ins for the frameworks. test_torch_gpu.py has the real ones."""

import sys
from types import SimpleNamespace as Namespace

import pytest

from peerheap import InvalidArgument, _arrays, _streams


class Tensor:
    pass


class CupyArray:
    pass


class CupyStream(Namespace):
    pass


@pytest.fixture
def current(monkeypatch):
    def install(torch, cupy):
        """Each framework's current stream on GPU 3, or None if it is not imported."""
        fake_torch = Namespace(
            Tensor=Tensor,
            cuda=Namespace(is_initialized=lambda: True),
            _C=Namespace(_cuda_getCurrentRawStream={3: torch}.__getitem__),
        )
        cuda = Namespace(
            Stream=CupyStream, ExternalStream=CupyStream, get_current_stream={3: CupyStream(ptr=cupy)}.__getitem__
        )
        monkeypatch.setitem(sys.modules, "torch", None if torch is None else fake_torch)
        monkeypatch.setitem(sys.modules, "cupy", None if cupy is None else Namespace(ndarray=CupyArray, cuda=cuda))

    return install


@pytest.mark.parametrize(
    ("torch", "cupy", "arrays", "chosen"),
    [
        (10, 20, (Tensor(), None), 10),
        (0, 20, (object(), Tensor()), 0),
        (10, 20, (CupyArray(), object()), 20),
        (10, 0, (CupyArray(),), 0),
        (10, 10, (Tensor(), CupyArray()), 10),
        (10, 0, (), 10),
        (0, 20, (object(),), 20),
        (None, 20, (), 20),
        (None, None, (), 0),
    ],
)
def test_takes_the_current_stream_of_the_arrays_framework(current, torch, cupy, arrays, chosen):
    current(torch, cupy)
    assert _streams.choose("put", 3, None, *arrays) == chosen


@pytest.mark.parametrize(("torch", "cupy", "arrays"), [(10, 20, ()), (10, 0, (Tensor(), CupyArray()))])
def test_does_not_guess_between_two_frameworks(current, torch, cupy, arrays):
    current(torch, cupy)
    with pytest.raises(InvalidArgument, match="put: PyTorch and CuPy have different current streams"):
        _streams.choose("put", 3, None, *arrays)


def test_takes_a_given_stream_and_no_bare_number(current):
    current(10, 20)
    for stream in (
        Namespace(__cuda_stream__=lambda: (0, 30)),
        Namespace(cuda_stream=30),
        Namespace(native_handle=30),
        CupyStream(ptr=30),
    ):
        assert _streams.choose("put", 3, stream, Tensor()) == 30
    for stream in (30, Namespace(ptr=30)):
        with pytest.raises(TypeError, match="put: stream must be a stream"):
            _streams.choose("put", 3, stream)


@pytest.mark.parametrize(
    ("device", "stream", "told"), [(2, 30, 30), (2, 0, 1), (13, 30, 30), (2, None, -1), (1, 30, None), (1, None, None)]
)
def test_tells_a_producer_on_a_gpu_which_stream_to_order(device, stream, told):
    array = Namespace(__dlpack_device__=lambda: (device, 0), __dlpack__=lambda stream, max_version: stream)
    assert _arrays.export("put", "src", array, stream) == told
