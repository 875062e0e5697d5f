"""The operations as torch.ops.peerheap, and the functions that call those.

Each operator is declared to have an ordered side effect, so a compiler neither drops, repeats nor reorders any. That
rules out declaring a write to an argument, which is just as well: the compiler would write to a copy.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from peerheap._communicator import Communicator, ReduceOp, by_name
from peerheap._errors import refusal, wrong_type


def _named(operation: str, name: str) -> Communicator:
    comm = by_name.get(name)
    if comm is None:
        raise refusal(operation, "the communicator is closed")
    return comm


def _operator(fake: Callable[..., Tensor | None]) -> Callable[[Callable[..., Any]], torch.library.CustomOpDef]:
    def register(function: Callable[..., Any]) -> torch.library.CustomOpDef:
        operator = torch.library.custom_op(f"peerheap::{function.__name__.lstrip('_')}", function, mutates_args=())
        operator.register_fake(fake)
        operator.register_effect(torch.library.EffectType.ORDERED)
        return operator

    return register


def _like_first(x: Tensor, *rest: object) -> Tensor:
    return torch.empty_like(x)


def _nothing(*arguments: object) -> None:
    return None


def _reduced(comm: Communicator, x: Tensor, op: Any) -> Tensor:
    out = torch.empty_like(x)
    return comm.all_reduce(x if x.stride() == out.stride() else out.copy_(x), out, op)


@_operator(_like_first)
def _all_reduce(x: Tensor, op: str, comm: str) -> Tensor:
    return _reduced(_named("all_reduce", comm), x, op)


@_operator(_like_first)
def _get(src: Tensor, peer: int, comm: str) -> Tensor:
    out = torch.empty_like(src)
    _named("get", comm).get(out, src, peer)
    return out


@_operator(_nothing)
def _put(dst: Tensor, src: Tensor, peer: int, channel: int | None, comm: str) -> None:
    if src.shape == dst.shape and src.stride() != dst.stride():
        src = torch.empty_like(dst, dtype=src.dtype, device=src.device).copy_(src)
    if channel is None:
        _named("put", comm).put(dst, src, peer)
    else:
        _named("put_signal", comm).put_signal(dst, src, peer, channel)


# `where` is an empty tensor. It tells the compiler the device, which would else keep the call out of its CUDA graphs.
@_operator(_nothing)
def _signal(where: Tensor, peer: int, channel: int, comm: str) -> None:
    _named("signal", comm).signal(peer, channel)


@_operator(_nothing)
def _wait_signal(where: Tensor, peer: int, channel: int, comm: str) -> None:
    _named("wait_signal", comm).wait_signal(peer, channel)


@_operator(_nothing)
def _barrier(where: Tensor, comm: str) -> None:
    _named("barrier", comm).barrier()


def _remember(ctx: Any, inputs: tuple[Tensor, str, str], output: Tensor) -> None:
    x, ctx.op, ctx.comm = inputs
    if ctx.op not in ("sum", "average"):
        ctx.save_for_backward(x, output)


def _all_reduce_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    def over_ranks(x: Tensor, op: str) -> Tensor:
        # Autograd may lay a gradient out differently on each rank.
        result: Tensor = _all_reduce(x.contiguous(), op, ctx.comm)
        return result

    if ctx.op in ("sum", "average"):
        return over_ranks(grad, ctx.op), None, None
    x, result = ctx.saved_tensors
    total = over_ranks(grad, "sum")
    if ctx.op == "product":
        zero = x == 0
        factor = torch.where(zero, 1, x)
        others_are_nonzero = over_ranks(zero.int(), "sum") == zero.int()
        return torch.where(others_are_nonzero, total * (over_ranks(factor, "product") / factor), 0), None, None
    chosen = x == result  # ranks that tie share the gradient, as in torch.amax
    return total * chosen / over_ranks(chosen.int(), "sum"), None, None


_all_reduce.register_autograd(_all_reduce_backward, setup_context=_remember)


def _name_of(operation: str, comm: Communicator, **tensors: Tensor) -> str:
    if not isinstance(comm, Communicator):
        raise wrong_type(operation, "comm", comm, "a Communicator")
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise wrong_type(operation, name, tensor, "a Tensor")
    return comm._name


def _is_watched(x: Tensor) -> bool:
    """Whether autograd, a tracer or a subclass has to see an operator on `x`. Dispatch costs several launches' time."""
    return (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or x.requires_grad
        or is_in_torch_dispatch_mode()
        or torch._C._are_functorch_transforms_active()
        or torch.jit.is_tracing()
    )


def _where(comm: Communicator) -> Tensor:
    return torch.empty(0, device=comm.device)


def all_reduce(comm: Communicator, x: Tensor, op: ReduceOp = "sum") -> Tensor:
    """Combines all ranks' `x`, which may have any strides, into a new tensor. Collective.

    The gradient is that of the sum of all ranks' losses, so the backward pass is collective too.
    """
    name = _name_of("all_reduce", comm, x=x)
    result: Tensor = _all_reduce(x, op, name) if _is_watched(x) else _reduced(comm, x, op)
    return result


def get(comm: Communicator, src: Tensor, peer: int) -> Tensor:
    """A new tensor with the values of `peer`'s copy of the symmetric `src`. It carries no gradient."""
    name = _name_of("get", comm, src=src)
    result: Tensor = _get(src.detach(), peer, name)
    return result


def put(comm: Communicator, dst: Tensor, src: Tensor, peer: int) -> None:
    """Copies `src`, which may have any strides, into `peer`'s copy of the symmetric `dst`. It carries no gradient."""
    name = _name_of("put", comm, dst=dst, src=src)
    _put(dst.detach(), src.detach(), peer, None, name)


def put_signal(comm: Communicator, dst: Tensor, src: Tensor, peer: int, channel: int = 0) -> None:
    """`put`, then `signal`."""
    name = _name_of("put_signal", comm, dst=dst, src=src)
    _put(dst.detach(), src.detach(), peer, channel, name)


def signal(comm: Communicator, peer: int, channel: int = 0) -> None:
    """`Communicator.signal`, in order with the other operators."""
    name = _name_of("signal", comm)
    _signal(_where(comm), peer, channel, name)


def wait_signal(comm: Communicator, peer: int, channel: int = 0) -> None:
    """`Communicator.wait_signal`, in order with the other operators. Compiled code reads what has come with `get`."""
    name = _name_of("wait_signal", comm)
    _wait_signal(_where(comm), peer, channel, name)


def barrier(comm: Communicator) -> None:
    """`Communicator.barrier`, in order with the other operators. Collective."""
    name = _name_of("barrier", comm)
    _barrier(_where(comm), name)
