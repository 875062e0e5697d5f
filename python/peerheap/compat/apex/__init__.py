"""The peer memory pool and the halo exchangers of NVIDIA's apex, with its arguments, for ranks on one machine.

Ranks are those of torch.distributed's default group, as in apex. Making an exchanger or a pool is collective over its
ranks, and an exchanger plans at the first call with each shape of halo, which a CUDA graph cannot capture.
"""

from peerheap.compat.apex._exchangers import (
    HaloExchanger,
    HaloExchangerAllGather,
    HaloExchangerNoComm,
    HaloExchangerPeer,
    HaloExchangerSendRecv,
    PeerHaloExchanger1d,
)
from peerheap.compat.apex._pool import PeerMemoryPool

__all__ = [
    "HaloExchanger",
    "HaloExchangerAllGather",
    "HaloExchangerNoComm",
    "HaloExchangerPeer",
    "HaloExchangerSendRecv",
    "PeerHaloExchanger1d",
    "PeerMemoryPool",
]
