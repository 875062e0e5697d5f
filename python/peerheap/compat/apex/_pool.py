"""apex's PeerMemoryPool."""

import math
import os
from collections.abc import Sequence

import torch
import torch.distributed as dist

from peerheap._errors import OutOfMemory, refusal
from peerheap.compat.apex._ranks import join, own_rank

_ALIGNMENT = 256


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class PeerMemoryPool:
    """A static and a dynamic region of zeroed symmetric memory, which tensors are cut from with no communication.

    Collective over `peer_ranks`, which are by default all on this machine. They must ask for the same sizes.
    """

    def __init__(self, static_size: int, dynamic_size: int, peer_ranks: Sequence[int] | None = None) -> None:
        if min(static_size, dynamic_size) < 0:
            raise refusal("PeerMemoryPool", f"static_size is {static_size} and dynamic_size is {dynamic_size}")
        if peer_ranks is None:
            rank = own_rank("PeerMemoryPool")
            told = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("PEERHEAP_SIZE")
            here = min(int(told or 0) or torch.cuda.device_count() or dist.get_world_size(), dist.get_world_size())
            peer_ranks = range(rank - rank % here, rank - rank % here + here)
        self.peer_ranks = list(peer_ranks)
        self.alignment = _ALIGNMENT
        self.static_size, self.dynamic_size = _aligned(static_size), _aligned(dynamic_size)
        self.static_offset = self.dynamic_offset = 0

        self._comm = comm = join("PeerMemoryPool", self.peer_ranks)
        own = torch.from_dlpack(comm.empty(self.static_size + self.dynamic_size, torch.uint8)).zero_()
        comm.barrier()
        comm.synchronize()
        self._copies = [comm.peer(own, rank) for rank in range(comm.size)]

    def reset(self) -> None:
        """Makes the whole dynamic region free again. It is not zeroed, and nothing is waited for."""
        self.dynamic_offset = 0

    def allocate_peer_tensors(
        self, shape: Sequence[int], dtype: torch.dtype, channels_last: bool, dynamic: bool
    ) -> list[torch.Tensor]:
        """The same new tensor on each of `peer_ranks`, in their order. All must make the same calls."""
        if min(shape, default=0) < 0 or (channels_last and len(shape) != 4):
            raise refusal(
                "allocate_peer_tensors", f"shape {tuple(shape)} is negative, or lacks the 4 axes of channels_last"
            )
        start = _aligned(self.dynamic_offset if dynamic else self.static_offset)
        end = start + math.prod(shape) * dtype.itemsize
        region, size = ("dynamic", self.dynamic_size) if dynamic else ("static", self.static_size)
        if end > size:
            raise OutOfMemory(f"allocate_peer_tensors: the {region} region has {size} bytes, and would need {end}")
        if dynamic:
            self.dynamic_offset = end
        else:
            self.static_offset = end

        base = self.static_size if dynamic else 0
        layout = torch.channels_last if channels_last else torch.contiguous_format
        strides = torch.empty(tuple(shape), device="meta", memory_format=layout).stride()
        return [copy[base + start : base + end].view(dtype).as_strided(tuple(shape), strides) for copy in self._copies]
