"""Tensors in symmetric memory."""

import functools

import torch

from peerheap import _core
from peerheap._communicator import Communicator, Shape
from peerheap._errors import refusal
from peerheap.torch._registry import check_types


def empty(comm: Communicator, shape: Shape, dtype: torch.dtype | None = None) -> torch.Tensor:
    """`comm.empty` as a tensor, which torch.compile is told never to copy to another address. Collective."""
    check_types("empty", comm)
    tensor = torch.from_dlpack(comm.empty(shape, torch.get_default_dtype() if dtype is None else dtype))
    torch._dynamo.mark_static_address(tensor)
    return tensor


@functools.cache
def _allocator(memory: str) -> torch.cuda.memory.CUDAPluggableAllocator:
    return torch.cuda.memory.CUDAPluggableAllocator(_core.__file__, f"peerheap_allocate_{memory}", "peerheap_release")


def mem_pool(comm: Communicator) -> torch.cuda.MemPool:
    """A new pool whose tensors `rendezvous` can make symmetric, for `torch.cuda.use_mem_pool`. Local.

    All ranks must allocate and free the same tensors in it, in the same order.
    """
    check_types("mem_pool", comm)
    if comm.device == "cpu":
        raise refusal("mem_pool", "comm runs on the CPU, and PyTorch has pools only for GPUs")
    with torch.cuda.device(comm.device):
        return torch.cuda.MemPool(_allocator(comm.memory).allocator())


def rendezvous(comm: Communicator, x: torch.Tensor) -> None:
    """Makes a tensor from `mem_pool` symmetric, and checks that it lies in the same place on all ranks.

    Collective; blocks the host, and waits for no stream; fails on all ranks or none. It holds for the whole block that
    PyTorch took the tensor from, and so for later tensors there, until the pool is gone.
    """
    check_types("rendezvous", comm, x=x)
    comm._core.rendezvous(x)
