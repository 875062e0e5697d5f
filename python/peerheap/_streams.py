"""Which CUDA stream a call goes on."""

import sys
from typing import Any

from peerheap._errors import refusal, wrong_type


def _handle_of(operation: str, stream: Any) -> int:
    # A bare integer is not taken, because CUDA crashes on one that is no stream.
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    for attribute in ("cuda_stream", "native_handle"):  # torch.cuda.Stream, and torch.Stream
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(stream, cupy.cuda.Stream | cupy.cuda.ExternalStream):
        return int(stream.ptr)
    raise wrong_type(operation, "stream", stream, "a stream of PyTorch or CuPy, or have __cuda_stream__")


def choose(operation: str, gpu: int | None, stream: object, *arrays: object) -> int | None:
    """The handle of the given stream, or else of the current one of the arrays' framework. None on the CPU."""
    if gpu is None:
        if stream is not None:
            raise refusal(operation, "stream must be None, since the communicator runs on the CPU")
        return None
    if stream is not None:
        return _handle_of(operation, stream)

    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    in_torch = in_cupy = False
    for array in arrays:
        if torch is not None and isinstance(array, torch.Tensor):
            in_torch = True
        elif cupy is not None and isinstance(array, cupy.ndarray):
            in_cupy = True
    unclaimed = not (in_torch or in_cupy)
    of_torch = of_cupy = 0
    if torch is not None and (in_torch or unclaimed) and torch.cuda.is_initialized():
        # The public call builds a Stream object, which takes about as long as a launch.
        of_torch = torch._C._cuda_getCurrentRawStream(gpu)
    if cupy is not None and (in_cupy or unclaimed):
        of_cupy = cupy.cuda.get_current_stream(gpu).ptr

    # With no array of either, a framework that has been left on the default stream is taken not to be in use.
    both_count = (of_torch and of_cupy) if unclaimed else (in_torch and in_cupy)
    if both_count and of_torch != of_cupy:
        raise refusal(operation, "PyTorch and CuPy have different current streams; pass the one to use as stream")
    return of_torch or of_cupy
