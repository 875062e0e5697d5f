"""Times a decode step of Llama-3.2-1B's shapes in a CUDA graph, in bf16 at batch 1, with each way to add up the ranks'
parts. Prints JSON.

    torchrun --standalone --nproc-per-node 4 benchmarks/decode.py

Ranks that share a GPU need MPS, and NCCL is raced there only if 2.30 or later is in LD_PRELOAD. What a way adds is its
time less that with no communication. Only "peerheap" fuses the sum with the residual and the norm, so that can come out
below zero.
"""

import argparse
import random
import statistics
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem
from torch import Tensor

import peerheap.torch
from torch_stopwatch import RUNS, nccl_can_run, nccl_group, pytorchs_grids_fit, report, start, time_once

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "tensor_parallel"))
from decoding import Decoder, Team
from llama import Llama, Shapes, random_weights
from teams import InProcessGroup, OnPeerheap, Unfused, blocks_beside_a_model

PROMPT, STEPS = 64, 32


class Silent(InProcessGroup):
    def sum(self, x: Tensor) -> Tensor:
        return x


class PeerheapUnfused(OnPeerheap):
    sum_add_norm = Unfused.sum_add_norm  # type: ignore[assignment]


class InSymmetricMemory(InProcessGroup):
    """PyTorch's one-shot all-reduce, in the form that takes an ordinary input."""

    def __init__(self) -> None:
        super().__init__()
        self._name = dist.distributed_c10d._get_default_group().group_name
        self._buffers: dict[tuple[torch.Size, torch.dtype], Tensor] = {}

    def sum(self, x: Tensor) -> Tensor:
        if (key := (x.shape, x.dtype)) not in self._buffers:
            self._buffers[key] = symm_mem.empty(x.shape, dtype=x.dtype, device=x.device)
            symm_mem.rendezvous(self._buffers[key], self._name)
        total: Tensor = torch.ops.symm_mem.one_shot_all_reduce_copy(self._buffers[key], x, "sum", self._name)
        return total


def check(name: str, team: Team) -> None:
    x, ones = torch.ones(2, 1, 2048, device="cuda", dtype=torch.bfloat16)
    _, residual = team.sum_add_norm(x * (team.rank + 1), ones.clone(), ones[0], 1e-5)
    if residual.unique().tolist() != [1 + team.size * (team.size + 1) / 2]:
        raise SystemExit(f"{name} gives a wrong sum")


@torch.inference_mode()
def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    ranks_on_gpu = start()
    if not ranks_on_gpu:
        raise SystemExit("this needs a GPU")
    blocks = blocks_beside_a_model(ranks_on_gpu)
    comm, device = peerheap.torch.init(timeout=20, max_blocks=blocks), torch.device("cuda")
    teams: dict[str, Team] = {
        "none": Silent(),
        "peerheap": OnPeerheap(comm),
        "peerheap, unfused": PeerheapUnfused(comm),
    }
    if pytorchs_grids_fit(ranks_on_gpu):
        teams["PyTorch's symmetric memory"] = InSymmetricMemory()
    if nccl_can_run(ranks_on_gpu):
        teams["NCCL"] = InProcessGroup(nccl_group(ranks_on_gpu, blocks))

    model = Llama(Shapes(), random_weights(device), teams["none"], PROMPT + 2 * STEPS + 1, device, torch.bfloat16)
    decoders = {}
    for name, model.team in teams.items():
        if name != "none":
            check(name, model.team)
        decoders[name] = Decoder(model, torch.arange(PROMPT, device=device), 2 * STEPS + 1, graph=True)

    def time(name: str) -> float:
        model.team = teams[name]
        decoders[name].restart()
        return time_once(lambda: [decoders[name].step() for _ in range(STEPS)]) / STEPS

    orders = (random.Random(seed).sample(list(teams), len(teams)) for seed in range(2 * RUNS + 1))
    runs = [{name: time(name) for name in order} for order in orders]
    comm.synchronize()
    times = {name: statistics.median(run[name] for run in runs) for name in teams}
    decoders.clear()  # NCCL would wait for its graph
    report(ranks_on_gpu, [{"way": name, "microseconds": it, "added": it - times["none"]} for name, it in times.items()])


if __name__ == "__main__":
    main()
