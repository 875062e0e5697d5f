"""The matmuls that overlap with a collective. Each is the other's derivative."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from peerheap._communicator import Communicator, by_name
from peerheap._errors import refusal, wrong_type
from peerheap.torch._registry import check_first_order, check_not_transformed, check_types, look_up, operator
from peerheap.torch._shards import LinearOp, check_op, check_sizes, even_sizes, length_of


def _dense(weight: Tensor) -> Tensor:
    return weight if weight.mT.is_contiguous() else weight.contiguous()


def new_with(x: Tensor, axis: int, length: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
    """Like `x`, but for one axis and the last."""
    shape = list(x.shape)
    shape[axis], shape[-1] = length, width
    return x.new_empty(shape, dtype=dtype)


def _like_gathered(x: Tensor, weights: list[Tensor], axis: int, sizes: list[int], *rest: object) -> list[Tensor]:
    return [new_with(x, axis, sum(sizes), array.shape[-1]) for array in (x, *weights)]


def _like_scattered(
    x: Tensor, weight: Tensor, op: str, axis: int, sizes: list[int], chunk_rows: int, comm: str
) -> Tensor:
    return new_with(x, axis, sizes[look_up("matmul_reduce_scatter", by_name, comm).rank], weight.shape[-1])


@operator(_like_gathered)
def _all_gather_matmul(
    x: Tensor, weights: list[Tensor], axis: int, sizes: list[int], chunk_rows: int, comm: str
) -> list[Tensor]:
    gathered, *outs = _like_gathered(x, weights, axis, sizes)
    look_up("all_gather_matmul", by_name, comm).all_gather_matmul(
        x.contiguous(),
        [_dense(weight) for weight in weights],
        outs,
        gathered,
        axis=axis,
        sizes=sizes,
        chunk_rows=chunk_rows,
    )
    return [gathered, *outs]


@operator(_like_scattered)
def _matmul_reduce_scatter(
    x: Tensor, weight: Tensor, op: str, axis: int, sizes: list[int], chunk_rows: int, comm: str
) -> Tensor:
    how: Any = op
    out = _like_scattered(x, weight, op, axis, sizes, chunk_rows, comm)
    partial = new_with(x, axis, x.shape[axis], weight.shape[-1])
    return look_up("matmul_reduce_scatter", by_name, comm).matmul_reduce_scatter(
        x.contiguous(), _dense(weight), out, partial, how, axis=axis, sizes=sizes, chunk_rows=chunk_rows
    )


def _weight_gradient(x: Tensor, grad: Tensor, weight: Tensor) -> Tensor:
    """Laid out like the weight, which spares autograd a copy."""
    left, right = x.flatten(0, -2), grad.flatten(0, -2)
    return left.mT @ right if weight.is_contiguous() else (right.mT @ left).mT


def _keep_gathered(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, weights, *ctx.split = inputs
    ctx.wanted = [array.requires_grad for array in (x, *weights)]
    ctx.save_for_backward(output[0] if any(ctx.wanted[1:]) else None, *weights)
    ctx.mark_non_differentiable(output[0])
    ctx.set_materialize_grads(False)


def _gathered_backward(ctx: Any, grads: list[Tensor | None]) -> tuple[object, ...]:
    check_first_order("all_gather_matmul")
    gathered, *weights = ctx.saved_tensors
    used = [(grad, weight) for grad, weight in zip(grads[1:], weights, strict=True) if grad is not None]
    of_x = None
    if ctx.wanted[0] and used:
        grad, weight = used[0] if len(used) == 1 else (torch.cat(arrays, -1) for arrays in zip(*used, strict=True))
        of_x = _matmul_reduce_scatter(grad, weight.mT, "sum", *ctx.split)
    of_weights = [
        _weight_gradient(gathered, grad, weight) if wanted and grad is not None else None
        for grad, weight, wanted in zip(grads[1:], weights, ctx.wanted[1:], strict=True)
    ]
    return of_x, of_weights, None, None, None, None


def _keep_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, ctx.op, *ctx.split = inputs
    ctx.wants_x = x.requires_grad
    ctx.save_for_backward(x if weight.requires_grad else None, weight)


def _scattered_backward(ctx: Any, grad: Tensor) -> tuple[object, ...]:
    check_first_order("matmul_reduce_scatter")
    x, weight = ctx.saved_tensors
    if ctx.op == "average":
        grad = grad / len(ctx.split[1])
    whole, *of_x = _all_gather_matmul(grad, [weight.mT] if ctx.wants_x else [], *ctx.split)
    of_weight = None if x is None else _weight_gradient(x, whole, weight)
    return of_x[0] if of_x else None, of_weight, None, None, None, None, None


_all_gather_matmul.register_autograd(_gathered_backward, setup_context=_keep_gathered)
_matmul_reduce_scatter.register_autograd(_scattered_backward, setup_context=_keep_operands)


def _operands(operation: str, comm: Communicator, x: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """Checks them, and casts them as autocast would for a matmul."""
    check_types(operation, comm, x=x)
    check_not_transformed(operation)
    for weight in weights:
        check_types(operation, comm, weight=weight)
        if weight.ndim != 2:
            raise refusal(operation, f"weight has shape {tuple(weight.shape)}, and must have two axes")
    if not torch.is_autocast_enabled(x.device.type):
        return [x, *weights]
    narrow = torch.get_autocast_dtype(x.device.type)
    return [it.to(narrow) if it.is_floating_point() and it.dtype != torch.float64 else it for it in (x, *weights)]


def all_gather_matmul(
    comm: Communicator,
    x: Tensor,
    weights: Sequence[Tensor],
    *,
    axis: int = 0,
    sizes: Sequence[int] | None = None,
    chunk_rows: int = 0,
) -> list[Tensor]:
    """`gathered @ weight` for each weight, where all ranks' `x` are joined on `axis`. Collective, and so is backward.

    `sizes` gives each rank's length on that axis, if they differ. See `Communicator.all_gather_matmul`.
    """
    operation = "all_gather_matmul"
    if not isinstance(weights, Sequence):
        raise wrong_type(operation, "weights", weights, "a list of tensors")
    x, *cast = _operands(operation, comm, x, weights)
    equal = [length_of(operation, x, axis, last=1)] * comm.size
    results: list[Tensor] = _all_gather_matmul(
        x, cast, axis, check_sizes(operation, comm, equal if sizes is None else sizes), chunk_rows, comm._name
    )
    return results[1:]


def matmul_reduce_scatter(
    comm: Communicator,
    x: Tensor,
    weight: Tensor,
    op: LinearOp = "sum",
    *,
    axis: int = 0,
    sizes: Sequence[int] | None = None,
    chunk_rows: int = 0,
) -> Tensor:
    """This rank's shard of `axis` of the reduction of all ranks' `x @ weight`. Collective, and so is backward.

    The shards have `sizes`, or are else as `tensor_split` cuts. See `Communicator.matmul_reduce_scatter`.
    """
    operation = "matmul_reduce_scatter"
    x, weight = _operands(operation, comm, x, [weight])
    check_op(operation, op)
    even = even_sizes(length_of(operation, x, axis, last=1), comm.size)
    result: Tensor = _matmul_reduce_scatter(
        x, weight, op, axis, check_sizes(operation, comm, even if sizes is None else sizes), chunk_rows, comm._name
    )
    return result
