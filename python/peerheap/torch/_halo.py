"""The halo exchange with its derivatives. It is linear, and its transpose is the reverse exchange."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from peerheap._errors import refusal, wrong_type
from peerheap._halo import Halo, by_name
from peerheap.torch._registry import check_types, is_transformed, look_up, operator


def _laid_out(field: Tensor, strides: Sequence[int], *rest: object) -> Tensor:
    return field.new_empty_strided(field.shape, strides)


@operator(_laid_out)
def _halo_exchange(field: Tensor, strides: Sequence[int], reverse: bool, halo: str) -> Tensor:
    plan = look_up("halo_exchange", by_name, halo)
    out = _laid_out(field, strides).copy_(field)
    plan.reverse(out) if reverse else plan.exchange(out)
    return out


def _call(field: Tensor, strides: Sequence[int], reverse: bool, halo: str) -> Tensor:
    transformed = not torch.compiler.is_compiling() and is_transformed()
    result: Tensor = (_Function.apply if transformed else _halo_exchange)(field, strides, reverse, halo)
    return result


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(field: Tensor, strides: Sequence[int], reverse: bool, halo: str) -> Tensor:
        result: Tensor = _halo_exchange(field, strides, reverse, halo)
        return result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.strides, ctx.reverse, ctx.halo = inputs
        ctx.keeps_the_plan = by_name.get(ctx.halo)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _call(grad, ctx.strides, not ctx.reverse, ctx.halo), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return _call(tangent, ctx.strides, ctx.reverse, ctx.halo)


_halo_exchange.register_autograd(_Function.backward, setup_context=_Function.setup_context)


def halo_exchange(halo: Halo, field: Tensor) -> Tensor:
    """A copy of the padded `field` with its halos filled, in the strides of the plan, which has one field. Collective.

    The backward pass adds the halos' gradients to those of their owners, and is collective too.
    """
    if not isinstance(halo, Halo):
        raise wrong_type("halo_exchange", "halo", halo, "a Halo")
    check_types("halo_exchange", halo._comm, field=field)
    if field.shape != halo._shape:
        raise refusal("halo_exchange", f"field has shape {tuple(field.shape)}, and its plan has {halo._shape}")
    return _call(field, halo._strides, False, halo._name)
