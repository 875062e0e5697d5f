"""peerheap for PyTorch: back ends for torch.distributed, a memory pool, and operators for autograd and torch.compile.

A Communicator's own methods take tensors too, and cost the host less. Use the operators here where a gradient or the
compiler has to see the call.
"""

import torch.distributed as _dist

from peerheap.torch._all_reduce import all_reduce
from peerheap.torch._distributed import backend as _backend
from peerheap.torch._experts import combine, dispatch
from peerheap.torch._halo import halo_exchange
from peerheap.torch._linear import ColumnParallelLinear, RowParallelLinear
from peerheap.torch._matmul import all_gather_matmul, matmul_reduce_scatter
from peerheap.torch._memory import empty, mem_pool, rendezvous
from peerheap.torch._one_sided import barrier, get, put, put_signal, signal, wait_signal
from peerheap.torch._process_group import init
from peerheap.torch._rms_norm import all_reduce_rms_norm, all_reduce_rms_norm_fp8
from peerheap.torch._scaled_matmul import all_gather_scaled_matmul, scaled_matmul_reduce_scatter
from peerheap.torch._shards import all_gather, all_to_all, reduce_scatter
from peerheap.torch._symmetric_memory import communicator_of, use_for_symmetric_memory
from peerheap.torch._to_one_device import all_to_one_device, merge_pooled_embeddings, sum_reduce_to_one

if _dist.is_available():
    _backend.register()

__all__ = [
    "ColumnParallelLinear",
    "RowParallelLinear",
    "all_gather",
    "all_gather_matmul",
    "all_gather_scaled_matmul",
    "all_reduce",
    "all_reduce_rms_norm",
    "all_reduce_rms_norm_fp8",
    "all_to_all",
    "all_to_one_device",
    "barrier",
    "combine",
    "communicator_of",
    "dispatch",
    "empty",
    "get",
    "halo_exchange",
    "init",
    "matmul_reduce_scatter",
    "mem_pool",
    "merge_pooled_embeddings",
    "put",
    "put_signal",
    "reduce_scatter",
    "rendezvous",
    "scaled_matmul_reduce_scatter",
    "signal",
    "sum_reduce_to_one",
    "use_for_symmetric_memory",
    "wait_signal",
]
