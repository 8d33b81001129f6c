"""Memory for large values.

The C allocator hands freed memory back to the system, and faulting it in again takes a quarter of a
step. So a program that runs again and again keeps its blocks, until another program runs.
"""

from __future__ import annotations

import functools
import math
import sys
import threading
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from boat_ms._engine.ir.graph import Shape

#: Fewer entries than this are left to the allocator.
LARGE = 1 << 15
#: Over fewer entries than this, a pass of NumPy's inner loop costs more to start than to run.
_ROW = 128


class _Pool(threading.local):
    def __init__(self) -> None:
        self.program: object = None
        self.blocks: dict[int, list[np.ndarray]] | None = None


_pool = _Pool()


def start(program: object) -> None:
    """Note that this program is about to run."""
    if program is not _pool.program:
        _pool.program, _pool.blocks = program, None
    elif _pool.blocks is None:
        _pool.blocks = defaultdict(list)


def _references(blocks: list[np.ndarray], i: int) -> int:
    return sys.getrefcount(blocks[i])


#: A block with no more references than this has no view left, as each view refers to it.
_UNUSED = _references([np.empty(0)], 0)


def empty(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape)
    if _pool.blocks is None or size < LARGE:
        return np.empty(shape, dtype)
    blocks = _pool.blocks[size * dtype.itemsize]
    free = (i for i in reversed(range(len(blocks))) if _references(blocks, i) == _UNUSED)
    i = next(free, None)
    # The block that was handed out last is the likeliest to be in the cache.
    blocks.append(np.empty(size * dtype.itemsize, np.uint8) if i is None else blocks.pop(i))
    return blocks[-1].view(dtype).reshape(shape)


def order(x: np.ndarray) -> list[int]:
    """The axes of ``x``, outermost in memory first."""
    return sorted(range(x.ndim), key=lambda axis: -x.strides[axis])


def inverse(axes: Sequence[int]) -> list[int]:
    return sorted(range(len(axes)), key=axes.__getitem__)


def empty_like(x: np.ndarray, dtype: np.dtype, shape: Shape | None = None) -> np.ndarray:
    """With the axes in the same order in memory."""
    shape = x.shape if shape is None else shape
    if x.flags.c_contiguous or 0 in x.strides:
        return empty(shape, dtype)
    axes = order(x)
    return empty([shape[axis] for axis in axes], dtype).transpose(inverse(axes))


def copy(x: np.ndarray) -> np.ndarray:
    """In row-major order."""
    result = empty(x.shape, x.dtype)
    result[...] = x
    return result


def full(shape: Sequence[int], value: float, dtype: np.dtype) -> np.ndarray:
    result = empty(shape, dtype)
    result.fill(value)
    return result


def converted(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if x.dtype == dtype or x.size < LARGE:
        return x.astype(dtype, copy=False)
    result = empty_like(x, dtype)
    result[...] = x
    return result


def in_long_rows(x: np.ndarray, like: np.ndarray) -> np.ndarray:
    """An operand that broadcasts, repeated so that NumPy's inner loop over ``like`` is long."""
    if x.size in (1, like.size) or x.ndim != like.ndim:
        return x
    axes = order(like)
    shape = _spread(x.shape, like.shape, tuple(axes))
    if shape == x.shape:
        return x
    spread = np.broadcast_to(x, shape).transpose(axes)
    return np.ascontiguousarray(spread).transpose(inverse(axes))


@functools.lru_cache(maxsize=1024)
def _spread(small: Shape, full: Shape, axes: Shape) -> Shape:
    shape, row = list(small), 1
    for axis in reversed(axes):
        if row < _ROW:
            shape[axis], row = full[axis], row * full[axis]
    return tuple(shape) if 8 * math.prod(shape) <= math.prod(full) else small
