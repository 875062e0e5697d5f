"""The all-reduce with a residual add and an RMSNorm, and its derivative."""

from typing import Any

import torch
from torch import Tensor

from peerheap._communicator import Communicator, by_name
from peerheap.torch._all_reduce import all_reduce
from peerheap.torch._registry import (
    check_no_gradient,
    check_not_transformed,
    check_types,
    is_watched,
    look_up,
    operator,
)


def _two_like(x: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)


def _normalised(comm: Communicator, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    out, new = _two_like(x)
    return comm.all_reduce_rms_norm(
        x.contiguous(), residual.contiguous(), weight.contiguous(), eps, out=out, residual_out=new
    )


@operator(_two_like)
def _all_reduce_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, comm: str) -> tuple[Tensor, Tensor]:
    return _normalised(look_up("all_reduce_rms_norm", by_name, comm), x, residual, weight, eps)


def _fp8_and_residual(x: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty(x.shape)


@operator(_fp8_and_residual)
def _all_reduce_rms_norm_fp8(
    x: Tensor, residual: Tensor, weight: Tensor, scale: Tensor, eps: float, comm: str
) -> tuple[Tensor, Tensor]:
    fp8, new = _fp8_and_residual(x)
    look_up("all_reduce_rms_norm_fp8", by_name, comm).all_reduce_rms_norm(
        x.contiguous(),
        residual.contiguous(),
        weight.contiguous(),
        eps,
        out=x.new_empty(x.shape),
        residual_out=new,
        fp8_out=fp8,
        fp8_scale=scale,
    )
    return fp8, new


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *_, weight, ctx.eps, ctx.comm = inputs
    ctx.save_for_backward(output[1], weight)


def _backward(ctx: Any, of_out: Tensor, of_residual: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
    summed, weight = ctx.saved_tensors
    factor = torch.rsqrt(summed.float().square().mean(-1, keepdim=True) + ctx.eps)
    unit, scaled = summed * factor, of_out.float() * weight
    total = (of_residual + factor * (scaled - unit * (scaled * unit).mean(-1, keepdim=True))).to(summed.dtype)
    of_weight = (of_out * unit).reshape(-1, len(weight)).sum(0).to(weight.dtype)
    return all_reduce(look_up("all_reduce", by_name, ctx.comm), total.contiguous()), total, of_weight, None, None


_all_reduce_rms_norm.register_autograd(_backward, setup_context=_keep)


def all_reduce_rms_norm(
    comm: Communicator, x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """The RMSNorm of `all_reduce(comm, x) + residual`, and that sum itself, as new tensors. Collective."""
    check_types("all_reduce_rms_norm", comm, x=x, residual=residual, weight=weight)
    check_not_transformed("all_reduce_rms_norm")
    if torch.compiler.is_compiling() or any(map(is_watched, (x, residual, weight))):
        result: tuple[Tensor, Tensor] = _all_reduce_rms_norm(x, residual, weight, eps, comm._name)
        return result
    return _normalised(comm, x, residual, weight, eps)


def all_reduce_rms_norm_fp8(
    comm: Communicator, x: Tensor, residual: Tensor, weight: Tensor, scale: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """The same, with the RMSNorm over `scale` in float8_e4m3fn. `scale` is one float32. It has no derivative."""
    check_types("all_reduce_rms_norm_fp8", comm, x=x, residual=residual, weight=weight, scale=scale)
    check_no_gradient("all_reduce_rms_norm_fp8", x, residual, weight, scale)
    result: tuple[Tensor, Tensor] = _all_reduce_rms_norm_fp8(x, residual, weight, scale, eps, comm._name)
    return result
