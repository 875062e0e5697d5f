"""Ways for the ranks of a model to add up their parts."""

import torch
import torch.distributed as dist
from torch import Tensor

import peerheap


def blocks_beside_a_model(ranks_on_gpu: int) -> int:
    """A `max_blocks` with which the ranks that wait leave room for a late one's matmuls, if they share a GPU."""
    return max(64 // ranks_on_gpu, 1) if ranks_on_gpu > 1 else 0


class Unfused:
    rank: int
    size: int

    def sum(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def sum_add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        residual = residual + self.sum(x)
        return torch.rms_norm(residual, weight.shape, weight, eps), residual


class InProcessGroup(Unfused):
    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.rank, self.size, self._group = dist.get_rank(group), dist.get_world_size(group), group

    def sum(self, x: Tensor) -> Tensor:
        dist.all_reduce(x, group=self._group)
        return x


class OnPeerheap:
    def __init__(self, comm: peerheap.Communicator) -> None:
        self.rank, self.size, self.comm = comm.rank, comm.size, comm

    def sum(self, x: Tensor) -> Tensor:
        return self.comm.all_reduce(x)

    def sum_add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        self.comm.all_reduce_rms_norm(x, residual, weight, eps=eps)
        return x, residual
