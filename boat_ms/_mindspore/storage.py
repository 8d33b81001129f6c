"""Where a Tensor's entries lie in memory, which tells what a write to a view changes."""

from __future__ import annotations

import numpy as np
from mindspore import Tensor, ops


def address(tensor: Tensor) -> int:
    """The same number for Tensors that share memory; 0 for one that has none."""
    try:
        return int(tensor.untyped_storage().data_ptr()) if tensor.size else 0
    except RuntimeError:  # a lazy constant, not yet filled in
        return 0


def positions(tensor: Tensor) -> np.ndarray:
    """Each entry's place in that memory, in row-major order."""
    places = np.array(tensor.storage_offset())
    for n, stride in zip(tensor.shape, tensor.stride(), strict=True):
        places = np.add.outer(places, np.arange(n) * stride)
    return places.ravel()


def write(parameter: Tensor, value: np.ndarray | Tensor) -> None:
    """Copy a value into a Parameter. A NumPy value is the result of a backend for the CPU."""
    if isinstance(value, np.ndarray):
        # There `asnumpy` is a view of the Parameter's memory, and costs far less than a kernel.
        parameter.asnumpy()[...] = value
    else:
        ops.assign(parameter, value)
