"""Other frameworks' arrays, through DLPack. No framework is imported here: one that is in use has been already."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol, cast

from peerheap._errors import refusal, wrong_type

CPU, CUDA, CUDA_MANAGED = 1, 2, 13  # DLPack's device types
_LEGACY_STREAM, _NO_STREAM = 1, -1  # its names for CUDA's stream 0, and for no ordering at all


class Array(Protocol):
    """Whatever exports DLPack."""

    @property
    def __dlpack__(self) -> Any: ...


def _is_of(framework: str, class_name: str, kind: type) -> bool:
    module = sys.modules.get(framework)
    return module is not None and issubclass(kind, getattr(module, class_name))


def _is_torch_wrapper(kind: Any) -> bool:
    """Such as DTensor. Its address is not where its values are."""
    return (
        _is_of("torch", "Tensor", kind)
        and kind.__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__
    )


class _Shortcuts(dict[type, object]):
    """How the extension gets at an array of each type without `export`.

    That is DLPack's table of C functions for a tensor, the name of the attribute that holds a `_core.View`, or None.
    """

    def __missing__(self, kind: type) -> object:
        plain_tensor = _is_of("torch", "Tensor", kind) and not _is_torch_wrapper(kind)
        self[kind] = getattr(kind, "__dlpack_c_exchange_api__", None) if plain_tensor else None
        return self[kind]


shortcuts = _Shortcuts()


def _stream_to_order(array: Any, stream: int | None) -> int | None:
    if not hasattr(array, "__dlpack_device__") or array.__dlpack_device__()[0] not in (CUDA, CUDA_MANAGED):
        return None
    # These two have a current stream, which is the chosen one unless the user has said otherwise.
    if stream is None or _is_of("torch", "Tensor", type(array)) or _is_of("cupy", "ndarray", type(array)):
        return _NO_STREAM
    return stream or _LEGACY_STREAM


def export(operation: str, name: str, array: Any, stream: int | None) -> object:
    """A DLPack capsule. A framework with no current stream orders `stream` behind its own work on the array."""
    if not hasattr(array, "__dlpack__"):
        raise wrong_type(operation, name, array, "an array that exports DLPack")
    if _is_of("torch", "Tensor", type(array)):
        if _is_torch_wrapper(type(array)):
            raise refusal(operation, f"{name} is a {type(array).__name__}, which stands for another tensor; pass that")
        if array.is_neg():
            raise refusal(operation, f"{name} is still to be negated; call resolve_neg")
        array = array.detach()
    try:
        consumer = _stream_to_order(array, stream)
        try:
            return array.__dlpack__(stream=consumer, max_version=(1, 1))
        except TypeError:  # a producer from before version 1
            return array.__dlpack__(stream=consumer)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise refusal(operation, f"{name} cannot be exported through DLPack: {error}") from error


def cupy_view(array: Any) -> Any:
    """For `cupy.asarray`, which would copy an array that is not on its current device."""
    cupy = sys.modules["cupy"]
    kind, gpu = array.__dlpack_device__()
    if kind == CPU:
        return cupy.asarray(sys.modules["numpy"].asarray(array))
    if cupy.cuda.get_device_id() != gpu:
        raise refusal("asarray", f"the array is for GPU {gpu}, and CuPy would copy it to its current GPU")
    return cupy.from_dlpack(array)


@functools.cache
def _peer_tensor_type() -> Any:
    """A tensor's CUDA array interface makes CuPy copy memory that lies on another GPU, and so lose what is written."""
    torch = sys.modules["torch"]
    members = {
        "__torch_function__": torch._C._disabled_torch_function_impl,
        "__cuda_array_interface__": property(),
        "__cupy_get_ndarray__": cupy_view,
    }
    return type("PeerTensor", (torch.Tensor,), members)


def like(model: object, buffer: Any) -> Any:
    """The buffer as an array of the model's framework, or as it is if there is no way to make one."""
    if _is_of("torch", "Tensor", type(model)):
        tensor = sys.modules["torch"].from_dlpack(buffer)
        return tensor.as_subclass(_peer_tensor_type()) if tensor.is_cuda and not buffer._view.on_own_gpu else tensor
    if _is_of("cupy", "ndarray", type(model)):
        return sys.modules["cupy"].from_dlpack(buffer)
    if _is_of("numpy", "ndarray", type(model)):
        return sys.modules["numpy"].asarray(buffer)  # older releases make what comes through DLPack read-only
    return buffer


def allocator(operation: str, model: Any, stream: object) -> Callable[[tuple[int, ...], str], Any]:
    """Makes arrays of a shape and dtype in the model's framework, on its device, for use on `stream`."""
    if _is_of("torch", "Tensor", type(model)):
        torch = sys.modules["torch"]
        is_its_stream = isinstance(stream, torch.Stream)

        def new(shape: tuple[int, ...], dtype: str) -> Any:
            return torch.empty(shape, dtype=getattr(torch, dtype), device=model.device)
    elif _is_of("cupy", "ndarray", type(model)):
        new, is_its_stream = sys.modules["cupy"].empty, isinstance(stream, sys.modules["cupy"].cuda.Stream)
    elif _is_of("numpy", "ndarray", type(model)):
        new, is_its_stream = sys.modules["numpy"].empty, False
    else:
        raise wrong_type(operation, "its first array", model, "of PyTorch, CuPy or NumPy, unless you pass out")
    if not is_its_stream:
        return new

    def new_on_stream(shape: tuple[int, ...], dtype: str) -> Any:
        with cast(AbstractContextManager[object], stream):  # a caching allocator reuses memory within a stream
            return new(shape, dtype)

    return new_on_stream


def check_no_gradient(operation: str, instead: str, **arrays: object) -> None:
    for name, array in arrays.items():
        if getattr(array, "requires_grad", False) and "torch" in sys.modules and sys.modules["torch"].is_grad_enabled():
            raise refusal(operation, f"autograd would miss what happens to {name}; use {instead}, or detach it")
