"""Where a Tensor's entries lie in memory, which tells what a write to a view changes."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
from mindspore import Parameter, Tensor, ops

from boat_ms._mindspore import compiler, dtypes

#: By a Parameter's id: where its entries lay, a view of them, and a weak reference to it.
_VIEWS: dict[int, tuple[Any, np.ndarray, Any]] = {}


def address(tensor: Tensor) -> int:
    """The same number for Tensors that share memory; 0 for one that has none."""
    try:
        # Not `untyped_storage()`, which before 2.10 still gives the old memory after `set_data`.
        start = int(tensor._data_ptr()) if tensor.size else 0
        return start and start - tensor.storage_offset() * tensor.itemsize
    except RuntimeError:  # a lazy constant, not yet filled in
        return 0


def positions(tensor: Tensor) -> np.ndarray:
    """Each entry's place in that memory, in row-major order."""
    places = np.array(tensor.storage_offset())
    for n, stride in zip(tensor.shape, tensor.stride(), strict=True):
        places = np.add.outer(places, np.arange(n) * stride)
    return places.ravel()


def view(tensor: Tensor) -> np.ndarray:
    """``asnumpy``. A Parameter keeps its view while its memory stays, as making one is slow."""
    if not isinstance(tensor, Parameter):
        return dtypes.array(tensor)
    compiler.synchronize()
    place = address(tensor), tensor.shape, tensor.dtype, tensor.is_contiguous()
    if (known := _VIEWS.get(id(tensor))) and known[0] == place:
        return known[1]
    array = dtypes.array(tensor)
    if array.ctypes.data == place[0]:  # else it is a copy
        key = id(tensor)
        _VIEWS[key] = place, array, weakref.ref(tensor, lambda _: _VIEWS.pop(key, None))
    return array


def make_writable(parameter: Tensor) -> None:
    """A Parameter made from a transposed Tensor drops every write, that of ``ops.assign`` too."""
    if not parameter.is_contiguous():
        parameter.set_data(Tensor(np.array(dtypes.array(parameter), order="C"), parameter.dtype))


def write(parameter: Tensor, value: np.ndarray | Tensor) -> None:
    """Copy a value into a Parameter. A NumPy value is the result of a backend for the CPU."""
    make_writable(parameter)
    if isinstance(value, np.ndarray):
        view(parameter)[...] = value  # which costs far less than a kernel
    else:
        ops.assign(parameter, value)
