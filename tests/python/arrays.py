"""Arrays for the tests. Values are made and compared in NumPy, and tensors carry them to the rank's device."""

import importlib
import math
from dataclasses import dataclass

import numpy as np
import torch
from hypothesis import strategies as st

BASIC = ["float16", "bfloat16", "float32", "float64", "int32", "int64"]
OTHERS = [
    "bool",
    "int8",
    "int16",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "complex64",
    "complex128",
    "float8_e4m3fn",
    "float8_e5m2",
]
GUARD = 0xA5


def symmetric(comm, shape, dtype=torch.float32, fill=None):
    tensor = torch.from_dlpack(comm.empty(shape, dtype))
    return tensor if fill is None else tensor.fill_(fill)


def full(comm, shape, value, dtype=torch.float32):
    return torch.full(shape, value, dtype=dtype, device=comm.device)


def native(comm):
    return np if comm.device == "cpu" else importlib.import_module("cupy")


@dataclass
class Placement:
    """Where an array lies, and whose it is."""

    symmetric: bool
    offset: int  # in elements
    native: bool  # NumPy's on the CPU and CuPy's on a GPU, if they have the dtype; else PyTorch's


placements = st.builds(Placement, st.booleans(), st.integers(0, 9), st.booleans())


@st.composite
def layouts(draw):
    """A shape, and its axes from the outermost in memory to the innermost."""
    shape = draw(st.lists(st.integers(0, 7), max_size=4))
    if shape and draw(st.booleans()):
        shape[draw(st.integers(0, len(shape) - 1))] = draw(st.sampled_from([127, 129, 1031]))
    return tuple(shape), tuple(draw(st.permutations(range(len(shape)))))


class Guarded:
    """An array with bytes around it that must stay as they are."""

    def __init__(self, comm, layout, dtype, placement):
        shape, order = layout
        dtype = getattr(torch, dtype)
        self._start = 64 + placement.offset * dtype.itemsize
        self._end = self._start + math.prod(shape) * dtype.itemsize
        total = self._end + 64
        self._all = (
            symmetric(comm, total, torch.uint8, GUARD)
            if placement.symmetric
            else full(comm, (total,), GUARD, torch.uint8)
        )
        self.bytes = self._all[self._start : self._end]
        self.tensor = self.bytes.view(dtype).view([shape[axis] for axis in order]).permute(np.argsort(order).tolist())
        self.argument = self.tensor
        if placement.native and "float8" not in str(dtype) and dtype != torch.bfloat16:
            self.argument = native(comm).from_dlpack(self.tensor)

    def check_guards(self):
        assert (self._all[: self._start] == GUARD).all()
        assert (self._all[self._end :] == GUARD).all()
