"""Transfers, signals and the barrier as operators. They carry no gradient."""

import torch
from torch import Tensor

from peerheap._communicator import Communicator, by_name
from peerheap._errors import wrong_type
from peerheap.torch._registry import check_types, like_first, look_up, operator


def _nothing(*arguments: object) -> None:
    return None


def _laid_out_like(dst: Tensor, src: Tensor) -> Tensor:
    if src.shape != dst.shape or src.stride() == dst.stride():
        return src
    return torch.empty_like(dst, dtype=src.dtype, device=src.device).copy_(src)


@operator(like_first)
def _get(src: Tensor, peer: int, comm: str) -> Tensor:
    out = torch.empty_like(src)
    look_up("get", by_name, comm).get(out, src, peer)
    return out


@operator(_nothing)
def _put(dst: Tensor, src: Tensor, peer: int, comm: str) -> None:
    look_up("put", by_name, comm).put(dst, _laid_out_like(dst, src), peer)


@operator(_nothing)
def _put_signal(dst: Tensor, src: Tensor, peer: int, channel: int, comm: str) -> None:
    look_up("put_signal", by_name, comm).put_signal(dst, _laid_out_like(dst, src), peer, channel)


# `where` is an empty tensor. It tells the compiler the device, which would else keep the call out of its CUDA graphs.
@operator(_nothing)
def _signal(where: Tensor, peer: int, channel: int, comm: str) -> None:
    look_up("signal", by_name, comm).signal(peer, channel)


@operator(_nothing)
def _wait_signal(where: Tensor, peer: int, channel: int, comm: str) -> None:
    look_up("wait_signal", by_name, comm).wait_signal(peer, channel)


@operator(_nothing)
def _barrier(where: Tensor, comm: str) -> None:
    look_up("barrier", by_name, comm).barrier()


def _check(operation: str, comm: Communicator, peer: int, channel: int, **tensors: Tensor) -> None:
    check_types(operation, comm, **tensors)
    for name, number in (("peer", peer), ("channel", channel)):
        if not isinstance(number, int) and not hasattr(number, "__index__"):
            raise wrong_type(operation, name, number, "an integer")


def _where(comm: Communicator) -> Tensor:
    return torch.empty(0, device=comm.device)


def get(comm: Communicator, src: Tensor, peer: int) -> Tensor:
    """A new tensor with the values of `peer`'s copy of the symmetric `src`."""
    _check("get", comm, peer, 0, src=src)
    result: Tensor = _get(src.detach(), peer, comm._name)
    return result


def put(comm: Communicator, dst: Tensor, src: Tensor, peer: int) -> None:
    """Copies `src`, which may have any strides, into `peer`'s copy of the symmetric `dst`."""
    _check("put", comm, peer, 0, dst=dst, src=src)
    _put(dst.detach(), src.detach(), peer, comm._name)


def put_signal(comm: Communicator, dst: Tensor, src: Tensor, peer: int, channel: int = 0) -> None:
    """`put`, then `signal`."""
    _check("put_signal", comm, peer, channel, dst=dst, src=src)
    _put_signal(dst.detach(), src.detach(), peer, channel, comm._name)


def signal(comm: Communicator, peer: int, channel: int = 0) -> None:
    """`Communicator.signal`, in order with the other operators."""
    _check("signal", comm, peer, channel)
    _signal(_where(comm), peer, channel, comm._name)


def wait_signal(comm: Communicator, peer: int, channel: int = 0) -> None:
    """`Communicator.wait_signal`, in order with the other operators. Compiled code reads what has come with `get`."""
    _check("wait_signal", comm, peer, channel)
    _wait_signal(_where(comm), peer, channel, comm._name)


def barrier(comm: Communicator) -> None:
    """`Communicator.barrier`, in order with the other operators. Collective."""
    check_types("barrier", comm)
    _barrier(_where(comm), comm._name)
