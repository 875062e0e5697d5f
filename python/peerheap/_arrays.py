"""Other frameworks' arrays, through DLPack. No framework is imported here: one that is in use has been already."""

import sys
from typing import Any, Protocol

from peerheap._errors import refusal, wrong_type

CPU, CUDA, CUDA_MANAGED = 1, 2, 13  # DLPack's device types
_LEGACY_STREAM = 1  # its name for CUDA's stream 0


class Array(Protocol):
    """Whatever exports DLPack."""

    @property
    def __dlpack__(self) -> Any: ...


def _is_torch_wrapper(kind: type) -> bool:
    """Such as DTensor. Its address is not where its values are."""
    torch = sys.modules.get("torch")
    if torch is None or not issubclass(kind, torch.Tensor):
        return False
    return getattr(kind, "__torch_dispatch__", None) is not torch.Tensor.__torch_dispatch__


class _Shortcuts(dict[type, object]):
    """How the extension gets at an array of each type without `export`.

    That is DLPack's table of C functions, the name of the attribute that holds a `_core.View`, or None for no way.
    """

    def __missing__(self, kind: type) -> object:
        way = None if _is_torch_wrapper(kind) else getattr(kind, "__dlpack_c_exchange_api__", None)
        self[kind] = way if type(way).__name__ == "PyCapsule" else None
        return self[kind]


shortcuts = _Shortcuts()


def export(operation: str, name: str, array: Any, stream: int | None) -> object:
    """A DLPack capsule. The array's framework orders `stream` behind its own work on the array."""
    if not hasattr(array, "__dlpack__"):
        raise wrong_type(operation, name, array, "an array that exports DLPack")
    if _is_torch_wrapper(type(array)):
        raise refusal(operation, f"{name} is a {type(array).__name__}, which stands for another tensor; pass that one")
    try:
        if getattr(array, "requires_grad", False):
            array = array.detach()
        on_gpu = stream is not None and array.__dlpack_device__()[0] in (CUDA, CUDA_MANAGED)
        consumer = (stream or _LEGACY_STREAM) if on_gpu else None
        try:
            return array.__dlpack__(stream=consumer, max_version=(1, 1))
        except TypeError:  # a producer from before version 1
            return array.__dlpack__(stream=consumer)
    except Exception as error:
        raise refusal(operation, f"{name} cannot be exported through DLPack: {error}") from error


def like(model: object, buffer: Array) -> Any:
    """The buffer as an array of the model's framework, or as it is if there is no way to make one."""
    for framework, kind in (("torch", "Tensor"), ("cupy", "ndarray")):
        module = sys.modules.get(framework)
        if module is not None and isinstance(model, getattr(module, kind)):
            return module.from_dlpack(buffer)
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(model, numpy.ndarray):
        return numpy.asarray(buffer)  # older releases make what comes through DLPack read-only
    return buffer
