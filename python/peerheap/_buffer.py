"""Symmetric memory, as the frameworks want to see it."""

from typing import Any, NoReturn

from peerheap import _arrays, _core

_KINDS = {"bool": "b", "int": "i", "uint": "u", "float": "f", "complex": "c"}


class Buffer:
    """An array in symmetric memory, from `Communicator.empty`.

    `torch.from_dlpack`, `cupy.from_dlpack` and `numpy.asarray` give a writable array on the same memory, which keeps it
    alive. Dropping the last of them is local, never blocks, and is safe while queued work still uses the memory. They
    may outlive their communicator, and must outlive the CUDA graphs that use them.
    """

    __module__ = "peerheap"
    __slots__ = ("__weakref__", "_view")
    _view: _core.View

    def __init__(self) -> None:
        raise TypeError("a Buffer comes from Communicator.empty")

    @classmethod
    def _of(cls, view: _core.View) -> "Buffer":
        buffer = cls.__new__(cls)
        buffer._view = view
        return buffer

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._view.shape)

    @property
    def dtype(self) -> str:
        """Such as "float32"."""
        return self._view.dtype

    @property
    def device(self) -> str:
        """Either "cpu" or such as "cuda:0"."""
        kind, ordinal = self._view.device
        return "cpu" if kind == _arrays.CPU else f"cuda:{ordinal}"

    def __repr__(self) -> str:
        return f"peerheap.Buffer(shape={self.shape}, dtype={self.dtype!r}, device={self.device!r})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Buffer cannot be pickled or copied; convert it to an array first")

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._view.device

    def __dlpack__(
        self,
        *,
        stream: object = None,  # a Buffer has no stream of its own to order this one behind
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy:
            raise BufferError("a Buffer exports only its own memory; copy the array that you make of it")
        as_cpu = dl_device == (_arrays.CPU, 0) and self._view.on_host
        if not as_cpu and dl_device not in (None, self._view.device):
            raise BufferError(f"this Buffer is on {self.device}, and is not copied to another device")
        return self._view.capsule(max_version is not None and max_version[0] >= 1, as_cpu)

    def _interface(self, reachable: bool) -> dict[str, Any]:
        view = self._view
        kind = _KINDS.get(view.dtype.rstrip("0123456789"))
        if not reachable or kind is None:
            raise AttributeError(f"a Buffer of {self.dtype} on {self.device} does not have this interface")
        return {
            "version": 3,
            "shape": self.shape,
            "strides": tuple(stride * view.item_bytes for stride in view.strides),
            "typestr": f"<{kind}{view.item_bytes}",
            "data": (view.address, False),
        }

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return self._interface(self._view.on_host)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        # It names no device. Its readers ask CUDA where the memory lies, and would copy it or work on that GPU.
        return self._interface(self._view.on_own_gpu)

    def __cupy_get_ndarray__(self) -> Any:
        return _arrays.cupy_view(self)

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        # NumPy asks only if there is no interface, and would otherwise make an array of one object.
        raise TypeError(f"NumPy cannot use a Buffer of {self.dtype} on {self.device}; try torch.from_dlpack")


_arrays.shortcuts[Buffer] = "_view"
