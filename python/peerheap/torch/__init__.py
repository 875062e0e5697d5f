"""peerheap for PyTorch: process groups, a memory pool, and operators for autograd and torch.compile.

A Communicator's own methods take tensors too, and cost the host less. Use the operators here where a gradient or the
compiler has to see the call.
"""

from peerheap.torch._all_reduce import all_reduce
from peerheap.torch._halo import halo_exchange
from peerheap.torch._memory import empty, mem_pool, rendezvous
from peerheap.torch._one_sided import barrier, get, put, put_signal, signal, wait_signal
from peerheap.torch._process_group import init

__all__ = [
    "all_reduce",
    "barrier",
    "empty",
    "get",
    "halo_exchange",
    "init",
    "mem_pool",
    "put",
    "put_signal",
    "rendezvous",
    "signal",
    "wait_signal",
]
