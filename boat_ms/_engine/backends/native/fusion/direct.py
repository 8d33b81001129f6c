"""Calls a graph that is all C straight from Python, with no hand-off to MindSpore's threads."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from boat_ms._engine.backends.native.fusion.blocks import OUT_OF_RANGE
from boat_ms._engine.ir.graph import Shape


class _Scratch(threading.local):
    """Working memory that all graphs share. Keeping it saves the page faults of a new one."""

    memory = np.empty(0, np.uint8)

    def address(self, size: int) -> int:
        if self.memory.size < size + 64:
            self.memory = np.empty(size + 64, np.uint8)
        return -(-self.memory.ctypes.data // 64) * 64


_scratch = _Scratch()


class Direct:
    """A function from arrays or Tensors to new NumPy arrays.

    Args:
        path: The library.
        entry: Its function, which takes pointers to the inputs, the results and scratch space.
        inputs: For each input, its place among the arguments, or a constant.
        results: The shape and type of each result.
        scratch: Bytes of scratch space.
    """

    def __init__(
        self,
        path: str,
        entry: str,
        inputs: Sequence[int | np.ndarray],
        results: Sequence[tuple[Shape, np.dtype]],
        scratch: int,
    ) -> None:
        self._function = getattr(ctypes.CDLL(path), entry)
        self._inputs = [i if isinstance(i, int) else np.ascontiguousarray(i) for i in inputs]
        self._results, self._scratch = results, scratch
        self._pointers = ctypes.c_void_p * (len(inputs) + len(results) + 1)

    def __call__(self, *args: Any) -> list[np.ndarray]:
        given: list[Any] = [args[i] if isinstance(i, int) else i for i in self._inputs]
        inputs = [
            a if isinstance(a, np.ndarray) else np.asarray(a.asnumpy(), order="C") for a in given
        ]
        results = [np.empty(*kind) for kind in self._results]
        addresses = [array.ctypes.data for array in (*inputs, *results)]
        pointers = self._pointers(*addresses, _scratch.address(self._scratch))
        status = self._function(len(pointers), pointers, None, None, None, None, None)
        if status == OUT_OF_RANGE:
            raise IndexError("An index is out of range.")
        if status:
            raise MemoryError("A matrix product could not get its working memory.")
        return results
