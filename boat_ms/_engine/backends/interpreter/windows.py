"""Convolution by im2col, a cache-sized block at a time, and pooling by taps; channels last."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from boat_ms._engine.backends.interpreter import memory, shifts
from boat_ms._engine.ir.graph import INDEX
from boat_ms._engine.ir.primitives.windows import Window

#: The entries in a block of patches: about a core's cache, but enough patches to keep BLAS fast.
_BLOCK, _LARGEST_BLOCK, _PATCHES = 1 << 18, 1 << 20, 512


def _frame(like: np.ndarray, window: Window, fill: float) -> tuple[np.ndarray, np.ndarray]:
    """For ``like[A, B, *spatial, C]``: a view of each window of a padded array, and its inside."""
    axes = list(zip(window.size, window.before, window.after, strict=True))
    sizes = [max(before, 0) + n + max(after, 0) for n, before, after in axes]
    frame = memory.full((*like.shape[:2], *sizes, like.shape[-1]), fill, like.dtype)
    inside = frame[(..., *(slice(max(b, 0), max(b, 0) + n) for n, b, _ in axes), slice(None))]
    return _windows(frame, window), inside


def _windows(frame: np.ndarray, window: Window) -> np.ndarray:
    """``[A, B, *out, *kernel, C]``."""
    first = frame[(..., *(slice(max(-before, 0), None) for before in window.before), slice(None))]
    steps = np.multiply([window.stride, window.dilation], frame.strides[2:-1]).ravel()
    shape = (*frame.shape[:2], *window.out, *window.kernel, frame.shape[-1])
    return as_strided(first, shape, (*frame.strides[:2], *steps, frame.strides[-1]))


def _read(x: np.ndarray, window: Window, fill: float = 0) -> np.ndarray:
    if x.flags.c_contiguous and max(*window.before, *window.after) <= 0:
        return _windows(x, window)
    windows, inside = _frame(x, window, fill)
    inside[...] = x
    return windows


def _taps(windows: np.ndarray, window: Window) -> Iterator[np.ndarray]:
    return (windows[(..., *tap, slice(None))] for tap in np.ndindex(*window.kernel))


def _blocks(windows: np.ndarray) -> Iterator[tuple[slice, ...]]:
    """Whole images, or lines of one. Each block is dense in an array of results."""
    images, lines = windows.shape[1:3]
    patch = math.prod(windows.shape[windows.ndim // 2 + 1 :])
    entries = min(max(_BLOCK, _PATCHES * patch), _LARGEST_BLOCK)
    count = max(entries * images * lines // windows.size, 1)
    each, step = max(count // lines, 1), min(count, lines)
    for n in range(0, images, each):
        for line in range(0, lines, step):
            yield slice(None), slice(n, n + each), slice(line, line + step)


def _last(x: np.ndarray) -> np.ndarray:
    return np.moveaxis(x, 2, -1)


def _dense(x: np.ndarray, columns: int) -> np.ndarray:
    """A matrix for each group."""
    return (x if x.flags.c_contiguous else memory.copy(x)).reshape(len(x), -1, columns)


def _patches(windows: np.ndarray, columns: int) -> np.ndarray:
    """As `_dense`. Each line of a patch moves as one entry, so NumPy starts fewer loops."""
    *shape, taps, channels = windows.shape
    size = windows.itemsize
    if windows.flags.c_contiguous or windows.strides[-2:] != (channels * size, size):
        return _dense(windows, columns)
    lines = windows.reshape(*shape, -1).view(f"V{taps * channels * size}")
    return memory.copy(lines).view(windows.dtype).reshape(len(windows), -1, columns)


def _groups_last(x: np.ndarray) -> np.ndarray:
    """Groups of one channel as the channels of one group, and back."""
    return x.swapaxes(0, -1)


def conv(window: Window, x: np.ndarray, w: np.ndarray) -> np.ndarray:
    x, w = _last(x), _last(w)
    if w.shape[1] == w.shape[-1] == 1:
        taps, weights = (
            _taps(_read(_groups_last(x), window), window),
            w.reshape(len(w), -1).T.copy(),
        )
        y = memory.empty((1, x.shape[1], *window.out, len(w)), x.dtype)
        np.multiply(next(taps), weights[0], y)
        for tap, weight in zip(taps, weights[1:], strict=True):
            y += np.multiply(tap, weight, memory.empty(y.shape, y.dtype))
        return np.moveaxis(_groups_last(y), -1, 2)
    if shifts.suits(window, x.shape[-1], w.shape[1]):
        return np.moveaxis(shifts.conv(window, x, w), -1, 2)
    windows, matrix = _read(x, window), _dense(np.moveaxis(w, 1, -1), w.shape[1])
    y = memory.empty((*x.shape[:2], *window.out, w.shape[1]), x.dtype)
    for block in _blocks(windows):
        target = y[block].reshape(len(y), -1, y.shape[-1])
        np.matmul(_patches(windows[block], matrix.shape[1]), matrix, target)
    return np.moveaxis(y, -1, 2)


def conv_input(window: Window, y: np.ndarray, w: np.ndarray) -> np.ndarray:
    size, out, kernel, stride, dilation, before = window
    if max(stride) == 1:
        before = tuple((k - 1) * d - b for k, d, b in zip(kernel, dilation, before, strict=True))
        flipped = np.flip(w, tuple(range(3, w.ndim))).swapaxes(1, 2)
        return conv(Window(out, size, kernel, stride, dilation, before), y, flipped)
    y, w = _last(y), _last(w)
    if w.shape[1] == w.shape[-1] == 1:
        y = memory.copy(_groups_last(y))
        windows, x = _frame(y, window, 0)
        for tap, weight in zip(_taps(windows, window), w.reshape(len(w), -1).T.copy(), strict=True):
            tap += np.multiply(y, weight, memory.empty(y.shape, y.dtype))
        return np.moveaxis(_groups_last(x), -1, 2)
    windows, x = _frame(np.empty((*y.shape[:2], 0, w.shape[-1]), y.dtype), window, 0)
    matrix = _dense(w, math.prod(w.shape[2:]))
    for block in _blocks(windows):
        shares = memory.empty(windows[block].shape, y.dtype)
        np.matmul(_dense(y[block], y.shape[-1]), matrix, _dense(shares, matrix.shape[2]))
        for tap, share in zip(_taps(windows[block], window), _taps(shares, window), strict=True):
            tap += share
    return np.moveaxis(x, -1, 2)


def conv_weight(window: Window, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    x, y = _last(x), _last(y)
    shape = (len(x), y.shape[-1], *window.kernel, x.shape[-1])
    if x.shape[-1] == y.shape[-1] == 1:
        y = memory.copy(_groups_last(y))
        ones, product = np.ones(y.size // len(x), y.dtype), memory.empty(y.shape, y.dtype)
        taps = _taps(_read(_groups_last(x), window), window)
        w = np.stack([ones @ np.multiply(t, y, product).reshape(-1, len(x)) for t in taps], 1)
    elif shifts.suits(window, x.shape[-1], y.shape[-1]):
        w = shifts.conv_weight(window, x, y)
    else:
        windows, columns = _read(x, window), math.prod(shape[2:])
        w = np.zeros((len(x), columns, shape[1]), x.dtype)
        for block in _blocks(windows):
            w += _patches(windows[block], columns).swapaxes(1, 2) @ _dense(y[block], shape[1])
        w = w.swapaxes(1, 2)
    return np.moveaxis(w.reshape(shape), -1, 2)


def pool_argmax(window: Window, x: np.ndarray) -> Any:
    lead = x.shape[: -len(window.size)]
    table, images = window.table(), _last(x.reshape(1, -1, lead[-1], *window.size))
    taps = list(_taps(_read(images, window, -np.inf), window))
    best = memory.copy(taps[0])
    for tap in taps[1:]:
        np.maximum(best, tap, best)
    # Positions grow with the tap, so the first winner is the one furthest from the end.
    end = math.prod(window.size)
    distances = np.where(table < 0, 0, end - table).astype(INDEX).T.reshape(-1, *window.out, 1)
    found, has_nan = np.zeros(best.shape, INDEX), np.isnan(best).any()
    for tap, distance in zip(taps, distances, strict=True):
        wins = (tap == best) | np.isnan(tap) if has_nan else tap == best
        np.maximum(found, wins * distance, found)
    return np.moveaxis(np.minimum(end - found, end - 1), -1, 2).reshape(*lead, *window.out)
