"""The fused matmuls for FP8 operands, with scales as `torch._scaled_mm` takes them. They have no derivatives."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from peerheap._communicator import Communicator, by_name
from peerheap._errors import refusal, wrong_type
from peerheap.torch._matmul import new_with
from peerheap.torch._registry import check_no_gradient, check_types, look_up, operator
from peerheap.torch._shards import LinearOp, all_gather, check_op, check_sizes, even_sizes, length_of


def _like_scaled_products(
    x: Tensor,
    weights: list[Tensor],
    x_scale: Tensor,
    weight_scales: list[Tensor],
    dtype: torch.dtype,
    axis: int,
    sizes: list[int],
    *rest: object,
) -> list[Tensor]:
    return [new_with(x, axis, sum(sizes), weight.shape[-1], dtype) for weight in weights]


@operator(_like_scaled_products)
def _all_gather_scaled_matmul(
    x: Tensor,
    weights: list[Tensor],
    x_scale: Tensor,
    weight_scales: list[Tensor],
    dtype: torch.dtype,
    axis: int,
    sizes: list[int],
    chunk_rows: int,
    comm: str,
) -> list[Tensor]:
    outs = _like_scaled_products(x, weights, x_scale, weight_scales, dtype, axis, sizes)
    look_up("all_gather_scaled_matmul", by_name, comm).all_gather_matmul(
        x.contiguous(),
        weights,
        outs,
        new_with(x, axis, sum(sizes), x.shape[-1]),
        axis=axis,
        sizes=sizes,
        chunk_rows=chunk_rows,
        x_scale=x_scale.contiguous(),
        weight_scales=[scale.contiguous() for scale in weight_scales],
    )
    return outs


def _like_scaled_shard(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    dtype: torch.dtype,
    op: str,
    axis: int,
    sizes: list[int],
    chunk_rows: int,
    comm: str,
) -> Tensor:
    rank = look_up("scaled_matmul_reduce_scatter", by_name, comm).rank
    return new_with(x, axis, sizes[rank], weight.shape[-1], dtype)


@operator(_like_scaled_shard)
def _scaled_matmul_reduce_scatter(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    dtype: torch.dtype,
    op: str,
    axis: int,
    sizes: list[int],
    chunk_rows: int,
    comm: str,
) -> Tensor:
    how: Any = op
    ranks = look_up("scaled_matmul_reduce_scatter", by_name, comm)
    out, partial = (new_with(x, axis, rows, weight.shape[-1], dtype) for rows in (sizes[ranks.rank], x.shape[axis]))
    return ranks.matmul_reduce_scatter(
        x.contiguous(),
        weight,
        out,
        partial,
        how,
        axis=axis,
        sizes=sizes,
        chunk_rows=chunk_rows,
        x_scale=x_scale.contiguous(),
        weight_scale=weight_scale.contiguous(),
    )


def all_gather_scaled_matmul(
    comm: Communicator,
    x: Tensor,
    weights: Sequence[Tensor],
    x_scale: Tensor,
    weight_scales: Sequence[Tensor],
    out_dtype: torch.dtype = torch.bfloat16,
    *,
    axis: int = 0,
    sizes: Sequence[int] | None = None,
    chunk_rows: int = 0,
) -> list[Tensor]:
    """As `all_gather_matmul`, for float8_e4m3fn operands whose weights are transposed. Collective.

    Either `x_scale` and each of `weight_scales` is one float32, and `x_scale` is the same on all ranks. Or `x_scale`
    has the shape of `x` with a last axis of 1, and is gathered first; a weight's scale is then [1, columns].
    """
    operation = "all_gather_scaled_matmul"
    check_types(operation, comm, x=x, x_scale=x_scale)
    for name, tensors in (("weights", weights), ("weight_scales", weight_scales)):
        if not isinstance(tensors, Sequence) or not all(isinstance(it, Tensor) for it in tensors):
            raise wrong_type(operation, name, tensors, "a list of tensors")
    check_no_gradient(operation, x, x_scale, *weights, *weight_scales)
    lengths = check_sizes(
        operation, comm, [length_of(operation, x, axis, last=1)] * comm.size if sizes is None else sizes
    )
    if any(scale.numel() != 1 for scale in weight_scales):
        if x_scale.shape != (*x.shape[:-1], 1):
            raise refusal(operation, f"x_scale has shape {tuple(x_scale.shape)}, and must have {(*x.shape[:-1], 1)}")
        x_scale = all_gather(comm, x_scale.movedim(axis, 0).contiguous(), sizes=lengths).movedim(0, axis)
    outs: list[Tensor] = _all_gather_scaled_matmul(
        x, list(weights), x_scale, list(weight_scales), out_dtype, axis, lengths, chunk_rows, comm._name
    )
    return outs


def scaled_matmul_reduce_scatter(
    comm: Communicator,
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    out_dtype: torch.dtype = torch.bfloat16,
    op: LinearOp = "sum",
    *,
    axis: int = 0,
    sizes: Sequence[int] | None = None,
    chunk_rows: int = 0,
) -> Tensor:
    """As `matmul_reduce_scatter`, with operands as in `all_gather_scaled_matmul`. Ranks may differ in all scales."""
    operation = "scaled_matmul_reduce_scatter"
    check_types(operation, comm, x=x, weight=weight, x_scale=x_scale, weight_scale=weight_scale)
    check_no_gradient(operation, x, weight, x_scale, weight_scale)
    check_op(operation, op)
    even = even_sizes(length_of(operation, x, axis, last=1), comm.size)
    lengths = check_sizes(operation, comm, even if sizes is None else sizes)
    out: Tensor = _scaled_matmul_reduce_scatter(
        x, weight, x_scale, weight_scale, out_dtype, op, axis, lengths, chunk_rows, comm._name
    )
    return out
