"""The program of docs/tutorials/1-pytorch.md.

torchrun --standalone --nproc-per-node 2 examples/tutorials/tensor_parallel.py
"""

import os

import torch
import torch.distributed as dist

import peerheap.torch

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)

dist.init_process_group("peerheap")

torch.manual_seed(dist.get_rank())
x = torch.randn(8, 512, device=device)
weight = torch.randn(512, 1024, device=device)
expected = x @ weight
dist.all_reduce(expected)

comm = peerheap.torch.communicator_of(dist.group.WORLD, device)
direct = comm.all_reduce(x @ weight)

y = peerheap.torch.empty(comm, (8, 1024), torch.float32)  # collective, so do it once


def layer() -> None:
    torch.matmul(x, weight, out=y)
    comm.all_reduce(y)


layer()
if device.type == "cuda":
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layer()
    graph.replay()

comm.synchronize()  # raises if a rank died, stalled or made a different call
if dist.get_rank() == 0:
    print("same bits:", torch.equal(direct, expected), torch.equal(y, expected))
dist.destroy_process_group()
