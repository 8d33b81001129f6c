"""Where a Tensor's entries lie in memory, which tells what a write to a view changes."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, ops

from boat_ms._mindspore import compiler, dtypes, releases

#: By a Parameter's id: where its entries lay, a view of them, and a weak reference to it.
_VIEWS: dict[int, tuple[Any, np.ndarray, Any]] = {}


def address(tensor: Tensor) -> int:
    """The same number for Tensors that share memory; 0 for one that has none."""
    start = _pointer(tensor) if tensor.size else 0
    offset = tensor.storage_offset() if start and releases.POINTER_HAS_OFFSET else 0
    return int(start - offset * tensor.itemsize)


def _pointer(tensor: Tensor) -> int:
    try:
        # Not `untyped_storage()`, which before 2.10 still gives the old memory after `set_data`.
        return tensor._data_ptr() if releases.ALWAYS_ON_DEVICE or _is_on_device(tensor) else 0
    except RuntimeError:  # a lazy constant, not yet filled in
        return 0


def _is_on_device(tensor: Tensor) -> bool:
    """Asks without the error in the log that ``_data_ptr`` leaves."""
    try:
        tensor.untyped_storage()
    except RuntimeError as error:
        return "has no device" not in str(error)
    return True


def positions(tensor: Tensor) -> np.ndarray:
    """Each entry's place in that memory, in row-major order."""
    places = np.array(tensor.storage_offset())
    for n, stride in zip(tensor.shape, tensor.stride(), strict=True):
        places = np.add.outer(places, np.arange(n) * stride)
    return places.ravel()


def view(tensor: Tensor) -> np.ndarray:
    """``asnumpy``. A Parameter keeps its view while its memory stays, as making one is slow."""
    return views([tensor])[0]


def views(values: Iterable[Any]) -> list[np.ndarray]:
    """A `view` of each that is not a NumPy array already."""
    compiler.synchronize()
    return [
        x
        if type(x) is np.ndarray
        else _entries(x)[0]
        if isinstance(x, Parameter)
        else dtypes.array(x)
        for x in values
    ]


def _entries(parameter: Tensor) -> tuple[np.ndarray, bool]:
    """Once queued kernels are done: its values, and whether they are its own memory."""
    place = _pointer(parameter), parameter._shape, parameter._dtype, parameter.is_contiguous()
    if (known := _VIEWS.get(key := id(parameter))) and known[0] == place:
        return known[1], True
    array = dtypes.array(parameter)
    if shared := array.ctypes.data == place[0] and place[3]:
        _VIEWS[key] = place, array, weakref.ref(parameter, lambda _: _VIEWS.pop(key, None))
    return array, shared


def write(parameter: Tensor, value: np.ndarray | Tensor) -> None:
    """Copy a value into a Parameter. Unlike ``ops.assign``, this is never silently dropped."""
    write_all([(parameter, value)])


def write_all(pairs: Iterable[tuple[Tensor, np.ndarray | Tensor]]) -> None:
    """`write` for each Parameter and value."""
    idle = False
    for parameter, value in pairs:
        if isinstance(value, np.ndarray):
            if not idle:
                compiler.synchronize()
            (entries, shared), idle = _entries(parameter), True
            if shared:
                entries[...] = value  # which costs far less than a kernel
                continue
            value = Tensor(
                np.array(np.broadcast_to(value, entries.shape), entries.dtype, order="C")
            )
        make_contiguous(parameter)
        if parameter.dtype == ms.bfloat16:  # which the CPU's Assign does not take
            parameter.copy_(value)
        else:
            ops.assign(parameter, value)
        idle = False


def make_contiguous(parameter: Tensor) -> None:
    """A Parameter made from a transposed Tensor drops every write, that of ``ops.assign`` too."""
    if not parameter.is_contiguous():
        parameter.set_data(Tensor(np.array(dtypes.array(parameter), order="C"), parameter.dtype))
