"""FP8 in the fused RMSNorm and matmuls, against the unfused steps."""

import pytest
import torch
from torch.testing import assert_close

import peerheap
import peerheap.torch

FP8 = torch.float8_e4m3fn


def random(comm, seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(comm.device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("algorithm", ["push", "two_shot"])
def test_the_norms_fp8_has_the_bits_of_quantizing_its_output(ranks, dtype, algorithm):
    def work(comm):
        scale = torch.tensor([0.007], device=comm.device)  # so that some values saturate
        for rows, width in ((3, 4096), (5, 77)):
            x, residual = (random(comm, seed, rows, width).to(dtype) for seed in (comm.rank, 9))
            weight = random(comm, 10, width).to(dtype)
            plain, summed = peerheap.torch.all_reduce_rms_norm(comm, x, residual, weight)
            expected = (plain.float() / scale).clamp(-448, 448).to(FP8).view(torch.uint8)
            fused = peerheap.torch.all_reduce_rms_norm_fp8(comm, x, residual, weight, scale)
            assert torch.equal(fused[0].view(torch.uint8), expected) and torch.equal(fused[1], summed)

            room = torch.full((rows * width + 2,), 7, dtype=torch.uint8, device=comm.device)
            codes = room[1:-1].view(FP8).view(rows, width)
            comm.all_reduce_rms_norm(x, residual, weight, fp8_out=codes, fp8_scale=scale, algorithm=algorithm)
            assert torch.equal(x, plain) and room.tolist() == [7, *expected.flatten().tolist(), 7]
        with pytest.raises(peerheap.InvalidArgument, match="go together"):
            comm.all_reduce_rms_norm(x, residual, weight, fp8_out=codes)

    ranks(2, work)


def operands(comm, seed, rows, per_row, depth=64, columns=48):
    x, weight = random(comm, seed, *rows, depth).to(FP8), random(comm, seed + 50, columns, depth).to(FP8).t()
    shapes = ((*rows, 1), (1, columns)) if per_row else ((), ())
    return x, weight, *(random(comm, seed * per_row + 70 + i, *shape).abs() + 0.1 for i, shape in enumerate(shapes))


def product(x, weight, x_scale, weight_scale):
    return (x.double() @ weight.double() * x_scale * weight_scale).float()


@pytest.mark.parametrize("per_row", [False, True], ids=["per tensor", "per row"])
@pytest.mark.parametrize(("rows", "axis", "chunk_rows"), [((), 0, 0), ((), 0, 5), ((2,), 1, 4)])
def test_scaled_matmuls_are_the_unfused_steps(ranks, per_row, rows, axis, chunk_rows):
    def work(comm):
        sizes, close = [7, 18], {"rtol": 0.01, "atol": 0.05}
        options = {"axis": axis, "sizes": sizes, "chunk_rows": chunk_rows}
        shards = [operands(comm, rank, (*rows, sizes[rank]), per_row) for rank in range(2)]
        x, weight, x_scale, weight_scale = shards[comm.rank]
        [got] = peerheap.torch.all_gather_scaled_matmul(comm, x, [weight], x_scale, [weight_scale], **options)
        expected = torch.cat([product(shard[0], weight, shard[2], weight_scale) for shard in shards], axis)
        assert_close(got, expected.bfloat16(), **close)

        wholes = [operands(comm, 5 + rank, (*rows, sum(sizes)), per_row) for rank in range(2)]
        got = peerheap.torch.scaled_matmul_reduce_scatter(comm, *wholes[comm.rank], torch.float32, **options)
        assert_close(got, sum(product(*it) for it in wholes).split(sizes, axis)[comm.rank], **close)

    ranks(2, work)


def test_scaled_matmuls_refuse_what_cublaslt_cannot_take(cpu_ranks):
    def work(comm):
        x, weight, x_scale, weight_scale = operands(comm, 0, (4,), True)
        for given, phrase in [
            ((x, weight.contiguous(), x_scale, weight_scale), "must be transposed"),
            (operands(comm, 0, (4,), True, depth=24), "multiples of 16"),
            ((x, weight, x_scale[:1], weight_scale), "scale has 1 elements of float32, and must have 4"),
            (
                (x.float(), weight.float(), x_scale, weight_scale, torch.float32),
                "only float8_e4m3fn operands have scales",
            ),
        ]:
            with pytest.raises(peerheap.InvalidArgument, match=phrase):
                peerheap.torch.scaled_matmul_reduce_scatter(comm, *given)
        with pytest.raises(peerheap.InvalidArgument, match="FP8 operands need"):
            comm.matmul_reduce_scatter(x, weight, torch.empty(4, 48), torch.empty(4, 48))

    cpu_ranks(1, work)


def test_a_tensor_that_needs_a_gradient_is_refused(cpu_ranks):
    def work(comm):
        x, rows = torch.ones(16, 16).to(torch.float8_e4m3fn), torch.ones(2, 16)
        scale = torch.ones(1, requires_grad=True)
        for call, *arguments in (
            (peerheap.torch.all_gather_scaled_matmul, x, [x.t()], scale.detach(), [scale]),
            (peerheap.torch.scaled_matmul_reduce_scatter, x, x.t(), scale, scale.detach()),
            (peerheap.torch.all_reduce_rms_norm_fp8, rows, rows, rows[0], scale),
        ):
            with pytest.raises(peerheap.InvalidArgument, match="no derivative in FP8"):
                call(comm, *arguments)
            with torch.no_grad():
                call(comm, *arguments)

    cpu_ranks(2, work)
