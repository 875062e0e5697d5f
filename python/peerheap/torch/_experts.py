"""Dispatch and combine with their derivatives. Each is the other's transpose."""

from typing import Any

import torch
from torch import Tensor

from peerheap._errors import wrong_type
from peerheap._experts import WHOLE, Experts, Routed, by_name
from peerheap.torch._registry import (
    check_first_order,
    check_no_gradient,
    check_not_transformed,
    check_types,
    look_up,
    operator,
)


def _listed(routed: Routed) -> list[Tensor]:
    return [
        routed.tokens,
        routed.offsets,
        routed.counts,
        routed.route,
        *([] if routed.scales is None else [routed.scales]),
    ]


def _like_routed(x: Tensor, expert_ids: Tensor, weights: Tensor | None, clears: bool, experts: str) -> list[Tensor]:
    return _listed(look_up("dispatch", by_name, experts)._new_routed(x, expert_ids))


@operator(_like_routed)
def _experts_dispatch(
    x: Tensor, expert_ids: Tensor, weights: Tensor | None, clears: bool, experts: str
) -> list[Tensor]:
    plan = look_up("dispatch", by_name, experts)
    routed = plan._new_routed(x, expert_ids)
    if clears:  # or what the unused rows happen to hold could get into a sum of gradients
        routed.tokens.zero_()
    factors = None if weights is None else weights.detach().contiguous()
    return _listed(
        plan._dispatcher(x.detach().contiguous(), expert_ids.contiguous(), routed, None, factors)(WHOLE, None)
    )


def _like_combined(
    route: Tensor, expert_ids: Tensor, expert_out: Tensor, weights: Tensor | None, keeps_parts: bool, experts: str
) -> tuple[Tensor, Tensor]:
    tokens, hidden = expert_ids.shape[0], expert_out.shape[-1]
    return expert_out.new_empty(tokens, hidden), expert_out.new_empty((*expert_ids.shape, hidden) if keeps_parts else 0)


@operator(_like_combined)
def _experts_combine(
    route: Tensor, expert_ids: Tensor, expert_out: Tensor, weights: Tensor | None, keeps_parts: bool, experts: str
) -> tuple[Tensor, Tensor]:
    out, parts = _like_combined(route, expert_ids, expert_out, weights, keeps_parts, experts)
    routed = Routed(None, None, None, None, route, expert_ids)
    arrays = expert_out.detach().contiguous(), None if weights is None else weights.detach().contiguous()
    look_up("combine", by_name, experts)._combiner(routed, *arrays, out, None, parts if keeps_parts else None)(
        WHOLE, None
    )
    return out, parts


def _keep_route(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _, expert_ids, *_, ctx.experts = inputs
    ctx.keeps_the_plan = by_name.get(ctx.experts)
    ctx.save_for_backward(output[3], expert_ids)


def _dispatch_backward(ctx: Any, grads: list[Tensor]) -> tuple[object, ...]:
    check_first_order("dispatch")
    route, expert_ids = ctx.saved_tensors
    return _experts_combine(route, expert_ids, grads[0], None, False, ctx.experts)[0], None, None, None, None


def _keep_parts(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, expert_ids, expert_out, weights, ctx.wants_weights, ctx.experts = inputs
    ctx.keeps_the_plan, ctx.wants_rows = by_name.get(ctx.experts), expert_out.requires_grad
    ctx.save_for_backward(expert_ids, weights, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _combine_backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[object, ...]:
    check_first_order("combine")
    expert_ids, weights, parts = ctx.saved_tensors
    if grad is None:  # the other ranks still wait for this one's dispatch
        grad = parts.new_zeros(expert_ids.shape[0], ctx.keeps_the_plan._hidden)
    of_rows = _experts_dispatch(grad, expert_ids, weights, True, ctx.experts)[0] if ctx.wants_rows else None
    of_weights = (parts.float() * grad.float()[:, None]).sum(-1).to(weights.dtype) if ctx.wants_weights else None
    return None, None, of_rows, of_weights, None, None


_experts_dispatch.register_autograd(_dispatch_backward, setup_context=_keep_route)
_experts_combine.register_autograd(_combine_backward, setup_context=_keep_parts)


def _check(operation: str, plan: Experts, **tensors: Tensor) -> None:
    if not isinstance(plan, Experts):
        raise wrong_type(operation, "plan", plan, "an Experts")
    check_types(operation, plan._comm, **tensors)
    check_not_transformed(operation)


def dispatch(plan: Experts, x: Tensor, expert_ids: Tensor) -> Routed:
    """As `Experts.dispatch`. Collective, and so is backward. While gradients are recorded, unused rows are zeros."""
    _check("dispatch", plan, x=x, expert_ids=expert_ids)
    if plan._fp8:
        check_no_gradient("dispatch", x)
    clears = torch.is_grad_enabled() and not plan._fp8
    if clears:  # combine's backward pass dispatches by them again, when the caller may have overwritten its own
        expert_ids = expert_ids.clone()
    tokens, offsets, counts, route, *scales = _experts_dispatch(x, expert_ids, None, clears, plan._name)
    return Routed(tokens, offsets, counts, scales[0] if scales else None, route, expert_ids)


def combine(plan: Experts, routed: Routed, expert_out: Tensor, weights: Tensor | None) -> Tensor:
    """As `Experts.combine`. Collective, and so is backward if `expert_out` needs a gradient."""
    _check("combine", plan, expert_out=expert_out, **({} if weights is None else {"weights": weights}))
    if not isinstance(routed, Routed):
        raise wrong_type("combine", "routed", routed, "what dispatch gave")
    if plan._fp8:
        check_no_gradient("combine", expert_out)
    keeps_parts = weights is not None and weights.requires_grad and torch.is_grad_enabled()
    out: Tensor = _experts_combine(routed.route, routed.expert_ids, expert_out, weights, keeps_parts, plan._name)[0]
    return out
