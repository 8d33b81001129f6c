"""Hands the idle pages of MindSpore's CPU memory pool back to Linux.

The pool never shrinks, and `runtime.empty_cache` does nothing on the CPU. So the eager runs of a
trace and its self-check would hold their peak for good, under steps that never use it.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import sys
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import mint

#: In bytes: the pieces in which idle memory is taken, and the growth that is worth the search.
_PIECE, _WORTH = 4 << 20, 128 << 20


def _sizes() -> tuple[int, int]:
    """The process's virtual and resident bytes."""
    pages = Path("/proc/self/statm").read_text().split() if sys.platform == "linux" else "00"
    return int(pages[0]) * mmap.PAGESIZE, int(pages[1]) * mmap.PAGESIZE


_settled = _sizes()[1]


def trim(wanted: int = 0) -> None:
    """Take the idle memory as Tensors, drop their pages, and let them go.

    That is done if the process has grown much, or is about to by ``wanted`` bytes.
    """
    global _settled
    virtual, resident = _sizes()
    if max(resident - _settled, wanted) < _WORTH or ms.get_context("device_target") != "CPU":
        return
    held: list[np.ndarray] = []
    advise = ctypes.CDLL(None).madvise
    advise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    # Until the pool has to grow, or cannot.
    with contextlib.suppress(RuntimeError):
        while len(held) * _PIECE < resident and _sizes()[0] < virtual + _WORTH:
            piece = mint.empty((_PIECE,), dtype=ms.uint8, device="CPU")
            held.append(np.ascontiguousarray(piece.asnumpy()))
            start = held[-1].ctypes.data
            advise(start + -start % mmap.PAGESIZE, _PIECE - mmap.PAGESIZE, mmap.MADV_DONTNEED)
    _settled = _sizes()[1]
