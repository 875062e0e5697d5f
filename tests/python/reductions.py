"""What a reduction must give, in NumPy."""

import functools

import numpy as np
import torch

COMBINE = {"sum": np.add, "average": np.add, "min": np.minimum, "max": np.maximum, "product": np.multiply}


def widened(tensor):
    """NumPy has no bfloat16, so 16-bit floats are held as float32."""
    return (tensor.float() if tensor.itemsize == 2 and tensor.is_floating_point() else tensor).cpu().numpy()


def rounded(values, dtype):
    return widened(torch.tensor(values).to(getattr(torch, dtype)))


def inputs(shape, dtype, seed, size):
    random = np.random.default_rng(seed)
    if "int" in dtype:
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (size, *shape), dtype)
    return rounded(random.normal(0, 4, (size, *shape)), dtype)


def reference(values, dtype, op):
    """In rank order, with one rounding."""
    result = functools.reduce(COMBINE[op], values.reshape(len(values), -1))
    if op == "average" and "int" in dtype:
        result = (result - np.fmod(result, len(values))) // len(values)
    elif op == "average":
        result = result / result.dtype.type(len(values))
    return rounded(result, dtype).reshape(values.shape[1:])
