"""Contractions as BLAS products, and sums, on the operands as they lie in memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from boat_ms._engine.backends.interpreter import memory
from boat_ms._engine.ir.graph import FLOAT, HALVES, Node

#: A sum of fewer entries is not worth laying out in long rows.
_LONG_SUM = 4096


def wide(dtype: np.dtype) -> np.dtype:
    """The type to add up in: half precision is too short for that."""
    return FLOAT if dtype in HALVES else dtype


def _matrices(
    x: np.ndarray, batch: list[int], rows: list[int], columns: list[int]
) -> Callable[[np.ndarray], np.ndarray]:
    """Lays arrays like ``x`` out as a stack of matrices, with a copy only where BLAS needs one."""
    if flipped := bool(rows) and x.strides[rows[-1]] == x.itemsize:
        rows, columns = columns, rows
    order = [*batch, *rows, *columns]
    sizes = [math.prod(x.shape[axis] for axis in group) for group in (rows, columns)]
    shape = (*(x.shape[axis] for axis in batch), *sizes)

    def arrange(x: np.ndarray) -> np.ndarray:
        x = x.transpose(order).reshape(shape)
        if x.strides[-1] != x.itemsize or x.strides[-2] < sizes[1] * x.itemsize:
            x = memory.copy(x)
        return x.swapaxes(-1, -2) if flipped else x

    return arrange


def _product(node: Node, a: np.ndarray, b: np.ndarray) -> Callable[..., np.ndarray]:
    left, right, out = node.params
    in_a, in_b = [left[i] for i in memory.order(a)], [right[i] for i in memory.order(b)]
    larger = in_a if a.size >= b.size else in_b
    batch = [k for k in larger if k in left and k in right and k in out]
    summed = [k for k in larger if k not in out]
    rows, columns = [k for k in in_a if k not in right], [k for k in in_b if k not in left]
    first = _matrices(a, *([left.index(k) for k in group] for group in (batch, rows, summed)))
    second = _matrices(b, *([right.index(k) for k in group] for group in (batch, summed, columns)))
    # Where the product can come out in the result's own order, let it.
    swap = bool(rows) and out[-1] == rows[-1]
    axes = [out.index(k) for k in batch + (columns + rows if swap else rows + columns)]
    shape, back = [node.shape[axis] for axis in axes], memory.inverse(axes)

    def run(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        a, b = first(a), second(b)
        if swap:
            a, b = b.swapaxes(-1, -2), a.swapaxes(-1, -2)
        product = np.matmul(a, b, memory.empty((*a.shape[:-1], b.shape[-1]), a.dtype))
        return product.reshape(shape).transpose(back)

    return run


def contract(node: Node, dtype: np.dtype) -> Callable[..., Any]:
    plans: dict[tuple[Any, ...], Callable[..., np.ndarray]] = {}
    inner = wide(dtype)

    def run(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        a, b = memory.converted(a, inner), memory.converted(b, inner)
        if (layout := (a.strides, b.strides)) not in plans:
            plans[layout] = _product(node, a, b)
        return plans[layout](a, b).astype(dtype, copy=False)

    return run


def total(node: Node, dtype: np.dtype) -> Callable[..., Any]:
    (axes,), inner = node.params, wide(dtype)
    if dtype.char not in "fd" or node.args[0].size < _LONG_SUM:
        return lambda x: np.add.reduce(x, axes, inner, None, True).astype(dtype, copy=False)

    def run(x: np.ndarray) -> np.ndarray:
        order = memory.order(x)
        x = x.transpose(order)
        x, sizes = x if x.flags.c_contiguous else memory.copy(x), list(x.shape)
        runs = itertools.groupby(range(x.ndim), lambda i: order[i] in axes)
        # The longest run of summed axes first, which leaves the least for the others.
        summed = [list(run) for chosen, run in runs if chosen]
        for run in sorted(summed, key=lambda run: -math.prod(sizes[i] for i in run)):
            start, stop = run[0], run[-1] + 1
            if (n := math.prod(sizes[start:stop])) > 1:
                x = _middle_sum(x.reshape(-1, n, math.prod(sizes[stop:])))
            sizes[start:stop] = [1] * len(run)
        return x.reshape(sizes).transpose(memory.inverse(order))

    return run


def _middle_sum(x: np.ndarray) -> np.ndarray:
    """Not by BLAS, whose other threads would have to fetch the entries from this core's cache."""
    before, n, after = x.shape
    if after == 1 and n > 1024:
        return x.sum(1)  # pairwise, so that rounding does not build up
    if (fold := math.gcd(n, 1024 >> after.bit_length() or 1)) > 1 and n > fold and after > 1:
        x = np.einsum("abc->ac", x.reshape(before, -1, fold * after)).reshape(before, fold, after)
    return np.einsum("abc->ac", x)
