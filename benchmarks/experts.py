"""Times dispatch and combine against the same job composed of a sort and two all-to-alls with splits. Prints JSON.

    torchrun --standalone --nproc-per-node 2 benchmarks/experts.py

The shapes are DeepSeek-V3's, and the experts return their rows as they are. Ranks that share a GPU need MPS.
"""

from collections.abc import Callable

import torch
from torch import Tensor

import peerheap.torch
from torch_stopwatch import race, report, start, values

EXPERTS, TOP_K, HIDDEN = 256, 8, 7168
ALL_BLOCKS = 256

Layer = Callable[[], Tensor]


def fused(comm: peerheap.Communicator, x: Tensor, ids: Tensor, weights: Tensor) -> Layer:
    plan = comm.experts(EXPERTS, TOP_K, HIDDEN, len(x))

    def layer() -> Tensor:
        routed = plan.dispatch(x, ids)
        y: Tensor = plan.combine(routed, routed.tokens, weights)
        return y

    return layer


def composed(comm: peerheap.Communicator, x: Tensor, ids: Tensor, weights: Tensor) -> Layer:
    """It leaves out the receiver's second sort, by expert."""
    arrived = peerheap.torch.empty(comm, (ids.numel() * comm.size, HIDDEN), x.dtype)
    returned = peerheap.torch.empty(comm, (ids.numel(), HIDDEN), x.dtype)
    ranks = torch.arange(comm.size, device=x.device)
    received = torch.empty_like(ranks)

    def layer() -> Tensor:
        order = ids.flatten().argsort()
        splits = (ids.view(-1, 1) // (EXPERTS // comm.size) == ranks).sum(0)
        comm.all_to_all(x[order // TOP_K], arrived, splits=splits, received_splits=received)
        comm.all_to_all(arrived, returned, splits=received)
        parts = torch.empty_like(returned).index_copy_(0, order, returned).view(*ids.shape, HIDDEN)
        return (parts * weights[..., None]).sum(1).to(x.dtype)

    return layer


def main() -> None:
    ranks_on_gpu = start()
    comm = peerheap.torch.init(timeout=60, max_blocks=ALL_BLOCKS)
    results = []
    for tokens in (1, 16, 128):
        torch.manual_seed(comm.rank)
        x = values(tokens * HIDDEN, 0, comm.rank).view(tokens, HIDDEN)
        weights, ids = torch.rand(tokens, EXPERTS, device=x.device).topk(TOP_K)
        layers = {make.__name__: make(comm, x, ids, weights) for make in (fused, composed)}
        for layer in layers.values():
            torch.testing.assert_close(layer(), (x * weights.sum(1, keepdim=True)).to(x.dtype))
        results.append({"tokens": tokens, "microseconds": race(layers, calls=20)["graph"]})
    comm.synchronize()
    report(ranks_on_gpu, results)


if __name__ == "__main__":
    main()
