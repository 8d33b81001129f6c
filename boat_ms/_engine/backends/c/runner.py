"""Runs a plan on arrays."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from boat_ms._engine.backends.base import Value
from boat_ms._engine.backends.c.background import Build
from boat_ms._engine.backends.c.encoding import POSITION, Array, Plan
from boat_ms._engine.backends.c.memory import ALIGNMENT
from boat_ms._engine.ir.graph import Kind
from boat_ms._mindspore import storage

_DONE, _PAUSED, _NEEDS_HOST, _BAD_INDEX = range(4)
#: How much work C does before Python may handle a signal: about a tenth of a second.
_PATIENCE = ctypes.c_int64(1 << 28)
_NO_LIMIT = 1 << 62
#: Where NumPy's C interface has an array's address. ``array.ctypes.data`` takes five times as long.
_DATA, _read_pointer = object.__basicsize__, ctypes.c_size_t.from_address


class _Block:
    """Aligned memory."""

    def __init__(self, size: int) -> None:
        self.size, self._array = size, np.empty(size + ALIGNMENT, np.uint8)
        self.address = -(-self._array.ctypes.data // ALIGNMENT) * ALIGNMENT


#: Arenas that no run is using. All programs share them, which saves the page faults of new ones.
_idle: list[_Block] = []


def _arena(size: int) -> _Block:
    try:
        if (block := _idle.pop()).size >= size:
            return block
    except IndexError:
        pass
    return _Block(size)


class Runner:
    def __init__(
        self,
        plan: Plan,
        run: Any,
        kernels: Build[Any],
        inputs: Sequence[Kind],
        outputs: Sequence[Kind],
    ) -> None:
        self.plan, self._run, self._inputs, self._outputs = plan, run, inputs, outputs
        self._code = plan.code.ctypes.data_as(ctypes.c_void_p)
        self._kernels = kernels
        self._constants = _Block(len(plan.constants))
        ctypes.memmove(self._constants.address, plan.constants, len(plan.constants))
        self._slots = ctypes.c_int64 * plan.slots

    def __call__(self, args: Sequence[Value], limit: int | None) -> Sequence[Value]:
        arrays, kernels = [], self._kernels.result()
        for arg, (shape, dtype) in zip(storage.views(args), self._inputs, strict=True):
            array = np.asarray(arg, dtype, "C")
            arrays.append(array if array.shape == shape else array.reshape(shape))
        results = [np.empty(*kind) for kind in self._outputs]
        arena = _arena(self.plan.arena)
        addresses = [_read_pointer(id(x) + _DATA).value for x in (*arrays, *results)]
        slots = self._slots(
            0, limit or _NO_LIMIT, arena.address, self._constants.address, *addresses
        )
        try:
            while (status := self._run(self._code, slots, kernels, _PATIENCE)) != _DONE:
                if status == _BAD_INDEX:
                    raise IndexError("An index is out of range.")
                if status == _NEEDS_HOST:
                    function, places = self.plan.calls[slots[POSITION]]
                    *given, result = (_array(slots, place) for place in places)
                    with np.errstate(all="ignore"):
                        result[...] = np.reshape(function(*given), result.shape)
        finally:
            _idle.append(arena)
        return results


def _array(slots: Any, place: Array) -> np.ndarray:
    slot, offset, (shape, dtype) = place
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(
        slots[slot] + offset
    )
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)
