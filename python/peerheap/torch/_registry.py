"""What the operators in torch.ops.peerheap share.

Each is declared to have an ordered side effect, so a compiler neither drops, repeats nor reorders any. That rules out
declaring a write to an argument, which is just as well: the compiler would write to a copy.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from peerheap._communicator import Communicator
from peerheap._errors import refusal, wrong_type

_T = TypeVar("_T")


def operator(fake: Callable[..., object]) -> Callable[[Callable[..., Any]], torch.library.CustomOpDef]:
    def register(function: Callable[..., Any]) -> torch.library.CustomOpDef:
        made = torch.library.custom_op(f"peerheap::{function.__name__.lstrip('_')}", function, mutates_args=())
        made.register_fake(fake)
        made.register_effect(torch.library.EffectType.ORDERED)
        return made

    return register


def like_first(x: Tensor, *rest: object) -> Tensor:
    return torch.empty_like(x)


def look_up(operation: str, objects: Mapping[str, _T], name: str) -> _T:
    found = objects.get(name)
    if found is None:
        raise refusal(operation, "the communicator is closed, or the plan has been dropped")
    return found


def check_types(operation: str, comm: Communicator, **tensors: Tensor) -> None:
    if not isinstance(comm, Communicator):
        raise wrong_type(operation, "comm", comm, "a Communicator")
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise wrong_type(operation, name, tensor, "a Tensor")


def is_transformed() -> bool:
    """Whether torch.func or forward-mode autograd is at work. Neither follows an operator's own derivative."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def check_not_transformed(operation: str) -> None:
    if not torch.compiler.is_compiling() and is_transformed():
        raise refusal(operation, "it has no derivative for torch.func or forward mode; use backward")


def is_watched(x: Tensor) -> bool:
    """Whether autograd, a tracer or a subclass has to see an operator on `x`. Dispatch costs several launches' time."""
    return type(x) is not Tensor or x.requires_grad or is_in_torch_dispatch_mode() or torch.jit.is_tracing()


def check_no_gradient(operation: str, *tensors: Tensor) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise refusal(operation, "it has no derivative in FP8; detach the tensors, or use torch.no_grad")


def check_first_order(operation: str) -> None:
    if torch.is_grad_enabled():
        raise refusal(operation, "it has no second derivative, so backward cannot take create_graph")
