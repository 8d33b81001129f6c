"""Convolution with no im2col, for few result channels, where patches cost more than products.

With all padded images end to end and channels last, one line of a kernel reads entries that lie
side by side. Windows that are a kernel's width apart do not overlap, so they are the rows of a
matrix that BLAS reads in place. Windows that straddle an edge are computed too, and left out.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from boat_ms._engine.backends.interpreter import memory
from boat_ms._engine.ir.primitives.windows import Window


def suits(window: Window, channels: int, results: int) -> bool:
    """Whether this is possible, and quicker than im2col."""
    if max(*window.stride, window.dilation[-1]) > 1 or min(*window.before, *window.after) < 0:
        return False
    wasted = math.prod(_padded(window)) / math.prod(window.out) - 1
    wide = window.kernel[-1] > 1 and window.kernel[-1] * channels >= 2 * results
    return results < 32 and wide and wasted < 0.7


def _padded(window: Window) -> list[int]:
    return [sum(axis) for axis in zip(window.size, window.before, window.after, strict=True)]


class _Canvas:
    """``[G, N, *padded, C]`` as ``[G, position, C]``, with room for a window at each position."""

    def __init__(self, window: Window, like: np.ndarray, channels: int) -> None:
        self._window, (groups, images), padded = window, like.shape[:2], _padded(window)
        count, reach = images * math.prod(padded), math.prod(padded) + window.kernel[-1]
        self.flat = memory.empty((groups, count + reach, channels), like.dtype)
        self._images = self.flat[:, :count].reshape(groups, images, *padded, channels)
        self._rows = -(-count // window.kernel[-1])

    def part(self, starts: Sequence[int], sizes: Sequence[int]) -> np.ndarray:
        spans = (slice(start, start + n) for start, n in zip(starts, sizes, strict=True))
        return self._images[(..., *spans, slice(None))]

    def matrices(self, taps: int, line: Sequence[int] = ()) -> np.ndarray:
        """``[G, phase, row, taps C]``: what this line of the kernel reads at each position."""
        (group, step, entry), width = self.flat.strides, self._window.kernel[-1]
        axes = zip(line, self._window.dilation, self._images.strides[2:], strict=False)
        first = self.flat[:, sum(map(math.prod, axes)) // step :]
        shape = len(first), width, self._rows, taps * first.shape[2]
        return as_strided(first, shape, (group, step, width * step, entry))


def _lines(window: Window, x: np.ndarray) -> Iterator[np.ndarray]:
    canvas = _Canvas(window, x, x.shape[-1])
    canvas.flat.fill(0)
    canvas.part(window.before, window.size)[...] = x
    return (canvas.matrices(window.kernel[-1], line) for line in np.ndindex(*window.kernel[:-1]))


def conv(window: Window, x: np.ndarray, w: np.ndarray) -> np.ndarray:
    groups, results, *_, width, channels = w.shape
    weights = np.moveaxis(w, 1, -1).reshape(groups, 1, -1, width * channels, results)
    canvas = _Canvas(window, x, results)
    term = canvas.part([0] * len(window.out), window.out)
    y = memory.empty(term.shape, term.dtype)
    for i, line in enumerate(_lines(window, x)):
        np.matmul(line, np.ascontiguousarray(weights[:, :, i]), canvas.matrices(1))
        if i:
            y += term
        else:
            y[...] = term
    return y


def conv_weight(window: Window, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """``[G, O, entry of the kernel]``."""
    canvas = _Canvas(window, y, y.shape[-1])
    canvas.flat.fill(0)
    canvas.part([0] * len(window.out), window.out)[...] = y
    sums = [(line.swapaxes(2, 3) @ canvas.matrices(1)).sum(1) for line in _lines(window, x)]
    return np.concatenate(sums, 1).swapaxes(1, 2)
