"""Reading entries by index, and its transpose."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from boat_ms._engine.ir.graph import FLOAT, INDEX, Node, Op, make
from boat_ms._engine.ir.primitives.elementwise import cast, equal
from boat_ms._engine.ir.primitives.structure import (
    broadcast,
    constant,
    full,
    move_axis,
    narrow,
    pad,
    reshape,
    value_of,
    with_size,
)


def arange(n: int, axis: int = 0, ndim: int = 1, step: int = 1) -> Node:
    """``0, step, ...`` along one axis of ``ndim``."""
    return constant((np.arange(n) * step).reshape(with_size((1,) * ndim, [axis], n)), INDEX)


def take(x: Node, index: Node, axis: int) -> Node:
    """As ``numpy.take``, for indices from 0. One out of range is an error when the graph runs."""
    axis %= x.ndim
    shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    if index.size == 0:
        return full(shape, 0, x.dtype)
    known = value_of(index)
    if known is not None and (np.diff(known.ravel()) == 1).all() and known.min() >= 0:
        return reshape(narrow(x, axis, int(known.min()), int(known.max()) + 1), shape)
    return make(TAKE, (x, cast(index, INDEX)), (axis,), shape, x.dtype)


def take_padded(x: Node, index: np.ndarray, axis: int, fill: float = 0) -> Node:
    """``take`` at fixed indices, where -1 reads ``fill``."""
    n = x.shape[axis]
    source = pad(x, axis, 0, 1, fill) if (index < 0).any() else x
    return take(source, constant(np.where(index < 0, n, index), INDEX), axis)


def scatter(x: Node, index: Node, axis: int, size: int) -> Node:
    """The transpose of ``take``: add ``x`` into ``size`` rows of zeros along ``axis``."""
    before, after = x.shape[:axis], x.shape[axis + index.ndim :]
    if x.size == 0:
        return full((*before, size, *after), 0, x.dtype)
    known = value_of(index)
    if known is not None and len(np.unique(known)) == known.size:
        inverse = np.full(size, -1)
        inverse[known.ravel()] = np.arange(known.size)
        return take_padded(reshape(x, (*before, known.size, *after)), inverse, axis)
    return make(SCATTER, (x, cast(index, INDEX)), (axis, size), (*before, size, *after), x.dtype)


def checked(index: Node, size: int) -> Node:
    """``index`` itself, read through a table so that one out of range cannot pass unnoticed."""
    return make(TAKE, (arange(size), cast(index, INDEX)), (0,), index.shape, INDEX)


def one_hot(index: Node, size: int, dtype: Any = FLOAT) -> Node:
    """Indicators along a new last axis; all zero for an index out of range."""
    return cast(equal(reshape(index, (*index.shape, 1)), arange(size)), dtype)


def flat_positions(shape: tuple[int, ...], index: Node, axis: int) -> Node:
    """Where ``take_along`` reads in a flattened array of this shape."""
    strides = [math.prod(shape[a + 1 :]) for a in range(len(shape))]
    offsets = full((), 0, INDEX)
    for a, n in enumerate(index.shape):
        if a != axis and shape[a] != 1:
            offsets = offsets + arange(n, a, len(shape), strides[a])
    return cast(index, INDEX) * strides[axis] + offsets


def take_along(x: Node, index: Node, axis: int) -> Node:
    """As ``numpy.take_along_axis``. Indices must be in range: pass a user's through ``checked``."""
    return take(reshape(x, (-1,)), flat_positions(x.shape, index, axis % x.ndim), 0)


def _per_task(index: Node, size: int) -> Node:
    """Each task's indices as rows of all tasks' tables, laid end to end."""
    return checked(index, size) + arange(index.shape[0], 0, index.ndim, size)


def _take_batch(node: Node, x: Node, index: Node) -> Node:
    (axis,) = node.params
    if index.ndim == node.args[1].ndim:
        return take(x, index, axis + 1)
    if x.ndim == node.args[0].ndim:
        return move_axis(take(x, index, axis), axis, 0)
    x = move_axis(x, 0, axis)
    rows = reshape(x, (*x.shape[:axis], math.prod(x.shape[axis : axis + 2]), *x.shape[axis + 2 :]))
    return move_axis(take(rows, _per_task(index, x.shape[axis + 1]), axis), axis, 0)


def _scatter_batch(node: Node, x: Node, index: Node) -> Node:
    axis, size = node.params
    if index.ndim == node.args[1].ndim:
        return scatter(x, index, axis + 1, size)
    tasks = index.shape[0]
    x = move_axis(broadcast(x, (tasks, *node.args[0].shape)), 0, axis)
    rows = scatter(x, index + arange(tasks, 0, index.ndim, size), axis, tasks * size)
    return move_axis(reshape(rows, (*node.shape[:axis], tasks, *node.shape[axis:])), axis, 0)


def _take_vjp(node: Node, g: Node, i: int) -> Node:
    x, index = node.args
    return scatter(g, index, node.params[0], x.shape[node.params[0]])


TAKE = Op("take", take, _take_vjp, _take_batch, mixed=True, switches=(1,))
SCATTER = Op(
    "scatter",
    scatter,
    vjp=lambda node, g, i: take(g, node.args[1], node.params[0]),
    batch=_scatter_batch,
    mixed=True,
    switches=(1,),
)
