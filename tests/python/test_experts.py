"""Dispatch and combine, against plain PyTorch."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import peerheap
import peerheap.torch

EXPERTS, TOP_K, HIDDEN, TOKENS = 7, 3, 256, (9, 0, 4)


def batch(rank, device, dtype=torch.bfloat16, seed=0):
    generator = torch.Generator().manual_seed(100 * seed + rank)
    x = torch.randn(TOKENS[rank], HIDDEN, generator=generator) * 10.0 ** (torch.arange(HIDDEN) // 128 - 2)
    ids = torch.randint(-1, EXPERTS, (TOKENS[rank], TOP_K), generator=generator)
    return x.to(device, dtype), ids.to(device), torch.rand(TOKENS[rank], TOP_K, generator=generator).to(device)


def rows_of(expert, comm, **options):
    every = (batch(rank, comm.device, **options) for rank in range(comm.size))
    return torch.cat([x[(ids == expert).nonzero()[:, 0]] for x, ids, _ in every])


def own_experts(plan):
    return range(plan.first_expert, plan.first_expert + plan.local_experts)


def weighted_sum(parts, ids, weights):
    total = torch.zeros_like(parts[:, 0], dtype=torch.float32)
    for k in range(TOP_K):
        total = total + torch.where(ids[:, k, None] >= 0, parts[:, k].float() * weights[:, k, None].float(), 0)
    return total.to(parts.dtype)


def expert_of_each_row(plan, routed):
    rows = torch.arange(plan.capacity, device=routed.offsets.device)
    return (plan.first_expert + torch.searchsorted(routed.offsets, rows, right=True)).clamp(max=EXPERTS - 1)


@pytest.mark.parametrize("size", [1, 3])
def test_rows_come_in_order_and_sums_have_pytorchs_bits(ranks, size):
    def work(comm):
        plan = comm.experts(EXPERTS, TOP_K, HIDDEN, max(TOKENS), torch.bfloat16)
        x, ids, weights = batch(comm.rank, comm.device)
        routed = plan.dispatch(x, ids)
        expected = [rows_of(expert, comm) for expert in own_experts(plan)]
        assert routed.counts.tolist() == list(map(len, expected))
        assert routed.offsets.tolist() == routed.counts.cumsum(0).tolist()
        assert torch.equal(routed.tokens[: routed.offsets[-1]], torch.cat(expected))

        out = routed.tokens * (expert_of_each_row(plan, routed)[:, None] + 2)
        parts = x[:, None] * (ids[..., None] + 2)
        assert torch.equal(plan.combine(routed, out, weights), weighted_sum(parts, ids, weights))
        plan.begin_dispatch(x, ids.int(), out=routed)
        comm.barrier()
        plan.begin_combine(plan.end_dispatch(), out, weights.bfloat16())
        assert torch.equal(plan.end_combine(), weighted_sum(parts, ids, weights.bfloat16()))

    ranks(size, work)


def test_the_packed_rows_feed_a_grouped_matmul_and_the_padded_a_batched_one(ranks):
    def work(comm):
        x, ids, weights = batch(comm.rank, comm.device)
        matrices = torch.randn(EXPERTS, HIDDEN, HIDDEN, generator=torch.Generator().manual_seed(0)).to(x)
        expected = weighted_sum(torch.einsum("th,tkhn->tkn", x.float(), matrices[ids].float()), ids, weights)
        for layout in ("packed", "padded"):
            plan = comm.experts(EXPERTS, TOP_K, HIDDEN, max(TOKENS), layout=layout)
            routed, own = plan.dispatch(x, ids), matrices[list(own_experts(plan))]
            if layout == "packed":
                out = torch._grouped_mm(routed.tokens, own, routed.offsets)
            else:
                out = torch.stack([rows.nan_to_num() @ matrix for rows, matrix in zip(routed.tokens, own, strict=True)])
            assert_close(plan.combine(routed, out, weights).float(), expected, rtol=0.02, atol=0.02)

    ranks(3, work)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_fp8_has_the_bits_of_quantizing_first(ranks, dtype):
    def work(comm):
        plan = comm.experts(EXPERTS, TOP_K, HIDDEN, max(TOKENS), dtype, fp8=True, alignment=4)
        x, ids, weights = batch(comm.rank, comm.device, dtype)
        routed = plan.dispatch(x, ids)
        for expert, end, count in zip(own_experts(plan), routed.offsets.tolist(), routed.counts.tolist(), strict=True):
            groups = rows_of(expert, comm, dtype=dtype).float().unflatten(1, (-1, 128))
            scales = groups.abs().amax(-1).clamp(min=1e-12) * (1 / 448)
            codes = (groups / scales[..., None]).to(torch.float8_e4m3fn).flatten(1)
            start = end - -(-count // 4) * 4
            assert torch.equal(routed.scales[start : start + count], scales)
            assert torch.equal(routed.tokens[start : start + count].view(torch.uint8), codes.view(torch.uint8))
            assert not routed.tokens[start + count : end].view(torch.uint8).any()
        out = (routed.tokens.float().unflatten(1, (-1, 128)) * routed.scales[..., None]).flatten(1).to(dtype)
        exact = weighted_sum(x[:, None].expand(-1, TOP_K, -1), ids, weights)
        assert_close(plan.combine(routed, out, weights), exact, rtol=0.08, atol=1e-4)

    ranks(3, work)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_gradients_are_those_of_the_unsplit_layer(ranks, compiled):
    def work(comm):
        plan = comm.experts(EXPERTS, TOP_K, HIDDEN, max(TOKENS), "float32")
        gains = torch.randn(EXPERTS, HIDDEN, generator=torch.Generator().manual_seed(0)).to(comm.device)

        def split(x, ids, weights, gains):
            routed = peerheap.torch.dispatch(plan, x, ids)
            out = torch.tanh(routed.tokens * gains[expert_of_each_row(plan, routed)])
            return peerheap.torch.combine(plan, routed, out, weights)

        def unsplit(x, ids, weights, gains):
            return weighted_sum(torch.tanh(x[:, None] * gains[ids]), ids, weights)

        def results(layer):
            x, ids, weights = batch(comm.rank, comm.device, torch.float32)
            leaves = [it.clone().requires_grad_() for it in (x, weights, gains)]
            y = layer(leaves[0], ids, *leaves[1:])
            *own, of_gains = torch.autograd.grad(y.square().sum(), leaves)
            return y, *own, comm.all_reduce(of_gains)

        layer = torch.compile(split, fullgraph=True, backend="aot_eager") if compiled else split
        assert_close(results(layer), results(unsplit))

    ranks(3, work)


def test_gradients_survive_ids_that_are_overwritten_and_a_rank_that_gets_none(cpu_ranks):
    class GivesNoGradient(torch.autograd.Function):
        forward = staticmethod(lambda ctx, y: y.clone())
        backward = staticmethod(lambda ctx, grad: None)

    def work(comm):
        plan = comm.experts(num_experts=2, top_k=1, hidden=4, max_tokens=1, dtype="float32")
        ids, gain = torch.tensor([[1]]), torch.ones((), requires_grad=True)
        routed = peerheap.torch.dispatch(plan, torch.full((1, 4), comm.rank + 2.0), ids)
        ids.zero_()
        y = peerheap.torch.combine(plan, routed, routed.tokens * gain, None)
        (y if comm.rank == 0 else GivesNoGradient.apply(y)).sum().backward()
        assert gain.grad == (0, 8)[comm.rank]

    cpu_ranks(2, work)


@pytest.mark.gpu
def test_a_compiled_graph_replays_with_new_routing(gpu_ranks):
    def work(comm):
        plan = comm.experts(EXPERTS, TOP_K, HIDDEN, max(TOKENS))

        @torch.compile(fullgraph=True)
        def layer(x, ids, weights):
            routed = peerheap.torch.dispatch(plan, x, ids)
            return peerheap.torch.combine(plan, routed, routed.tokens * 2, weights)

        arrays = batch(comm.rank, comm.device)
        with torch.no_grad():
            layer(*arrays)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
                y = layer(*arrays)
        for seed in (1, 2):
            x, ids, weights = (
                old.copy_(new) for old, new in zip(arrays, batch(comm.rank, comm.device, seed=seed), strict=True)
            )
            graph.replay()
            comm.synchronize()
            assert torch.equal(y, weighted_sum(2 * x[:, None].expand(-1, TOP_K, -1), ids, weights))

    gpu_ranks(3, work)


def test_numpy_arrays_and_refusals(cpu_ranks):
    def work(comm):
        with pytest.raises(peerheap.InvalidArgument, match="capacity of 100 is not a multiple of the alignment, 64"):
            comm.experts(4, 2, 8, 3, layout="padded", capacity=100, alignment=64)
        with pytest.raises(peerheap.InvalidArgument, match="layout is 'ragged'"):
            comm.experts(2, 1, 4, 2, layout="ragged" if comm.rank == 0 else "packed")
        plan = comm.experts(2, 1, 4, 2, np.float32)
        x, ids = np.full((2, 4), comm.rank + 1, "float32"), np.array([[1], [-1]])
        for arrays, phrase in [
            ((x.T, ids), r"x has shape \(4, 2\), and must have \(4, 4\)"),
            ((x, ids.T), r"expert_ids has shape \(1, 2\)"),
            ((x, ids.astype("float32")), "expert_ids has 2 elements of float32"),
            ((x.astype("float16"), ids), "must have 8 of float32"),
            ((x[[0, 0, 0]], ids[[0, 0, 0]]), f"rank {comm.rank} has 3 tokens and max_tokens is 2"),
            ((torch.ones(2, 4, requires_grad=True), ids), "use peerheap.torch.dispatch"),
        ]:
            with pytest.raises(peerheap.InvalidArgument, match=phrase):
                plan.dispatch(*arrays)
        with pytest.raises(peerheap.InvalidArgument, match="has not begun a combine"):
            plan.end_combine()
        routed = plan.dispatch(x, ids)
        return routed.tokens[: routed.offsets[0], 0].tolist(), plan.combine(routed, routed.tokens, None)[:, 0].tolist()

    assert cpu_ranks(2, work) == [([], [1, 0]), ([1, 2], [2, 0])]
